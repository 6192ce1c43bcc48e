//! A job, written for another system to run. Pure. Secrets are named, and never written out.

pub mod docker;
pub mod kubernetes;
pub mod slurm;

use std::time::Duration;

use crate::catalog::sizing::Profile;
use crate::inspect::requirements::Kind;
use crate::protocol::Job;
use crate::util::text::{join, quote};

/// For PyTorch's data loaders and NCCL; containers get 64 MB by default.
const SHARED_MEMORY_GB_EACH: u32 = 8;

pub struct Exported<'a> {
    pub name: &'a str,
    pub job: &'a Job,
    pub secrets: &'a [String],
    pub gpu_count: u32,
    pub nodes: u32,
    pub max_time: Duration,
    /// What `export docker` builds.
    pub tag: &'a str,
    pub profile: &'a Profile,
    /// `--force` goes past the `program` stage, so the export leaves that stage out.
    pub force: bool,
}

/// A name that Docker, Kubernetes and Slurm all take.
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
    /// For `sh -c`: the stages, the training settings, the trial and then the job.
    /// All of it runs in the job's own container, so it sees the job's own GPUs.
    fn gated_command(&self) -> String {
        let job = self.job;
        let mut steps = Vec::new();
        if job.requirements.as_deref().is_some_and(|list| Kind::of(list.as_ref()) == Kind::Conda) {
            steps.push(r#". "$GPUDEPLOY_VENV/gpudeploy-activation.sh""#.to_owned());
        }
        steps.extend(job.libraries.shell_command());
        match job.install.setup_script() {
            // It builds for the GPU at hand, so it runs in the container and not while the image is built.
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

    fn doctor(&self) -> Option<String> {
        let mut words = vec!["gpudeploy doctor".to_owned()];
        if !self.force {
            words.extend(self.job.uses_python.then(|| "--packages".into()));
            let programs = self.job.programs.iter();
            let named = programs.filter(|program| program.required && program.path.contains('/'));
            words.extend(named.map(|program| quote(&program.path)));
        }
        (!self.job.force_cpu).then(|| join(words, " "))
    }

    /// Writes gpu_config.json and sets its variables, as the agent does on a pod.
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
        SHARED_MEMORY_GB_EACH * self.gpu_count
    }
}
