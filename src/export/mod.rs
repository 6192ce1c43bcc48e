//! Writes a job as files that another system can run. It does no I/O. Secrets appear by name, and never by value.

pub mod docker;
pub mod kubernetes;
pub mod slurm;

use std::time::Duration;

use crate::catalog::sizing::Profile;
use crate::checks::gate::Level;
use crate::inspect::requirements::Kind;
use crate::protocol::Job;
use crate::util::text::{join, quote};

/// Shared memory for each GPU. PyTorch's data loaders and NCCL need it, and containers get only 64 MB by default.
const SHARED_MEMORY_GB_PER_GPU: u32 = 8;

/// A job to export, with the facts that every format needs.
pub struct Exported<'a> {
    pub name: &'a str,
    pub job: &'a Job,
    pub secrets: &'a [String],
    pub gpu_count: u32,
    pub nodes: u32,
    pub max_time: Duration,
    /// The name of the image that `export docker` builds.
    pub tag: &'a str,
    pub profile: &'a Profile,
    /// True with `--force`, which ignores the `program` stage. The export then leaves that stage out.
    pub force: bool,
}

/// Turns a name into one that Docker, Kubernetes and Slurm all accept.
pub fn plain_name(name: &str) -> String {
    let name = name.to_lowercase();
    let words =
        join(name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()), "-");
    let words = if words.starts_with(|c: char| c.is_ascii_lowercase()) {
        words
    } else {
        format!("job-{words}")
    };
    words[..words.len().min(40)].trim_end_matches('-').into()
}

impl Exported<'_> {
    /// The text for `sh -c` that runs the stages, applies the training settings, and runs the trial and then the job.
    /// All of it runs in the job's own container, so it sees the job's own GPUs.
    fn command_with_checks(&self) -> String {
        let job = self.job;
        let mut steps = Vec::new();
        if job.requirements.as_deref().is_some_and(|list| Kind::of(list.as_ref()) == Kind::Conda) {
            steps.push(r#". "$GPUDEPLOY_VENV/gpudeploy-activation.sh""#.to_owned());
        }
        steps.extend(job.libraries.shell_command());
        match job.install.setup_script() {
            // It builds for the GPU that it finds, so it runs in the container and not while the image is built.
            Some(setup) => {
                steps.extend([self.apply_settings(), format!("sh -c {}", quote(&setup))]);
                steps.extend(self.doctor());
            }
            None => steps.extend(self.doctor().into_iter().chain([self.apply_settings()])),
        }
        steps.extend(job.trial.as_ref().map(|trial| format!("sh -c {}", quote(trial))));
        steps.push(format!("exec sh -c {}", quote(job.command.as_deref().unwrap_or("true"))));
        join(steps, " && ")
    }

    /// The command that checks the GPU and the programs. `None` for a job with no GPU.
    fn doctor(&self) -> Option<String> {
        let mut words = vec!["gpudeploy doctor".to_owned()];
        words.extend((self.job.gate.level == Level::Deep).then(|| "--health deep".into()));
        if !self.force {
            words.extend(self.job.uses_python.then(|| "--packages".into()));
            let programs = self.job.programs.iter();
            let named = programs.filter(|program| program.required && program.path.contains('/'));
            words.extend(named.map(|program| quote(&program.path)));
        }
        (!self.job.force_cpu).then(|| join(words, " "))
    }

    /// The command that writes gpu_config.json and sets its variables, as the agent does on a pod.
    fn apply_settings(&self) -> String {
        let mut command = "gpudeploy internal job-settings".to_owned();
        if self.job.force_cpu {
            command += " --force-cpu";
        }
        if self.job.install.setup.is_some() {
            command += " --for-setup";
        }
        let profile = serde_json::json!(self.profile);
        if profile != serde_json::json!(Profile::default()) {
            command += &format!(" --profile {}", quote(&profile.to_string()));
        }
        format!(r#"settings=$({command}) && eval "$settings""#)
    }

    fn shared_memory_gb(&self) -> u32 {
        SHARED_MEMORY_GB_PER_GPU * self.gpu_count
    }
}
