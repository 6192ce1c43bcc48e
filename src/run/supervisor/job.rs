//! Follows a started job to its end, and saves what is left if its pod is lost first.

use std::future::pending;
use std::sync::Once;

use tokio::sync::watch;

use super::Supervisor;
use super::outcome::AttemptError;
use super::tail::Tail;
use crate::agent::AFTER_SAVING;
use crate::checks::{Stage, StageName, Status};
use crate::protocol::log::Decoder;
use crate::protocol::{self, End, Ending, Link, LinkError, Progress, Request, Saving};
use crate::run::Event;
use crate::run::collector::{Collected, Download};
use crate::transfer::Unsaved;
use crate::transfer::checkpoint::Wholeness;
use crate::util::time::show_duration;
use crate::util::{Cause, Exit, Failure, Time};

/// Where the results of a job that has ended are.
pub enum Finished {
    Downloaded(End),
    /// The store has them all, and they are still to be downloaded.
    InStore,
}

fn status_of(end: End) -> Status {
    match (end.why, end.exit_code) {
        (Ending::Exited, Some(0)) => Status::Passed,
        (Ending::Stopped | Ending::Capped | Ending::Idle, _) => Status::Stopped,
        _ => Status::Failed,
    }
}

impl Supervisor<'_> {
    /// Waits for a request to stop, and passes it to the agent. Never returns.
    pub async fn forward_stop_request(self, link: &Link) -> Result<Option<Finished>, AttemptError> {
        let stop_for_cause = async {
            let failure =
                self.handle.until(|_| Time(i64::MAX), |run| run.stopped_for.clone()).await;
            self.handle
                .warn(&format!("{}; stopping the job and saving its outputs", failure.message));
            let _ = link.tell(Request::Stop).await;
            pending().await
        };
        tokio::select! {
            biased;
            () = self.handle.interrupted(|seen| seen.stops > 0) => {}
            () = self.handle.until(|_| Time(i64::MAX), |run| run.stop_requested.then_some(())) => {}
            () = stop_for_cause => {}
        }
        self.handle.update(|run| run.stop_requested = true);
        self.handle.note(if self.handle.run().stopped_by_down {
            "`gpudeploy down` is stopping the job and saving its outputs"
        } else {
            "stopping the job and saving its outputs; a second Ctrl-C terminates the pod at once"
        });
        let _ = link.tell(Request::Stop).await;
        pending().await
    }

    /// Starts the job, shows its output, and downloads its results. `is_fresh` is false for a job that had already started.
    pub async fn follow_job(
        self,
        number: u32,
        link: &Link,
        is_fresh: bool,
        detach: bool,
        download: &Download,
    ) -> Result<Finished, AttemptError> {
        let run = self.handle.run();
        let status = if is_fresh { None } else { Some(link.status(None, None).await?.0) };
        if status.is_some_and(|status| !status.is_configured && status.job != Progress::NotStarted)
        {
            // The restart lost the store's credentials. Even without them, this machine downloads the outputs.
            let _ = self.configure(number, link).await;
        }
        link.tell(Request::Release { run: run.id.clone() }).await?;
        if detach {
            self.warn_if_pod_key_fails(link).await;
            return Err(AttemptError::Detached);
        }
        let step = self.handle.begin(StageName::Job);
        let mut tail = Tail::new(self.handle, number, link);
        let end = self.wait_for_end(&mut tail, link).await?;
        self.handle.update_attempt(number, |attempt| attempt.end = Some(end));
        if end.why == Ending::Restarted && end.checkpoint == Wholeness::Whole {
            // The next pod resumes from it.
            self.save_checkpoints(link, true).await;
        }
        let mut failed_edits = None;
        if run.job.on_pod.is_dev {
            let outputs = self.handle.local.outputs();
            failed_edits = self.handle.collector().collect_edits(link, &*outputs).await;
        }
        let code = end
            .exit_code
            .map_or("it was lost".into(), |code| format!("it exited with code {code}"));
        let seconds =
            end.at.since(run.attempt(number).job_started_at().unwrap_or(end.at)).as_secs_f64();
        let stage =
            Stage { status: status_of(end), seconds, ..Stage::skipped(StageName::Job, &code) };
        let once = Once::new();
        let show_end = || once.call_once(|| step.show(&stage));
        let from_pod = async {
            self.give_store_a_head_start(number, link, end, &mut tail, &show_end).await;
            let download = (download, failed_edits);
            self.download_from_pod((number, link), end, &mut tail, download, &show_end).await
        };
        let finished = tokio::select! {
            biased;
            () = self.until_store_has_results(number, link, end) => Finished::InStore,
            downloaded = from_pod => downloaded.map(|()| Finished::Downloaded(end))?,
        };
        show_end();
        Ok(finished)
    }

    async fn download_from_pod(
        self,
        (number, link): (u32, &Link),
        end: End,
        tail: &mut Tail<'_>,
        (download, failed_edits): (&Download, Option<Unsaved>),
        show_end: &(impl Fn() + Sync),
    ) -> Result<(), AttemptError> {
        let outputs = self.handle.local.outputs();
        let show_end = async {
            let drained = tail.drain().await;
            show_end();
            drained
        };
        // Both at once, because near a cap there may not be time for one after the other.
        let (drained, mut collected) = tokio::join!(
            show_end,
            self.handle.collector().collect_from_pod(link, Some(end), &*outputs, download)
        );
        collected.failed.extend(failed_edits);
        self.record_collected(number, &collected).await;
        drained?;
        self.handle.collector().warn_of_unnamed_files(link, &collected).await;
        let saving = tail
            .until(|status| Some(status.saving.clone()).filter(|saving| *saving != Saving::Pending))
            .await?;
        if let Saving::Failed(why) = &saving {
            self.handle.warn(&format!("the results are not all in the store: {why}"));
        }
        if !collected.failed.is_empty() && saving != Saving::Done {
            self.keep_for_outputs(number).await;
        }
        Ok(())
    }

    async fn wait_for_end(self, tail: &mut Tail<'_>, link: &Link) -> Result<End, LinkError> {
        let wants_pace = watch::Sender::new(false);
        let progress = |status: &protocol::Status| {
            wants_pace.send_replace(status.wants_pace);
            status.job
        };
        let save = async {
            tokio::join!(self.report_pace(link, &wants_pace), self.save_checkpoints(link, false)).0
        };
        tokio::select! {
            biased;
            end = tail.until_ended(progress) => end,
            never = save => match never {},
        }
    }

    async fn warn_if_pod_key_fails(self, link: &Link) {
        let reply = link.call::<protocol::Status>(&Request::PING, &[]).await;
        if reply.is_ok_and(|(status, _)| status.own_key_works == Some(false)) {
            self.handle.warn("the pod's own key could not read the pod, so the pod may be unable to terminate itself: keep this machine on, or run `gpudeploy gc` from cron");
        }
    }

    async fn keep_for_outputs(self, number: u32) {
        let handle = self.handle;
        if handle.teardown().keep(number, handle.run().job.on_pod.linger).await {
            let left = show_duration(handle.attempt(number).limits.deadline.since(handle.now()));
            handle
                .warn(&format!("the pod is kept for {left} with the outputs that did not arrive"));
        }
    }

    async fn record_collected(self, number: u32, collected: &Collected) {
        self.handle.collector().record(collected, &self.handle.run().outputs_dir).await;
        self.handle.collector().record_arrival(number, collected);
    }

    /// What arrived from a pod that is gone. The rest is named file by file, if the files had been listed.
    fn collected_before_loss(self, download: &Download, why: &str) -> Collected {
        let mut collected = self.handle.collector().collected(download, why);
        if !download.has_begun() {
            let names = self.handle.run().job.on_pod.output_names();
            collected.failed = names.iter().map(|path| Unsaved::new(path, why)).collect();
        }
        collected
    }

    async fn record_loss(self, number: u32, download: &Download, collected: &Collected) {
        self.handle.collector().record(collected, &self.handle.run().outputs_dir).await;
        if download.has_begun() {
            self.handle.collector().record_arrival(number, collected);
        } else {
            self.handle.update(|run| run.unsaved = collected.unsaved());
        }
    }

    /// Handles a pod that cannot be reached after its job started: finds out how the job ended, and saves what is left.
    pub async fn recover_lost_job(
        self,
        number: u32,
        error: AttemptError,
        last_heard: Option<Time>,
        download: &Download,
    ) -> Result<(), AttemptError> {
        let run = self.handle.run();
        // Nothing below needs the pod, and the store is final only once the pod is gone.
        let terminated = self.handle.teardown().terminate_pod(number).await;
        let unreadable_store = tokio::select! {
            biased;
            () = self.handle.interrupted(|seen| seen.stops > 1) => {
                if !self.handle.attempt(number).collected {
                    let why = "the pod was terminated at once, as the second interrupt asked";
                    self.record_loss(number, download, &self.collected_before_loss(download, why)).await;
                }
                None
            }
            result = self.collect_without_pod(number, download) => result.err(),
        };
        let attempt = self.handle.attempt(number);
        let unwatched_for =
            self.handle.now().since(last_heard.or(attempt.job_started_at()).unwrap_or_default());
        let was_away = last_heard.is_none() || unwatched_for >= AFTER_SAVING;
        match (attempt.end, error) {
            (Some(end), _) => self.outcome_of(number, end),
            (None, AttemptError::BadHost(failure)) if terminated.is_err() => Err(failure.into()),
            // It has most likely ended for being idle, and another would only be idle too.
            (None, AttemptError::BadHost(_)) if run.job.on_pod.is_dev && was_away => {
                let message =
                    "the dev pod ended while this machine was away, most likely at its idle limit";
                Err(Failure::new(
                    Exit::Capped,
                    Cause::Idle,
                    message,
                    "`gpudeploy dev` starts a new one",
                )
                .into())
            }
            // The job may have ended, and its pod stopped waiting for us. So the job must not run again.
            (
                None,
                AttemptError::BadHost(_) | AttemptError::Fatal(Failure { exit: Exit::Capped, .. }),
            ) if run.job.on_pod.store.is_none() && unwatched_for >= run.job.on_pod.linger => {
                let message = "the pod was terminated while this machine was away, and the run has no store, so the job's end is unknown";
                Err(Failure::provider(
                    Cause::ResultsExpired,
                    message,
                    "use --volume or --store, or raise --linger",
                )
                .into())
            }
            // The same applies here. A job that can resume reads the store itself, from its next pod.
            (None, AttemptError::BadHost(_))
                if let Some(store) =
                    unreadable_store.filter(|_| was_away && !run.job.can_resume()) =>
            {
                let message = format!(
                    "the pod is gone, and only the store knows whether the job had ended: {}",
                    store.message
                );
                Err(Failure::provider(Cause::EndUnknown, message, store.next).into())
            }
            (None, error) => Err(error),
        }
    }

    /// Downloads the job's results from the store, or else its last checkpoint. Fails if the store cannot be read.
    async fn collect_without_pod(self, number: u32, download: &Download) -> Result<(), Failure> {
        let handle = self.handle;
        let collector = handle.collector();
        let outputs = handle.local.outputs();
        match collector.find_saved().await {
            Ok(Some((store, saved)))
                if saved.attempt == number && handle.attempt(number).collected =>
            {
                let _ = saved.complete_log(&*store, &handle.local.log(number)).await;
                Ok(())
            }
            _ if handle.attempt(number).collected => Ok(()),
            Ok(Some((store, saved))) if saved.attempt == number => {
                let mut decoder = Decoder::default();
                decoder.catch_up(&handle.local.log(number), |_, _| {});
                handle.update_attempt(number, |attempt| attempt.end = Some(saved.end));
                let collected =
                    collector.collect_from_store(&*store, &saved, &*outputs, download).await;
                self.record_collected(number, &collected).await;
                decoder.catch_up(&handle.local.log(number), |stream, data| {
                    handle.reporter.report(Event::Output(stream, data))
                });
                Ok(())
            }
            found => {
                let checkpoint = match collector.collected(download, "").checkpoint.is_empty() {
                    true => collector.collect_checkpoint(&*outputs).await,
                    false => Collected::default(),
                };
                let why = match &found {
                    Err(unreadable) => format!("{}; {}", unreadable.message, unreadable.next),
                    Ok(_)
                        if handle.run().stop_requested
                            && handle.now() < handle.attempt(number).limits.deadline =>
                    {
                        "the run was stopped before it was saved".into()
                    }
                    Ok(_)
                        if download.has_begun()
                            && handle.now() >= handle.attempt(number).limits.deadline =>
                    {
                        "the cap came before it had arrived".into()
                    }
                    Ok(_) if download.has_begun() => {
                        "the pod was lost before it had arrived".into()
                    }
                    Ok(_) if checkpoint.files() > 0 => {
                        "the pod was lost first; the last checkpoint saved is in their place".into()
                    }
                    Ok(_) => "the pod was lost before they were all saved".into(),
                };
                let mut collected = self.collected_before_loss(download, &why);
                collected.merge(checkpoint);
                self.record_loss(number, download, &collected).await;
                found.map(drop)
            }
        }
    }
}
