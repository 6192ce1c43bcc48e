//! Takes a new pod from its boot to the start of the job.

mod environment;
mod fetches;
mod files;
mod nodes;
mod stages;

use super::handle::Step;
use super::supervisor::outcome::AttemptError;
use super::{ConnectedPod, Event, RunHandle};
use crate::checks::{Stage, StageName};
use crate::ledger::budget;
use crate::protocol::Link;
use crate::util::Failure;

/// Runs the stages that come before the job, on one pod.
#[derive(Clone, Copy)]
pub struct PodSetup<'a> {
    pub handle: &'a RunHandle,
    /// The number of the pod's attempt.
    pub number: u32,
    pub pod_id: &'a str,
    pub link: &'a Link,
}

/// The image's digest, from the line that Docker prints at the end of a pull.
fn pulled_digest(line: &str) -> Option<&str> {
    let digest = line.trim().strip_prefix("Digest: ")?;
    digest
        .strip_prefix("sha256:")
        .filter(|hash| hash.len() == 64 && hex::decode(hash).is_ok())
        .map(|_| digest)
}

impl<'a> PodSetup<'a> {
    pub fn new(handle: &'a RunHandle, pod: &'a ConnectedPod) -> Self {
        Self { handle, number: pod.number, pod_id: &pod.id, link: &pod.link }
    }

    pub async fn run_stages(&self) -> Result<(), AttemptError> {
        let handle = self.handle;
        let run = handle.run();
        let uploads = handle.uploads()?.list(&run.job.upload_names()).await;
        let mut uploads = uploads.map_err(|error| {
            Failure::input(format!("the uploads cannot be listed: {error}"), "check the paths")
        })?;
        run.job.on_pod.mark_programs(&mut uploads.entries);
        self.boot().await?;
        let host = if run.job.capabilities().is_rented {
            self.host(&uploads).await?
        } else {
            self.own_host().await?
        };
        self.smoke(&host).await?;
        // Not before the gate, which measures the disk and the CPUs.
        tokio::try_join!(self.start_inputs(), self.store())?;
        self.set_up(&host, &uploads).await?;
        tokio::join!(self.program(&host), self.record_packages()).0?;
        self.other_nodes().await?;
        if run.series.is_some() {
            self.note_stale_outputs().await?;
        }
        if run.has_started_job() {
            self.record(
                &handle.begin(StageName::Trial),
                Stage::skipped(StageName::Trial, "it passed on an earlier pod"),
            );
            self.restore().await
        } else {
            self.trial().await
        }
    }

    /// Starts the agent, and sends it the deadline and the job's settings.
    pub async fn boot(&self) -> Result<(), AttemptError> {
        let handle = self.handle;
        let attempt = handle.attempt(self.number);
        let step = handle.begin(StageName::Boot);
        self.start_agent().await?;
        if !attempt.queued.is_zero() && !attempt.has_booted() {
            let now = handle.now();
            handle.update(|run| {
                run.attempt_mut(self.number).leave_queue(now);
                run.attempt_mut(self.number).limits =
                    budget::limits(run, run.attempt(self.number), now);
            });
        }
        let (armed, configured, status) = tokio::join!(
            self.link.arm(handle.attempt(self.number).limits),
            handle.supervisor().configure(self.number, self.link),
            self.link.status(None, None)
        );
        armed?;
        configured?;
        let status = status?.0;
        let now = handle.now();
        handle.update(|run| {
            run.simulated |= status.simulated;
            let attempt = run.attempt_mut(self.number);
            attempt.mark_booted(now);
            attempt.node.clone_from(&status.node);
        });
        if status.simulated && !handle.run().is_rehearsal {
            handle
                .note("this pod is SIMULATED: nothing in this run is evidence about real hardware");
            handle.write_record_to_store().await;
        }
        let place = self.whereabouts(status.node);
        step.done(format!("the agent is up{place}, and has set the deadline"));
        Ok(())
    }

    async fn start_agent(&self) -> Result<(), AttemptError> {
        let handle = self.handle;
        let agent = handle.local.agent()?;
        let on_step = |detail: &str| {
            handle.reporter.report(Event::Detail(detail));
            if let Some(digest) = pulled_digest(detail) {
                handle.update_attempt(self.number, |attempt| {
                    attempt.image_digest = Some(digest.into())
                });
            }
        };
        if let Err(refused) = handle
            .provider(self.number)
            .boot(self.pod_id, self.link, &agent, &handle.catalog, &on_step)
            .await
        {
            handle.update(|run| {
                if let Some(image) = &mut run.job.wanted.image {
                    image.cuda = image.cuda.max(refused.needs_cuda);
                }
            });
            return Err(if refused.is_hosts_fault {
                AttemptError::BadHost(refused.failure)
            } else {
                refused.failure.into()
            });
        }
        if let Some(address) = handle.provider(self.number).address(self.pod_id) {
            handle.update_attempt(self.number, |attempt| attempt.address = Some(address.clone()));
        }
        Ok(())
    }

    fn whereabouts(&self, node: Option<String>) -> String {
        let run = self.handle.run();
        match &run.attempt(self.number).candidate.image {
            image if image.is_empty() => node.map(|node| format!(" on {node}")).unwrap_or_default(),
            image => format!(" in {}", run.rehearsal_image.as_ref().unwrap_or(image)),
        }
    }

    /// Shows a finished stage, and adds it to the attempt's record.
    pub fn record(&self, step: &Step, stage: Stage) {
        step.show(&stage);
        self.handle.update_attempt(self.number, |attempt| {
            // A process that takes over from a stopped one goes through the stages again.
            attempt.stages.retain(|earlier| earlier.name != stage.name);
            attempt.stages.push(stage.clone());
        });
    }
}
