//! Saves what was written on a kept pod after its job, before the pod is terminated or reused.

use std::time::Duration;

use tokio::time::sleep;

use super::collector::{Download, Wanted};
use super::{Interrupts, RunHandle};
use crate::ledger::Attempt;
use crate::protocol::Link;
use crate::transfer::Unsaved;
use crate::util::time::secs;

/// After this long without an answer, the user decides whether to wait for the pod.
const LONGEST_SILENCE: Duration = secs(60);

/// Saves the later outputs and the edits on a pod that `--keep` or `--keep-on-failure` holds. Does nothing for any other.
pub async fn save(handle: &RunHandle) {
    let run = handle.refresh();
    let is_kept = |attempt: &&Attempt| attempt.is_kept() && handle.now() < attempt.due();
    match run.reachable_pod().filter(is_kept).filter(|_| run.series.is_none()) {
        Some(attempt) if attempt.is_kept_after_collection() => {
            save_after_job(handle, attempt).await
        }
        // Its setup or its trial failed, so it has no outputs.
        Some(attempt) if attempt.end.is_none() && attempt.entered_at.is_some() => {
            if let Some(pod) = handle.connect(attempt) {
                handle.collector().collect_edits(&pod.link, &*handle.local.outputs()).await;
            }
        }
        _ => {}
    }
}

/// If something does not arrive, the pod is from then on [kept for its outputs](crate::ledger::Run::kept_for_outputs).
async fn save_after_job(handle: &RunHandle, attempt: &Attempt) {
    // A pod that nobody has worked on is not waited for.
    let pod = match attempt.entered_at {
        Some(_) => handle.connect(attempt),
        None => handle.viewer().reach().await,
    };
    let Some(pod) = pod else { return };
    let (collector, outputs) = (handle.collector(), handle.local.outputs());
    let download = Download::default();
    let saving = async {
        let mut collected =
            collector.collect_from_kept_pod(&pod.link, Wanted::Later, &*outputs, &download).await;
        collected.failed.extend(collector.collect_edits(&pod.link, &*outputs).await);
        collected
    };
    let cut_short = |why: &str| {
        let mut collected = collector.collected(&download, why);
        collected.failed.push(Unsaved::new("any other file that was written after the job", why));
        collected
    };
    let collected = tokio::select! {
        biased;
        collected = saving => collected,
        () = handle.interrupted(Interrupts::any) => cut_short("the download was interrupted"),
        () = until_silent(handle, &pod.link) => cut_short("the pod does not answer"),
        () = handle.viewer().pod_is_gone(&pod) => {
            handle.teardown().mark_for_termination(pod.number);
            cut_short("the pod was gone before it was saved")
        }
    };
    collector.record(&collected, &handle.run().outputs_dir).await;
    collector.record_arrival(pod.number, &collected);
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
