//! Sends one create to the provider. After a crash at any line, the ledger holds enough to terminate the pod.

use super::Supervisor;
use super::late_pods::UnprovenRefusal;
use super::outcome::stopped;
use super::placement::Placement;
use crate::ledger::{Attempt, PodState, budget};
use crate::provider::{CreateError, ErrorKind, Pod, PodSpec, ProviderError, Refusal};
use crate::util::time::secs;
use crate::util::{Backoff, Cause, Exit, Failure, Result, Time};
use std::time::Duration;
use tokio::time::{Instant, timeout};

/// How long to look for the pod of a create that had no clear answer, before another create is sent.
const LATE_POD_WAIT: Duration = secs(30);

/// The agent's possible ports. The providers' images and common servers do not use them.
const PORTS: std::ops::Range<u16> = 20_000..30_000;

/// The result of one create.
pub enum Created {
    /// The attempt with this number has a pod.
    Pod(u32),
    /// The provider refused, but may accept another placement.
    Refused(CreateError),
    /// Every placement with this image would be refused too.
    ImageRefused(CreateError),
    /// Every placement on this cloud would fail too.
    CloudFailed(CreateError),
    /// It counts as an attempt, since it may yet become a pod.
    Unanswered(CreateError),
}

impl Supervisor<'_> {
    pub(super) async fn create(
        self,
        placement: &Placement,
        unproven: &UnprovenRefusal,
    ) -> Result<Created> {
        self.unless_stopped(async {}).await?;
        let agent = self.handle.local.agent()?;
        self.handle.local.start_guardian()?;
        let attempt = self.begin_attempt(placement)?;
        let run = self.handle.run();
        let number = attempt.number;
        let spec = PodSpec {
            name: &run.pod_name(number, attempt.limits.deadline),
            candidate: &placement.candidate,
            data_centers: &placement.data_centers,
            disk_gb: run.job.disk_gb,
            mount: run.job.mount.as_ref(),
            registry: run.job.registry_at(run.site_of(number)),
            port: attempt.port,
            token: self.handle.local.token(),
            agent: &agent,
            boot_deadline: attempt.boot_deadline,
            stop_time: attempt.stop_time,
            span: attempt.limits.deadline.since(attempt.started_at + attempt.queued),
            excluded: &run
                .attempts
                .iter()
                .filter(|earlier| earlier.fault.is_some())
                .filter_map(|earlier| earlier.node.clone())
                .collect::<Vec<_>>(),
            warn: &|message| self.handle.warn(message),
        };
        let pod = match self.send_create(&spec).await {
            Ok(pod) => {
                if pod.stop_time != attempt.stop_time {
                    self.handle.update_attempt(number, |attempt| attempt.stop_time = pod.stop_time);
                }
                pod
            }
            Err(error) if error.may_have_created_pod() => {
                // An error that gives a reason is checked by one listing, and then watched as the run goes on.
                let longest_wait =
                    if error.refusal.is_some() { Duration::ZERO } else { LATE_POD_WAIT };
                match self.wait_for_late_pod(number, longest_wait).await {
                    Ok(Some(pod)) => pod,
                    Ok(None) if error.refusal.is_some() => {
                        unproven.send_replace(Some(attempt));
                        return self.refused(number, error);
                    }
                    _ => {
                        let now = self.handle.now();
                        self.handle.update_attempt(number, |attempt| attempt.mark_unanswered(now));
                        return self.unless_stopped(async { Created::Unanswered(error) }).await;
                    }
                }
            }
            Err(error) => return self.refused(number, error),
        };
        self.accept(number, &pod).await
    }

    async fn accept(self, number: u32, pod: &Pod) -> Result<Created> {
        self.handle.observe(number, pod);
        if pod.is_stopped && self.handle.attempt(number).candidate.host.is_some() {
            return self.discard(number, &pod.id).await;
        }
        self.check_price(number, pod)?;
        self.unless_stopped(self.fit_stop_time(number, &pod.id)).await?;
        Ok(Created::Pod(number))
    }

    /// A market can refuse a create and make the pod all the same, stopped and billed.
    async fn discard(self, number: u32, pod: &str) -> Result<Created> {
        let message = format!(
            "{} made pod {pod}, and will not start it",
            self.handle.run().site_of(number).title()
        );
        let failure =
            self.blame_host(number, Failure::provider(Cause::HostLost, message, "try again")).await;
        self.handle.update_attempt(number, |attempt| attempt.fault = Some(failure.cause.clone()));
        self.handle.teardown().terminate_pod(number).await?;
        match self.has_attempts_left() {
            true => Ok(Created::Refused(CreateError {
                error: ProviderError { kind: ErrorKind::Rejected, failure },
                refusal: Some(Refusal::NoStock),
            })),
            false => Err(failure),
        }
    }

    /// The stop time followed from the listed price, and the billed one may differ. If it cannot be moved, the deadline
    /// stays before it.
    async fn fit_stop_time(self, number: u32, pod: &str) {
        let run = self.handle.run();
        let attempt = run.attempt(number);
        let needed_until = budget::needed_until(&run, attempt, self.handle.now());
        let Some(current) =
            attempt.stop_time.filter(|at| !budget::is_good_stop_time(*at, needed_until))
        else {
            return;
        };
        let set =
            |at: Time| self.handle.update_attempt(number, |attempt| attempt.stop_time = Some(at));
        // A move that gets no answer may still have worked.
        set(current.min(budget::stop_time_after(needed_until)));
        match timeout(
            secs(5),
            self.handle.move_stop_time((&attempt.candidate, pod), current, needed_until),
        )
        .await
        {
            Ok(Ok(moved)) => set(moved),
            Ok(Err(failure)) => self.handle.warn(&failure.message),
            Err(_) => {}
        }
    }

    /// If the run is stopped meanwhile, this still waits briefly, because the reply says which pod to terminate.
    async fn send_create(self, spec: &PodSpec<'_>) -> Result<Pod, CreateError> {
        let mut creating = self.handle.providers.of(spec.candidate).provider.create(spec);
        match self.unless_stopped(&mut creating).await {
            Ok(reply) => reply,
            Err(failure) => timeout(secs(3), creating).await.unwrap_or_else(|_| {
                Err(ProviderError { kind: ErrorKind::OutcomeUnknown, failure }.into())
            }),
        }
    }

    /// Removes the attempt of a create that was refused, so that the next create has its number.
    fn refused(self, number: u32, error: CreateError) -> Result<Created> {
        self.handle.update(|run| {
            // The guardian may have found a pod all the same, and is terminating it.
            run.attempts.pop_if(|attempt| attempt.number == number && attempt.pod.is_none());
        });
        match error.refusal {
            Some(Refusal::Image) => Ok(Created::ImageRefused(error)),
            Some(Refusal::NoStock | Refusal::Candidate) => Ok(Created::Refused(error)),
            None => Ok(Created::CloudFailed(error)),
        }
    }

    /// Puts the pod's name and deadline on disk. If that fails, nothing is rented.
    fn begin_attempt(self, placement: &Placement) -> Result<Attempt> {
        let run = self.handle.refresh();
        let now = self.handle.now();
        let rate = run.job.rate(&placement.candidate);
        let site = run.job.target.site_of(&placement.candidate);
        let mut attempt = Attempt::new(
            run.attempts.len() as u32 + 1,
            placement.candidate.clone(),
            rate,
            fastrand::u16(PORTS),
            now,
        );
        attempt.queued = run.job.target.queue_time;
        attempt.limits = budget::limits(&run, &attempt, now);
        if site.capabilities().has_stop_time && !run.job.no_stop_time {
            attempt.stop_time =
                Some(budget::stop_time_after(budget::needed_until(&run, &attempt, now)));
        }
        attempt.named_deadline = run.pod_name(attempt.number, attempt.limits.deadline).deadline;
        attempt.boot_deadline =
            attempt.limits.stop_at.min(now + attempt.queued + run.job.boot_timeout);
        if run.stop_requested {
            return Err(stopped());
        } else if attempt.limits.stop_at <= now
            && run.attempts.iter().any(|earlier| earlier.state() == PodState::Unconfirmed)
        {
            let message = format!(
                "{} gave no clear answer to a create, and the cap has no room for that pod and another",
                site.title()
            );
            return Err(Failure::provider(
                Cause::ProviderFailed,
                message,
                "try again; the guardian terminates that pod if it appears",
            ));
        } else if attempt.limits.stop_at <= now {
            return Err(budget::capped(&run, &attempt, now));
        }
        self.handle.commit(|run| {
            run.attempts.push(attempt.clone());
            run.stopped_for = None;
        })?;
        Ok(attempt)
    }

    /// Looks for the pod of a create that had no clear answer, and returns the last result.
    ///
    /// One empty list proves nothing, because the pod may appear late.
    async fn wait_for_late_pod(
        self,
        number: u32,
        longest_wait: Duration,
    ) -> Result<Option<Pod>, ProviderError> {
        let started = Instant::now();
        let mut backoff = Backoff::new(Duration::from_millis(500), secs(4));
        loop {
            let found = self.handle.teardown().look_for(&self.handle.attempt(number)).await;
            let is_over = match &found {
                Ok(Some(_)) => true,
                Ok(None) => started.elapsed() >= longest_wait,
                Err(_) => started.elapsed() >= LATE_POD_WAIT,
            };
            if is_over || self.unless_stopped(backoff.wait()).await.is_err() {
                return found;
            }
        }
    }

    /// A create has no price limit, so the price is checked on the pod itself.
    pub fn check_price(self, number: u32, pod: &Pod) -> Result<()> {
        match pod
            .usd_per_hour
            .zip(self.handle.run().job.wanted.max_price)
            .filter(|(billed, most)| billed > most)
        {
            Some((billed, most)) => {
                let message = format!(
                    "{} bills pod {} at {billed}/h, over the limit of {most}/h",
                    self.handle.run().site_of(number).title(),
                    pod.id
                );
                Err(Failure::new(
                    Exit::NothingToRent,
                    Cause::OverMaxPrice,
                    message,
                    "raise --max-price, or choose another GPU",
                ))
            }
            None => Ok(()),
        }
    }
}
