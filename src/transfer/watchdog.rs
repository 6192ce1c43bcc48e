//! Gives up on a copy that makes no progress. By itself, a copy retries for ever.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;

use super::{OnStep, Step, TransferError, TransferResult};
use crate::util::lock;
use crate::util::time::show_duration;

/// A time limit that starts again whenever a copy makes progress.
pub struct Watchdog {
    progress: Notify,
    limit: Duration,
    /// Why a call has failed since the last progress.
    trouble: Mutex<Option<String>>,
}

impl Watchdog {
    pub fn new(limit: Duration) -> Self {
        Self { progress: Notify::new(), limit, trouble: Mutex::default() }
    }

    /// The callback to give to the copy. It also calls `on_step`.
    pub fn fed_by<'a>(&'a self, on_step: OnStep<'a>) -> impl Fn(Step) + Sync + 'a {
        move |step| {
            if let Step::Retrying(why) = step {
                *lock(&self.trouble) = Some(why.into());
            } else {
                *lock(&self.trouble) = None;
                self.progress.notify_one();
            }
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
            () = stall => Err(self.stalled()),
        }
    }

    fn stalled(&self) -> TransferError {
        let why = lock(&self.trouble).take().map(|why| format!(" ({why})")).unwrap_or_default();
        TransferError::Failed(format!("nothing arrived for {}{why}", show_duration(self.limit)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transfer::retry_reporting;
    use crate::util::time::secs;

    #[tokio::test(start_paused = true)]
    async fn retries_are_no_progress_and_their_reason_is_given() {
        let watchdog = Watchdog::new(secs(60));
        let on_step = watchdog.fed_by(&|_| {});
        let failing = || async { Err::<(), _>(TransferError::Unreachable("500".into())) };
        let stalled = watchdog.guard(retry_reporting(failing, &on_step)).await;
        assert_eq!(stalled.unwrap_err().to_string(), "nothing arrived for 1m (500)");
    }
}
