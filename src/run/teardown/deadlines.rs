//! Ends each pod when it is due, and finds the pods of creates that were never answered.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::Teardown;
use crate::ledger::Attempt;
use crate::provider::{Pod, PodName, ProviderError};
use crate::run::handle::TICK;
use crate::run::terminate_and_confirm;
use crate::util::Time;

impl Teardown<'_> {
    /// Looks for the pod of a create that had no clear answer, and records it if it is there.
    pub async fn look_for(self, number: u32) -> Result<Option<Pod>, ProviderError> {
        let id = self.handle.run().id.clone();
        let is_it = |pod: &Pod| {
            PodName::parse(&pod.name).is_some_and(|name| name.run == id && name.attempt == number)
        };
        let mut found = self.handle.provider.list().await?.into_iter().filter(is_it);
        let pod = found.next();
        // Something between us and Runpod may have sent the create twice.
        for twin in found {
            terminate_and_confirm(&*self.handle.provider, &twin.id).await?;
        }
        pod.iter().for_each(|pod| self.handle.observe(number, pod));
        Ok(pod)
    }

    /// Ends each pod when it is due, `lag` late, and watches for creates that land late. Returns when the run is closed.
    pub async fn keep_deadlines(self, lag: Duration) {
        let mut last_listing = Time(0);
        loop {
            let run = self.handle.refresh();
            let is_due_by_time = |attempt: &Attempt| {
                attempt.is_open()
                    && !attempt.is_marked_for_termination()
                    && self.handle.now() >= attempt.due() + lag
            };
            let is_unsure = !self.handle.provider.clock().is_checked()
                || run.attempts.iter().any(is_due_by_time);
            if run.is_open() && is_unsure && !self.handle.check_clock().await {
                sleep(TICK).await;
                continue;
            }
            let (run, now) =
                (if is_unsure { self.handle.refresh() } else { run }, self.handle.now());
            if !run.is_open() {
                return;
            }
            let is_due = |attempt: &&Attempt| attempt.is_open() && now >= attempt.due() + lag;
            let should_list = now.since(last_listing) >= TICK;
            let duties = run.attempts.iter().filter(is_due).map(async |attempt| {
                if attempt.pod.is_none()
                    && should_list
                    && self.look_for(attempt.number).await == Ok(None)
                    && !attempt.may_still_land(now)
                {
                    self.close(attempt.number, now);
                }
                let _ = self.terminate_pod(attempt.number).await;
            });
            join_all(duties).await;
            last_listing = if should_list { now } else { last_listing };

            let (looked, next_due) = (self.handle.now(), |run: &crate::ledger::Run| {
                run.attempts
                    .iter()
                    .filter(|attempt| attempt.is_open())
                    .map(|attempt| attempt.due() + lag)
                    .filter(|due| *due > now)
                    .min()
            });
            let wake_at = |run: &crate::ledger::Run| {
                next_due(run).map_or(looked + TICK, |due| due.min(looked + TICK))
            };
            self.handle
                .until(wake_at, |run| {
                    (self.handle.now() >= wake_at(run)
                        || self.handle.now() < looked
                        || !run.is_open())
                    .then_some(())
                })
                .await;
        }
    }
}
