//! Takes a run from start to end: rent a pod, check it, start and follow the job, download the
//! outputs, and terminate the pod whatever happens.

mod attempts;
mod create;
mod job;
mod late_pods;
mod liveness;
mod market;
pub mod outcome;
pub mod placement;
mod refusal;
mod rent;
mod saving;
mod stored;
pub mod tail;
pub mod term;
mod watch;

use std::future::pending;
use std::time::Duration;

use tokio::time::timeout;
use tracing::Instrument;

use self::job::Finished;
use self::late_pods::UnprovenRefusal;
use self::outcome::{AttemptError, stopped};
use self::term::Followed;
use super::collector::Download;
use super::setup::PodSetup;
use super::{ConnectedPod, Interrupts, RunHandle};
use crate::ledger::Attempt;
use crate::protocol::{self, Link, Request};
use crate::resolve::Plan;
use crate::util::time::secs;
use crate::util::{Cause, Result, Time};

/// How long a pod waits for the next run of its series.
const WAIT_FOR_NEXT_RUN: Duration = secs(90);

/// How this process comes to supervise a run.
pub enum Role {
    /// Starts the run from this plan, or on a pod that it took over.
    Start { plan: Option<Plan>, detach: bool },
    /// Continues a run that another process was supervising.
    TakeOver { may_rent: bool },
    /// Continues a run whose supervisor is alive, but stopped or blocked.
    Relieve { may_rent: bool },
}

impl Role {
    fn may_rent(&self) -> bool {
        !matches!(self, Self::TakeOver { may_rent: false } | Self::Relieve { may_rent: false })
    }
}

/// Takes the run to its end, or until it is detached. The caller holds the run's lock, or relieves the process that does.
pub async fn supervise(handle: &RunHandle, mut role: Role) {
    let may_rent = role.may_rent();
    let detach = matches!(role, Role::Start { detach: true, .. });
    while term::unless_replaced(handle, lead(handle, role)).await.is_none() {
        handle.note("another gpudeploy process took over the run while this one was stopped or could not print");
        if term::follow(handle, detach).await == Followed::ToTheEnd {
            return;
        }
        role = Role::Relieve { may_rent };
    }
}

async fn lead(handle: &RunHandle, role: Role) {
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

/// Enforces the run's deadlines during `work`, and then terminates its pods, whatever the result.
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
        handle.supervisor().keep_pod_for_next_run(outcome.is_ok());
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
    /// Does `work`, unless the run is stopped first. Before the job starts, any interrupt stops the run.
    pub async fn unless_stopped<T>(self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.handle.interrupted(Interrupts::any) => Err(stopped()),
            () = self.handle.until(|_| Time(i64::MAX), |run| run.stop_requested.then_some(())) => Err(stopped()),
            done = work => Ok(done),
        }
    }

    /// Leaves the pod for the next run of the series, if it has no results that are still wanted.
    fn keep_pod_for_next_run(self, has_succeeded: bool) {
        let run = self.handle.run();
        let until = self.handle.now() + WAIT_FOR_NEXT_RUN;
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

    /// The pod of an attempt that `rent` returned, or that another run handed over.
    pub fn connect(self, number: u32) -> Result<ConnectedPod, AttemptError> {
        let pod = self.handle.connect(&self.handle.attempt(number));
        pod.ok_or_else(|| outcome::lost(Cause::HostLost, "the run has no pod"))
    }

    /// Sets up one pod, and follows the job on it to its end.
    async fn use_pod(self, number: u32, detach: bool) -> Result<(), AttemptError> {
        let pod = self.connect(number)?;
        let link = pod.link.clone();
        link.follow_debug_log();
        let download = Download::default();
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
                end = self.follow_job(number, &link, is_fresh, detach, &download) => end.map(Some),
                () = self.handle.interrupted(|seen| seen.hung_up && seen.stops == 0) => Err(AttemptError::Detached),
                never = self.forward_stop_request(&link) => never,
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = work => outcome,
            error = self.watch_pod(&pod) => Err(error),
        };
        self.read_traffic(number, &link).await;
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
            Ok(Some(Finished::Downloaded(end))) => self.outcome_of(number, end),
            Ok(Some(Finished::InStore)) => {
                self.handle.teardown().terminate_finished_pod(number).await;
                let gone = outcome::lost(Cause::HostLost, "the pod is gone");
                self.recover_lost_job(number, gone, link.last_heard(), &download).await
            }
            Err(AttemptError::Detached) => Err(AttemptError::Detached),
            Err(error) if self.handle.attempt(number).has_started_job() => {
                self.recover_lost_job(number, error, link.last_heard(), &download).await
            }
            Err(error) => Err(error),
        }
    }

    /// Sends the job's settings and secrets to the agent.
    pub async fn configure(self, number: u32, link: &Link) -> Result<(), AttemptError> {
        let run = self.handle.run();
        let job = Box::new(protocol::Job {
            run: run.id.clone(),
            attempt: number,
            notice: run.notice_facts(self.handle.now()),
            ..run.job.on_pod.clone()
        });
        Ok(link
            .tell(Request::Configure { job, secrets: Box::new(self.handle.local.secrets()?) })
            .await?)
    }
}
