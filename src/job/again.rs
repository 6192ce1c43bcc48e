//! Prepares a job again with other flags, and reads none of its files. They may have changed, or be gone.

use std::path::Path;

use super::Job;
use super::command::fill;
use super::prepare::{Contents, Outline, Prepared, find_profile, merge};
use super::programs::{UploadPlan, rename_programs};
use super::settings::Settings;
use crate::catalog::Catalog;
use crate::cuda::Binary;
use crate::protocol::{self, Install};
use crate::transfer::Listing;
use crate::util::{Failure, Result};

/// A job whose files have been read and fixed.
pub struct Earlier<'a> {
    pub job: &'a Job,
    pub settings: &'a Settings,
    pub binaries: &'a [Binary],
    pub uploads: &'a Listing,
}

fn refuse_other_files(flags: &Settings) -> Result<()> {
    let given = [
        ("--upload", !flags.upload.is_empty()),
        ("--binary", !flags.binary.is_empty()),
        ("--requirements", flags.requirements.is_some()),
        ("--package", !flags.packages.is_empty()),
        ("--python", flags.python.is_some()),
    ];
    match given.into_iter().find(|(_, is_given)| *is_given) {
        Some((flag, _)) => Err(Failure::input(
            format!("{flag} would change the job's files or packages"),
            "start a new job with `gpudeploy run`",
        )),
        None => Ok(()),
    }
}

impl Earlier<'_> {
    pub fn with_flags(&self, flags: Settings, force: bool, catalog: &Catalog) -> Result<Prepared> {
        refuse_other_files(&flags)?;
        let old = self.job;
        let (has_new_image, has_new_profile) = (flags.image.is_some(), flags.profile.is_some());
        let keeps_commands =
            flags.command.is_none() && flags.trial.is_none() && flags.params.is_empty();
        let keeps_gpus =
            flags.gpu.types.is_empty() && flags.on.is_none() && flags.gpu.count.is_none();
        let into = flags.into.as_ref().map(Into::into);
        let settings = merge(flags, self.settings.clone())?;
        let outline = Outline::of(&settings, catalog)?;
        let mut contents = self.contents(&settings, &outline)?;
        // A validation or a choice changes these without changing the settings.
        if keeps_commands {
            contents.on_pod.command.clone_from(&old.on_pod.command);
            contents.on_pod.trial.clone_from(&old.on_pod.trial);
        }
        let profile = match has_new_profile {
            true => find_profile(&settings, &contents.on_pod, Path::new("."), catalog)?,
            false => old.profile.clone(),
        };
        let mut prepared =
            outline.with_contents(settings, contents, force || old.wanted.force, catalog)?;
        if !has_new_image {
            prepared.job.wanted.image.clone_from(&old.wanted.image);
        }
        if keeps_gpus {
            prepared.job.wanted.gpus.clone_from(&old.wanted.gpus);
        }
        let identity = old.identity.varied(old, &prepared.job);
        let Job { software, file, folder, upload_manifest, commit, .. } = old.clone();
        Ok(Prepared {
            job: Job {
                software,
                file,
                folder,
                identity,
                upload_manifest,
                commit,
                profile,
                ..prepared.job
            },
            into,
            ..prepared
        })
    }

    fn contents(&self, settings: &Settings, outline: &Outline) -> Result<Contents> {
        let (old, new) = (self.job.clone(), outline.on_pod.clone());
        let command = |template: &String| {
            rename_programs(&fill(template.trim(), &outline.params, true), &old.moved_programs)
        };
        let mut inputs = new.inputs.clone();
        for input in &mut inputs {
            let same = old
                .on_pod
                .inputs
                .iter()
                .find(|other| (&other.path, &other.url) == (&input.path, &input.url));
            match same.filter(|same| same.has_secret || !input.has_secret) {
                // Its query string may select another file.
                Some(_) if input.has_secret && old.params != outline.params => {}
                Some(same) => input.clone_from(same),
                None => {}
            }
        }
        let on_pod = protocol::Job {
            command: settings.command.as_ref().map(command).transpose()?,
            trial: settings.trial.as_ref().map(command).transpose()?,
            install: Install {
                apt: new.install.apt.clone(),
                setup: new.install.setup.clone(),
                ..old.on_pod.install
            },
            programs: old.on_pod.programs,
            libraries: old.on_pod.libraries,
            requirements: old.on_pod.requirements,
            uses_python: old.on_pod.uses_python,
            inputs,
            ..new
        };
        let upload_plan = UploadPlan {
            uploads: old.uploads,
            inspect: old.inspect,
            packages: old.packages,
            tools: old.wanted.tools,
            moved: old.moved_programs,
            binaries: self.binaries.to_vec(),
            ..UploadPlan::default()
        };
        Ok(Contents {
            upload_plan,
            uploads: self.uploads.clone(),
            environment: Default::default(),
            on_pod,
        })
    }
}
