//! The loop over a run's attempts: rent a pod, use it, and replace it if it is bad.

use super::late_pods::UnprovenRefusal;
use super::outcome::{AttemptError, stopped};
use super::placement::placements;
use super::{Role, Supervisor, refusal};
use crate::cuda::Binary;
use crate::ledger::Attempt;
use crate::protocol::End;
use crate::protocol::{self, Link, Request};
use crate::resolve::Plan;
use crate::run::ConnectedPod;
use crate::run::setup::PodSetup;
use crate::run::{Interrupts, RunHandle};
use crate::transfer::Unsaved;
use crate::util::Cause;
use crate::util::time::secs;
use crate::util::{Exit, Failure, Result, Time};
use std::future::pending;
use std::time::Duration;
use tokio::time::timeout;
use tracing::Instrument;

/// How long a bad pod keeps its host taken, so that the next one lands elsewhere.
const HOLD: Duration = secs(60);

/// How many pods may fail through gpudeploy's own choice of image or request, without counting against --attempts.
const MOST_FREE_ATTEMPTS: usize = 6;

impl Supervisor<'_> {
    pub fn has_attempts_left(self) -> bool {
        let run = self.handle.run();
        let is_free = |attempt: &&Attempt| {
            matches!(attempt.fault, Some(Cause::ImageMissing | Cause::BlockedInQueue))
        };
        let free = run.attempts.iter().filter(is_free).count().min(MOST_FREE_ATTEMPTS);
        run.attempts.len() - free < run.job.attempts as usize
    }

    pub(super) async fn drive(
        self,
        role: Role,
        unproven: &UnprovenRefusal,
    ) -> Result<(), AttemptError> {
        let run = self.handle.run();
        let (mut plan, detach, may_rent, mut current) = match role {
            Role::Start { plan, detach } => {
                (plan, detach, true, run.attempts.first().map(|reused| reused.number))
            }
            Role::TakeOver { may_rent } => {
                let released = run.attempts.last().filter(|attempt| attempt.has_started_job());
                let message = "the process that started the run died before the job was released";
                let orphaned = || {
                    Failure::new(
                        Exit::Interrupted,
                        Cause::ClientDied,
                        message,
                        "start the run again",
                    )
                };
                (None, false, may_rent, Some(released.ok_or_else(orphaned)?.number))
            }
        };
        let (mut program, mut last_fault): (Option<Vec<Binary>>, Option<Failure>) = (None, None);
        loop {
            let number = match current.take() {
                Some(number) => number,
                None => {
                    let program = match &mut program {
                        Some(program) => program,
                        unread => unread.insert(self.handle.local.program()?),
                    };
                    let rented = self.rent_and_track_refusals(program, plan.take(), unproven).await;
                    self.release_held_pods(rented.as_ref().ok().copied());
                    // With no other host to be had, the news is still what the last one did.
                    rented.map_err(|failure| {
                        last_fault
                            .take()
                            .filter(|_| {
                                failure.cause == Cause::OutOfStock
                                    || !run.job.capabilities().is_rented
                                        && failure.exit == Exit::Provider
                            })
                            .unwrap_or(failure)
                    })?
                }
            };
            let failure = match self.use_pod(number, detach).await {
                Err(AttemptError::BadHost(failure) | AttemptError::Fatal(failure))
                    if run.job.wanted.image.is_none() && refusal::is_missing_at_pull(&failure) =>
                {
                    self.mark_image_missing(&self.handle.attempt(number).candidate.image);
                    self.handle.update_attempt(number, |attempt| {
                        attempt.fault = Some(Cause::ImageMissing)
                    });
                    if !(may_rent && self.has_attempts_left()) {
                        let next = refusal::NAME_ANOTHER_IMAGE.into();
                        return Err(Failure { next, ..failure }.into());
                    }
                    self.announce_replacement(
                        number,
                        &format!("{}; trying another image", failure.message),
                    );
                    self.handle.teardown().terminate_pod(number).await.map_err(Failure::from)?;
                    continue;
                }
                Err(AttemptError::BadHost(failure)) => failure,
                Err(AttemptError::Unsuitable(failure, found)) => {
                    program = Some(found);
                    failure
                }
                Err(AttemptError::UserFixable(failure)) => {
                    self.keep_for_debugging(number).await;
                    return Err(failure.into());
                }
                Err(AttemptError::AlreadyOver(end)) => return self.accept_earlier_end(end),
                outcome => return outcome,
            };
            self.handle
                .update_attempt(number, |attempt| attempt.fault = Some(failure.cause.clone()));
            let run = self.handle.run();
            let may_go_on = !run.attempt(number).has_started_job() || run.job.can_resume();
            if !(may_go_on && may_rent && self.has_attempts_left()) {
                return Err(failure.into());
            }
            self.announce_replacement(number, &format!("{}; replacing the pod", failure.message));
            plan = self.give_up(number, program.as_deref()).await?;
            last_fault = Some(failure);
        }
    }

    fn announce_replacement(self, number: u32, message: &str) {
        self.handle.warn(message);
        if let Some(pod) = self.handle.attempt(number).pod {
            self.handle.record_event(number + 1, &format!("pod {pod}: {message}"));
        }
    }

    /// Ends a bad pod, or holds it if the next could only land on the same host. Returns the plan that showed which.
    async fn give_up(self, number: u32, program: Option<&[Binary]>) -> Result<Option<Plan>> {
        let attempt = self.handle.attempt(number);
        // A cluster can be told to leave a node out.
        let could_hold = attempt.is_open()
            && attempt.has_booted()
            && !attempt.has_started_job()
            && !self.handle.run().job.capabilities().can_exclude_host;
        let plan = match program.filter(|_| could_hold) {
            Some(program) => timeout(secs(5), self.plan(program)).await.ok().and_then(Result::ok),
            None => None,
        };
        let best = plan.as_ref().and_then(|plan| {
            placements(&plan.candidates, &self.handle.run().attempts, false).into_iter().next()
        });
        if !(best.is_some_and(|best| best.is_tainted)
            && self.handle.teardown().keep(number, HOLD).await)
        {
            // Two pods must never run one job, or share one cap unseen.
            self.handle.teardown().terminate_pod(number).await?;
        }
        Ok(plan)
    }

    fn release_held_pods(self, next: Option<u32>) {
        for held in self.handle.run().attempts.iter().filter(|attempt| {
            attempt.is_live() && attempt.fault.is_some() && Some(attempt.number) != next
        }) {
            self.handle.teardown().mark_for_termination(held.number);
        }
    }

    async fn keep_for_debugging(self, number: u32) {
        if let Some(span) = self
            .handle
            .run()
            .job
            .on_pod
            .keep_on_failure
            .filter(|_| self.handle.attempt(number).kept_until().is_none())
        {
            self.handle.teardown().keep(number, span).await;
        }
    }

    fn accept_earlier_end(self, end: End) -> Result<(), AttemptError> {
        let number = self
            .handle
            .run()
            .attempts
            .iter()
            .rev()
            .find(|attempt| attempt.has_started_job())
            .map_or(1, |attempt| attempt.number);
        let why =
            "the job had ended before its pod went; `gpudeploy pull` fetches them from the store";
        self.handle.update(|run| {
            (run.attempt_mut(number).end, run.attempt_mut(number).fault) = (Some(end), None);
            run.unsaved = vec![Unsaved { path: "all outputs".into(), why: why.into() }];
        });
        self.outcome_of(number, end)
    }
}
