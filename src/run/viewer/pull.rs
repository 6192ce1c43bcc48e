//! Downloads a run's outputs on request, from wherever they now are.

use std::path::Path;

use tokio::time::sleep;

use super::{POLL_INTERVAL, Viewer};
use crate::ledger::State;
use crate::protocol::{End, Progress};
use crate::run::ConnectedPod;
use crate::run::collector::{Collected, Download, Wanted};
use crate::run::supervisor::term::beats_end;
use crate::transfer::Folder;
use crate::util::{Cause, Exit, Failure, Result};

impl Viewer<'_> {
    /// Downloads the outputs into the folder at `path`, and says where they came from.
    pub async fn pull(self, into: &dyn Folder, path: &Path) -> Result<(&'static str, Collected)> {
        let collector = self.handle.collector();
        let download = Download::default();
        let mut may_wait = true;
        while let Some(pod) = self.reach().await {
            tokio::select! {
                biased;
                () = self.until_supervisor_downloads(true), if may_wait => {}
                Some(collected) = self.pull_from_pod(&pod, (into, path), &download) => return Ok(("pod", collected)),
                () = self.pod_is_gone(&pod) => break,
            }
            // Two downloads would share the link, and neither might finish before the cap.
            self.handle.note("waiting for the run's own download");
            tokio::select! {
                biased;
                () = self.until_supervisor_downloads(false) => {}
                () = beats_end(self.handle) => {}
            }
            may_wait = false;
            if self.handle.run().is_collected()
                && let Some(collected) = collector.collect_from_here(into).await
            {
                collector.record(&collected, path).await;
                return Ok(("this machine", collected));
            }
        }
        let (from, collected) = match self.pull_without_pod(into).await {
            Ok(found) => found,
            Err(_) if download.has_begun() => {
                ("pod", collector.collected(&download, "the pod was gone before it had arrived"))
            }
            Err(failure) => return Err(failure),
        };
        if from != "pod" && self.handle.run().state != State::Running {
            collector.record(&collected, path).await;
        }
        Ok((from, collected))
    }

    /// Downloads any files of the job's folder. `None` if the pod does not answer.
    pub async fn pull_paths(
        self,
        paths: &[String],
        into: &dyn Folder,
    ) -> Result<Option<Collected>> {
        let Some(pod) = self.reach().await else { return Ok(None) };
        let collected = self
            .while_pod_lives(&pod, self.handle.collector().collect_paths(&pod.link, paths, into))
            .await?;
        Ok(Some(collected))
    }

    /// Downloads what the store has: the results and how the job ended, or else the last checkpoint.
    pub async fn pull_from_store(self, into: &dyn Folder) -> Result<(Option<End>, Collected)> {
        let collector = self.handle.collector();
        if let Some((store, saved)) = collector.find_saved().await? {
            return Ok((
                Some(saved.end),
                collector.collect_from_store(&*store, &saved, into, &Download::default()).await,
            ));
        }
        let collected = collector.collect_checkpoint(into).await;
        if collected.files() == 0 && collected.failed.is_empty() {
            let message =
                format!("the store has no results of run {} so far", self.handle.run().id);
            return Err(Failure::provider(
                Cause::NothingSaved,
                message,
                "pull again when its job has ended; --notify says when that is",
            ));
        }
        Ok((None, collected))
    }

    /// Waits until the run's supervisor is downloading the final outputs, or until it is not.
    async fn until_supervisor_downloads(self, wanted: bool) {
        loop {
            let run = self.handle.refresh();
            let has_outputs_left =
                run.reachable_pod().is_some_and(|pod| pod.end.is_some() && !pod.collected);
            if wanted
                == (run.state == State::Running
                    && has_outputs_left
                    && self.handle.local.last_beat().is_some())
            {
                return;
            }
            sleep(POLL_INTERVAL * 3).await;
        }
    }

    async fn pull_from_pod(
        self,
        pod: &ConnectedPod,
        (into, path): (&dyn Folder, &Path),
        download: &Download,
    ) -> Option<Collected> {
        let collector = self.handle.collector();
        let end = match pod.link.status(None, None).await.ok()?.0.job {
            Progress::Ended(end) => Some(end),
            _ => None,
        };
        let mut collected = if self.handle.attempt(pod.number).is_kept_after_collection() {
            collector.collect_from_kept_pod(&pod.link, Wanted::All, into, download).await
        } else {
            collector.collect_from_pod(&pod.link, end, into, download).await
        };
        if self.handle.run().kept_for_outputs().is_some() {
            collected.failed.extend(collector.collect_edits(&pod.link, into).await);
        }
        if end.is_some() {
            collector.record(&collected, path).await;
        }
        if end.is_some() && collected.failed.is_empty() {
            self.terminate_once_pulled(pod.number, &collected).await;
        }
        Some(collected)
    }

    async fn pull_without_pod(self, into: &dyn Folder) -> Result<(&'static str, Collected)> {
        let collector = self.handle.collector();
        let saved = collector.find_saved().await;
        let run = self.handle.refresh();
        let in_store = saved.as_ref().ok().and_then(Option::as_ref);
        let mut from_store = None;
        if let Some((store, saved)) = in_store {
            let collected =
                collector.collect_from_store(&**store, saved, into, &Download::default()).await;
            if collected.failed.is_empty() || !run.is_collected() {
                return Ok(("store", collected));
            }
            from_store = Some(("store", collected));
        }
        let last_job = run.attempts.iter().rfind(|attempt| attempt.has_started_job());
        if last_job.is_some_and(|attempt| attempt.end.is_some() || attempt.collected)
            && let Some(mut collected) = collector.collect_from_here(into).await
        {
            if !run.is_collected() {
                collector.add_last_checkpoint(&mut collected, into).await;
            }
            return Ok(("this machine", collected));
        }
        if let Some(from_store) = from_store {
            return Ok(from_store);
        }
        let collected = collector.collect_checkpoint(into).await;
        if collected.files() > 0 || !collected.failed.is_empty() {
            return Ok(("last checkpoint", collected));
        }
        Err(saved.err().unwrap_or_else(|| {
            Failure::provider(
                Cause::NothingSaved,
                format!("run {} has no pod that answers, and no saved outputs", run.id),
                "use --volume or --store to keep results after the pod is terminated",
            )
        }))
    }

    /// Terminates a pod that was kept only for its outputs, now that they have all been downloaded.
    async fn terminate_once_pulled(self, number: u32, collected: &Collected) {
        let handle = self.handle;
        // On a full disk, the ledger cannot have recorded that the pod is kept.
        handle.update(|run| run.pulled_at = Some(handle.now()));
        let run = handle.run();
        if run.kept_for_outputs().is_none() && handle.is_recorded() {
            return;
        }
        handle.collector().record_arrival(number, collected);
        let has_failed = run.failure.as_ref().is_some_and(|failure| failure.exit == Exit::Failed);
        let is_wanted = run.finished().is_some() && !run.stopped_by_down;
        let is_held = match run.job.on_pod.kept_after(!has_failed).filter(|_| is_wanted) {
            Some(span) => handle.teardown().keep(number, span).await,
            None => false,
        };
        if !is_held {
            handle.teardown().terminate_now().await;
        }
        handle.collector().remove_saved_checkpoints().await;
        handle.note(&handle.run().summary(handle.now()));
    }
}
