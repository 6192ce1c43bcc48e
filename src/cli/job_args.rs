//! The arguments that describe a job, which `run`, `plan`, `sweep`, `validate` and `export` share.

use std::path::{Path, PathBuf};

use super::Context;
use super::default_command::unknown_command;
use crate::job::job_file::JOB_FILE;
use crate::job::settings::Settings;
use crate::run::JobRequest;
use crate::util::{OrFail, Result};

/// A job file, and the flags that override it.
#[derive(clap::Args)]
pub struct JobArgs {
    /// The job file, or a folder that has one [default: gpudeploy.toml, if it exists]
    pub job_file: Option<PathBuf>,
    /// The program to run and its arguments, as an alternative to --command
    #[arg(last = true, value_name = "PROGRAM ARGS", conflicts_with = "command")]
    program: Vec<String>,
    #[command(flatten)]
    pub settings: Settings,
    /// Continue even if the program is judged unable to run. A failed host or smoke stage still stops the run
    #[arg(long)]
    force: bool,
    /// Download the image's layers and the requirements' wheels, and check the GPU code in them
    #[arg(long)]
    deep: bool,
    #[arg(long, hide = true)]
    allow_cuda13: bool,
}

/// Finds the job file: the named file, the one in the named folder, or the one in the current folder.
pub fn find_job_file(named: Option<&Path>) -> Result<Option<PathBuf>> {
    if let Some(failure) = named.and_then(unknown_command) {
        return Err(failure);
    }
    let named = named.map(|path| if path.is_dir() { path.join(JOB_FILE) } else { path.into() });
    Ok(named.or_else(|| Path::new(JOB_FILE).exists().then(|| JOB_FILE.into())))
}

impl JobArgs {
    pub fn request(&self, context: &Context) -> Result<JobRequest> {
        if self.allow_cuda13 {
            context.note(
                "--allow-cuda13 is no longer needed; the driver is worked out from the program",
            );
        }
        let mut settings = self.settings.clone();
        if !self.program.is_empty() {
            let command = shlex::try_join(self.program.iter().map(String::as_str));
            settings.command =
                Some(command.or_fail("the program's arguments", "remove the NUL byte")?);
        }
        let job_file = find_job_file(self.job_file.as_deref())?;
        Ok(JobRequest { settings, job_file, force: self.force, deep: self.deep })
    }
}
