//! The traits through which the agent uses its pod, so that tests can run its logic on a virtual clock.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use serde_json::Value;

use super::state::State;
use crate::catalog::Traffic;
use crate::monitor::Reading;
use crate::protocol::log::Log;
use crate::protocol::{Check, Fetch, Job, Secrets, SetupRecord, TerminateMethod, Tuning};
use crate::transfer::store::Store;
use crate::transfer::{Folder, OnStep, TransferResult};

/// The warnings of a fetch that worked, or why it failed.
pub type FetchResult = Result<Vec<String>, String>;

/// The disk, processes and GPUs of a pod.
#[async_trait]
pub trait Machine: Send + Sync {
    fn is_simulated(&self) -> bool;
    /// Loads the state that was saved before a restart.
    fn recall(&self) -> Option<State>;
    /// Saves the state, and returns once it would survive a restart.
    fn remember(&self, state: &State) -> io::Result<()>;
    /// Saves only the deadline, for the bootstrap's timer. This works on a full disk.
    fn remember_deadline(&self, state: &State) -> io::Result<()> {
        self.remember(state)
    }
    /// The time that a file would get if it were written now.
    fn file_time_ns(&self) -> i64;
    fn log(&self, run: &str) -> Arc<Log>;
    /// Holds the output of a command beside the job. It has no size limit, since it may be a file that the user wants whole.
    fn exec_output(&self, id: &str) -> Arc<Log> {
        self.log(id)
    }
    /// The job's folder.
    fn files(&self, job: &Job) -> Arc<dyn Folder>;
    /// The paths to which a checkpoint is restored, which may be outside the job's folder.
    fn checkpoint_places(&self, job: &Job) -> Arc<dyn Folder> {
        self.files(job)
    }
    /// Removes everything from the job's folder except `kept` and the files that the setup created.
    fn prune(&self, kept: &[String]) -> io::Result<()>;
    /// Updates or reads the record of the setup's files. Only `Recall` returns a value.
    fn record_setup(&self, _step: SetupRecord) -> Option<Vec<String>> {
        None
    }
    fn store(&self, job: &Job, secrets: &Secrets) -> TransferResult<Arc<dyn Store>>;
    async fn fetch(
        &self,
        _what: &Fetch,
        _job: &Job,
        _secrets: &Secrets,
        _on_step: OnStep<'_>,
    ) -> FetchResult {
        Err("this pod has no network of its own".into())
    }
    /// Runs a check that looks at the machine, and returns what it observed.
    async fn observe(&self, check: Check, job: &Job) -> Value;
    /// A reading of each of the job's GPUs every second, for as long as they can be read.
    fn samples(&self, job: &Job) -> BoxStream<'static, Vec<Reading>>;
    fn tune(&self, job: &Job, tuning: Tuning) -> io::Result<()>;
    /// A command in the job's folder, with its environment.
    fn command(
        &self,
        _argv: &[String],
        _job: &Job,
        _secrets: &Secrets,
    ) -> io::Result<tokio::process::Command> {
        Err(io::ErrorKind::Unsupported.into())
    }
    /// The container's traffic so far. `None` where it is not billed.
    fn traffic(&self) -> Option<Traffic>;
    /// The CPU time that the run's processes have used since the last call.
    fn cpu_time(&self, job: &Job) -> Duration;
    /// Sends SIGTERM to the programs that a dev pod's user has started, and waits for them for at most `grace`.
    async fn stop_programs(&self, _job: &Job, _grace: Duration) {}
    fn start(
        &self,
        argv: &[String],
        job: &Job,
        secrets: &Secrets,
        log: Arc<Log>,
        reach: Reach,
    ) -> io::Result<Box<dyn Process>>;
}

/// Which of the processes that a command starts belong to it, and end with it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    /// Only its process group, so that `setup` and `exec` can leave a daemon running.
    Group,
    /// All its descendants.
    Descendants,
}

/// A signal for a command: SIGTERM or SIGKILL.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Signal {
    /// A process group whose parent handles SIGTERM is left to that parent, so that it does not get the signal twice.
    Terminate,
    /// For the groups that were left to their parents.
    TerminateRest,
    Kill,
}

/// A command and everything that it started.
#[async_trait]
pub trait Process: Send + Sync {
    /// The command's own exit code. Its children may outlive it.
    async fn exited(&self) -> i32;
    /// Returns once no process is left and all their output is in the log.
    async fn emptied(&self);
    fn signal(&self, signal: Signal);
}

/// The agent's way to terminate its own pod.
#[async_trait]
pub trait SelfTerminator: Send + Sync {
    /// Whether the pod's own key can read the pod. That tests the key and the network, but not the right to terminate.
    async fn can_see_pod(&self) -> bool;
    /// Tries each way to terminate the pod, and returns whether one was accepted.
    async fn terminate_pod(&self) -> bool;
    async fn terminate_pod_by(&self, _method: TerminateMethod) -> Result<(), String> {
        Err("this pod is not a rented one".into())
    }
}
