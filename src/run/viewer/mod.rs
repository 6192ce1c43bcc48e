//! Reads a run that another process may be supervising: its log, its outputs, or a command on its pod.

pub mod forward;
mod log;
mod pull;
pub mod ssh;
pub mod streams;

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{ConnectedPod, Event, Interrupts, RunHandle};
use crate::ledger::State;
use crate::protocol::{Progress, Request};

use crate::util::time::secs;
use crate::util::{Backoff, Cause, Failure, Result, random_hex};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long to wait for an answer from a pod that the ledger shows as live.
const ANSWER_TIMEOUT: Duration = secs(10);

/// Looks at a run that another process may be supervising.
#[derive(Clone, Copy)]
pub struct Viewer<'a> {
    pub(super) handle: &'a RunHandle,
}

impl Viewer<'_> {
    /// The run's pod, if its agent answers.
    pub async fn reach(self) -> Option<ConnectedPod> {
        let pod = self.handle.connect(self.handle.refresh().reachable_pod()?)?;
        let is_up = tokio::select! {
            biased;
            answer = timeout(ANSWER_TIMEOUT, pod.link.status(None, None)) => matches!(answer, Ok(Ok(_))),
            () = self.pod_is_gone(&pod) => false,
        };
        is_up.then_some(pod)
    }

    /// Whether the agent says that the job has ended. The ledger may not know yet.
    pub async fn has_job_ended(self) -> bool {
        let Some(pod) = self.reach().await else { return false };
        pod.link
            .status(None, None)
            .await
            .is_ok_and(|(status, _)| matches!(status.job, Progress::Ended(_)))
    }

    /// Returns once the pod or its agent is known to be gone.
    pub async fn pod_is_gone(self, pod: &ConnectedPod) {
        let new_backoff = || Backoff::new(POLL_INTERVAL * 2, ANSWER_TIMEOUT);
        let mut backoff = new_backoff();
        sleep(POLL_INTERVAL).await;
        while !pod.link.has_lost_agent() {
            if pod.link.failing_for().is_none() {
                backoff = new_backoff();
            } else if !self.handle.refresh().attempt(pod.number).is_open()
                || self
                    .handle
                    .provider(pod.number)
                    .get(&pod.id)
                    .await
                    .is_ok_and(|pod| pod.is_none_or(|pod| pod.is_stopped))
            {
                return;
            }
            backoff.wait().await;
        }
    }

    /// Runs a command beside the job, with no input, and returns its exit code.
    pub async fn exec(self, argv: &[String]) -> Result<i32> {
        let unreachable = |why: String| {
            Failure::provider(
                Cause::AgentUnreachable,
                why,
                "`gpudeploy ps` shows the runs that have a pod",
            )
        };
        let pod = self.reach().await.ok_or_else(|| {
            unreachable(format!("run {} has no pod that answers", self.handle.run().id))
        })?;
        self.note_entered(&pod);
        let link = &pod.link;
        let id = random_hex(8);
        let follow = link.execute(&id, argv, |stream, data| {
            self.handle.reporter.report(Event::Output(stream, data))
        });
        let outcome = tokio::select! {
            biased;
            outcome = follow => outcome.map_err(|error| unreachable(error.to_string())),
            () = self.handle.interrupted(Interrupts::any) => Ok(130),
            () = self.pod_is_gone(&pod) => return Err(unreachable("the pod was lost while the command ran".into())),
        };
        let _ = timeout(ANSWER_TIMEOUT, link.tell(Request::EndExec { id })).await;
        outcome
    }

    /// Asks whoever supervises the run to stop it. The agent is told directly, which is quicker than the ledger.
    /// Returns whether it answered.
    pub async fn request_stop(self, by_down: bool) -> bool {
        self.handle.update(|run| {
            if run.state == State::Running {
                run.stopped_by_down |= by_down && !run.stop_requested;
                run.stop_requested = true;
            }
        });
        let pod =
            self.handle.run().reachable_pod().and_then(|attempt| self.handle.connect(attempt));
        let Some(pod) = pod else { return false };
        timeout(secs(3), pod.link.tell(Request::Stop)).await == Ok(Ok(()))
    }

    /// The first Ctrl-C asks the supervisor to stop the run, and the second terminates its pods.
    pub async fn pass_interrupts_on(self) -> Infallible {
        self.handle.interrupted(|seen| seen.stops > 0).await;
        self.request_stop(false).await;
        self.handle.interrupted(|seen| seen.stops > 1).await;
        self.handle.teardown().terminate_now().await;
        std::future::pending().await
    }

    /// Returns once the run has no pod, and will get none.
    pub async fn until_closed(self) {
        while self.handle.refresh().is_open() {
            sleep(secs(1)).await;
        }
    }

    /// Returns once the run is over and its supervisor is done with its pods.
    pub async fn settled(self) {
        while !self.handle.refresh().is_settled() {
            sleep(POLL_INTERVAL).await;
        }
    }
}
