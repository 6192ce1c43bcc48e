//! Turns what the user asked for into a prepared job.

use std::path::PathBuf;

use super::{Client, inputs, preflight, uploads};
use crate::job::identity::Identity;
use crate::job::job_file::JOB_FILE;
use crate::job::prepare::{Prepared, prepare};
use crate::job::settings::Settings;
use crate::protocol::Install;
use crate::transfer::inputs::Input;
use crate::util::Result;

/// A job as the user described it, before any file has been read.
pub struct JobRequest {
    /// The flags, which override the job file.
    pub settings: Settings,
    pub job_file: Option<PathBuf>,
    /// Continue even if the program seems not to suit the GPU.
    pub force: bool,
    /// Download the image's layers and the wheels, and judge their real code.
    pub deep: bool,
}

impl Client {
    pub fn warn_of_strangers(&self, prepared: &Prepared) {
        let warning =
            preflight::warning_of_strangers(&prepared.job, prepared.registry_auth.is_some());
        warning.iter().for_each(|warning| self.warn(warning));
    }
}

impl JobRequest {
    pub async fn prepare(&self, client: &Client, offline: bool) -> Result<Prepared> {
        let mut prepared = self.read(client, self.settings.clone())?;
        let on_pod = &prepared.job.on_pod;
        if on_pod.command.is_none()
            && on_pod.trial.is_none()
            && prepared.binaries.is_empty()
            && on_pod.requirements.is_none()
            && on_pod.install == Install::default()
        {
            let above = std::env::current_dir()
                .ok()
                .filter(|_| prepared.job.file.is_none())
                .and_then(|here| {
                    here.ancestors().map(|folder| folder.join(JOB_FILE)).find(|file| file.exists())
                });
            let hint = above
                .map(|file| format!("; to run {}, name it", file.display()))
                .unwrap_or_default();
            client.say(&format!("note: there is no command, so a run only checks a pod{hint}"));
        }
        prepared.warnings.iter().for_each(|warning| client.warn(warning));
        if !offline {
            inputs::check(client, &mut prepared).await?;
        }
        client.warn_of_strangers(&prepared);
        client
            .survey(self.deep, offline, async |survey| survey.complete(&mut prepared).await)
            .await?;
        Ok(prepared)
    }

    /// The job with other flags, and with the image and packages that were found for `base`.
    /// Its uploads are fixed as they are now.
    pub async fn variant(
        &self,
        client: &Client,
        base: &Prepared,
        change: impl FnOnce(&mut Settings),
    ) -> Result<Prepared> {
        let mut settings = self.settings.clone();
        change(&mut settings);
        let mut prepared = self.read(client, settings)?;
        prepared.job.wanted.image.clone_from(&base.job.wanted.image);
        prepared.job.software.clone_from(&base.job.software);
        prepared.job.wanted.tools.clone_from(&base.job.wanted.tools);
        let setup = prepared.job.on_pod.install.setup.take();
        prepared.job.on_pod.install = Install { setup, ..base.job.on_pod.install.clone() };
        prepared.binaries.extend(base.job.software.clone());
        for input in &mut prepared.job.on_pod.inputs {
            let is_same = |other: &&Input| {
                (&other.path, &other.url, false) == (&input.path, &input.url, input.has_secret)
            };
            if let Some(checked) = base.job.on_pod.inputs.iter().find(is_same) {
                input.clone_from(checked);
            }
        }
        inputs::check(client, &mut prepared).await?;
        prepared.size_disk(&client.catalog)?;
        if prepared.job.target != base.job.target {
            client.warn_of_strangers(&prepared);
        }
        prepared.job.identity = Identity::of(&prepared.job)?;
        let keys = prepared.job.target.guarded_keys();
        uploads::freeze(client, &mut prepared.job, &keys)?;
        Ok(prepared)
    }

    fn read(&self, client: &Client, settings: Settings) -> Result<Prepared> {
        let mut prepared =
            prepare(settings, self.job_file.as_deref(), self.force, &client.catalog)?;
        prepared.binaries.extend(client.inspect(&prepared.job.packages)?);
        Ok(prepared)
    }
}
