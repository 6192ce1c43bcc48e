//! Rents one pod. After a crash at any line, the ledger holds enough to remove it.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::Supervisor;
use super::create::Created;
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
}
