//! Runs a script on this machine, or on another through the user's own `ssh`.

use std::process::Stdio;

use base64::Engine;
use tokio::io::AsyncWriteExt;

use crate::provider::{ErrorKind, ProviderError, Site};
use crate::util::time::secs;
use crate::util::{Cause, Failure, debug_log, os, text};

/// No prompt can be answered, a dead line is noticed, and nothing of an interactive login gets in the way.
const SSH_OPTIONS: [&str; 6] = [
    "-T",
    "-oBatchMode=yes",
    "-oServerAliveInterval=15",
    "-oConnectTimeout=20",
    "-oClearAllForwardings=yes",
    "-oRemoteCommand=none",
];
const SSH_FAILED: i32 = 255;

/// The error for a command that ran and refused.
pub fn rejected(message: String) -> ProviderError {
    let next = "fix the error above, then try again; over ssh, the login must need no prompt";
    ProviderError {
        kind: ErrorKind::Rejected,
        failure: Failure::provider(Cause::ProviderFailed, message, next),
    }
}

/// The error for a command whose connection broke, and which may or may not have taken effect.
pub fn interrupted(message: String) -> ProviderError {
    ProviderError { kind: ErrorKind::OutcomeUnknown, ..rejected(message) }
}

/// The place where a script runs: this machine, or an `ssh://` address.
#[derive(Clone)]
pub enum Shell {
    Here,
    Ssh(String),
}

impl Shell {
    /// In a session of its own, so that Ctrl-C does not cut the line over which results are then saved.
    pub fn spawn(&self, script: &str) -> std::io::Result<tokio::process::Child> {
        let mut command =
            std::process::Command::new(if matches!(self, Self::Here) { "/bin/sh" } else { "ssh" });
        match self {
            Self::Here => command.args(["-c", script]),
            // The remote login shell may be any, and every one of them passes this on unchanged.
            Self::Ssh(address) => {
                let packed = base64::engine::general_purpose::STANDARD.encode(script);
                command.args(SSH_OPTIONS).args([
                    "--",
                    address,
                    &format!(r#"exec sh -c 'eval "$(echo {packed} | base64 -d)"'"#),
                ])
            }
        };
        // Those of a job that we run inside would be taken for the new job's.
        let is_outer_jobs = |name: &std::ffi::OsString| {
            name.to_str().is_some_and(|name| {
                name.starts_with("SLURM_")
                    && !name.starts_with("SLURM_CONF")
                    && !["SLURM_JWT", "SLURM_CLUSTERS"].contains(&name)
            })
        };
        std::env::vars_os()
            .map(|(name, _)| name)
            .filter(is_outer_jobs)
            .for_each(|name| _ = command.env_remove(name));
        for variable in Site::key_variables() {
            command.env_remove(variable);
        }
        os::in_new_session(
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()),
        );
        tokio::process::Command::from(command).kill_on_drop(true).spawn()
    }

    /// Returns what it printed, after whatever a login script did.
    pub async fn run(&self, script: &str, input: &[u8]) -> Result<String, ProviderError> {
        let started = tokio::time::Instant::now();
        let result = self.run_unlogged(script, input).await;
        let program = if matches!(self, Self::Here) { "sh" } else { "ssh" };
        let last_line = script.trim().lines().last().unwrap_or_default();
        // Masked before it is cut, since half of a secret would not be masked.
        let command = text::excerpt(&debug_log::masked(last_line));
        let status = result.as_ref().map_or_else(ToString::to_string, |_| "ok".into());
        tracing::debug!(ms = started.elapsed().as_millis(), "{program} `{command}`: {status}");
        result
    }

    async fn run_unlogged(&self, script: &str, input: &[u8]) -> Result<String, ProviderError> {
        let mut child = self
            .spawn(script)
            .map_err(|error| rejected(format!("could not start ssh or sh: {error}")))?;
        let stdin = child.stdin.take();
        let feed = async move { stdin?.write_all(input).await.ok() };
        let limit = secs(if input.is_empty() { 60 } else { 600 });
        let finished =
            tokio::time::timeout(limit, async { tokio::join!(child.wait_with_output(), feed).0 })
                .await;
        let output = finished
            .ok()
            .and_then(Result::ok)
            .ok_or_else(|| interrupted("the machine did not answer in time".into()))?;
        let complaint = || text::excerpt(&String::from_utf8_lossy(&output.stderr));
        match output.status.code() {
            Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            Some(SSH_FAILED) | None => Err(interrupted(complaint())),
            // Slurm may have done what it did not answer to.
            Some(_) if complaint().contains("timed out") => Err(interrupted(complaint())),
            Some(_) => Err(rejected(complaint())),
        }
    }
}
