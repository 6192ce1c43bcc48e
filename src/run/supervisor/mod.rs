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
use self::outcome::{Setback, stopped};
use self::placement::placements;
use super::setup::Staging;
use super::{Interrupts, Session};
use crate::cuda::Binary;
use crate::ledger::Attempt;
use crate::protocol::End;
use crate::provider::slurm::commands::BLOCKED_IN_QUEUE;
use crate::resolve::Plan;
use crate::transfer::Unsaved;
use crate::util::time::secs;
use crate::util::{Exit, Failure, Result, Time};

/// How long a bad pod keeps its host taken, so that the next one lands elsewhere.
const HOLD: Duration = secs(60);

/// How long a pod waits for the next run of its series.
const SPARE: Duration = secs(90);

/// The fault of an attempt whose catalog image was not in its registry.
const IMAGE_MISSING: &str = "image-missing";

/// How many pods may fail through gpudeploy's own choice of image or request, without counting against --attempts.
const MOST_FREE_ATTEMPTS: usize = 6;

pub enum Role {
    /// Starts the run from this plan, or on a pod that it took over.
    Start { plan: Option<Plan>, detach: bool },
    /// Carries on where another process left off.
    TakeOver { may_rent: bool },
}

/// Takes the run to its end, or until it is detached. The caller holds the run's lock.
pub async fn supervise(session: &Session, role: Role) {
    let work = async {
        let unproven = UnprovenRefusal::default();
        let outcome = tokio::select! {
            biased;
            outcome = session.drive(role, &unproven) => outcome,
            never = session.watch_for_late_pods(&unproven) => match never {},
        };
        session.finish_watching(&unproven).await;
        outcome
    };
    see_through(session, work).await
}

/// Keeps the run's deadlines while `work` lasts, and ends its pods however that ends.
pub async fn see_through(session: &Session, work: impl Future<Output = Result<(), Setback>>) {
    let keep_deadlines = async {
        session.keep_deadlines(Duration::ZERO).await;
        pending().await
    };
    let outcome = tokio::select! {
        biased;
        outcome = work => outcome,
        never = keep_deadlines => never,
    };
    if !matches!(outcome, Err(Setback::Detached)) {
        session.spare_pod(outcome.is_ok());
    }
    match outcome {
        Err(Setback::Detached) => session.update(|run| run.detached = true),
        Ok(()) => session.finish(None).await,
        Err(
            Setback::BadHost(failure)
            | Setback::Unsuitable(failure, _)
            | Setback::Mendable(failure)
            | Setback::Over(failure),
        ) => {
            session.finish(Some(failure)).await;
        }
        Err(Setback::AlreadyOver(_)) => session.finish(None).await,
    }
}

impl Session {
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
            matches!(attempt.fault.as_deref(), Some(IMAGE_MISSING | BLOCKED_IN_QUEUE))
        };
        let free = run.attempts.iter().filter(is_free).count().min(MOST_FREE_ATTEMPTS);
        run.attempts.len() - free < run.job.attempts as usize
    }

    async fn drive(&self, role: Role, unproven: &UnprovenRefusal) -> Result<(), Setback> {
        let run = self.run();
        let (mut plan, detach, may_rent, mut current) = match role {
            Role::Start { plan, detach } => {
                (plan, detach, true, run.attempts.first().map(|reused| reused.number))
            }
            Role::TakeOver { may_rent } => {
                let released = run.attempts.last().filter(|attempt| attempt.released_at.is_some());
                let message = "the process that started the run died before the job was released";
                let orphaned = || {
                    Failure::new(Exit::Interrupted, "client-died", message, "start the run again")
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
                                failure.cause == "out-of-stock"
                                    || run.job.own.is_some() && failure.exit == Exit::Provider
                            })
                            .unwrap_or(failure)
                    })?
                }
            };
            let failure = match self.use_pod(number, detach).await {
                Err(Setback::BadHost(failure) | Setback::Over(failure))
                    if run.job.wanted.image.is_none() && refusal::is_missing_at_pull(&failure) =>
                {
                    self.mark_image_missing(&self.attempt(number).candidate.image);
                    self.update_attempt(number, |attempt| {
                        attempt.fault = Some(IMAGE_MISSING.into())
                    });
                    if !(may_rent && self.has_attempts_left()) {
                        let next = refusal::NAME_ANOTHER_IMAGE.into();
                        return Err(Failure { next, ..failure }.into());
                    }
                    self.warn(&format!("{}; trying another image", failure.message));
                    self.end_pod(number).await.map_err(Failure::from)?;
                    continue;
                }
                Err(Setback::BadHost(failure)) => failure,
                Err(Setback::Unsuitable(failure, found)) => {
                    program = Some(found);
                    failure
                }
                Err(Setback::Mendable(failure)) => {
                    self.keep_for_mending(number).await;
                    return Err(failure.into());
                }
                Err(Setback::AlreadyOver(end)) => return self.accept_earlier_end(end),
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
            self.condemn(held.number);
        }
    }

    /// Holds a pod with no job for a while, within the cap. False if its agent cannot be told.
    pub async fn keep(&self, number: u32, span: Duration) -> bool {
        let until = self.now() + span;
        self.update_attempt(number, |attempt| attempt.kept_until = Some(until));
        let _ = timeout(secs(10), self.retime(number)).await;
        let attempt = self.attempt(number);
        let is_told = attempt.is_open()
            && timeout(secs(10), self.link(&attempt).arm(attempt.limits)).await == Ok(Ok(()));
        if !is_told {
            self.condemn(number);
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

    async fn keep_for_mending(&self, number: u32) {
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

    fn accept_earlier_end(&self, end: End) -> Result<(), Setback> {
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

    async fn use_pod(&self, number: u32, detach: bool) -> Result<(), Setback> {
        let link = self.link(&self.attempt(number));
        let is_fresh = self.attempt(number).released_at.is_none();
        let work = async {
            if is_fresh {
                self.unless_stopped(Staging { session: self, number, link: &link }.prove())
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
                () = self.interrupted(|seen| seen.hung_up && seen.stops == 0) => Err(Setback::Detached),
                never = self.pass_on_a_stop(&link) => never,
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = work => outcome,
            setback = self.watch_over(number, &link) => Err(setback),
        };
        match outcome {
            Ok(None) => Ok(()),
            Ok(Some(end)) => self.outcome_of(number, end),
            Err(Setback::Detached) => Err(Setback::Detached),
            Err(setback) if self.attempt(number).released_at.is_some() => {
                self.salvage(number, setback, link.last_heard()).await
            }
            Err(setback) => Err(setback),
        }
    }
}
