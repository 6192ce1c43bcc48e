//! Saves what was written on a kept pod after its job, before the pod is terminated or reused.

use std::time::Duration;

use tokio::time::sleep;

use super::collector::{Collected, Download};
use super::{Interrupts, RunHandle, reuse};
use crate::protocol::Link;
use crate::transfer::Unsaved;
use crate::util::time::secs;

/// After this long without an answer, the user decides whether to wait for the pod.
const LONGEST_SILENCE: Duration = secs(60);

/// What is to become of the pod.
#[derive(Clone, Copy, PartialEq)]
pub enum Next {
    /// Edits stay on the pod.
    Reuse,
    End,
}

/// If something does not arrive, the pod is from then on [kept for its outputs](crate::ledger::Run::kept_for_outputs).
pub async fn save(handle: &RunHandle, next: Next) {
    let run = handle.refresh();
    let kept = reuse::kept_pod(&run, handle.now()).filter(|_| run.series.is_none());
    let Some(attempt) = kept.filter(|attempt| attempt.end.is_some()) else { return };
    // A pod that nobody has worked on is not waited for.
    let pod = match attempt.entered_at {
        Some(_) => handle.connect(attempt),
        None => handle.viewer().reach().await,
    };
    let Some(pod) = pod else { return };
    let (collector, outputs) = (handle.collector(), handle.local.outputs());
    let download = Download::default();
    let saving = async {
        let mut collected = collector.collect_later_outputs(&pod.link, &*outputs, &download).await;
        if next == Next::End {
            collected.failed.extend(collector.collect_edits(&pod.link, &*outputs).await);
        }
        collected
    };
    let cut_short = |why: &str| {
        let collected = collector.collected(&download, why);
        let rest = Unsaved::new("what was written on the pod after the job", why);
        match collected.failed.is_empty() {
            true => Collected { failed: vec![rest], ..collected },
            false => collected,
        }
    };
    let mut is_gone = false;
    let collected = tokio::select! {
        biased;
        collected = saving => collected,
        () = handle.interrupted(Interrupts::any) => cut_short("the download was interrupted"),
        () = until_silent(handle, &pod.link) => cut_short("the pod does not answer"),
        () = handle.viewer().pod_is_gone(&pod) => {
            is_gone = true;
            cut_short("the pod was gone before it was saved")
        }
    };
    collector.record(&collected, &run.outputs_dir).await;
    if is_gone {
        handle.update(|run| run.unsaved = collected.unsaved());
    } else {
        collector.record_arrival(pod.number, &collected);
    }
}

async fn until_silent(handle: &RunHandle, link: &Link) {
    let silent_for = async |time: Duration| {
        while link.failing_for() < Some(time) {
            sleep(secs(1)).await;
        }
    };
    silent_for(secs(5)).await;
    handle.note("the pod is not answering; waiting for it, to save what was written after the job");
    silent_for(LONGEST_SILENCE).await;
}
