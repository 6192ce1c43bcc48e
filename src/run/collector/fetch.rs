//! One try of a download: the listed files, and the checkpoint that goes with them.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::HumanBytes;

use super::checkpoint::{self, Delivery};
use super::{Collected, Collector, Download};
use crate::checks::StageName;
use crate::protocol::End;
use crate::run::handle::Step as StageStep;
use crate::transfer::checkpoint::{Wholeness, is_temporary};
use crate::transfer::{
    Entry, Folder, Listing, Prefixed, Step, Tree, Unsaved, copy_changed, files, is_under,
    take_case_clashes, versions,
};
use crate::util::text;
use crate::util::time::show_duration;

/// A rate that was measured over less time than this says little.
const SHORTEST_MEASUREMENT: f64 = 3.0;

/// Where one try of a download reads from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// The pod, and this machine's saved checkpoint for the files that it already has.
    PodAndHere,
    Pod,
    Elsewhere,
}

/// One try of a download.
pub struct Fetch<'a> {
    pub listing: Listing,
    pub from: &'a dyn Tree,
    pub origin: Origin,
    /// How the job ended. `None` leaves its checkpoint as it is.
    pub end: Option<End>,
    /// The files that exist and are not in the listing, because they never reached the store.
    pub lacking: Vec<Unsaved>,
}

impl Collector<'_> {
    fn plan_checkpoint(self, fetch: &mut Fetch, saved: Vec<Entry>) -> Delivery {
        let run = self.handle.run();
        let Some(end) = fetch.end.filter(|_| run.job.can_resume()) else {
            return Delivery::default();
        };
        let names = run.job.on_pod.checkpoint_names();
        let is_checkpoint = is_under(&names);
        if fetch.lacking.iter().any(|file| is_checkpoint(&file.path)) {
            return Delivery::default();
        }
        let last: Vec<Entry> = files(&fetch.listing.entries)
            .filter(|entry| {
                is_checkpoint(&entry.path) && (end.has_succeeded() || !is_temporary(&entry.path))
            })
            .cloned()
            .collect();
        let wholeness = if end.has_succeeded() {
            Wholeness::Whole
        } else {
            end.checkpoint.beside(&last, &saved)
        };
        checkpoint::plan(&run.id, &mut fetch.listing, last, saved, wholeness)
    }

    pub(super) async fn fetch(
        self,
        mut fetch: Fetch<'_>,
        into: &dyn Folder,
        download: &Download,
    ) -> Collected {
        let run = self.handle.run();
        let step = self.handle.begin(StageName::Outputs);
        if cfg!(any(windows, target_os = "macos")) {
            fetch.lacking.extend(take_case_clashes(&mut fetch.listing.entries));
        }
        let saved = if fetch.end.is_some() { self.saved_checkpoint().await } else { None };
        let saved_entries = saved.as_ref().map(|(_, saved)| saved.entries()).unwrap_or_default();
        let Delivery { wanted, uses_saved, warning } =
            self.plan_checkpoint(&mut fetch, saved_entries.clone());
        if let Some(warning) = warning.filter(|_| !download.has_begun()) {
            self.handle.warn(&warning);
        }
        let Fetch { listing, from, origin, lacking, end } = fetch;
        let is_over = end.is_some() || run.attempts.iter().any(|attempt| attempt.end.is_some());
        let why_missing =
            if is_over { "the job did not write it" } else { "the job has not written it so far" };
        download.begin(&listing, why_missing, wanted.clone());
        download.fail(lacking);

        let at_hand =
            if origin == Origin::PodAndHere { versions(&saved_entries) } else { HashSet::new() };
        let (here, remote): (Vec<Entry>, Vec<Entry>) =
            listing.entries.iter().cloned().partition(|entry| at_hand.contains(&entry.version()));
        let prefix = end.map(|_| checkpoint::unfinished_folder(&run.id)).unwrap_or_default();
        let source = Prefixed { source: from, prefix: &prefix };
        self.copy_with_progress(&remote, (&source, origin), into, download, &step).await;
        if let Some((store, saved)) = &saved {
            let advance = |copied: Step| download.advance(copied);
            let here = versions(&here);
            download.fail(
                saved
                    .restore(
                        &**store,
                        &|entry| here.contains(&entry.version()),
                        (into, ""),
                        &advance,
                    )
                    .await,
            );
            let is_needed = |entry: &Entry| {
                uses_saved && (!wanted.prefix.is_empty() || !here.contains(&entry.version()))
            };
            download
                .fail(saved.restore(&**store, &is_needed, (into, &wanted.prefix), &advance).await);
        }
        let collected = self.collected(download, "it was not copied");
        if collected.failed.is_empty() {
            step.done(format!(
                "{}, {}",
                text::plural(collected.files(), "file"),
                HumanBytes(collected.arrived.iter().map(|entry| entry.size).sum())
            ));
        }
        collected
    }

    async fn copy_with_progress(
        self,
        entries: &[Entry],
        (from, origin): (&dyn Tree, Origin),
        into: &dyn Folder,
        download: &Download,
        stage: &StageStep<'_>,
    ) {
        let total = entries.iter().map(|entry| entry.size).sum();
        let count = stage.counting(total);
        let has_warned = AtomicBool::new(origin == Origin::Elsewhere);
        let on_step = |step: Step| {
            download.advance(step);
            let done = count(step);
            if let Step::Bytes(bytes) = step
                && !has_warned.load(Ordering::Relaxed)
            {
                // The other batches are about half way.
                let done = done + bytes * 3 / 2;
                has_warned
                    .store(self.warn_if_too_slow(done, total, stage.seconds()), Ordering::Relaxed);
            }
        };
        download.fail(copy_changed(entries, from, into, &on_step).await);
    }

    /// Returns whether it warned.
    fn warn_if_too_slow(self, done: u64, total: u64, seconds: f64) -> bool {
        let run = self.handle.run();
        let Some(pod) = run.reachable_pod().filter(|_| {
            seconds >= SHORTEST_MEASUREMENT && done > 0 && run.job.on_pod.store.is_none()
        }) else {
            return false;
        };
        let needed =
            Duration::from_secs_f64(seconds * total.saturating_sub(done) as f64 / done as f64);
        let left = pod.limits.deadline.since(self.handle.now());
        if needed > left {
            self.handle.warn(&format!(
                "the download needs about {} more, and the pod is terminated in {}; `gpudeploy extend {}` raises the cap. Small files come first",
                show_duration(needed), show_duration(left), run.id
            ));
        }
        needed > left
    }
}
