//! Sends one create to the provider. After a crash at any line, the ledger holds enough to terminate the pod.

use super::Supervisor;
use super::late_pods::UnprovenRefusal;
use super::outcome::stopped;
use super::placement::{Placement, placements};
use super::refusal;
use crate::checks::StageName;
use crate::cuda::Binary;
use crate::ledger::{Attempt, budget};
use crate::provider::{CreateError, Refusal};
use crate::provider::{Pod, PodSpec, ProviderError};
use crate::resolve::Plan;
use crate::util::Backoff;
use crate::util::Cause;
use crate::util::time::{secs, show_duration};
use crate::util::{Exit, Failure, Result};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

/// How long a create with no clear answer is looked for before another is sent.
const SETTLING: Duration = secs(30);

/// Clear of the ports that Runpod's images and common servers use.
const PORTS: std::ops::Range<u16> = 20_000..30_000;

pub enum Created {
    Pod(u32),
    /// The provider's words; another placement may do.
    Refused(CreateError),
    /// Every placement with this image would be refused too.
    ImageRefused(CreateError),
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
        let (run, number) = (self.handle.run(), attempt.number);
        let spec = PodSpec {
            name: &run.pod_name(number, attempt.limits.deadline),
            candidate: &placement.candidate,
            data_centers: &placement.data_centers,
            disk_gb: run.job.disk_gb,
            mount: run.job.mount.as_ref(),
            registry: run.job.registry.as_deref(),
            port: attempt.port,
            token: self.handle.local.token(),
            agent: &agent,
            boot_deadline: attempt.boot_deadline,
            span: attempt.limits.deadline.since(attempt.started_at + attempt.queued),
            excluded: &run
                .attempts
                .iter()
                .filter(|earlier| earlier.fault.is_some())
                .filter_map(|earlier| earlier.node.clone())
                .collect::<Vec<_>>(),
            warn: &|message| self.handle.warn(message),
        };
        let mut creating = self.handle.provider.create(&spec);
        let reply = match self.unless_stopped(&mut creating).await {
            Ok(reply) => reply,
            // The reply says which pod to end, so it is worth a short wait.
            Err(stopped) => timeout(secs(3), creating).await.unwrap_or_else(|_| {
                Err(ProviderError {
                    kind: crate::provider::ErrorKind::OutcomeUnknown,
                    failure: stopped,
                }
                .into())
            }),
        };
        let pod = match reply {
            Ok(pod) => pod,
            Err(error) if error.may_have_created_pod() => {
                // An error that gives a reason is checked by one listing, and then watched as the run goes on.
                let patience = if error.refusal.is_some() { Duration::ZERO } else { SETTLING };
                match self.settle(number, patience).await {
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
        self.handle.observe(number, &pod);
        self.check_price(&pod)?;
        Ok(Created::Pod(number))
    }

    /// Removes the attempt of a create that was refused, so that the next create has its number.
    fn refused(self, number: u32, error: CreateError) -> Result<Created> {
        self.handle.update(|run| run.attempts.truncate(number as usize - 1));
        match error.refusal {
            Some(Refusal::Image) => Ok(Created::ImageRefused(error)),
            Some(Refusal::NoStock | Refusal::Candidate) => Ok(Created::Refused(error)),
            None => Err(error.error.into()),
        }
    }

    /// Puts the pod's name and deadline on disk. If that fails, nothing is rented.
    fn begin_attempt(self, placement: &Placement) -> Result<Attempt> {
        let (run, now) = (self.handle.refresh(), self.handle.now());
        let rate = placement.candidate.usd_per_hour + run.job.disk_usd_per_hour;
        let mut attempt = Attempt::new(
            run.attempts.len() as u32 + 1,
            placement.candidate.clone(),
            rate,
            fastrand::u16(PORTS),
            now,
        );
        attempt.queued = run.job.target.queue_time;
        attempt.limits = budget::limits(&run, &attempt, now);
        attempt.named_deadline = run.pod_name(attempt.number, attempt.limits.deadline).deadline;
        attempt.boot_deadline =
            attempt.limits.stop_at.min(now + attempt.queued + run.job.boot_timeout);
        if run.stop_requested {
            return Err(stopped());
        } else if attempt.limits.stop_at <= now
            && run.attempts.iter().any(|earlier| earlier.is_open() && earlier.pod.is_none())
        {
            let message = format!(
                "{} gave no clear answer to a create, and the cap has no room for that pod and another",
                run.job.target.site.title()
            );
            return Err(Failure::provider(
                Cause::ProviderFailed,
                message,
                "try again; the guardian ends that pod if it appears",
            ));
        } else if attempt.limits.stop_at <= now {
            return Err(budget::capped(&run, &attempt, now));
        }
        self.handle.commit(|run| run.attempts.push(attempt.clone()))?;
        Ok(attempt)
    }

    /// Settles an unclear create by listing. One empty list proves nothing, since the create may land late.
    ///
    /// Gives what the last listing showed, or its error.
    async fn settle(self, number: u32, patience: Duration) -> Result<Option<Pod>, ProviderError> {
        let started = Instant::now();
        let mut backoff = Backoff::new(Duration::from_millis(500), secs(4));
        loop {
            let found = self.handle.teardown().look_for(number).await;
            let is_over = match &found {
                Ok(Some(_)) => true,
                Ok(None) => started.elapsed() >= patience,
                Err(_) => started.elapsed() >= SETTLING,
            };
            if is_over || self.unless_stopped(backoff.wait()).await.is_err() {
                return found;
            }
        }
    }

    /// Create takes no price limit, so the price is checked on the pod itself.
    pub fn check_price(self, pod: &Pod) -> Result<()> {
        match pod
            .usd_per_hour
            .zip(self.handle.run().job.wanted.max_price)
            .filter(|(billed, most)| billed > most)
        {
            Some((billed, most)) => {
                let message = format!(
                    "{} bills pod {} at {billed}/h, over the limit of {most}/h",
                    self.handle.run().job.target.site.title(),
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
