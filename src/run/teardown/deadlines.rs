//! Terminates each pod when it is due, and finds the pods of creates that were never answered.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::Teardown;
use crate::ledger::{Attempt, Run};
use crate::provider::{Pod, PodName, ProviderError};
use crate::run::handle::TICK;
use crate::run::terminate_and_confirm;
use crate::util::Time;

impl Teardown<'_> {
    /// Looks for the pod of a create that had no clear answer, and records it if it is there.
    pub async fn look_for(self, attempt: &Attempt) -> Result<Option<Pod>, ProviderError> {
        let id = self.handle.run().id.clone();
        let provider = &*self.handle.providers.of(&attempt.candidate).provider;
        let is_this_attempts = |pod: &Pod| {
            PodName::parse(&pod.name)
                .is_some_and(|name| name.run == id && name.attempt == attempt.number)
        };
        let mut found = provider.list().await?.into_iter().filter(is_this_attempts);
        if !self.handle.still_has(attempt) {
            return Ok(None);
        }
        let pod = found.next();
        if let Some(pod) = &pod {
            self.handle.observe(attempt.number, pod);
        }
        // Something between us and the provider may have sent the create twice.
        for duplicate in found {
            terminate_and_confirm(provider, &duplicate.id).await?;
        }
        Ok(pod)
    }

    /// Terminates each pod `lag` after it is due, and watches for pods that appear late. Returns when the run is closed.
    pub async fn keep_deadlines(self, lag: Duration) {
        let mut last_listing = Time(0);
        loop {
            let run = self.handle.refresh();
            let is_due_by_time = |attempt: &Attempt| {
                attempt.is_open()
                    && !attempt.is_marked_for_termination()
                    && self.handle.now() >= attempt.due() + lag
            };
            let must_check_clock = !self.handle.providers.clock().is_checked()
                || run.attempts.iter().any(is_due_by_time);
            if run.is_open() && must_check_clock && !self.handle.check_clock().await {
                sleep(TICK).await;
                continue;
            }
            let run = if must_check_clock { self.handle.refresh() } else { run };
            let now = self.handle.now();
            if !run.is_open() {
                return;
            }
            let is_due = |attempt: &&Attempt| attempt.is_open() && now >= attempt.due() + lag;
            let should_list = now.since(last_listing) >= TICK;
            let terminations = run.attempts.iter().filter(is_due).map(async |attempt| {
                let has_no_pod = attempt.pod.is_none()
                    && should_list
                    && self.look_for(attempt).await == Ok(None);
                if !self.handle.still_has(attempt) {
                    return;
                }
                if has_no_pod && !attempt.may_still_land(now) {
                    self.close(attempt.number, now);
                }
                let _ = self.terminate_pod(attempt.number).await;
            });
            join_all(terminations).await;
            if should_list {
                last_listing = now;
            }
            self.wait_for_next_due(now, lag).await;
        }
    }

    /// Waits for the first pod that is due later than `after`, for one [`TICK`] at most.
    async fn wait_for_next_due(self, after: Time, lag: Duration) {
        let started = self.handle.now();
        let wake_at = |run: &Run| {
            run.attempts
                .iter()
                .filter(|attempt| attempt.is_open())
                .map(|attempt| attempt.due() + lag)
                .filter(|due| *due > after)
                .fold(started + TICK, Time::min)
        };
        let is_over = |run: &Run| {
            let now = self.handle.now();
            // The clock goes back when it is corrected.
            (now >= wake_at(run) || now < started || !run.is_open()).then_some(())
        };
        self.handle.until(wake_at, is_over).await;
    }
}
