//! The client's part in saving while a job runs, for a run with no store: checkpoints, and the rate of the link.

use std::convert::Infallible;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::Supervisor;
use crate::protocol::{Link, Pace, Request};
use crate::transfer::checkpoint::{SavedCheckpoint, Saver};
use crate::transfer::{Entry, rate};
use crate::util::time::secs;

/// Checkpoint files that are this close in time to the newest one were written together with it.
const ONE_WRITE_NS: i64 = 60_000_000_000;

impl Supervisor<'_> {
    /// Downloads checkpoints to this machine: for as long as it is watching, or once if the job `has_ended`.
    pub async fn save_checkpoints(self, link: &Link, has_ended: bool) {
        let job = self.handle.run().job.on_pod.clone();
        if job.checkpoints.is_empty() || job.store.is_some() {
            return;
        }
        let saver = Saver {
            from: link,
            patterns: &job.checkpoint_names(),
            store: &*self.handle.local.own_store(),
            every: job.checkpoint_every,
            warn: &|problem| self.handle.warn(&problem),
        };
        if !has_ended {
            saver.keep_saving().await;
        } else if let Err(error) = saver.save_final().await {
            self.handle.warn(&format!("the checkpoint was not saved: {error}"));
        }
    }

    /// Once the agent wants to know, tells it how fast the link is and which files need not cross it again.
    pub async fn report_pace(self, link: &Link, is_wanted: &watch::Sender<bool>) -> Infallible {
        drop(is_wanted.subscribe().wait_for(|wanted| *wanted).await);
        let mut pace = Pace::default();
        let mut measured_at: Option<Instant> = None;
        loop {
            if pace.bytes_per_second.is_none()
                || measured_at.is_none_or(|at| at.elapsed() > rate::REMEASURE_EVERY)
            {
                let sample = |_, len| async move {
                    link.call::<()>(&Request::Sample(len), &[]).await.is_ok()
                };
                pace.bytes_per_second = rate::measure(sample).await.or(pace.bytes_per_second);
                measured_at = Some(Instant::now());
            }
            let saved = SavedCheckpoint::read(&*self.handle.local.own_store()).await;
            pace.downloaded = without_newest(saved.unwrap_or_default().entries());
            let _ = link.tell(Request::Pace(pace.clone())).await;
            sleep(secs(if pace.bytes_per_second.is_some() { 60 } else { 2 })).await;
        }
    }
}

/// The job will write about as much again before it ends, so its newest files count as still to be saved.
fn without_newest(mut saved: Vec<Entry>) -> Vec<Entry> {
    let newest = saved.iter().map(|entry| entry.modified_ns).max().unwrap_or_default();
    saved.retain(|entry| entry.modified_ns < newest - ONE_WRITE_NS);
    saved
}
