//! Warns of the files that a job wrote and that are not downloaded.

use std::collections::HashMap;

use super::{Collected, Collector, checkpoint};
use crate::protocol::Link;
use crate::protocol::outputs::unnamed_files;
use crate::size::tune;
use crate::transfer::Entry;
use crate::util::text;
use crate::util::time::secs;

/// A file's time can lag the clock by one tick of the kernel. Any more would take in the files of a quick `setup`.
const CLOCK_SLACK_MS: i64 = 10;

impl Collector<'_> {
    /// Names the files that the job wrote and that no output covers.
    pub async fn warn_of_unnamed_files(self, link: &Link, collected: &Collected) {
        let run = self.handle.run();
        let job = &run.job.on_pod;
        // A dev pod's files are saved, or named, as edits.
        if run.series.is_some() || job.is_dev || !collected.failed.is_empty() {
            return;
        }
        let started_at = run.last_pod().and_then(|attempt| attempt.job_started_at());
        let is_older = |entry: &Entry| {
            started_at.is_some_and(|at| entry.modified_ns / 1_000_000 < at.0 - CLOCK_SLACK_MS)
        };
        let look = async {
            let mut written = unnamed_files(link, job).await.ok()?;
            // Files that `setup` and the installers wrote are not results.
            written.retain(|entry| {
                !(job.builds_on_pod() && is_older(entry) || tune::is_own_file(&entry.path))
            });
            if written.is_empty() {
                return None;
            }
            let uploads = self.uploads().await;
            let uploaded: HashMap<&str, i64> =
                uploads.iter().map(|entry| (&*entry.path, entry.modified_ns)).collect();
            // A disk may round an upload's time, so that alone does not show a change.
            let is_as_uploaded = |entry: &Entry| {
                let sent_as = uploaded.get(&*entry.path);
                sent_as.is_some_and(|time| *time == entry.modified_ns || is_older(entry))
            };
            let arrived = checkpoint::versions_on_pod(&run.id, &collected.arrived);
            written.retain(|entry| !is_as_uploaded(entry) && !arrived.contains(&entry.version()));
            Some(written).filter(|written| !written.is_empty())
        };
        if let Ok(Some(written)) = tokio::time::timeout(secs(3), look).await {
            let names = text::join(written.iter().take(10).map(|entry| &entry.path), ", ");
            let names = text::excerpt(&self.handle.local.redactor().mask_text(&names));
            self.handle.warn(&format!(
                "not saved, since no --output names {}: {names}",
                if written.len() == 1 { "it".into() } else { format!("these {}", written.len()) }
            ));
        }
    }
}
