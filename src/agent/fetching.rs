//! Runs the fetches that the client asks for, beside the agent's other work.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::life::Agent;
use super::machine::FetchResult;
use crate::protocol::{Fetch, FetchProgress};
use crate::transfer::Step;
use crate::util::lock;
use crate::util::time::secs;

/// A fetch that has been started. Dropping it stops the fetch.
pub struct Fetching {
    what: Fetch,
    /// The bytes that are on the pod, and those of them that it already had.
    bytes: Arc<[AtomicU64; 2]>,
    result: watch::Receiver<Option<FetchResult>>,
    task: JoinHandle<()>,
}

impl Drop for Fetching {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Agent {
    pub(super) async fn fetch(&self, what: Fetch, waits: bool) -> FetchProgress {
        let (bytes, mut result) = {
            let mut memory = lock(&self.memory);
            let index = memory
                .fetches
                .iter()
                .position(|fetching| fetching.what == what)
                .unwrap_or(memory.fetches.len());
            if index == memory.fetches.len() {
                let (job, secrets) =
                    (memory.state.spec.clone(), memory.secrets.clone().unwrap_or_default());
                let (sender, result) = watch::channel(None);
                let bytes: Arc<[AtomicU64; 2]> = Arc::default();
                let (machine, order, counted) = (self.machine.clone(), what.clone(), bytes.clone());
                let task = tokio::spawn(async move {
                    let count = |step: Step| match step {
                        Step::Bytes(len) => _ = counted[0].fetch_add(len, Ordering::Relaxed),
                        Step::Held(entry) => counted
                            .iter()
                            .for_each(|sum| _ = sum.fetch_add(entry.size, Ordering::Relaxed)),
                        Step::Saved(_) | Step::Retrying(_) => {}
                    };
                    sender.send_replace(Some(machine.fetch(&order, &job, &secrets, &count).await));
                });
                memory.fetches.push(Fetching { what, bytes, result, task });
            }
            (memory.fetches[index].bytes.clone(), memory.fetches[index].result.clone())
        };
        let ended = timeout(secs(waits.into()), result.wait_for(Option::is_some)).await;
        let result = ended.ok().and_then(|ended| {
            ended.map_or(Some(Err("the fetch crashed".into())), |result| result.clone())
        });
        let [done, held] = bytes.each_ref().map(|sum| sum.load(Ordering::Relaxed));
        FetchProgress { done, held, result }
    }
}
