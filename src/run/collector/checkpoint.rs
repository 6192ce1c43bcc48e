//! Decides which of a job's checkpoints goes where: the one that it left on the pod, and the last one that was saved.

use std::collections::{HashMap, HashSet};

use super::download::WantedCheckpoint;
use crate::run::outputs::side_folder;
use crate::transfer::checkpoint::{Wholeness, is_log};
use crate::transfer::{Entry, FileVersion, Listing, files, versions};

/// Where the files of a checkpoint come from, and where they go.
#[derive(Default)]
pub struct Delivery {
    /// The checkpoint to resume from.
    pub wanted: WantedCheckpoint,
    /// That is the saved checkpoint, and not the last one.
    pub uses_saved: bool,
    pub warning: Option<String>,
}

/// The folder for the files that a job had not finished writing.
pub fn unfinished_folder(run: &str) -> String {
    side_folder("unfinished", run)
}

/// The versions of downloaded files, under the names that they have on the pod.
pub fn versions_on_pod<'a>(run: &str, arrived: &'a [Entry]) -> HashSet<FileVersion<'a>> {
    let unfinished = unfinished_folder(run);
    files(arrived)
        .map(|entry| (entry.path.trim_start_matches(&unfinished), entry.size, entry.modified_ns))
        .collect()
}

/// The folder for a saved checkpoint whose own place is taken by newer files.
pub fn saved_folder(run: &str) -> String {
    side_folder("checkpoint", run)
}

/// `last` is the part of `listing` that is the checkpoint. Half-written files are given other names in `listing`.
pub fn plan(
    run: &str,
    listing: &mut Listing,
    last: Vec<Entry>,
    saved: Vec<Entry>,
    wholeness: Wholeness,
) -> Delivery {
    let stable = versions(&saved);
    let is_same = versions(&last) == stable;
    let has_saved = !stable.is_empty();
    let from_last =
        |is_unsure| WantedCheckpoint { entries: last.clone(), prefix: String::new(), is_unsure };
    let from_saved = |prefix| WantedCheckpoint { entries: saved.clone(), prefix, is_unsure: false };
    let (wanted, uses_saved, warning) = match wholeness {
        _ if is_same => (from_last(false), false, None),
        Wholeness::Whole => (from_last(false), false, None),
        Wholeness::Unsure if !has_saved => (from_last(true), false, None),
        Wholeness::Unsure => {
            let folder = saved_folder(run);
            let warning = format!(
                "the checkpoint changed just before the job ended, and may be incomplete; the last complete one is in {folder}, and --resume uses that"
            );
            (from_saved(folder), true, Some(warning))
        }
        Wholeness::HalfWritten if !has_saved => {
            let warning = "the job was ended while it was writing its checkpoint, and no complete one had been saved, so it cannot be resumed";
            (WantedCheckpoint::default(), false, Some(warning.into()))
        }
        Wholeness::HalfWritten => {
            let folder = unfinished_folder(run);
            let of_checkpoint = versions(&last);
            let was_saved: Vec<&str> = files(&saved).map(|entry| &*entry.path).collect();
            for entry in listing.entries.iter_mut().filter(|entry| !entry.is_dir) {
                let is_changed =
                    of_checkpoint.contains(&entry.version()) && !stable.contains(&entry.version());
                if is_changed && (!is_log(&entry.path) || was_saved.contains(&&*entry.path)) {
                    entry.path.insert_str(0, &folder);
                }
            }
            let warning = format!(
                "the job was ended while it was writing its checkpoint, so the last complete one is in its place; the unfinished files are in {folder}"
            );
            (from_saved(String::new()), true, Some(warning))
        }
    };
    Delivery { wanted, uses_saved, warning }
}

/// Whether any of the files that are here is newer than the saved one of its name.
pub fn has_newer(here: &[Entry], saved: &[Entry]) -> bool {
    let times: HashMap<&str, i64> =
        saved.iter().map(|entry| (&*entry.path, entry.modified_ns)).collect();
    files(here).any(|entry| times.get(&*entry.path).is_some_and(|time| entry.modified_ns > *time))
}
