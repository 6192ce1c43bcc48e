//! All that the agent asks of the world, so that its logic also runs on a virtual clock.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use serde_json::Value;

use super::state::State;
use crate::monitor::Reading;
use crate::protocol::log::Log;
use crate::protocol::{Check, Job, Secrets, SetupRecord, TerminateMethod, Tuning};
use crate::transfer::store::Store;
use crate::transfer::{Folder, TransferResult};

#[async_trait]
pub trait Machine: Send + Sync {
    fn is_simulated(&self) -> bool;
    fn recall(&self) -> Option<State>;
    /// Returns once the state would survive a restart.
    fn remember(&self, state: &State) -> io::Result<()>;
    fn log(&self, run: &str) -> Arc<Log>;
    /// The job's folder.
    fn files(&self, job: &Job) -> Arc<dyn Folder>;
    /// Where a checkpoint is written back, which may be outside that folder.
    fn checkpoint_places(&self, job: &Job) -> Arc<dyn Folder> {
        self.files(job)
    }
    fn prune(&self, kept: &[String]) -> io::Result<()>;
    /// Only `Recall` has an answer.
    fn record_setup(&self, _step: SetupRecord) -> Option<Vec<String>> {
        None
    }
    fn store(&self, job: &Job, secrets: &Secrets) -> TransferResult<Arc<dyn Store>>;
    /// Runs the host, smoke or program check, and gives what it observed.
    async fn observe(&self, check: Check, job: &Job) -> Value;
    /// A reading of each of the job's GPUs every second, for as long as they can be read.
    fn samples(&self, job: &Job) -> BoxStream<'static, Vec<Reading>>;
    fn tune(&self, job: &Job, tuning: Tuning) -> io::Result<()>;
    fn start(
        &self,
        argv: &[String],
        job: &Job,
        secrets: &Secrets,
        log: Arc<Log>,
    ) -> io::Result<Box<dyn Process>>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Signal {
    Terminate,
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

/// The provider, as the pod's own key reaches it.
#[async_trait]
pub trait SelfTerminator: Send + Sync {
    /// Proves the key and the network, not the right to delete.
    async fn can_see_pod(&self) -> bool;
    /// Whether some way of ending the pod was accepted.
    async fn terminate_pod(&self) -> bool;
    async fn terminate_pod_by(&self, _way: TerminateMethod) -> Result<(), String> {
        Err("this pod is not a rented one".into())
    }
}
