//! Keeps what a user has edited on a pod from being overwritten, when the pod is reused.

use std::collections::HashMap;
use std::path::PathBuf;

use super::RunHandle;
use crate::ledger::Run;
use crate::protocol::Link;
use crate::transfer::{
    Entry, Folder, Replaced, Replacement, TransferResult, files, is_under, retry_transfer,
};
use crate::util::{random_hex, text};

/// The folder, beside the outputs, in which the files that were edited on the run's pod are saved.
pub fn folder_name(run: &Run) -> String {
    format!("edited-on-pod-{}", run.id)
}

pub fn folder_of(run: &Run) -> PathBuf {
    run.outputs_dir.join(folder_name(run))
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
