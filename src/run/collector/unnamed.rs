//! Warns of the files that a job wrote and that are not downloaded.

use std::collections::HashSet;

use super::{Collected, Collector, checkpoint};
use crate::protocol::Link;
use crate::protocol::outputs::unnamed_files;
use crate::run::edits;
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
        if run.series.is_some() || !collected.failed.is_empty() {
            return;
        }
        // Files that `setup` and the installers wrote are not results.
        let builds = run.job.on_pod.install.setup.is_some() || run.job.on_pod.installs_python();
        let job_started_at =
            run.attempts.last().and_then(|attempt| attempt.job_started_at()).filter(|_| builds);
        let is_older = |entry: &Entry| {
            job_started_at.is_some_and(|at| entry.modified_ns / 1_000_000 < at.0 - CLOCK_SLACK_MS)
        };
        let look = async {
            let job = &run.job.on_pod;
            let mut written = unnamed_files(link, job, job.output_names_in_folder()).await.ok()?;
            written.retain(|entry| {
                !(is_older(entry)
                    || [tune::CONFIG_FILE, tune::SCRIPT_FILE].contains(&&*entry.path)
                    || job.is_dev && edits::folder_of(&run).join(&entry.path).exists())
            });
            if written.is_empty() {
                return None;
            }
            let uploads = self.uploads().await;
            let unfinished = checkpoint::unfinished_folder(&run.id);
            let here: HashSet<&str> = uploads
                .iter()
                .chain(&collected.arrived)
                .map(|entry| entry.path.trim_start_matches(&unfinished))
                .collect();
            written.retain(|entry| !here.contains(&*entry.path));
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
