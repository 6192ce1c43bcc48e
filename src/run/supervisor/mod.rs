//! The course of a run: rent, prove, release, follow, collect, and end the pod on every path.

pub mod follow;
mod job;
mod late_pods;
mod liveness;
pub mod outcome;
pub mod placement;
mod refusal;
mod rent;

use std::future::pending;
use std::time::Duration;

use tokio::time::timeout;
use tracing::Instrument;

use self::late_pods::UnprovenRefusal;
use self::outcome::{AttemptError, stopped};
use self::placement::placements;
use super::ConnectedPod;
use super::setup::PodSetup;
use super::{Interrupts, RunHandle};
use crate::cuda::Binary;
use crate::ledger::Attempt;
use crate::protocol::End;
use crate::protocol::{self, Link, Request};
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
            outcome = handle.supervisor().drive(role, &unproven) => outcome,
            never = handle.supervisor().watch_for_late_pods(&unproven) => match never {},
        };
        handle.supervisor().finish_watching(&unproven).await;
        outcome
    };
    let span = tracing::info_span!("run", id = %handle.run().id);
    with_teardown(handle, work).instrument(span).await
}

/// Keeps the run's deadlines while `work` lasts, and ends its pods however that ends.
pub async fn with_teardown(
    handle: &RunHandle,
    work: impl Future<Output = Result<(), AttemptError>>,
) {
    let keep_deadlines = async {
        handle.teardown().keep_deadlines(Duration::ZERO).await;
        pending().await
    };
    let outcome = tokio::select! {
        biased;
        outcome = work => outcome,
        never = keep_deadlines => never,
    };
    if !matches!(outcome, Err(AttemptError::Detached)) {
        handle.supervisor().spare_pod(outcome.is_ok());
    }
    match outcome {
        Err(AttemptError::Detached) => handle.update(|run| run.detached = true),
        Ok(()) => handle.teardown().finish(None).await,
        Err(
            AttemptError::BadHost(failure)
            | AttemptError::Unsuitable(failure, _)
            | AttemptError::UserFixable(failure)
            | AttemptError::Fatal(failure),
        ) => {
            handle.teardown().finish(Some(failure)).await;
        }
        Err(AttemptError::AlreadyOver(_)) => handle.teardown().finish(None).await,
    }
}

/// Takes one run to its end: it rents pods, replaces bad ones, and follows the job.
#[derive(Clone, Copy)]
pub struct Supervisor<'a> {
    pub(super) handle: &'a RunHandle,
}

impl Supervisor<'_> {
    /// Before the job is released, every kind of interruption stops the run.
    pub async fn unless_stopped<T>(self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.handle.interrupted(Interrupts::any) => Err(stopped()),
            () = self.handle.until(|_| Time(i64::MAX), |run| run.stop_requested.then_some(())) => Err(stopped()),
            done = work => Ok(done),
        }
    }

    pub fn has_attempts_left(self) -> bool {
        let run = self.handle.run();
        let is_free = |attempt: &&Attempt| {
            matches!(attempt.fault, Some(Cause::ImageMissing | Cause::BlockedInQueue))
        };
        let free = run.attempts.iter().filter(is_free).count().min(MOST_FREE_ATTEMPTS);
        run.attempts.len() - free < run.job.attempts as usize
    }

    async fn drive(self, role: Role, unproven: &UnprovenRefusal) -> Result<(), AttemptError> {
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

    /// Leaves the pod for the next run of the series, if it has no results that are still wanted.
    fn spare_pod(self, has_succeeded: bool) {
        let (run, until) = (self.handle.run(), self.handle.now() + SPARE);
        let is_free = |attempt: &&Attempt| {
            let is_done = if run.job.on_pod.command.is_some() {
                attempt.collected && run.finished().is_some()
            } else {
                has_succeeded
            };
            is_done
                && attempt.is_live()
                && attempt.fault.is_none()
                && !attempt.is_marked_for_termination()
                && attempt.kept_until().is_none()
        };
        let hands_over =
            run.series.as_ref().is_some_and(|series| series.hands_over) && !run.stop_requested;
        if let Some(attempt) = run.attempts.last().filter(is_free).filter(|_| hands_over) {
            self.handle.update_attempt(attempt.number, |attempt| attempt.keep_for_next_run(until));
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

    /// The pod of an attempt that `rent` returned, or that another run handed over.
    pub fn connect(self, number: u32) -> Result<ConnectedPod, AttemptError> {
        let pod = self.handle.connect(&self.handle.attempt(number));
        pod.ok_or_else(|| outcome::lost(Cause::HostLost, "the run has no pod"))
    }

    async fn use_pod(self, number: u32, detach: bool) -> Result<(), AttemptError> {
        let pod = self.connect(number)?;
        let link = pod.link.clone();
        link.follow_debug_log();
        let is_fresh = !self.handle.attempt(number).has_started_job();
        let work = async {
            if is_fresh {
                self.unless_stopped(PodSetup::new(self.handle, &pod).run_stages()).await??;
                if self.handle.run().job.on_pod.command.is_none() {
                    return Ok(None);
                }
                let now = self.handle.now();
                self.handle.commit(|run| run.attempt_mut(number).mark_job_started(now))?;
            }
            tokio::select! {
                biased;
                () = self.handle.interrupted(|seen| seen.stops > 1) => Err(stopped().into()),
                end = self.follow_job(number, &link, is_fresh, detach) => end.map(Some),
                () = self.handle.interrupted(|seen| seen.hung_up && seen.stops == 0) => Err(AttemptError::Detached),
                never = self.forward_stop_request(&link) => never,
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = work => outcome,
            error = self.watch_pod(&pod) => Err(error),
        };
        // A pod that failed before its job has not sent its latest debug lines yet.
        if outcome.is_err()
            && !self.handle.attempt(number).has_started_job()
            && link.last_heard().is_some()
            && link.failing_for().is_none()
        {
            let _ = timeout(secs(1), link.status(None, None)).await;
        }
        match outcome {
            Ok(None) => Ok(()),
            Ok(Some(end)) => self.outcome_of(number, end),
            Err(AttemptError::Detached) => Err(AttemptError::Detached),
            Err(error) if self.handle.attempt(number).has_started_job() => {
                self.salvage(number, error, link.last_heard()).await
            }
            Err(error) => Err(error),
        }
    }
}

impl Supervisor<'_> {
    pub async fn configure(self, number: u32, link: &Link) -> Result<(), AttemptError> {
        let run = self.handle.run();
        let job = Box::new(protocol::Job {
            run: run.id.clone(),
            attempt: number,
            ..run.job.on_pod.clone()
        });
        Ok(link
            .tell(Request::Configure { job, secrets: Box::new(self.handle.local.secrets()?) })
            .await?)
    }
}
