//! Runs a script on this machine, or on another through the user's own `ssh`.

use std::process::Stdio;

use base64::Engine;
use tokio::io::AsyncWriteExt;

use crate::provider::{ErrorKind, ProviderError, Site};
use crate::util::time::secs;
use crate::util::{Cause, Failure, debug_log, os, text};

/// These make `ssh` never prompt, notice a dead connection, and ignore settings meant for interactive logins.
const SSH_OPTIONS: [&str; 6] = [
    "-T",
    "-oBatchMode=yes",
    "-oServerAliveInterval=15",
    "-oConnectTimeout=20",
    "-oClearAllForwardings=yes",
    "-oRemoteCommand=none",
];
const SSH_FAILED: i32 = 255;

/// The error for a command that ran and failed.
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
    /// Starts the script in a new Unix session, so that Ctrl-C does not break the connection that must still download
    /// the results.
    pub fn spawn(&self, script: &str) -> std::io::Result<tokio::process::Child> {
        let mut command =
            std::process::Command::new(if matches!(self, Self::Here) { "/bin/sh" } else { "ssh" });
        match self {
            Self::Here => command.args(["-c", script]),
            // The remote login shell is unknown, and every shell passes base64 on unchanged.
            Self::Ssh(address) => {
                let encoded = base64::engine::general_purpose::STANDARD.encode(script);
                command.args(SSH_OPTIONS).args([
                    "--",
                    address,
                    &format!(r#"exec sh -c 'eval "$(echo {encoded} | base64 -d)"'"#),
                ])
            }
        };
        // If we run inside a Slurm job, its variables would be mistaken for the new job's.
        let is_from_outer_job = |name: &std::ffi::OsString| {
            name.to_str().is_some_and(|name| {
                name.starts_with("SLURM_")
                    && !name.starts_with("SLURM_CONF")
                    && !["SLURM_JWT", "SLURM_CLUSTERS"].contains(&name)
            })
        };
        for name in std::env::vars_os().map(|(name, _)| name).filter(is_from_outer_job) {
            command.env_remove(name);
        }
        for variable in Site::key_variables() {
            command.env_remove(variable);
        }
        os::in_new_session(
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()),
        );
        tokio::process::Command::from(command).kill_on_drop(true).spawn()
    }

    /// Runs the script and returns its stdout, which may start with the output of a login script.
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
        let error_output = || text::excerpt(&String::from_utf8_lossy(&output.stderr));
        match output.status.code() {
            Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            Some(SSH_FAILED) | None => Err(interrupted(error_output())),
            // Slurm may have carried out a command that it did not answer in time.
            Some(_) if error_output().contains("timed out") => Err(interrupted(error_output())),
            Some(_) => Err(rejected(error_output())),
        }
    }
}
