//! Keeps one process's calls under Vast's rate limits, which are set for each kind of call.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// A call is counted when it arrives, which is later for one call than for the next.
const MARGIN: Duration = Duration::from_millis(100);

/// The kinds of call that have a limit of their own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Search,
    Create,
    Destroy,
    Show,
    List,
    Label,
    /// Vast gives no limit for these two.
    Logs,
    Other,
}

impl Call {
    /// So many calls are allowed in so much time.
    pub fn limit(self) -> (usize, Duration) {
        let (calls, millis) = match self {
            Self::Search => (10, 60_000),
            Self::Create => (1, 4500),
            Self::Destroy => (1, 3000),
            Self::Show => (1, 2000),
            Self::List | Self::Label | Self::Logs => (1, 1000),
            Self::Other => (4, 1000),
        };
        (calls, Duration::from_millis(millis))
    }
}

/// The times of the latest calls of each kind. Callers get their turns in order.
#[derive(Default)]
pub struct Pacing([Mutex<VecDeque<Instant>>; Call::Other as usize + 1]);

impl Pacing {
    pub async fn wait_for_turn(&self, call: Call) {
        let (allowed, window) = call.limit();
        let mut recent = self.0[call as usize].lock().await;
        if recent.len() == allowed {
            sleep_until(recent[0] + window + MARGIN).await;
            recent.pop_front();
        }
        recent.push_back(Instant::now());
    }
}
