//! Downloads a job's results to this machine, from its pod or from the store.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use indicatif::HumanBytes;

use crate::checks::StageName;
use crate::protocol::Link;
use crate::protocol::results::{OUTPUTS, Saved};
use crate::run::RunHandle;
use crate::size::tune;
use crate::transfer::store::{Store, list_checkpoint, restore_checkpoint};
use crate::transfer::{
    Entry, Folder, Listing, Tree, Unsaved, copy_changed, retry_transfer, take_case_clashes,
};
use crate::util::time::secs;
use crate::util::{Cause, Failure, Result, text};

/// A file's time can lag the clock by one tick of the kernel. Any more would take in the files of a quick `setup`.
const CLOCK_SLACK_MS: i64 = 10;
const RETRY_PAUSES: [Duration; 2] = [secs(1), secs(3)];

/// The result of downloading a job's outputs.
#[derive(Debug, Default)]
pub struct Collected {
    /// The number of files that arrived.
    pub files: usize,
    /// The paths of all the files that were to be downloaded.
    pub paths: HashSet<String>,
    /// Files that exist, but did not arrive.
    pub failed: Vec<Unsaved>,
    /// Outputs that were named but do not exist, or that are not files that can be copied.
    pub absent: Vec<Unsaved>,
}

impl Collected {
    fn nothing(why: impl ToString) -> Self {
        Self {
            failed: vec![Unsaved { path: "all outputs".into(), why: why.to_string() }],
            ..Self::default()
        }
    }

    pub fn unsaved(&self) -> Vec<Unsaved> {
        [&self.failed[..], &self.absent].concat()
    }
}

/// The new files whose name, or whose folder's name, is the last part of the path `missing`.
fn misplaced(missing: &str, written: &[Entry], uploads: &[Entry], fetched: &[Entry]) -> Vec<Entry> {
    let name = missing.rsplit('/').next().unwrap_or_default();
    // A name that matches everything, as in `out/*`, says nothing of where its files went.
    let Some(glob) = globset::Glob::new(name).ok().filter(|_| name.contains(|c| c != '*')) else {
        return Vec::new();
    };
    let matcher = glob.compile_matcher();
    let uploaded: HashSet<(&str, u64, i64)> =
        uploads.iter().map(|entry| (&*entry.path, entry.size, entry.modified_ns)).collect();
    let fetched: HashSet<&str> = fetched.iter().map(|entry| &*entry.path).collect();
    let is_misplaced = |entry: &&Entry| {
        !entry.is_dir
            && !is_clutter(&entry.path)
            && entry.path.split('/').any(|part| part == name || matcher.is_match(part))
            && !uploaded.contains(&(&*entry.path, entry.size, entry.modified_ns))
            && !fetched.contains(&*entry.path)
    };
    written.iter().filter(is_misplaced).cloned().collect()
}

fn is_clutter(path: &str) -> bool {
    path.split('/').any(|part| {
        part.starts_with('.')
            || part.ends_with(".egg-info")
            || ["__pycache__", "site-packages", "node_modules"].contains(&part)
    })
}

/// Downloads a run's results to this machine.
#[derive(Clone, Copy)]
pub struct Collector<'a> {
    pub(super) handle: &'a RunHandle,
}

