//! The course of a run: rent, prove, release, follow, collect, and end the pod on every path.

pub mod collect;
pub mod follow;
mod job;
mod late_pods;
pub mod outcome;
pub mod placement;
mod refusal;
mod rent;

use std::future::pending;
use std::time::Duration;

use tokio::time::timeout;

use self::late_pods::UnprovenRefusal;
use self::outcome::{AttemptError, stopped};
use self::placement::placements;
use super::setup::PodSetup;
use super::{Interrupts, RunHandle};
use crate::cuda::Binary;
use crate::ledger::Attempt;
use crate::protocol::End;
use crate::resolve::Plan;
use crate::transfer::Unsaved;
use crate::util::Cause;
use crate::util::time::secs;
use crate::util::{Exit, Failure, Result, Time};

/// How long a bad pod keeps its host taken, so that the next one lands elsewhere.
const HOLD: Duration = secs(60);

/// How long a pod waits for the next run of its series.
const SPARE: Duration = secs(90);

/// How many pods may fail through gpudeploy's own choice of image or request, without counting against --attempts.
const MOST_FREE_ATTEMPTS: usize = 6;

pub enum Role {
    /// Starts the run from this plan, or on a pod that it took over.
    Start { plan: Option<Plan>, detach: bool },
    /// Carries on where another process left off.
    TakeOver { may_rent: bool },
}

/// Takes the run to its end, or until it is detached. The caller holds the run's lock.
pub async fn supervise(handle: &RunHandle, role: Role) {
    let work = async {
        let unproven = UnprovenRefusal::default();
        let outcome = tokio::select! {
            biased;
            outcome = handle.drive(role, &unproven) => outcome,
            never = handle.watch_for_late_pods(&unproven) => match never {},
        };
        handle.finish_watching(&unproven).await;
        outcome
    };
    see_through(handle, work).await
}

/// Keeps the run's deadlines while `work` lasts, and ends its pods however that ends.
pub async fn see_through(handle: &RunHandle, work: impl Future<Output = Result<(), AttemptError>>) {
    let keep_deadlines = async {
        handle.keep_deadlines(Duration::ZERO).await;
        pending().await
    };
    let outcome = tokio::select! {
        biased;
        outcome = work => outcome,
        never = keep_deadlines => never,
    };
    if !matches!(outcome, Err(AttemptError::Detached)) {
        handle.spare_pod(outcome.is_ok());
    }
    match outcome {
        Err(AttemptError::Detached) => handle.update(|run| run.detached = true),
        Ok(()) => handle.finish(None).await,
        Err(
            AttemptError::BadHost(failure)
            | AttemptError::Unsuitable(failure, _)
            | AttemptError::UserFixable(failure)
            | AttemptError::Fatal(failure),
        ) => {
            handle.finish(Some(failure)).await;
        }
        Err(AttemptError::AlreadyOver(_)) => handle.finish(None).await,
    }
}

