//! Rents one pod: tries each candidate in turn, and waits for stock if the user allows that.

use std::collections::VecDeque;

use tokio::time::{Instant, sleep};

use super::create::Created;
use super::late_pods::UnprovenRefusal;
use super::placement::{Placement, placements};
use super::{Supervisor, refusal};
use crate::checks::StageName;
use crate::cuda::Binary;
use crate::provider::CreateError;
use crate::resolve::Plan;
use crate::run::Event;
use crate::run::planning::avoiding_bad_hosts;
use crate::util::time::{secs, show_duration};
use crate::util::{Backoff, Cause, Result, text};

/// The result of trying the candidates of one plan.
enum Round {
    /// The attempt with this number has a pod.
    Rented(u32),
    /// A catalog image is missing, so a new plan is needed.
    ImageMissing,
    AllRefused(Vec<CreateError>),
}

impl Supervisor<'_> {
    pub async fn plan(self, program: &[Binary]) -> Result<Plan> {
        let handle = self.handle;
        let wanted =
            avoiding_bad_hosts(&handle.run().job.wanted, &handle.providers, Some(&handle.ledger));
        let warn = |message: &str| handle.warn(message);
        Ok(handle.providers.plan(&wanted, program, &handle.catalog, &warn).await?)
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
        let job = self.handle.run().job.clone();
        let started = Instant::now();
        let step = self.handle.begin(StageName::Rent);
        let mut backoff = Backoff::new(secs(2), secs(30));
        loop {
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
            let refusals = match self.try_candidates(&plan, unproven).await? {
                Round::Rented(number) => {
                    step.done(self.describe_new_pod(number));
                    return Ok(number);
                }
                Round::ImageMissing => continue,
                Round::AllRefused(refusals) => refusals,
            };
            let failure =
                refusal::of_every_candidate(&refusals).unwrap_or_else(|| refusal::of_plan(&plan));
            let is_stock = failure.cause == Cause::OutOfStock || plan.is_out_of_stock();
            let Some(left) = job
                .wait_for_stock
                .filter(|_| is_stock)
                .and_then(|wait| wait.checked_sub(started.elapsed()))
            else {
                return Err(failure);
            };
            self.handle.reporter.report(Event::Detail(&format!(
                "waiting for stock, {} more at most",
                show_duration(left)
            )));
            self.unless_stopped(sleep(backoff.next_delay().min(left))).await?;
        }
    }

    async fn try_candidates(self, plan: &Plan, unproven: &UnprovenRefusal) -> Result<Round> {
        let run = self.handle.run();
        let job = &run.job;
        let mut refusals = Vec::new();
        let is_pinned = job.wanted.data_center.is_some();
        let mut queue = VecDeque::from(placements(&plan.candidates, &run.attempts, is_pinned));
        while let Some(placement) = queue.front().cloned() {
            let site = job.target.site_of(&placement.candidate);
            let is_elsewhere = |other: &Placement| job.target.site_of(&other.candidate) != site;
            match self.create(&placement, unproven).await? {
                Created::Pod(number) => return Ok(Round::Rented(number)),
                Created::Refused(error) => {
                    let gpu = &placement.candidate.gpu;
                    self.handle.note(&format!("{gpu} is not available ({error})"));
                    refusals.push(error);
                    queue.pop_front();
                }
                Created::ImageRefused(error) => {
                    let image = &placement.candidate.image;
                    if job.wanted.image.is_some() {
                        return Err(refusal::of_named_image(site, image, &error));
                    }
                    self.handle.warn(&format!("{error}; trying another image"));
                    self.mark_image_missing(image);
                    return Ok(Round::ImageMissing);
                }
                Created::Unanswered(error) if !self.has_attempts_left() => {
                    return Err(error.error.into());
                }
                Created::CloudFailed(error) | Created::Unanswered(error)
                    if queue.iter().any(is_elsewhere) =>
                {
                    self.handle.warn(&format!("{error}; going on without {}", site.title()));
                    queue.retain(is_elsewhere);
                }
                Created::CloudFailed(error) => return Err(error.error.into()),
                Created::Unanswered(error) => self.handle.warn(&format!(
                    "{error}; no pod has appeared, so trying again under a new name"
                )),
            }
        }
        Ok(Round::AllRefused(refusals))
    }

    fn describe_new_pod(self, number: u32) -> String {
        let attempt = self.handle.attempt(number);
        let place = attempt.data_center.map(|center| format!(" in {center}")).unwrap_or_default();
        let pod = text::join(attempt.pod, "");
        let run = self.handle.run();
        let cloud = run
            .job
            .target
            .market()
            .map(|_| format!(" on {}", run.site_of(number).title()))
            .unwrap_or_default();
        let bid = if attempt.candidate.is_bid() { ", as a bid" } else { "" };
        let description = format!(
            "pod {pod}: {} x {}{cloud}{place} at {}/h{bid}",
            attempt.candidate.count, attempt.candidate.gpu, attempt.rate
        );
        if !self.handle.run().events.is_empty() {
            self.handle.record_event(number, &format!("rented {description}"));
        }
        description
    }

    /// Keeps a catalog image out of this run's later plans.
    pub fn mark_image_missing(self, image: &str) {
        self.handle.update(|run| run.job.wanted.missing_images.push(image.into()));
    }
}
