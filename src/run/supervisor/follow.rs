//! Watches a pod: its output, its limits, its checkpoints, and whether it is still there.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::Supervisor;
use super::liveness::Liveness;
use super::outcome::{AttemptError, lost, stopped};
use crate::ledger::{Run, budget};
use crate::protocol::log::{CHUNK, Decoder, Log};
use crate::protocol::{End, Link, LinkError, Progress, Status};
use crate::run::ConnectedPod;
use crate::run::handle::TICK;
use crate::run::{Event, RunHandle};
use crate::transfer::store;
use crate::util::Cause;
use crate::util::time::{secs, show_duration};
use crate::util::{Failure, Time};

/// Copies a pod's log to this machine and shows it.
pub struct Tail<'a> {
    handle: &'a RunHandle,
    number: u32,
    link: &'a Link,
    log: Arc<Log>,
    decoder: Decoder,
    last: Option<Status>,
}

impl<'a> Tail<'a> {
    /// Starts after what this machine already has.
    pub fn new(handle: &'a RunHandle, number: u32, link: &'a Link) -> Self {
        let (log, mut decoder) = (handle.local.log(number), Decoder::default());
        decoder.catch_up(&log, |_, _| {});
        Self { handle, number, link, log, decoder, last: None }
    }

    async fn poll(&mut self, waits: bool) -> Result<Status, LinkError> {
        let seen = self.last.as_ref().map(|status| status.revision).filter(|_| waits);
        let (status, records) = self.link.status(seen, Some(self.decoder.offset)).await?;
        self.log.append(&records);
        self.decoder.feed(&records, |stream, data| {
            self.handle.reporter.report(Event::Output(stream, data))
        });
        self.take_findings(&status);
        if waits
            && !records.is_empty()
            && (records.len() as u64) < CHUNK
            && status.revision == seen.unwrap_or(u64::MAX)
        {
            // One call for each line would be a heavy load on the proxy.
            sleep(Duration::from_millis(50)).await;
        }
        Ok(self.last.insert(status).clone())
    }

    fn take_findings(&self, status: &Status) {
        let (handle, run) = (self.handle, self.handle.run());
        let new = run.priced(
            self.number,
            status.findings.get(run.attempt(self.number).findings.len()..).unwrap_or_default(),
        );
        let is_final = matches!(status.job, Progress::Ended(_)) && status.usage.samples > 0;
        if !new.is_empty()
            || is_final && run.attempt(self.number).usage.as_ref() != Some(&status.usage)
        {
            handle.update_attempt(self.number, |attempt| {
                attempt.findings.extend(new.clone());
                attempt.usage = Some(status.usage.clone());
            });
        }
        new.iter().for_each(|finding| handle.warn(&finding.message));
    }

    pub async fn until<T>(&mut self, test: impl Fn(&Status) -> Option<T>) -> Result<T, LinkError> {
        let mut waits = false;
        loop {
            if let Some(found) = test(&self.poll(waits).await?) {
                return Ok(found);
            }
            waits = true;
        }
    }

    pub async fn until_ended(
        &mut self,
        progress: fn(&Status) -> Progress,
    ) -> Result<End, LinkError> {
        self.until(|status| match progress(status) {
            Progress::Running => None,
            Progress::Ended(end) => Some(Ok(end)),
            Progress::NotStarted => Some(Err(LinkError::NoAgent)),
        })
        .await?
    }

    /// Fetches the log as far as it had grown at the last look.
    pub async fn drain(&mut self) -> Result<(), LinkError> {
        let size = self.last.as_ref().map_or(0, |status| status.log_size);
        while self.decoder.offset < size {
            let before = self.decoder.offset;
            if self.poll(false).await.map(|_| self.decoder.offset)? == before {
                break;
            }
        }
        Ok(())
    }
}

