//! Gives up on a copy that makes no progress. By itself, a copy retries for ever.

use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;

use super::{OnStep, Step, TransferError, TransferResult};
use crate::util::time::show_duration;

/// A time limit that starts again with each step of a copy.
pub struct Watchdog {
    progress: Notify,
    limit: Duration,
}

impl Watchdog {
    pub fn new(limit: Duration) -> Self {
        Self { progress: Notify::new(), limit }
    }

    /// The callback to give to the copy. It also calls `on_step`.
    pub fn fed_by<'a>(&'a self, on_step: OnStep<'a>) -> impl Fn(Step) + Sync + 'a {
        move |step| {
            self.progress.notify_one();
            on_step(step);
        }
    }

    pub async fn guard<T>(
        &self,
        work: impl Future<Output = TransferResult<T>>,
    ) -> TransferResult<T> {
        let stall = async { while timeout(self.limit, self.progress.notified()).await.is_ok() {} };
        tokio::select! {
            done = work => done,
            () = stall => Err(TransferError::Failed(format!("nothing arrived for {}", show_duration(self.limit)))),
        }
    }
}
