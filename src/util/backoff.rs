//! Delays between retries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// The retry policy: delays that double from `first` up to `longest`, with no limit on their number.
pub fn doubling(first: Duration, longest: Duration) -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).without_max_times()
}

/// The delays of [`doubling`], for a loop that does more than repeat one call.
pub struct Backoff(ExponentialBackoff);

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self(doubling(first, longest).build())
    }

    pub fn next_delay(&mut self) -> Duration {
        self.0.next().expect("the number of delays has no limit")
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }
}
