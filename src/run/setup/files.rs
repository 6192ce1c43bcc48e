//! Puts on a proven pod all that its job needs: a store, the uploads, its settings and its last checkpoint.

use indicatif::HumanBytes;

use super::Staging;
use crate::checks::observed::Host;
use crate::protocol::results::Restored;
use crate::protocol::{self, Check, CheckpointPlaces, LinkError, Request};
use crate::run::supervisor::outcome::Setback;
use crate::size::tune;
use crate::transfer::store::{all_or_error, restore_checkpoint};
use crate::transfer::{Folder, Listing, Moved, copy_changed, persist};
use crate::util::{Exit, Failure, text};

impl Staging<'_> {
    pub async fn store(&self) -> Result<(), Setback> {
        if self.session.run().job.on_pod.store.is_none() {
            return Ok(());
        }
        let step = self.session.begin("store");
        self.link.check::<Moved<()>>(Check::Store).await?.map_err(|error| {
            let next =
                "check the bucket's credentials, region and endpoint, or the volume's free space";
            Failure::new(
                Exit::BadInput,
                "store-unusable",
                format!("the pod cannot write to the store for results: {error}"),
                next,
            )
        })?;
        step.done("the pod can write, read and delete there".into());
        Ok(())
    }

    pub async fn upload(&self, uploads: &Listing) -> Result<(), Setback> {
        if uploads.entries.is_empty() {
            return Ok(());
        }
        let step = self.session.begin("upload");
        let (sent, unsent) = copy_changed(
            &uploads.entries,
            &*self.session.local.uploads(),
            self.link,
            &step.counting(uploads.bytes()),
        )
        .await;
        all_or_error(unsent).map_err(|error| {
            Failure::new(
                Exit::BadInput,
                "upload-failed",
                format!("could not upload {error}"),
                "leave files alone while they upload, and check --disk",
            )
        })?;
        let files = uploads.entries.iter().filter(|entry| !entry.is_dir).count();
        step.done(match files - sent {
            0 => format!("{}, {}", text::plural(files, "file"), HumanBytes(uploads.bytes())),
            same => format!("{} sent, {same} unchanged", text::plural(sent, "file")),
        });
        Ok(())
    }

    pub async fn tune(&self, host: &Host, uploads: &Listing) -> Result<(), LinkError> {
        let job = &self.session.run().job;
        if !job.wanted.has_command {
            return Ok(());
        }
        let tuned =
            tune::tune(host.hardware(), host.cpus, &job.profile, false, &self.session.catalog);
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

    /// An old model among the uploads, on the volume, or where the outputs land, must not pass for one that the job saved.
    pub async fn note_stale_outputs(&self) -> Result<(), Setback> {
        let names = self.session.run().job.on_pod.output_names();
        let listing = persist(|| self.link.list(&names))
            .await
            .map_err(|error| LinkError::Refused(error.to_string()))?;
        let here = self.session.local.outputs().list(&names).await.unwrap_or_default();
        let stale: Vec<_> = listing
            .entries
            .iter()
            .chain(&here.entries)
            .map(|entry| (entry.size, entry.modified_ns))
            .take(10_000)
            .collect();
        self.session
            .update_attempt(self.number, |attempt| attempt.stale_outputs.clone_from(&stale));
        Ok(())
    }

    pub async fn restore(&self) -> Result<(), Setback> {
        let session = self.session;
        let step = session.begin("resume");
        let restored = match session.run().job.on_pod.store {
            Some(_) => self.link.check(Check::Restore).await?,
            None => restore_checkpoint(&*session.local.checkpoints(), &CheckpointPlaces(self.link))
                .await
                .map(Restored::Files),
        };
        match restored {
            Ok(Restored::Files(0)) => {
                step.done("no checkpoint had been saved, so the job starts over".into())
            }
            Ok(Restored::Files(files)) => {
                step.done(format!("the last checkpoint is back: {}", text::plural(files, "file")))
            }
            Ok(Restored::AlreadyOver(end)) => return Err(Setback::AlreadyOver(end)),
            Err(error) => {
                let message = format!("the checkpoint could not be restored: {error}");
                return Err(Failure::provider(
                    "restore-failed",
                    message,
                    "`gpudeploy pull` fetches what was saved",
                )
                .into());
            }
        }
        Ok(())
    }
}
