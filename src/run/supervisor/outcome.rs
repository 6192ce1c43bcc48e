//! What the end of a command, or of a pod, means for the run.

use super::Supervisor;
use crate::cuda::Binary;
use crate::ledger::budget;
use crate::protocol::{End, Ending, LinkError};
use crate::util::time::show_duration;
use crate::util::{Cause, Exit, Failure};

/// Why an attempt ended without the job's success.
pub enum AttemptError {
    /// The host failed, and another pod may work.
    BadHost(Failure),
    /// The program, as found on the pod, needs another kind of pod.
    Unsuitable(Failure, Vec<Binary>),
    /// The user can fix it, perhaps on this same pod.
    UserFixable(Failure),
    /// The run cannot continue.
    Fatal(Failure),
    /// The store shows that the job had ended on the pod that seemed lost.
    AlreadyOver(End),
    /// The job is still running, and this process stops following it.
    Detached,
}

impl From<Failure> for AttemptError {
    fn from(failure: Failure) -> Self {
        Self::Fatal(failure)
    }
}

impl From<LinkError> for AttemptError {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::NoAgent => restarted(),
            other => lost(Cause::AgentFailed, other.to_string()),
        }
    }
}

fn restarted() -> AttemptError {
    lost(Cause::ContainerRestarted, "the pod's container was restarted")
}

pub fn stopped() -> Failure {
    Failure::new(
        Exit::Interrupted,
        Cause::Interrupted,
        "the run was stopped",
        "start it again when you are ready",
    )
}

pub fn lost(cause: Cause, message: impl Into<String>) -> AttemptError {
    AttemptError::BadHost(Failure::provider(
        cause,
        message,
        "run it again; with --checkpoint, a job continues by itself on a new pod",
    ))
}

impl Supervisor<'_> {
    pub fn outcome_of(self, number: u32, end: End) -> Result<(), AttemptError> {
        let run = self.handle.run();
        match (end.why, end.exit_code) {
            (Ending::Exited, Some(0))
                if run.attempt(number).collected || run.unsaved.is_empty() =>
            {
                Ok(())
            }
            (Ending::Exited, Some(0)) => {
                let is_lost = !run.attempt(number).is_open()
                    && run.job.on_pod.store.is_none()
                    && run.job.capabilities().is_rented;
                let next = if is_lost {
                    "the others went with the pod; allow more time with a higher cap, or use --store or --volume".into()
                } else {
                    format!(
                        "run `gpudeploy pull {} --into DIR` while the pod or the store has them",
                        run.id
                    )
                };
                Err(Failure::provider(
                    Cause::OutputsNotSaved,
                    "the job succeeded, and not all its outputs reached this machine",
                    next,
                )
                .into())
            }
            (Ending::Exited, code) => {
                Err(AttemptError::UserFixable(self.failure_of(number, "the job", code)))
            }
            _ => Err(self.error_of(number, end)),
        }
    }

    pub fn failure_of(self, number: u32, what: &str, exit_code: Option<i32>) -> Failure {
        let exited = format!("{what} exited with code {}", exit_code.unwrap_or(-1));
        match self.handle.diagnose(number) {
            Some(found) => Failure::new(
                Exit::Failed,
                found.cause.clone(),
                format!("{exited} ({}): {}", found.cause, found.line),
                found.fix,
            ),
            // The kernel kills with SIGKILL, and only a shell that outlives the program says so.
            None if exit_code == Some(137) => Failure::new(
                Exit::Failed,
                Cause::HostOutOfMemory,
                format!("{exited}: it was killed"),
                "that is most often for using too much system memory: load less at once, or use fewer workers",
            ),
            None => Failure::new(
                Exit::Failed,
                Cause::UserError,
                exited,
                format!("`gpudeploy logs {}` shows its output", self.handle.run().id),
            ),
        }
    }

    /// The error for a command that did not exit by itself.
    pub fn error_of(self, number: u32, end: End) -> AttemptError {
        let run = self.handle.run();
        match end.why {
            Ending::Capped => budget::capped(&run, run.attempt(number), self.handle.now()).into(),
            Ending::Idle => {
                let limit = show_duration(run.job.on_pod.idle_limit.unwrap_or_default());
                let (message, next) = match run.job.on_pod.is_dev {
                    true => (
                        format!("the dev pod was idle for {limit}"),
                        "`gpudeploy dev` starts a new one; --idle-limit sets the time",
                    ),
                    false => (
                        format!("the job did nothing for {limit}"),
                        "check that the job uses the GPU, or raise --idle-limit",
                    ),
                };
                Failure::new(Exit::Capped, Cause::Idle, message, next).into()
            }
            Ending::Restarted => restarted(),
            Ending::Stopped | Ending::Exited => {
                run.stopped_for.clone().unwrap_or_else(stopped).into()
            }
        }
    }
}
