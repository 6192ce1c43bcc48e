//! Rents one pod. After a crash at any line, the ledger holds enough to remove it.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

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

/// How long a create with no clear answer is looked for before another is sent.
const SETTLING: Duration = secs(30);
/// Clear of the ports that Runpod's images and common servers use.
const PORTS: std::ops::Range<u16> = 20_000..30_000;

enum Created {
    Pod(u32),
    /// The provider's words; another placement may do.
    Refused(CreateError),
    /// Every placement with this image would be refused too.
    ImageRefused(CreateError),
    /// It counts as an attempt, since it may yet become a pod.
    Unanswered(CreateError),
}

impl Supervisor<'_> {
    pub async fn plan(self, program: &[Binary]) -> Result<Plan> {
        Ok(self
            .handle
            .provider
            .plan(&self.handle.run().job.wanted, program, &self.handle.catalog)
            .await?)
    }

    /// Returns the number of an attempt that has a pod. `plan` saves asking for prices again.
    pub async fn rent(self, program: &[Binary], plan: Option<Plan>) -> Result<u32> {
        let unproven = UnprovenRefusal::default();
        let rented = self.rent_and_track_refusals(program, plan, &unproven).await;
        self.finish_watching(&unproven).await;
        rented
    }

    /// As [`Self::rent`], for a caller that goes on watching for the pods of `unproven`.
    pub async fn rent_and_track_refusals(
        self,
        program: &[Binary],
        mut plan: Option<Plan>,
        unproven: &UnprovenRefusal,
    ) -> Result<u32> {
        let (job, started) = (self.handle.run().job.clone(), Instant::now());
        let step = self.handle.begin(StageName::Rent);
        let mut backoff = Backoff::new(secs(2), secs(30));
        'planning: loop {
            let mut plan = match plan.take() {
                Some(plan) => plan,
                None => self.unless_stopped(self.plan(program)).await??,
            };
            // With --force, a plan falls back on an image whether or not it is missing.
            let missing = self.handle.run().job.wanted.missing_images.clone();
            plan.candidates.retain(|candidate| !missing.contains(&candidate.image));
            if !missing.is_empty() && plan.candidates.is_empty() && !plan.is_out_of_stock() {
                return Err(refusal::of_every_image(&job.target.site, &missing));
            }
            let mut refusals = Vec::new();
            let mut queue = placements(
                &plan.candidates,
                &self.handle.run().attempts,
                job.wanted.data_center.is_some(),
            )
            .into_iter()
            .peekable();
            while let Some(placement) = queue.peek() {
                match self.create(placement, unproven).await? {
                    Created::Pod(number) => {
                        step.done(self.describe_new_pod(number));
                        return Ok(number);
                    }
                    Created::Refused(error) => {
                        self.handle.note(&format!(
                            "{} is not available ({})",
                            placement.candidate.gpu, error
                        ));
                        refusals.push(error);
                        queue.next();
                    }
                    Created::ImageRefused(error) => {
                        let image = &placement.candidate.image;
                        if job.wanted.image.is_some() {
                            return Err(refusal::of_named_image(&job.target.site, image, &error));
                        }
                        self.handle.warn(&format!("{}; trying another image", error));
                        self.mark_image_missing(image);
                        continue 'planning;
                    }
                    Created::Unanswered(error) if !self.has_attempts_left() => {
                        return Err(error.error.into());
                    }
                    Created::Unanswered(error) => self.handle.warn(&format!(
                        "{error}; no pod has appeared, so trying again under a new name"
                    )),
                }
            }
            let failure = refusal::of_every_candidate(&refusals).unwrap_or_else(|| plan.refusal());
            let is_stock = failure.cause == Cause::OutOfStock || plan.is_out_of_stock();
            let Some(left) = job
                .wait_for_stock
                .filter(|_| is_stock)
                .and_then(|wait| wait.checked_sub(started.elapsed()))
            else {
                return Err(failure);
            };
            self.handle.reporter.report(crate::run::Event::Detail(&format!(
                "waiting for stock, {} more at most",
                show_duration(left)
            )));
            self.unless_stopped(sleep(backoff.next_delay().min(left))).await?;
        }
    }

    fn describe_new_pod(self, number: u32) -> String {
        let attempt = self.handle.attempt(number);
        let place = attempt.data_center.map(|center| format!(" in {center}")).unwrap_or_default();
        let pod = crate::util::text::join(attempt.pod, "");
        let words = format!(
            "pod {pod}: {} x {}{place} at {}/h",
            attempt.candidate.count, attempt.candidate.gpu, attempt.rate
        );
        if !self.handle.run().events.is_empty() {
            self.handle.record_event(number, &format!("rented {words}"));
        }
        words
    }

    /// Keeps a catalog image out of this run's later plans.
    pub fn mark_image_missing(self, image: &str) {
        self.handle.update(|run| run.job.wanted.missing_images.push(image.into()));
    }

    async fn create(self, placement: &Placement, unproven: &UnprovenRefusal) -> Result<Created> {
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
