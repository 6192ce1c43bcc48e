//! Gives a checked pod all that its job needs: a store, the uploads, its settings and its last checkpoint.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use indicatif::HumanBytes;
use tokio::time::Instant;

use super::PodSetup;
use crate::checks::StageName;
use crate::checks::observed::Host;
use crate::ledger::Evidence;
use crate::protocol::results::Restored;
use crate::protocol::{self, Check, CheckpointPlaces, LinkError, Request};
use crate::run::edits;
use crate::run::handle::Step as StageStep;
use crate::run::supervisor::outcome::AttemptError;
use crate::size::tune;
use crate::transfer::checkpoint::SavedCheckpoint;
use crate::transfer::store::all_or_error;
use crate::transfer::{Folder, Listing, Step, TransferResult, copy_changed, files, retry_transfer};
use crate::util::time::secs;
use crate::util::{Cause, Exit, Failure, text};

impl PodSetup<'_> {
    pub async fn store(&self) -> Result<(), AttemptError> {
        if self.handle.run().job.on_pod.store.is_none() {
            return Ok(());
        }
        let step = self.handle.begin(StageName::Store);
        self.link.check::<TransferResult<()>>(Check::Store).await?.map_err(|error| {
            let next =
                "check the bucket's credentials, region and endpoint, or the volume's free space";
            Failure::new(
                Exit::BadInput,
                Cause::StoreUnusable,
                format!("the pod cannot write to the store for results: {error}"),
                next,
            )
        })?;
        step.done("the pod can write, read and delete there".into());
        Ok(())
    }

    /// `except` names the files that the pod's `setup` has changed, and that must stay as they are.
    pub async fn upload(&self, uploads: &Listing, except: &[String]) -> Result<(), AttemptError> {
        let mut uploads = uploads.clone();
        uploads.entries.retain(|entry| !except.contains(&entry.path));
        if uploads.entries.is_empty() || self.handle.attempt(self.number).has_uploads {
            return Ok(());
        }
        let step = self.handle.begin(StageName::Upload);
        let left_by = self.handle.attempt(self.number).files_left_by;
        if let Some(earlier) = left_by.and_then(|id| self.handle.ledger.get(&id).ok()) {
            let made_way =
                edits::make_way(self.handle, self.link, &earlier, &uploads.entries, except).await;
            made_way.map_err(|error| LinkError::Refused(error.to_string()))?;
        }
        let files = files(&uploads.entries).count();
        let all = format!("{}, {}", text::plural(files, "file"), HumanBytes(uploads.bytes()));
        let summary = if self.fetch_staged_uploads(except, uploads.bytes()).await? {
            format!("{all}, from the store")
        } else {
            match self.send(&uploads, &step).await? {
                sent if sent == files => all,
                sent => {
                    format!("{} uploaded, {} unchanged", text::plural(sent, "file"), files - sent)
                }
            }
        };
        self.handle.update_attempt(self.number, |attempt| attempt.has_uploads = true);
        step.done(summary);
        Ok(())
    }

    /// Returns how many files the pod did not have yet.
    async fn send(&self, uploads: &Listing, step: &StageStep<'_>) -> Result<usize, AttemptError> {
        let (started, sent_before) = (Instant::now(), self.link.sent_bytes());
        let count = step.counting(uploads.bytes());
        let sent = AtomicUsize::new(0);
        let on_step = |copied: Step| {
            count(copied);
            sent.fetch_add(
                usize::from(matches!(copied, Step::Saved(entry) if !entry.is_dir)),
                Ordering::Relaxed,
            );
        };
        let unsent =
            copy_changed(&uploads.entries, &*self.handle.uploads()?, self.link, &on_step).await;
        let sent = sent.into_inner();
        all_or_error(unsent).map_err(|error| {
            Failure::new(
                Exit::BadInput,
                Cause::UploadFailed,
                format!("could not upload {error}"),
                "do not change files while they upload, and check --disk",
            )
        })?;
        self.note_rate(self.link.sent_bytes() - sent_before, started.elapsed());
        Ok(sent)
    }

    /// Later plans estimate their idle time from it. A short upload says more of the round trip than of the rate.
    fn note_rate(&self, bytes: u64, took: Duration) {
        let run = self.handle.run();
        if !run.is_rehearsal && bytes > 2 << 20 && (took > secs(3) || bytes > 100 << 20) {
            let rate = (bytes as f64 / took.as_secs_f64()).to_string();
            let _ = self.handle.ledger.note(
                &run.endpoint.api,
                Evidence::UploadRate,
                &rate,
                self.handle.now(),
            );
        }
    }

    /// The versions are only for the record, so an agent that cannot list them does not fail the run.
    pub async fn record_packages(&self) {
        let job = &self.handle.run().job.on_pod;
        if (job.uses_python || job.installs_python())
            && let Ok(versions) = self.link.check::<BTreeMap<String, String>>(Check::Packages).await
        {
            self.handle
                .update_attempt(self.number, |attempt| attempt.packages.clone_from(&versions));
        }
    }

    pub async fn tune(&self, host: &Host, uploads: &Listing) -> Result<(), LinkError> {
        let job = &self.handle.run().job;
        if !job.wanted.has_command {
            return Ok(());
        }
        let tuned =
            tune::tune(host.hardware(), host.cpus, &job.profile, false, &self.handle.catalog);
        let paths = uploads.entries.iter().map(|entry| &entry.path);
        let uploaded = paths.filter(|path| tune::is_own_file(path)).cloned().collect();
        self.link
            .tell(Request::Tune(protocol::Tuning {
                config: tuned.config_file(),
                env: tuned.env,
                uploaded,
            }))
            .await
    }

    /// Records the outputs that exist before the job starts: among the uploads, on the volume, or on this machine.
    /// An old model must not be mistaken for one that the job saved.
    pub async fn note_stale_outputs(&self) -> Result<(), AttemptError> {
        let names = self.handle.run().job.on_pod.output_names();
        let listing = retry_transfer(|| self.link.list(&names))
            .await
            .map_err(|error| LinkError::Refused(error.to_string()))?;
        let here = self.handle.local.outputs().list(&names).await.unwrap_or_default();
        let stale: Vec<_> = listing
            .entries
            .iter()
            .chain(&here.entries)
            .map(|entry| (entry.size, entry.modified_ns))
            .take(10_000)
            .collect();
        self.handle.update_attempt(self.number, |attempt| attempt.stale_outputs.clone_from(&stale));
        Ok(())
    }

    pub async fn restore(&self) -> Result<(), AttemptError> {
        let handle = self.handle;
        let step = handle.begin(StageName::Resume);
        let restored = match handle.run().job.on_pod.store {
            Some(_) => self.link.check(Check::Restore).await?,
            None => SavedCheckpoint::restore_all(
                &*handle.local.own_store(),
                &CheckpointPlaces(self.link),
            )
            .await
            .map(Restored::Files),
        };
        let summary = match restored {
            Ok(Restored::Files(0)) => "no checkpoint had been saved, so the job starts over".into(),
            Ok(Restored::Files(files)) => {
                format!("restored the last checkpoint: {}", text::plural(files, "file"))
            }
            Ok(Restored::AlreadyOver(end)) => return Err(AttemptError::AlreadyOver(end)),
            Err(error) => {
                let message = format!("the checkpoint could not be restored: {error}");
                return Err(Failure::provider(
                    Cause::RestoreFailed,
                    message,
                    "`gpudeploy pull` downloads what was saved",
                )
                .into());
            }
        };
        handle.record_event(self.number, &format!("resume: {summary}"));
        step.done(summary);
        Ok(())
    }
}
