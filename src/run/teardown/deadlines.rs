//! Ends each pod when it is due, and finds the pods of creates that were never answered.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::ledger::Attempt;
use crate::provider::{ApiError, Pod, PodName};
use crate::run::handle::TICK;
use crate::run::{RunHandle, terminate_and_confirm};
use crate::util::Time;

impl RunHandle {
    /// Looks for the pod of a create that had no clear answer, and records it if it is there.
    pub async fn look_for(&self, number: u32) -> Result<Option<Pod>, ApiError> {
        let id = self.run().id.clone();
        let is_it = |pod: &Pod| {
            PodName::parse(&pod.name).is_some_and(|name| name.run == id && name.attempt == number)
        };
        let mut found = self.provider.pods().await?.into_iter().filter(is_it);
        let pod = found.next();
        // Something between us and Runpod may have sent the create twice.
        for twin in found {
            terminate_and_confirm(&*self.provider, &twin.id).await?;
        }
        pod.iter().for_each(|pod| self.adopt(number, pod));
        Ok(pod)
    }

    pub fn adopt(&self, number: u32, pod: &Pod) {
        let (disk, now) = (self.run().job.disk_usd_per_hour, self.now());
        self.update_attempt(number, |attempt| {
            if attempt.pod.replace(pod.id.clone()).is_none() && attempt.condemned_at.is_some() {
                attempt.landed_at = pod.created_at.map(|at| at.min(now).max(attempt.started_at));
            }
            attempt.data_center = pod.data_center.clone().or(attempt.data_center.take());
            attempt.rate = pod.usd_per_hour.map_or(attempt.rate, |billed| billed + disk);
        });
    }

    /// Ends each pod when it is due, `lag` late, and watches for creates that land late. Returns when the run is closed.
    pub async fn keep_deadlines(&self, lag: Duration) {
        let mut last_listing = Time(0);
        loop {
            let run = self.refresh();
            let is_due_by_time = |attempt: &Attempt| {
                attempt.is_open()
                    && attempt.condemned_at.is_none()
                    && self.now() >= attempt.due() + lag
            };
            let is_unsure =
                !self.provider.clock().is_checked() || run.attempts.iter().any(is_due_by_time);
            if run.is_open() && is_unsure && !self.check_clock().await {
                sleep(TICK).await;
                continue;
            }
            let (run, now) = (if is_unsure { self.refresh() } else { run }, self.now());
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
                let _ = self.end_pod(attempt.number).await;
            });
            join_all(duties).await;
            last_listing = if should_list { now } else { last_listing };

            let (looked, next_due) = (self.now(), |run: &crate::ledger::Run| {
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
            self.until(wake_at, |run| {
                (self.now() >= wake_at(run) || self.now() < looked || !run.is_open()).then_some(())
            })
            .await;
        }
    }
}
