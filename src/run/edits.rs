//! Keeps what a user has edited on a pod from being lost, when the pod is reused or ends.

use std::collections::HashMap;
use std::path::PathBuf;

use super::RunHandle;
use super::outputs::mark_simulated;
use crate::ledger::Run;
use crate::protocol::Link;
use crate::protocol::outputs::is_clutter;
use crate::transfer::{
    Disk, Durability, Entry, Folder, Replaced, Replacement, TransferResult, copy, files, is_under,
    retry_transfer, versions,
};
use crate::util::time::secs;
use crate::util::{random_hex, text};

/// Source files and notebooks are smaller. A larger file is saved only if an output names it.
const LARGEST_EDIT: u64 = 2 << 20;
const MOST_EDITS: usize = 500;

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
        let mut written = link.list(&[String::new()]).await.ok()?.entries;
        let sent = handle.local.sent_files(&run.job);
        let sent = versions(&sent);
        let named = [
            run.job.on_pod.output_names(),
            run.job.on_pod.checkpoint_names(),
            run.job.on_pod.input_places(),
        ]
        .concat();
        let is_named = is_under(&named);
        written.retain(|entry| {
            let is_edit = !entry.is_dir
                && entry.modified_ns / 1_000_000 >= since_ms
                && !sent.contains(&entry.version());
            is_edit
                && entry.size <= LARGEST_EDIT
                && !is_named(&entry.path)
                && !is_clutter(&entry.path)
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

/// Saves the outputs and the edits that were written on a kept pod after its job.
pub async fn save_from_kept_pod(handle: &RunHandle) {
    let run = handle.run();
    let end = super::reuse::kept_pod(&run, handle.now())
        .and_then(|pod| pod.end)
        .filter(|_| run.series.is_none());
    let Some(end) = end else { return };
    let Some(pod) = handle.viewer().reach().await else { return };
    let outputs = pod.link.list(&run.job.on_pod.output_names()).await.unwrap_or_default().entries;
    let newer: Vec<String> = files(&outputs)
        .filter(|entry| entry.modified_ns / 1_000_000 > end.at.0)
        .map(|entry| entry.path.clone())
        .collect();
    if !newer.is_empty() {
        handle.note(&format!(
            "downloading {} written after the job",
            text::plural(newer.len(), "output")
        ));
        match handle.viewer().pull_paths(&newer, &*handle.local.outputs()).await {
            Ok(Some(collected)) if collected.failed.is_empty() => {}
            _ => handle.warn("not all of those outputs arrived"),
        }
    }
    save(handle, &pod.link, end.at.0).await;
}
