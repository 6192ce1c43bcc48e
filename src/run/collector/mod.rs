//! Downloads a job's results to this machine, from its pod or from the store.

mod checkpoint;
mod download;
mod edits;
mod fetch;
mod later;
mod manifest;
mod replaced;
mod unnamed;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use self::download::WantedCheckpoint;
pub use self::download::{Collected, Download};
use self::fetch::{Fetch, Origin};
pub use self::later::Wanted;
pub use self::manifest::Manifest;
pub use self::replaced::KeepReplaced;

use crate::protocol::outputs::{JobOutputs, Misplaced};
use crate::protocol::results::{OUTPUTS, Saved};
use crate::protocol::{End, Link};
use crate::run::RunHandle;
use crate::transfer::checkpoint::SavedCheckpoint;
use crate::transfer::store::Store;
use crate::transfer::{DISK_FULL, Entry, Folder, Listing, Tree, Unsaved, files, versions};
use crate::util::time::secs;
use crate::util::{Cause, Failure, Result, Time, text};

const RETRY_PAUSES: [Duration; 2] = [secs(1), secs(3)];

/// Downloads a run's results to this machine.
#[derive(Clone, Copy)]
pub struct Collector<'a> {
    pub(super) handle: &'a RunHandle,
}

impl Collector<'_> {
    /// Records what arrived in a folder as results of the run. That is only for a job that is over.
    pub async fn record(self, collected: &Collected, folder: &Path) {
        if collected.arrived.is_empty() {
            return;
        }
        let own_store = self.handle.local.own_store();
        let mut manifest = Manifest::read(&*own_store).await.unwrap_or_default();
        manifest.add(folder, &collected.arrived);
        if !collected.checkpoint.is_empty() {
            manifest.checkpoint.clone_from(&collected.checkpoint);
            manifest.is_checkpoint_unsure = collected.is_checkpoint_unsure;
        }
        match manifest.write(&*own_store).await {
            Ok(()) if collected.checkpoint.is_empty() => {}
            Ok(()) => self.handle.update(|run| run.checkpoint_in = Some(folder.into())),
            Err(error) => self
                .handle
                .warn(&format!("the digests of the outputs could not be recorded: {error}")),
        }
    }

    /// Records whether all the outputs of an attempt have arrived.
    pub fn record_arrival(self, number: u32, collected: &Collected) {
        self.handle.update(|run| {
            run.unsaved = collected.unsaved();
            let attempt = run.attempt_mut(number);
            if attempt.is_kept_after_collection() {
                attempt.has_unsaved_work = !collected.failed.is_empty();
            } else {
                attempt.collected = collected.failed.is_empty();
            }
        });
    }

    /// Frees the saved checkpoints on this machine, once the output folder has all that they were for.
    pub async fn remove_saved_checkpoints(self) {
        let run = self.handle.run();
        let last = run.attempts.iter().rfind(|attempt| attempt.has_started_job());
        if run.job.can_resume() && last.is_some_and(|attempt| attempt.collected) {
            let _ = SavedCheckpoint::remove_all(&*self.handle.local.own_store()).await;
        }
    }

    /// `why` explains the files that have not arrived so far.
    pub fn collected(self, download: &Download, why: &str) -> Collected {
        download.collected(why, self.handle.local.redactor())
    }

    /// The place where the run's checkpoints are saved, and what it holds.
    async fn saved_checkpoint(self) -> Option<(Arc<dyn Store>, SavedCheckpoint)> {
        let store =
            Some(self.handle.local.store().ok()?).filter(|_| self.handle.run().job.can_resume())?;
        let store = store.unwrap_or_else(|| self.handle.local.own_store());
        let saved = SavedCheckpoint::read(&*store).await.ok()?;
        Some((store, saved))
    }

    /// When the newest file of the saved checkpoint was written.
    pub async fn checkpoint_time(self) -> Option<Time> {
        let entries = self.saved_checkpoint().await?.1.entries();
        files(&entries).map(|entry| Time(entry.modified_ns / 1_000_000)).max()
    }

    /// `end` is `None` while the job runs.
    pub async fn collect_from_pod(
        self,
        link: &Link,
        end: Option<End>,
        into: &dyn Folder,
        download: &Download,
    ) -> Collected {
        let job = &self.handle.run().job.on_pod;
        let names = job.output_names();
        if names.is_empty() {
            return Collected::default();
        }
        let mut origin = if job.store.is_none() { Origin::PodAndHere } else { Origin::Pod };
        let mut pauses = RETRY_PAUSES.into_iter();
        loop {
            let collected = match JobOutputs::list(link, &names).await {
                Ok(mut outputs) => {
                    if end.is_some() && !outputs.listing.missing.is_empty() {
                        let uploads = self.uploads().await;
                        let uploaded = versions(&uploads);
                        outputs
                            .add_misplaced(link, |entry| !uploaded.contains(&entry.version()))
                            .await;
                    }
                    if !download.has_begun() {
                        self.warn_of_misplaced(&outputs.misplaced);
                    }
                    let fetch = Fetch {
                        listing: outputs.listing,
                        from: link,
                        origin,
                        end,
                        lacking: Vec::new(),
                    };
                    self.fetch(fetch, into, download).await
                }
                Err(error) => Collected {
                    failed: vec![Unsaved::new("all outputs", error)],
                    ..self.collected(download, "")
                },
            };
            let may_pass = collected.failed.iter().any(|file| file.why != DISK_FULL);
            match pauses.next().filter(|_| may_pass) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => return collected,
            }
            origin = Origin::Pod;
        }
    }

    /// A path that is missing counts as failed, since the user has just asked for it.
    pub async fn collect_paths(
        self,
        link: &Link,
        paths: &[String],
        into: &dyn Folder,
    ) -> Collected {
        let mut listing = match JobOutputs::list(link, paths).await {
            Ok(outputs) => outputs.listing,
            Err(error) => {
                return Collected {
                    failed: vec![Unsaved::new(paths.join(", "), error)],
                    ..Collected::default()
                };
            }
        };
        let lacking = listing
            .missing
            .drain(..)
            .map(|path| Unsaved::new(path, "the job's folder has no such file"))
            .collect();
        self.fetch(
            Fetch { listing, from: link, origin: Origin::Elsewhere, end: None, lacking },
            into,
            &Download::default(),
        )
        .await
    }

    async fn uploads(self) -> Vec<Entry> {
        let names = self.handle.run().job.upload_names();
        let Ok(uploads) = self.handle.uploads() else { return Vec::new() };
        uploads.list(&names).await.unwrap_or_default().entries
    }

    fn warn_of_misplaced(self, misplaced: &[Misplaced]) {
        for Misplaced { name, found } in misplaced {
            let found = text::excerpt(&self.handle.local.redactor().mask_text(found));
            self.handle.warn(&format!("the job did not write {name}, so {found} is downloaded in its place; correct `output`"));
        }
    }

    /// What the run's store has of a job that ended. Fails if this machine cannot read the store.
    pub async fn find_saved(self) -> Result<Option<(Arc<dyn Store>, Saved)>> {
        let Some(store) = self.handle.local.store()? else { return Ok(None) };
        let saved = Saved::find(&*store).await.map_err(|error| {
            Failure::provider(
                Cause::StoreUnusable,
                format!("the store cannot be read: {error}"),
                "check its credentials, then run `gpudeploy pull`",
            )
        })?;
        Ok(saved.map(|saved| (store, saved)))
    }

    /// `download` may have brought some of the files from the pod already.
    pub async fn collect_from_store(
        self,
        store: &dyn Store,
        saved: &Saved,
        into: &dyn Folder,
        download: &Download,
    ) -> Collected {
        if let Err(error) = saved.complete_log(store, &self.handle.local.log(saved.attempt)).await {
            self.handle.warn(&format!("the end of the log could not be downloaded: {error}"));
        }
        self.warn_of_misplaced(&saved.misplaced);
        let mut listing = saved.outputs.clone();
        let mut lacking = saved.failed.clone();
        let mut from_pod = self.collected(download, "").arrived;
        let not_stored: HashSet<&str> = saved.failed.iter().map(|file| &*file.path).collect();
        from_pod.retain(|entry| not_stored.contains(&*entry.path));
        let rescued: HashSet<&str> = from_pod.iter().map(|entry| &*entry.path).collect();
        lacking.retain(|file| !rescued.contains(&*file.path));
        listing.entries.extend(from_pod);
        let fetch = Fetch {
            listing,
            from: &*store.folder(OUTPUTS),
            origin: Origin::Elsewhere,
            end: Some(saved.end),
            lacking,
        };
        let mut collected = self.fetch(fetch, into, download).await;
        self.add_last_checkpoint(&mut collected, into).await;
        collected
    }

    /// Copies the results that the run has already downloaded. `None` if there are none.
    pub async fn collect_from_here(self, into: &dyn Folder) -> Option<Collected> {
        let run = self.handle.run();
        let names = run.job.on_pod.output_names();
        let (listing, from): (Listing, Arc<dyn Tree>) =
            match Manifest::read(&*self.handle.local.own_store()).await {
                Some(manifest) => {
                    let from = self.handle.local.downloaded(&manifest);
                    (Listing { entries: manifest.files, ..Listing::default() }, from)
                }
                // An earlier release recorded no digests.
                None if run.is_collected() => {
                    let here = self.handle.local.outputs();
                    let is_usable =
                        |listing: &Listing| !listing.entries.is_empty() || names.is_empty();
                    (here.list(&names).await.ok().filter(is_usable)?, here)
                }
                None => return None,
            };
        let fetch = Fetch {
            listing,
            from: &*from,
            origin: Origin::Elsewhere,
            end: None,
            lacking: Vec::new(),
        };
        let mut collected = self.fetch(fetch, into, &Download::default()).await;
        for file in &mut collected.failed {
            file.why = format!("{}; the run's own copy may have been changed or removed", file.why);
        }
        // A job that ended has left files that are lost. Of any other job, the last checkpoint is all there is.
        let has_ended = run
            .attempts
            .iter()
            .rfind(|attempt| attempt.has_started_job())
            .is_some_and(|attempt| attempt.end.is_some());
        if has_ended && !run.is_collected() {
            collected.failed.extend(run.unsaved.iter().cloned());
        } else {
            collected.absent = run.unsaved.clone();
        }
        Some(collected)
    }

    /// Adds the last saved checkpoint to a download that has no whole one.
    pub async fn add_last_checkpoint(self, collected: &mut Collected, into: &dyn Folder) {
        if collected.checkpoint.is_empty() {
            collected.merge(self.collect_checkpoint(into).await);
        }
    }

    /// Downloads the last saved checkpoint. It never replaces newer files, such as the job's final ones.
    pub async fn collect_checkpoint(self, into: &dyn Folder) -> Collected {
        let Some((store, saved)) = self.saved_checkpoint().await else {
            return Collected::default();
        };
        let run = self.handle.run();
        let entries = saved.entries();
        let here = into.list(&run.job.on_pod.checkpoint_names()).await.unwrap_or_default();
        let mut prefix = String::new();
        if checkpoint::has_newer(&here.entries, &entries) {
            prefix = checkpoint::saved_folder(&run.id);
            self.handle.warn(&format!("the last complete checkpoint goes into {prefix}, since newer files are in its place"));
        }
        let download = Download::default();
        download.begin(
            &Listing::default(),
            "",
            WantedCheckpoint { entries, prefix: prefix.clone(), is_unsure: false },
        );
        download.fail(
            saved
                .restore(&*store, &|_| true, (into, &prefix), &|step| download.advance(step))
                .await,
        );
        self.collected(&download, "it was not copied")
    }
}
