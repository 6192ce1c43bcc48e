//! Decides when to ask the provider about a pod, and when a silent pod counts as lost. It does no I/O.

use std::time::Duration;

use crate::ledger::Attempt;
use crate::util::time::secs;
use crate::util::{Backoff, Time};

/// A longer gap between two questions about a silent pod means that this machine was asleep.
const LONGEST_GAP: Duration = secs(60);
const SILENCE_BEFORE_JOB: Duration = secs(180);
/// During the job, the provider must also show no container for this long.
const SILENCE_DURING_JOB: Duration = secs(600);
const SILENCE_WHILE_STOPPING: Duration = secs(30);
/// A proxy's outage must not cost the outputs of a run that is being stopped. The provider must still show a container.
const SILENCE_WHILE_SAVING: Duration = secs(180);

/// Whether the user has asked for a run to stop, and whether its pod has anything to save.
#[derive(Clone, Copy, PartialEq)]
pub enum Stopping {
    No,
    WithOutputs,
    WithoutOutputs,
}

/// What has been seen of one pod so far.
pub struct Liveness {
    /// How often the provider is asked about a pod whose agent answers, to notice a new price.
    price_interval: Duration,
    last_asked: Time,
    /// Silence before this moment does not count, because the fault may have been on our side.
    ignore_silence_before: Time,
    container_seen_at: Time,
    /// While the agent is silent: the delay before the next question, and the later delays.
    retry: Option<(Duration, Backoff)>,
}

impl Liveness {
    pub fn new(now: Time, price_interval: Duration) -> Self {
        Self {
            price_interval,
            last_asked: now,
            ignore_silence_before: Time(0),
            container_seen_at: now,
            retry: None,
        }
    }

    /// If this returns true, the caller must ask now.
    pub fn should_ask_provider(&mut self, is_silent: bool, now: Time) -> bool {
        let waited = now.since(self.last_asked);
        let delay = match &self.retry {
            _ if !is_silent => self.price_interval,
            Some((delay, _)) => *delay,
            None => secs(1),
        };
        if !is_silent {
            self.retry = None;
        }
        if waited < delay {
            return false;
        }
        if self.retry.is_some() && waited > LONGEST_GAP {
            self.ignore_silence_before = now;
        }
        if is_silent {
            let mut backoff = self
                .retry
                .take()
                .map_or_else(|| Backoff::new(secs(2), secs(10)), |(_, backoff)| backoff);
            self.retry = Some((backoff.next_delay(), backoff));
        }
        self.last_asked = now;
        true
    }

    pub fn provider_failed(&mut self, now: Time) {
        self.ignore_silence_before = now;
    }

    pub fn saw_container(&mut self, now: Time) {
        self.container_seen_at = now;
    }

    /// Returns the part of the agent's silence that counts, if that is enough to call the pod lost.
    pub fn too_long(
        &self,
        silence: Duration,
        attempt: &Attempt,
        stopping: Stopping,
        now: Time,
    ) -> Option<Duration> {
        let silence = silence.min(now.since(self.ignore_silence_before));
        let without_container = silence.min(now.since(self.container_seen_at));
        let is_lost = match (stopping, attempt.has_started_job()) {
            (Stopping::WithOutputs, true) => {
                without_container >= SILENCE_WHILE_STOPPING || silence >= SILENCE_WHILE_SAVING
            }
            (Stopping::WithOutputs | Stopping::WithoutOutputs, _) => {
                silence >= SILENCE_WHILE_STOPPING
            }
            (Stopping::No, true) => without_container >= SILENCE_DURING_JOB,
            (Stopping::No, false) => attempt.has_booted() && silence >= SILENCE_BEFORE_JOB,
        };
        is_lost.then_some(silence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::candidate;
    use crate::util::Usd;

    #[test]
    fn silence_counts_only_while_we_could_see_and_the_provider_shows_no_container() {
        let at = |seconds: i64| Time::from_secs(10_000 + seconds);
        let mut attempt = Attempt::new(1, candidate("L4", &[]), Usd(1), 1, at(0));
        attempt.mark_booted(at(0));
        attempt.mark_job_started(at(0));
        let is_lost = |liveness: &Liveness, seconds| {
            liveness.too_long(secs(seconds as u64), &attempt, Stopping::No, at(seconds)).is_some()
        };
        let mut liveness = Liveness::new(at(0), secs(300));
        assert!(!is_lost(&liveness, 599) && is_lost(&liveness, 600));
        liveness.saw_container(at(100));
        assert!(!is_lost(&liveness, 699) && is_lost(&liveness, 700));
        liveness.provider_failed(at(200));
        assert!(!is_lost(&liveness, 799) && is_lost(&liveness, 800));
        // This machine sleeps between two questions.
        assert!(liveness.should_ask_provider(true, at(201)));
        assert!(!liveness.should_ask_provider(true, at(202)));
        assert!(liveness.should_ask_provider(true, at(5000)));
        assert!(!is_lost(&liveness, 5599) && is_lost(&liveness, 5600));
    }

    #[test]
    fn a_stop_waits_longer_for_outputs_while_the_provider_shows_a_container() {
        let at = |seconds: u64| Time::from_secs(10_000) + secs(seconds);
        let mut attempt = Attempt::new(1, candidate("L4", &[]), Usd(1), 1, at(0));
        attempt.mark_job_started(at(0));
        let lost_after = |stopping, has_container: bool| {
            let mut liveness = Liveness::new(at(0), secs(300));
            (0..1000).find(|&seconds| {
                liveness.saw_container(at(if has_container { seconds } else { 0 }));
                liveness.too_long(secs(seconds), &attempt, stopping, at(seconds)).is_some()
            })
        };
        assert_eq!(lost_after(Stopping::WithOutputs, true), Some(180));
        assert_eq!(lost_after(Stopping::WithOutputs, false), Some(30));
        assert_eq!(lost_after(Stopping::WithoutOutputs, true), Some(30));
    }
}
