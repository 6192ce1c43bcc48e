//! Keeps what a user has edited on a pod from being lost, when the pod is reused or ends.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use super::RunHandle;
use super::outputs::mark_simulated;
use crate::ledger::Run;
use crate::protocol::Link;
use crate::protocol::outputs::{JobOutputs, unnamed_files};
use crate::transfer::{
    Disk, Durability, Entry, Folder, Replaced, Replacement, TransferResult, Unsaved, Watchdog,
    copy, files, is_under, retry_transfer, versions,
};
use crate::util::time::{secs, show_duration};
use crate::util::{Cause, Failure, Result, Time, random_hex, text};

/// Source files and notebooks are smaller. A larger file is saved only if an output names it.
const LARGEST_EDIT: u64 = 2 << 20;
const MOST_EDITS: usize = 500;
const LONGEST_LISTING: Duration = secs(120);

/// Where the files that were edited on the run's pod are saved.
pub fn folder_of(run: &Run) -> PathBuf {
    run.outputs_dir.join(format!("edited-on-pod-{}", run.id))
}

/// Prepares the folder that an earlier run has left for `uploads`. Files that were edited there get other names, and
/// unedited ones that are no longer uploads are removed. `except` names the files that `setup` has changed.
pub async fn make_way(
    handle: &RunHandle,
    link: &Link,
    earlier: &Run,
    uploads: &[Entry],
    except: &[String],
) -> TransferResult<()> {
    let names = handle.run().job.upload_names();
    let (sent, on_pod) = (
        handle.local.sent_files(&earlier.job),
        retry_transfer(|| link.list(&names)).await?.entries,
    );
    let sent: HashMap<&str, &Entry> = files(&sent).map(|entry| (&*entry.path, entry)).collect();
    let new: HashMap<&str, &Entry> = files(uploads).map(|entry| (&*entry.path, entry)).collect();
    // What the earlier run saved is no edit.
    let outputs = earlier.job.on_pod.output_names();
    let is_output = is_under(&outputs);
    let ending = format!(".pod-{}", random_hex(3));
    let in_the_way = |file: &Entry| {
        let (old, new) = (sent.get(&*file.path), new.get(&*file.path));
        let is_as_sent = old.into_iter().chain(new).any(|known| known.version() == file.version());
        let has_to_go = if new.is_some() { !is_as_sent } else { old.is_some() };
        (has_to_go && !is_output(&file.path) && !except.contains(&file.path)).then(|| Replacement {
            path: file.path.clone(),
            old: old.or(new).and_then(|known| known.digest),
            new: None,
            set_aside_as: new.map(|_| ending.clone()),
        })
    };
    let wanted: Vec<Replacement> = files(&on_pod).filter_map(in_the_way).collect();
    if wanted.is_empty() || sent.is_empty() {
        return Ok(());
    }
    let results = retry_transfer(|| link.replace(".gpudeploy-sync-none", &wanted)).await?;
    let moved: Vec<&str> = wanted
        .iter()
        .zip(results)
        .filter(|(_, result)| *result == Replaced::SetAside)
        .map(|(file, _)| &*file.path)
        .collect();
    if !moved.is_empty() {
        handle.warn(&format!(
            "changed on the pod, and kept there as NAME{ending}: {}",
            text::excerpt(&moved.join(", "))
        ));
    }
    Ok(())
}

/// Saves the small files that were written on the pod since `since_ms`, and that no output names.
pub async fn save(handle: &RunHandle, link: &Link, since_ms: i64) {
    let run = handle.refresh();
    let folder = folder_of(&run);
    let copy_edits = async {
        let job = &run.job.on_pod;
        let mut written = unnamed_files(link, job, job.output_names()).await.ok()?;
        let sent = handle.local.sent_files(&run.job);
        let sent = versions(&sent);
        written.retain(|entry| {
            entry.modified_ns / 1_000_000 >= since_ms
                && entry.size <= LARGEST_EDIT
                && !sent.contains(&entry.version())
        });
        written.sort_by_key(|entry| std::cmp::Reverse(entry.modified_ns));
        written.truncate(MOST_EDITS);
        if !written.is_empty() {
            copy(&written, link, &Disk::new(&folder, Durability::AtCommit), &|_| {}).await;
        }
        Some(())
    };
    let _ = tokio::time::timeout(secs(20), copy_edits).await;
    if folder.exists() {
        mark_simulated(&run, &folder);
    }
}

/// Saves the outputs and the edits that were written on a kept pod after its job. Fails if the pod still has the only
/// copy of such an output.
pub async fn save_from_kept_pod(handle: &RunHandle) -> Result<()> {
    let run = handle.run();
    let kept = super::reuse::kept_pod(&run, handle.now()).filter(|_| run.series.is_none());
    let Some((due, end)) = kept.and_then(|pod| Some((pod.due(), pod.end?))) else { return Ok(()) };
    let Some(pod) = handle.viewer().reach().await else {
        handle.warn(
            "the pod does not answer, so nothing that was written there after the job is saved",
        );
        return Ok(());
    };
    let saving = async {
        let failed = save_outputs(handle, &pod.link, end.at).await;
        save(handle, &pod.link, end.at.0).await;
        failed
    };
    let failed = handle.viewer().while_pod_lives(&pod, saving).await.unwrap_or_else(|gone| {
        handle.warn(&format!(
            "{}, before all that was written after the job had arrived",
            gone.message
        ));
        Vec::new()
    });
    let Some(Unsaved { path, why }) = failed.first() else { return Ok(()) };
    let (id, left) = (&run.id, show_duration(due.since(handle.now())));
    Err(Failure::provider(
        Cause::OutputsNotSaved,
        format!(
            "not all outputs of run {id} arrived ({}: {why}), so its pod is kept, and bills, for {left}",
            text::excerpt(path)
        ),
        format!(
            "run `gpudeploy pull {id} --into DIR` if you want them, and then `gpudeploy down {id} --now`"
        ),
    ))
}

/// Downloads the outputs that were written after `since`, and returns those that did not arrive.
async fn save_outputs(handle: &RunHandle, link: &Link, since: Time) -> Vec<Unsaved> {
    let names = handle.run().job.on_pod.output_names();
    let listing = Watchdog::new(LONGEST_LISTING).guard(JobOutputs::list(link, &names)).await;
    let outputs = match listing {
        Ok(outputs) => outputs.listing.entries,
        Err(error) => return vec![Unsaved::new("all outputs", error)],
    };
    let is_newer = |entry: &&Entry| entry.modified_ns / 1_000_000 > since.0;
    let newer: Vec<String> =
        files(&outputs).filter(is_newer).map(|file| file.path.clone()).collect();
    if newer.is_empty() {
        return Vec::new();
    }
    let count = text::plural(newer.len(), "output");
    handle.note(&format!("downloading {count} written after the job"));
    handle.collector().collect_paths(link, &newer, &*handle.local.outputs()).await.failed
}