impl Supervisor<'_> {
    /// Returns when the pod can no longer serve, with the reason. Meanwhile it keeps the pod's limits true.
    pub async fn watch_pod(self, pod: &ConnectedPod) -> AttemptError {
        let number = pod.number;
        let last_moment = |run: &Run| {
            let attempt = run.attempt(number);
            if attempt.has_started_job() {
                attempt.due()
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
            error = self.keep_looking(pod) => Some(error),
            never = self.keep_armed(number, &pod.link) => never,
        };
        let (run, now) = (self.handle.refresh(), self.handle.now());
        let attempt = run.attempt(number);
        match seen {
            _ if run.stop_requested => stopped().into(),
            Some(AttemptError::Fatal(failure)) => failure.into(),
            _ if now >= attempt.limits.stop_at => budget::capped(&run, attempt, now).into(),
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
            None => lost(Cause::HostLost, "the pod was ended from elsewhere"),
        }
    }

    /// Returns when the pod is found to be lost, or to cost more than was allowed.
    async fn keep_looking(self, pod: &ConnectedPod) -> AttemptError {
        let handle = self.handle;
        let mut liveness = Liveness::new(handle.now());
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
            let found = match handle.provider.get(&pod.id).await {
                Ok(Some(found)) if !found.is_stopped => found,
                Ok(Some(_)) if !attempt.has_booted() => {
                    // Its log may yet name the reason.
                    sleep(secs(3)).await;
                    let message = format!(
                        "{} stopped the pod before it had started",
                        handle.run().job.target.site.title()
                    );
                    let next =
                        "check the image's name, its registry login, and the account's credit";
                    return AttemptError::BadHost(Failure::provider(
                        Cause::HostLost,
                        message,
                        next,
                    ));
                }
                Ok(Some(_)) => {
                    return lost(Cause::HostLost, "the pod was stopped, which wipes its disk");
                }
                // An agent that answers is better evidence than a list that lacks its pod.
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
            if let Err(failure) = self.check_price(&found) {
                return failure.into();
            }
            let run = handle.run();
            let has_new_price = found
                .usd_per_hour
                .is_some_and(|billed| billed + run.job.disk_usd_per_hour != attempt.rate);
            if has_new_price || attempt.data_center.is_none() {
                handle.observe(pod.number, &found);
            }
            if found.has_container || !is_silent {
                liveness.saw_container(now);
            }
            let silence = pod.link.failing_for().unwrap_or_default();
            if let Some(silence) = liveness.too_long(silence, &attempt, run.stop_requested, now) {
                return lost(
                    Cause::HostLost,
                    format!("the pod has not answered for {}", show_duration(silence)),
                );
            }
        }
    }

    /// The real price, or the end of another pod, can move this pod's limits.
    async fn keep_armed(self, number: u32, link: &Link) -> Option<AttemptError> {
        let keep_named = async {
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
        let keep_told = async {
            let mut told = None;
            loop {
                let news = |run: &Run| {
                    Some(run.attempt(number))
                        .filter(|attempt| attempt.has_booted())
                        .map(|attempt| attempt.limits)
                        .filter(|limits| Some(*limits) != told)
                };
                let limits = self.handle.until(|_| Time(i64::MAX), news).await;
                match link.arm(limits).await {
                    Ok(()) => told = Some(limits),
                    Err(_) => sleep(TICK).await,
                }
            }
        };
        tokio::join!(keep_named, keep_told).0
    }

    /// With no store, checkpoints come to this machine for as long as it is watching.
    pub async fn keep_checkpoints(self, link: &Link) -> std::convert::Infallible {
        let job = self.handle.run().job.on_pod.clone();
        if job.checkpoints.is_empty() || job.store.is_some() {
            return pending().await;
        }
        let complain = |problem: String| self.handle.warn(&problem);
        store::keep_checkpoints(
            link,
            &job.checkpoint_names(),
            &*self.handle.local.checkpoints(),
            job.checkpoint_every,
            complain,
        )
        .await
    }
}
