//! Watches a pod: its limits, its price, and whether it still exists.

use std::time::Duration;

use tokio::time::sleep;

use super::Supervisor;
use super::liveness::{Liveness, Stopping};
use super::outcome::{AttemptError, lost, stopped};
use crate::ledger::{Attempt, Run, budget};
use crate::protocol::{Link, LinkError};
use crate::provider::Pod;
use crate::run::ConnectedPod;
use crate::run::handle::TICK;

use crate::util::time::{secs, show_duration};
use crate::util::{Cause, Failure, Time};

fn stopping(run: &Run) -> Stopping {
    let job = &run.job.on_pod;
    match (run.stop_requested, job.is_dev || !job.output_names().is_empty()) {
        (false, _) => Stopping::No,
        (true, true) => Stopping::WithOutputs,
        (true, false) => Stopping::WithoutOutputs,
    }
}

impl Supervisor<'_> {
    /// Returns the reason when the pod can no longer be used. Until then, it keeps the pod's limits current.
    pub async fn watch_pod(self, pod: &ConnectedPod) -> AttemptError {
        let number = pod.number;
        let last_moment = |run: &Run| {
            let attempt = run.attempt(number);
            if attempt.has_started_job() {
                attempt.due()
            } else if attempt.has_reached_cap_by_traffic() {
                Time(0)
            } else {
                attempt.due().min(attempt.limits.stop_at)
            }
        };
        let is_over = |run: &Run| {
            (!run.attempt(number).is_open() || self.handle.now() >= last_moment(run)).then_some(())
        };
        let time_is_up = async {
            loop {
                self.handle.until(last_moment, is_over).await;
                if !self.handle.attempt(number).is_open()
                    || self.handle.check_clock().await && is_over(&self.handle.refresh()).is_some()
                {
                    return;
                }
                sleep(secs(1)).await;
            }
        };
        let seen = tokio::select! {
            biased;
            () = time_is_up => None,
            error = self.wait_until_lost(pod) => Some(error),
            never = self.sync_limits(number, &pod.link) => never,
            never = self.follow_traffic(number, &pod.link) => match never {},
        };
        let run = self.handle.refresh();
        let now = self.handle.now();
        let attempt = run.attempt(number);
        match seen {
            _ if run.stop_requested => stopped().into(),
            Some(AttemptError::Fatal(failure)) => failure.into(),
            _ if now >= attempt.limits.stop_at || attempt.has_reached_cap_by_traffic() => {
                budget::capped(&run, attempt, now).into()
            }
            Some(error) => error,
            None if !attempt.has_booted() && now >= attempt.boot_deadline => {
                let message = format!(
                    "the pod's agent did not come up within {}",
                    show_duration(run.job.boot_timeout)
                );
                AttemptError::BadHost(Failure::provider(
                    Cause::BootTimeout,
                    message,
                    "raise --boot-timeout or use a smaller image; an image of your own also needs perl or python3",
                ))
            }
            None => lost(Cause::HostLost, "the pod was terminated from outside this run"),
        }
    }

    /// Returns when the pod is found to be lost, or to cost more than was allowed.
    async fn wait_until_lost(self, pod: &ConnectedPod) -> AttemptError {
        let handle = self.handle;
        let mut liveness = Liveness::new(handle.now(), self.price_interval());
        // After a takeover, nobody knows when the price was last seen.
        let mut price_seen_at = handle.attempt(pod.number).job_started_at().unwrap_or(handle.now());
        loop {
            sleep(secs(if pod.link.failing_for().is_some() { 1 } else { 2 })).await;
            let attempt = handle.attempt(pod.number);
            let now = handle.now();
            if pod.link.has_lost_agent() && attempt.has_booted() {
                return LinkError::NoAgent.into();
            }
            let is_silent = pod.link.failing_for().is_some();
            if !liveness.should_ask_provider(is_silent, now) {
                continue;
            }
            let found = match handle.provider(pod.number).get(&pod.id).await {
                Ok(Some(found)) if !found.is_stopped => found,
                // An agent that answers is better evidence than anything that the provider says.
                Ok(_) if !is_silent && pod.link.last_heard().is_some() => continue,
                Ok(Some(_)) => return self.error_of_stopped_pod(&attempt).await,
                Ok(None) if !is_silent => continue,
                Ok(None) => {
                    handle.teardown().close_unwatched(pod.number);
                    return lost(Cause::HostLost, "the pod is gone");
                }
                Err(_) => {
                    liveness.provider_failed(handle.now());
                    continue;
                }
            };
            if let Err(failure) = self.note_price(pod.number, &found, price_seen_at) {
                return failure.into();
            }
            price_seen_at = now;
            let run = handle.run();
            if found.has_container || !is_silent {
                liveness.saw_container(now);
            }
            let silence = pod.link.failing_for().unwrap_or_default();
            if let Some(silence) = liveness.too_long(silence, &attempt, stopping(&run), now) {
                return lost(
                    Cause::HostLost,
                    format!("the pod has not answered for {}", show_duration(silence)),
                );
            }
        }
    }

    /// How often the provider is asked about a pod whose agent answers.
    fn price_interval(self) -> Duration {
        let run = self.handle.run();
        let price_matters = run.caps.max_cost.is_some() || run.job.wanted.max_price.is_some();
        // The pods of a sweep share one rate limit.
        secs(if price_matters && !run.is_in_sweep() { 60 } else { 300 })
    }

    /// Records the pod's price. Above `--max-price`, a pod with no job fails, and a job is stopped so that it can save.
    fn note_price(self, number: u32, pod: &Pod, last_seen: Time) -> Result<(), Failure> {
        let handle = self.handle;
        let attempt = handle.attempt(number);
        let rate = pod
            .usd_per_hour
            .map_or(attempt.rate, |billed| billed + handle.run().job.disk_rate(&attempt.candidate));
        if rate != attempt.rate && attempt.has_started_job() {
            let now = handle.now();
            handle.update_attempt(number, |attempt| attempt.change_rate(rate, last_seen, now));
            handle.warn(&format!("pod {} now costs {rate}/h, and not {}/h", pod.id, attempt.rate));
        } else if rate != attempt.rate || attempt.data_center.is_none() {
            handle.observe(number, pod);
        }
        match self.check_price(number, pod) {
            Err(failure) if attempt.has_started_job() => {
                if handle.run().stopped_for.is_none() {
                    handle.update(|run| run.stopped_for = Some(failure.clone()));
                }
                Ok(())
            }
            checked => checked,
        }
    }

    async fn error_of_stopped_pod(self, attempt: &Attempt) -> AttemptError {
        if attempt.has_booted() {
            let loss = if attempt.candidate.host.is_some() { "" } else { ", which wipes its disk" };
            return lost(Cause::HostLost, format!("the pod was stopped{loss}"));
        }
        // The boot stage may still find the reason in the pod's log.
        sleep(secs(3)).await;
        let message = format!(
            "{} stopped the pod before it had started",
            self.handle.run().site_of(attempt.number).title()
        );
        let next = "check the image's name, its registry login, and the account's credit";
        AttemptError::BadHost(Failure::provider(Cause::HostLost, message, next))
    }

    /// Keeps the limits current in the pod's name and in its agent, and never returns.
    ///
    /// The billed price, or the termination of another pod, can change them.
    async fn sync_limits(self, number: u32, link: &Link) -> Option<AttemptError> {
        let sync_name = async {
            loop {
                let failed = self.handle.sync_deadline(number).await.is_err();
                let is_stale = |run: &Run| {
                    (budget::limits(run, run.attempt(number), self.handle.now())
                        != run.attempt(number).limits)
                        .then_some(())
                };
                if failed {
                    sleep(TICK).await;
                } else {
                    self.handle.until(|_| Time(i64::MAX), is_stale).await;
                    sleep(Duration::from_millis(100)).await;
                }
            }
        };
        let sync_agent = async {
            let mut sent = None;
            loop {
                let changed_limits = |run: &Run| {
                    Some(run.attempt(number))
                        .filter(|attempt| attempt.has_booted())
                        .map(|attempt| attempt.limits)
                        .filter(|limits| Some(*limits) != sent)
                };
                let limits = self.handle.until(|_| Time(i64::MAX), changed_limits).await;
                match link.arm(limits).await {
                    Ok(()) => sent = Some(limits),
                    Err(_) => sleep(TICK).await,
                }
            }
        };
        tokio::join!(sync_name, sync_agent).0
    }
}
