//! Gives a checked pod all that its job needs: a store, the uploads, its settings and its last checkpoint.

use std::sync::atomic::{AtomicUsize, Ordering};

use indicatif::HumanBytes;

use super::PodSetup;
use crate::checks::StageName;
use crate::checks::observed::Host;
use crate::protocol::results::Restored;
use crate::protocol::{self, Check, CheckpointPlaces, LinkError, Request};
use crate::run::supervisor::outcome::AttemptError;
use crate::size::tune;
use crate::transfer::checkpoint::SavedCheckpoint;
use crate::transfer::store::all_or_error;
use crate::transfer::{Folder, Listing, Step, TransferResult, copy_changed, retry_transfer};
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

    pub async fn upload(&self, uploads: &Listing) -> Result<(), AttemptError> {
        if uploads.entries.is_empty() || self.handle.attempt(self.number).has_uploads {
            return Ok(());
        }
        let step = self.handle.begin(StageName::Upload);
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
            copy_changed(&uploads.entries, &*self.handle.local.uploads(), self.link, &on_step)
                .await;
        let sent = sent.into_inner();
        all_or_error(unsent).map_err(|error| {
            Failure::new(
                Exit::BadInput,
                Cause::UploadFailed,
                format!("could not upload {error}"),
                "do not change files while they upload, and check --disk",
            )
        })?;
        self.handle.update_attempt(self.number, |attempt| attempt.has_uploads = true);
        let files = uploads.entries.iter().filter(|entry| !entry.is_dir).count();
        step.done(match files - sent {
            0 => format!("{}, {}", text::plural(files, "file"), HumanBytes(uploads.bytes())),
            same => format!("{} uploaded, {same} unchanged", text::plural(sent, "file")),
        });
        Ok(())
    }

    pub async fn tune(&self, host: &Host, uploads: &Listing) -> Result<(), LinkError> {
        let job = &self.handle.run().job;
        if !job.wanted.has_command {
            return Ok(());
        }
        let tuned =
            tune::tune(host.hardware(), host.cpus, &job.profile, false, &self.handle.catalog);
        let is_ours =
            |path: &&String| [tune::CONFIG_FILE, tune::SCRIPT_FILE].contains(&path.as_str());
        let uploaded =
            uploads.entries.iter().map(|entry| &entry.path).filter(is_ours).cloned().collect();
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