impl RunHandle {
    /// Before the job is released, every kind of interruption stops the run.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.interrupted(Interrupts::any) => Err(stopped()),
            () = self.until(|_| Time(i64::MAX), |run| run.stop_requested.then_some(())) => Err(stopped()),
            done = work => Ok(done),
        }
    }

    pub fn has_attempts_left(&self) -> bool {
        let run = self.run();
        let is_free = |attempt: &&Attempt| {
            matches!(attempt.fault, Some(Cause::ImageMissing | Cause::BlockedInQueue))
        };
        let free = run.attempts.iter().filter(is_free).count().min(MOST_FREE_ATTEMPTS);
        run.attempts.len() - free < run.job.attempts as usize
    }

    async fn drive(&self, role: Role, unproven: &UnprovenRefusal) -> Result<(), AttemptError> {
        let run = self.run();
        let (mut plan, detach, may_rent, mut current) = match role {
            Role::Start { plan, detach } => {
                (plan, detach, true, run.attempts.first().map(|reused| reused.number))
            }
            Role::TakeOver { may_rent } => {
                let released = run.attempts.last().filter(|attempt| attempt.released_at.is_some());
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
                        unread => unread.insert(self.local.program()?),
                    };
                    let rented = self.rent_noting(program, plan.take(), unproven).await;
                    self.release_held_pods(rented.as_ref().ok().copied());
                    // With no other host to be had, the news is still what the last one did.
                    rented.map_err(|failure| {
                        last_fault
                            .take()
                            .filter(|_| {
                                failure.cause == Cause::OutOfStock
                                    || run.job.own.is_some() && failure.exit == Exit::Provider
                            })
                            .unwrap_or(failure)
                    })?
                }
            };
            let failure = match self.use_pod(number, detach).await {
                Err(AttemptError::BadHost(failure) | AttemptError::Fatal(failure))
                    if run.job.wanted.image.is_none() && refusal::is_missing_at_pull(&failure) =>
                {
                    self.mark_image_missing(&self.attempt(number).candidate.image);
                    self.update_attempt(number, |attempt| {
                        attempt.fault = Some(Cause::ImageMissing)
                    });
                    if !(may_rent && self.has_attempts_left()) {
                        let next = refusal::NAME_ANOTHER_IMAGE.into();
                        return Err(Failure { next, ..failure }.into());
                    }
                    self.warn(&format!("{}; trying another image", failure.message));
                    self.end_pod(number).await.map_err(Failure::from)?;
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
            self.update_attempt(number, |attempt| attempt.fault = Some(failure.cause.clone()));
            let run = self.run();
            let may_go_on = run.attempt(number).released_at.is_none() || run.job.can_resume();
            if !(may_go_on && may_rent && self.has_attempts_left()) {
                return Err(failure.into());
            }
            self.warn(&format!("{}; replacing the pod", failure.message));
            plan = self.give_up(number, program.as_deref()).await?;
            last_fault = Some(failure);
        }
    }

    /// Ends a bad pod, or holds it if the next could only land on the same host. Returns the plan that showed which.
    async fn give_up(&self, number: u32, program: Option<&[Binary]>) -> Result<Option<Plan>> {
        let attempt = self.attempt(number);
        // A cluster can be told to leave a node out.
        let could_hold = attempt.is_open()
            && attempt.armed_at.is_some()
            && attempt.released_at.is_none()
            && self.run().job.own.is_none();
        let plan = match program.filter(|_| could_hold) {
            Some(program) => timeout(secs(5), self.plan(program)).await.ok().and_then(Result::ok),
            None => None,
        };
        let best = plan.as_ref().and_then(|plan| {
            placements(&plan.candidates, &self.run().attempts, false).into_iter().next()
        });
        if !(best.is_some_and(|best| best.is_tainted) && self.keep(number, HOLD).await) {
            // Two pods must never run one job, or share one cap unseen.
            self.end_pod(number).await?;
        }
        Ok(plan)
    }

    fn release_held_pods(&self, next: Option<u32>) {
        for held in self.run().attempts.iter().filter(|attempt| {
            attempt.is_live() && attempt.fault.is_some() && Some(attempt.number) != next
        }) {
            self.mark_for_termination(held.number);
        }
    }

    /// Holds a pod with no job for a while, within the cap. False if its agent cannot be told.
    pub async fn keep(&self, number: u32, span: Duration) -> bool {
        let until = self.now() + span;
        self.update_attempt(number, |attempt| attempt.kept_until = Some(until));
        let _ = timeout(secs(10), self.sync_deadline(number)).await;
        let attempt = self.attempt(number);
        let is_told = attempt.is_open()
            && timeout(secs(10), self.link(&attempt).arm(attempt.limits)).await == Ok(Ok(()));
        if !is_told {
            self.mark_for_termination(number);
        }
        is_told
    }

    /// Leaves the pod for the next run of the series, if it has no results that are still wanted.
    fn spare_pod(&self, has_succeeded: bool) {
        let (run, until) = (self.run(), self.now() + SPARE);
        let is_free = |attempt: &&Attempt| {
            let is_done = if run.job.on_pod.command.is_some() {
                attempt.collected && run.finished().is_some()
            } else {
                has_succeeded
            };
            is_done
                && attempt.is_live()
                && attempt.fault.is_none()
                && attempt.condemned_at.or(attempt.kept_until).is_none()
        };
        let hands_over =
            run.series.as_ref().is_some_and(|series| series.hands_over) && !run.stop_requested;
        if let Some(attempt) = run.attempts.last().filter(is_free).filter(|_| hands_over) {
            self.update_attempt(attempt.number, |attempt| attempt.spare_until = Some(until));
        }
    }

    async fn keep_for_debugging(&self, number: u32) {
        if let Some(span) = self
            .run()
            .job
            .on_pod
            .keep_on_failure
            .filter(|_| self.attempt(number).kept_until.is_none())
        {
            self.keep(number, span).await;
        }
    }

    fn accept_earlier_end(&self, end: End) -> Result<(), AttemptError> {
        let number = self
            .run()
            .attempts
            .iter()
            .rev()
            .find(|attempt| attempt.released_at.is_some())
            .map_or(1, |attempt| attempt.number);
        let why =
            "the job had ended before its pod went; `gpudeploy pull` fetches them from the store";
        self.update(|run| {
            (run.attempt_mut(number).end, run.attempt_mut(number).fault) = (Some(end), None);
            run.unsaved = vec![Unsaved { path: "all outputs".into(), why: why.into() }];
        });
        self.outcome_of(number, end)
    }

    async fn use_pod(&self, number: u32, detach: bool) -> Result<(), AttemptError> {
        let link = self.link(&self.attempt(number));
        let is_fresh = self.attempt(number).released_at.is_none();
        let work = async {
            if is_fresh {
                self.unless_stopped(PodSetup { handle: self, number, link: &link }.prove())
                    .await??;
                if self.run().job.on_pod.command.is_none() {
                    return Ok(None);
                }
                let now = self.now();
                self.commit(|run| run.attempt_mut(number).released_at = Some(now))?;
            }
            tokio::select! {
                biased;
                () = self.interrupted(|seen| seen.stops > 1) => Err(stopped().into()),
                end = self.see_job_through(number, &link, is_fresh, detach) => end.map(Some),
                () = self.interrupted(|seen| seen.hung_up && seen.stops == 0) => Err(AttemptError::Detached),
                never = self.pass_on_a_stop(&link) => never,
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = work => outcome,
            error = self.watch_over(number, &link) => Err(error),
        };
        match outcome {
            Ok(None) => Ok(()),
            Ok(Some(end)) => self.outcome_of(number, end),
            Err(AttemptError::Detached) => Err(AttemptError::Detached),
            Err(error) if self.attempt(number).released_at.is_some() => {
                self.salvage(number, error, link.last_heard()).await
            }
            Err(error) => Err(error),
        }
    }
}
