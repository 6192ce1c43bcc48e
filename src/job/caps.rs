//! A run's limits on cost and time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::util::Usd;
use crate::util::time::LONGEST;

/// A run's limits on cost and time, over all its pods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Caps {
    pub max_cost: Option<Usd>,
    pub max_time: Option<Duration>,
    /// Time that is reserved before a cap for a checkpoint and for saving results, up to a quarter of the cap.
    pub save_time: Duration,
}

impl Caps {
    /// How long a single pod at this hourly rate could run before it reaches a cap.
    pub fn span_at(&self, rate: Usd) -> Duration {
        [self.max_time, self.max_cost.and_then(|cap| cap.lasts(rate))]
            .into_iter()
            .flatten()
            .fold(LONGEST, Duration::min)
    }
}
