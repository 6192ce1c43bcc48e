//! Saves the small files that a user wrote on a pod, and that no output names.

use std::cmp::Reverse;
use std::time::Duration;

use super::download::WantedCheckpoint;
use super::{Collector, Download};
use crate::ledger::Run;
use crate::protocol::Link;
use crate::protocol::outputs::unnamed_files;
use crate::run::edits;
use crate::run::outputs::mark_simulated;
use crate::size::tune;
use crate::transfer::{
    Entry, Folder, Listing, Prefixed, TransferResult, Tree, Unsaved, copy, retry_transfer, versions,
};
use crate::util::Time;
use crate::util::time::secs;

/// Source files and notebooks are smaller. A larger file is saved only if an output names it.
const LARGEST_EDIT: u64 = 2 << 20;
const MOST_EDITS: usize = 500;
const LONGEST_SAVE: Duration = secs(20);
/// A dataset that was unpacked on the pod would otherwise fill the run's record.
const MOST_NAMED: usize = 100;
/// The pod's clock may lag this machine's by this much.
const CLOCK_SLACK: Duration = secs(1);
const ALL_EDITS: &str = "the files that were edited on the pod";

/// An older file is not the user's work.
fn edited_since(run: &Run) -> Option<Time> {
    let (pod, job) = (run.last_pod()?, &run.job.on_pod);
    match (job.is_dev, job.builds_on_pod()) {
        (true, true) => pod.job_started_at(),
        // A file that was unpacked or copied there may have any time.
        (true, false) => Some(Time(0)),
        (false, _) => pod
            .entered_at
            .map(|at| at - CLOCK_SLACK)
            .into_iter()
            .chain(pod.end.map(|end| end.at))
            .min(),
    }
}

/// The edits to save, with those that are past a limit as `skipped`.
fn choose(mut written: Vec<Entry>) -> Listing {
    written.sort_by_key(|entry| Reverse(entry.modified_ns));
    let (mut entries, large): (Vec<Entry>, Vec<Entry>) =
        written.into_iter().partition(|entry| entry.size <= LARGEST_EDIT);
    let older = entries.split_off(entries.len().min(MOST_EDITS));
    let too_large = format!("it is over {} MiB, and no --output names it", LARGEST_EDIT >> 20);
    let too_old = format!("{MOST_EDITS} other files are newer, and no --output names it");
    let skipped = (large.into_iter().map(|entry| Unsaved::new(entry.path, &too_large)))
        .chain(older.into_iter().map(|entry| Unsaved::new(entry.path, &too_old)))
        .collect();
    Listing { entries, skipped, missing: Vec::new() }
}

impl Collector<'_> {
    /// Saves the edits into their own folder in `into`, and records those that were not saved. Returns a failure if this
    /// machine could not take one of them, so that the pod should stay.
    pub async fn collect_edits(self, link: &Link, into: &dyn Folder) -> Option<Unsaved> {
        let run = self.handle.refresh();
        let since = edited_since(&run)?;
        let download = Download::default();
        let saving = self.copy_edits(link, since, into, &download);
        let saved = tokio::time::timeout(LONGEST_SAVE, saving).await;
        let too_slow = format!("it did not arrive within {} seconds", LONGEST_SAVE.as_secs());
        let mut unsaved = self.collected(&download, &too_slow).unsaved();
        match &saved {
            Ok(Err(error)) => unsaved.push(Unsaved::new(ALL_EDITS, error)),
            Err(_) if !download.has_begun() => {
                unsaved.push(Unsaved::new(ALL_EDITS, "they could not be listed in time"));
            }
            _ => {}
        }
        let prefix = format!("{}/", edits::folder_name(&run));
        for file in &mut unsaved {
            file.path = file.path.trim_start_matches(&prefix).into();
        }
        if unsaved.len() > MOST_NAMED {
            let more = unsaved.split_off(MOST_NAMED).len();
            unsaved.push(Unsaved::new(format!("{more} more files"), "they are too many to name"));
        }
        self.handle.update(|run| run.unsaved_edits.clone_from(&unsaved));
        if edits::folder_of(&run).is_dir() {
            mark_simulated(&run, &edits::folder_of(&run));
        }
        saved.ok()?.ok()?
    }

    async fn copy_edits(
        self,
        link: &Link,
        since: Time,
        into: &dyn Folder,
        download: &Download,
    ) -> TransferResult<Option<Unsaved>> {
        let run = self.handle.run();
        let job = &run.job.on_pod;
        let mut written = unnamed_files(link, job).await?;
        let uploads = self.uploads().await;
        let uploaded = versions(&uploads);
        written.retain(|entry| {
            entry.modified_ns / 1_000_000 >= since.0
                && !uploaded.contains(&entry.version())
                && !tune::is_own_file(&entry.path)
        });
        let mut chosen = choose(written);
        let prefix = format!("{}/", edits::folder_name(&run));
        chosen.entries.iter_mut().for_each(|entry| entry.path.insert_str(0, &prefix));
        download.begin(&chosen, "", WantedCheckpoint::default());
        let pod = Prefixed { source: link, prefix: &prefix };
        let failed = copy(&chosen.entries, &pod, into, &|step| download.advance(step)).await;
        download.fail(failed.clone());
        let Some(first) = failed.first() else { return Ok(None) };
        // If the pod can still read a file as it was listed, the fault is on this machine.
        chosen.entries.retain(|entry| failed.iter().any(|file| file.path == entry.path));
        let is_readable = retry_transfer(|| pod.digests(&chosen.entries)).await?;
        let why = self.handle.local.redactor().mask_text(&first.why);
        Ok(is_readable.iter().any(Option::is_some).then(|| Unsaved::new(ALL_EDITS, why)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_small_files_are_chosen_and_all_others_are_named() {
        let file = |number: i64, size| Entry {
            path: number.to_string(),
            size,
            modified_ns: number,
            ..Entry::default()
        };
        let small = (0..502).map(|number| file(number, LARGEST_EDIT));
        let chosen = choose(small.chain([file(900, LARGEST_EDIT + 1)]).collect());
        let skipped: Vec<&str> = chosen.skipped.iter().map(|file| &*file.path).collect();
        assert_eq!((chosen.entries.len(), skipped), (500, vec!["900", "1", "0"]));
    }
}