impl Collector<'_> {
    pub fn record_arrival(self, number: u32, collected: &Collected) {
        self.handle.update(|run| {
            run.unsaved = collected.unsaved();
            run.attempt_mut(number).collected = collected.failed.is_empty();
        });
    }

    pub async fn fetch(
        self,
        mut listing: Listing,
        from: &dyn Tree,
        into: &dyn Folder,
    ) -> Collected {
        let step = self.handle.begin(StageName::Outputs);
        let ignores_case = cfg!(any(windows, target_os = "macos"));
        let clashes =
            if ignores_case { take_case_clashes(&mut listing.entries) } else { Vec::new() };
        let (_, mut failed) =
            copy_changed(&listing.entries, from, into, &step.counting(listing.bytes())).await;
        let files = listing
            .entries
            .iter()
            .filter(|entry| !entry.is_dir)
            .count()
            .saturating_sub(failed.len());
        failed.extend(clashes);
        if failed.is_empty() {
            step.done(format!("{}, {}", text::plural(files, "file"), HumanBytes(listing.bytes())));
        }
        let is_over = self.handle.run().attempts.iter().any(|attempt| attempt.end.is_some());
        let why =
            if is_over { "the job did not write it" } else { "the job has not written it so far" };
        let missing = listing.missing.into_iter().map(|path| Unsaved { path, why: why.into() });
        let paths = listing.entries.into_iter().map(|entry| entry.path).collect();
        Collected { files, paths, failed, absent: missing.chain(listing.skipped).collect() }
    }

    pub async fn collect_from_pod(self, link: &Link, into: &dyn Folder) -> Collected {
        let names = self.handle.run().job.on_pod.output_names();
        let mut pauses = RETRY_PAUSES.into_iter();
        if names.is_empty() {
            return Collected::default();
        }
        loop {
            let collected = match retry_transfer(|| link.list(&names)).await {
                Ok(listing) => {
                    self.fetch(self.with_misplaced(listing, link).await, link, into).await
                }
                Err(error) => Collected::nothing(error),
            };
            match pauses.next().filter(|_| !collected.failed.is_empty()) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => return collected,
            }
        }
    }

    /// Adds the files that the job wrote under a missing output's name, but in another folder.
    async fn with_misplaced(self, mut listing: Listing, link: &Link) -> Listing {
        let run = self.handle.run();
        if listing.missing.is_empty()
            || run.attempts.last().is_none_or(|attempt| attempt.end.is_none())
        {
            return listing;
        }
        let everything = [String::new()];
        let look = async {
            let written = retry_transfer(|| link.list(&everything)).await.ok()?.entries;
            let uploads =
                self.handle.local.uploads().list(&run.job.upload_names()).await.unwrap_or_default();
            Some((written, uploads.entries))
        };
        let Ok(Some((written, uploads))) = tokio::time::timeout(secs(20), look).await else {
            return listing;
        };
        for name in &listing.missing {
            let found = misplaced(name, &written, &uploads, &listing.entries);
            if !found.is_empty() {
                let paths = text::excerpt(&text::join(
                    found.iter().filter(|entry| !entry.is_dir).take(10).map(|entry| &entry.path),
                    ", ",
                ));
                self.handle.warn(&format!("the job did not write {name}, so {paths} is downloaded in its place; correct `output`"));
            }
            listing.entries.extend(found);
        }
        listing
    }

    /// Records that a folder has just received a complete checkpoint, since `--resume` must never upload part of one.
    pub fn note_checkpoint(self, collected: &Collected, folder: &Path) {
        if collected.files > 0 && collected.failed.is_empty() && self.handle.run().job.can_resume()
        {
            self.handle.update(|run| run.checkpoint_in = Some(folder.into()));
        }
    }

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
            let mut written = link.list(&[String::new()]).await.ok()?.entries;
            let uploads =
                self.handle.local.uploads().list(&run.job.upload_names()).await.ok()?.entries;
            let uploaded: HashSet<&str> = uploads
                .iter()
                .map(|entry| &*entry.path)
                .chain([tune::CONFIG_FILE, tune::SCRIPT_FILE])
                .collect();
            written.retain(|entry| {
                !(entry.is_dir
                    || uploaded.contains(&*entry.path)
                    || is_older(entry)
                    || collected.paths.contains(&entry.path)
                    || is_clutter(&entry.path))
            });
            Some(written).filter(|written| !written.is_empty())
        };
        if let Ok(Some(written)) = tokio::time::timeout(secs(3), look).await {
            let names =
                text::excerpt(&text::join(written.iter().take(10).map(|entry| &entry.path), ", "));
            self.handle.warn(&format!(
                "not saved, since no --output names {}: {names}",
                if written.len() == 1 { "it".into() } else { format!("these {}", written.len()) }
            ));
        }
    }

    /// What the run's store has of a job that ended. Fails if this machine cannot read the store.
    pub async fn find_saved(self) -> Result<Option<(std::sync::Arc<dyn Store>, Saved)>> {
        let Some(store) = self.handle.local.store()? else { return Ok(None) };
        let saved = Saved::find(&*store).await.map_err(|error| {
            Failure::provider(
                Cause::StoreUnusable,
                format!("the store cannot be read: {error}"),
                "check its credentials, then run `gpudeploy pull`",
            )
        })?;
        Ok(saved.map(|saved| (store, saved)))
    }

    pub async fn collect_from_store(
        self,
        store: &dyn Store,
        saved: &Saved,
        into: &dyn Folder,
    ) -> Collected {
        if let Err(error) = saved.complete_log(store, &self.handle.local.log(saved.attempt)).await {
            self.handle.warn(&format!("the end of the log could not be downloaded: {error}"));
        }
        let mut collected = self.fetch(saved.outputs.clone(), &*store.folder(OUTPUTS), into).await;
        collected.failed.extend(saved.failed.iter().cloned());
        collected
    }

    /// Downloads the last checkpoint of a job whose pod was lost. It never replaces newer files, such as the job's final ones.
    pub async fn collect_checkpoint(self, into: &dyn Folder) -> Collected {
        let Ok(store) = self.handle.local.store() else { return Collected::default() };
        let store = store.unwrap_or_else(|| self.handle.local.checkpoints());
        let saved = list_checkpoint(&*store).await.unwrap_or_default();
        let times: HashMap<&str, i64> =
            saved.iter().map(|entry| (&*entry.path, entry.modified_ns)).collect();
        let here =
            into.list(&self.handle.run().job.on_pod.checkpoint_names()).await.unwrap_or_default();
        let is_newer = |entry: &Entry| {
            !entry.is_dir && times.get(&*entry.path).is_some_and(|time| entry.modified_ns > *time)
        };
        if here.entries.iter().any(is_newer) {
            let why = "newer files are in its place; `gpudeploy pull --into DIR` puts it elsewhere";
            return Collected {
                absent: vec![Unsaved { path: "the last checkpoint".into(), why: why.into() }],
                ..Collected::default()
            };
        }
        Collected {
            files: restore_checkpoint(&*store, into).await.unwrap_or(0),
            ..Collected::default()
        }
    }
}
