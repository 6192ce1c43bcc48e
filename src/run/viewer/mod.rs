//! Looks in on a run that another process may be supervising: its log, its outputs, a command on its pod.

pub mod forward;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::supervisor::collect::Collected;
use super::{Event, Interrupts, RunHandle};
use crate::ledger::State;
use crate::protocol::log::Decoder;
use crate::protocol::{Link, Progress, Request};
use crate::transfer::Folder;
use crate::util::Cause;
use crate::util::time::secs;
use crate::util::{Exit, Failure, Result, random_hex};

const GLANCE: Duration = Duration::from_millis(100);
/// How long a pod that the ledger thinks alive gets to answer.
const PATIENCE: Duration = secs(10);

impl RunHandle {
    /// A line to the run's pod, if its agent answers.
    pub async fn reach(&self) -> Option<Arc<Link>> {
        let attempt = self.refresh().reachable_pod()?.clone();
        let link = self.link(&attempt);
        let is_up = tokio::select! {
            biased;
            answer = timeout(PATIENCE, link.status(None, None)) => matches!(answer, Ok(Ok(_))),
            () = self.pod_is_gone(attempt.number, &link) => false,
        };
        is_up.then_some(link)
    }

    /// As its agent says, whatever the ledger does.
    pub async fn has_job_ended(&self) -> bool {
        let Some(link) = self.reach().await else { return false };
        link.status(None, None)
            .await
            .is_ok_and(|(status, _)| matches!(status.job, Progress::Ended(_)))
    }

    async fn pod_is_gone(&self, number: u32, link: &Link) {
        let (pod, mut pause) = (self.attempt(number).pod.unwrap_or_default(), GLANCE);
        loop {
            sleep(pause).await;
            let is_silent = link.failing_for().is_some();
            let is_closed = is_silent && !self.refresh().attempt(number).is_open();
            if is_closed
                || link.has_lost_agent()
                || is_silent
                    && self
                        .provider
                        .pod(&pod)
                        .await
                        .is_ok_and(|pod| pod.is_none_or(|pod| pod.is_stopped))
            {
                return;
            }
            pause = if is_silent { (pause * 2).min(PATIENCE) } else { GLANCE * 2 };
        }
    }

    /// Shows every pod's output from its start. With `follows`, goes on until the run is over.
    pub async fn show_log(&self, follows: bool) {
        let show = |stream, data: &[u8]| self.reporter.report(Event::Output(stream, data));
        let (mut number, mut decoder) = (1, Decoder::default());
        loop {
            // Read before the log, so that whatever was written before the end is shown.
            let run = self.refresh();
            let is_last_look = !follows || run.state != State::Running;
            let Some(attempt) = run.attempts.get(number as usize - 1) else {
                if is_last_look {
                    return;
                }
                sleep(GLANCE).await;
                continue;
            };
            decoder.catch_up(&self.local.log(number), show);
            if run.state == State::Running && attempt.is_live() && attempt.armed_at.is_some() {
                let link = self.link(attempt);
                let from_pod = async {
                    let (mut seen, mut told) = (None, 0);
                    while let Ok((status, records)) = link.status(seen, Some(decoder.offset)).await
                    {
                        decoder.feed(&records, show);
                        run.priced(number, &status.findings)
                            .iter()
                            .skip(told)
                            .for_each(|finding| self.warn(&finding.message));
                        told = status.findings.len();
                        let is_over = matches!(status.job, Progress::Ended(_));
                        if decoder.offset >= status.log_size && (is_over || !follows) {
                            return;
                        }
                        seen = follows.then_some(status.revision);
                    }
                };
                let gives_up = async {
                    if follows {
                        std::future::pending().await
                    } else {
                        while link.failing_for() < Some(PATIENCE) {
                            sleep(secs(1)).await
                        }
                    }
                };
                tokio::select! {
                    biased;
                    () = from_pod => {}
                    () = self.pod_is_gone(number, &link) => {}
                    () = gives_up => self.warn("the pod does not answer, so this is the log as far as it had reached this machine"),
                }
            }
            if is_last_look || !attempt.is_open() && run.attempts.len() > number as usize {
                if attempt.released_at.is_some()
                    && attempt.end.is_none()
                    && let Ok(Some((store, saved))) = self.find_saved().await
                    && saved.attempt == number
                {
                    let _ = saved.complete_log(&*store, &self.local.log(number)).await;
                }
                decoder.catch_up(&self.local.log(number), show);
                (number, decoder) = (number + 1, Decoder::default());
            } else if attempt.pod.is_none() && run.attempts.len() > number as usize {
                number += 1;
            } else {
                sleep(GLANCE).await;
            }
        }
    }

