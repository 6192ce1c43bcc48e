//! Warns of the files that a job wrote and that are not downloaded.

use std::collections::HashSet;

use super::{Collected, Collector, checkpoint};
use crate::protocol::Link;
use crate::protocol::outputs::is_clutter;
use crate::run::edits;
use crate::size::tune;
use crate::transfer::{Entry, Folder, is_under};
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
        let unfinished = checkpoint::unfinished_folder(&run.id);
        let arrived: HashSet<&str> = collected
            .arrived
            .iter()
            .map(|entry| entry.path.trim_start_matches(&unfinished))
            .collect();
        let look = async {
            let mut written = link.list(&[String::new()]).await.ok()?.entries;
            let uploads = self.uploads().await;
            let uploaded: HashSet<&str> = uploads
                .iter()
                .map(|entry| &*entry.path)
                .chain([tune::CONFIG_FILE, tune::SCRIPT_FILE])
                .collect();
            let inputs = run.job.on_pod.input_places();
            let is_input = is_under(&inputs);
            written.retain(|entry| {
                !(entry.is_dir
                    || is_input(&entry.path)
                    || run.job.on_pod.is_dev && edits::folder_of(&run).join(&entry.path).exists()
                    || uploaded.contains(&*entry.path)
                    || is_older(entry)
                    || arrived.contains(&*entry.path)
                    || is_clutter(&entry.path))
            });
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