    /// Fetches the outputs from wherever they now are, and says where that was.
    pub async fn pull(&self, into: &dyn Folder) -> Result<(&'static str, Collected)> {
        if let (Some(link), Some(attempt)) = (self.reach().await, self.run().reachable_pod()) {
            tokio::select! {
                biased;
                collected = self.collect_from_pod(&link, into) => {
                    self.end_once_pulled(&collected).await;
                    return Ok(("pod", collected));
                }
                () = self.pod_is_gone(attempt.number, &link) => {}
            }
        }
        let (saved, run) = (self.find_saved().await, self.refresh());
        if let Ok(Some((store, saved))) = &saved {
            return Ok(("store", self.collect_from_store(&**store, saved, into).await));
        }
        let here = self.local.outputs();
        if run.is_collected()
            && let Ok(listing) = here.list(&run.job.on_pod.output_names()).await
            && (!listing.entries.is_empty() || run.job.on_pod.output_names().is_empty())
        {
            return Ok(("this machine", self.fetch(listing, &*here, into).await));
        }
        match self.collect_checkpoint(into).await {
            Collected { files: 0, absent, .. } if absent.is_empty() => {
                Err(saved.err().unwrap_or_else(|| {
                    let next = "use --volume or --store to keep results beyond the pod";
                    Failure::provider(
                        Cause::NothingSaved,
                        format!("run {} has no pod that answers, and no saved outputs", run.id),
                        next,
                    )
                }))
            }
            collected => Ok(("last checkpoint", collected)),
        }
    }

    /// A pod that was kept for its outputs alone has no more use once they are here.
    async fn end_once_pulled(&self, collected: &Collected) {
        let run = self.refresh();
        let Some(attempt) = run.kept_for_outputs().filter(|_| collected.failed.is_empty()) else {
            return;
        };
        self.record_arrival(attempt.number, collected);
        let has_failed = run.failure.as_ref().is_some_and(|failure| failure.exit == Exit::Failed);
        let is_held = match run.job.on_pod.keep_on_failure.filter(|_| has_failed) {
            Some(span) => self.keep(attempt.number, span).await,
            None => false,
        };
        if !is_held {
            self.end_now().await;
        }
        self.note(&self.run().summary(self.now()));
    }

    /// Runs a command beside the job, with no input, and returns its exit code.
    pub async fn exec(&self, argv: &[String]) -> Result<i32> {
        let unreachable = |why: String| {
            Failure::provider(
                Cause::AgentUnreachable,
                why,
                "`gpudeploy ps` shows the runs that have a pod",
            )
        };
        let (link, run) = (self.reach().await, self.run());
        let (link, attempt) = link
            .zip(run.reachable_pod())
            .ok_or_else(|| unreachable(format!("run {} has no pod that answers", run.id)))?;
        let id = random_hex(8);
        let follow = link
            .execute(&id, argv, |stream, data| self.reporter.report(Event::Output(stream, data)));
        let outcome = tokio::select! {
            biased;
            outcome = follow => outcome.map_err(|error| unreachable(error.to_string())),
            () = self.interrupted(Interrupts::any) => Ok(130),
            () = self.pod_is_gone(attempt.number, &link) => return Err(unreachable("the pod went while the command ran".into())),
        };
        let _ = timeout(PATIENCE, link.tell(Request::EndExec { id })).await;
        outcome
    }

    /// Asks whoever supervises the run to stop it. The agent is told directly, which is quicker than the ledger.
    pub async fn request_stop(&self) {
        self.update(|run| run.stop_requested |= run.state == State::Running);
        if let Some(attempt) = self.run().reachable_pod() {
            let _ = timeout(secs(3), self.link(attempt).tell(Request::Stop)).await;
        }
    }

    /// Returns once the run is over and its supervisor is done with its pods.
    pub async fn settled(&self) {
        while !self.refresh().is_settled() {
            sleep(GLANCE).await;
        }
    }
}
