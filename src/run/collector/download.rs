//! What a download has achieved so far. It outlives the download, which a cap or a lost pod can cut short.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use crate::transfer::{Entry, Listing, Step, Unsaved, files, versions};
use crate::util::lock;
use crate::util::redact::Redactor;

/// The result of downloading a job's outputs.
#[derive(Debug, Default)]
pub struct Collected {
    /// The files and folders that arrived. The files have their digests.
    pub arrived: Vec<Entry>,
    /// Files that exist, but did not arrive.
    pub failed: Vec<Unsaved>,
    /// Outputs that were named but do not exist, or that are not files that can be copied.
    pub absent: Vec<Unsaved>,
    /// The checkpoint to resume from, if all of it arrived.
    pub checkpoint: Vec<Entry>,
    pub is_checkpoint_unsure: bool,
}

impl Collected {
    pub fn files(&self) -> usize {
        files(&self.arrived).count()
    }

    pub fn unsaved(&self) -> Vec<Unsaved> {
        [&self.failed[..], &self.absent].concat()
    }

    /// Adds a later download into the same folder.
    pub fn merge(&mut self, later: Self) {
        self.arrived.extend(later.arrived);

        self.failed.extend(later.failed);
        self.absent.extend(later.absent);
        if !later.checkpoint.is_empty() {
            self.checkpoint = later.checkpoint;
            self.is_checkpoint_unsure = later.is_checkpoint_unsure;
        }
    }
}

/// The checkpoint that a download is meant to bring.
#[derive(Clone, Default)]
pub struct WantedCheckpoint {
    pub entries: Vec<Entry>,
    /// What is put before their names in the output folder.
    pub prefix: String,
    pub is_unsure: bool,
}

#[derive(Default)]
struct Progress {
    /// The paths of the files to download. `None` until they have been listed.
    wanted: Option<Vec<String>>,
    checkpoint: WantedCheckpoint,
    absent: Vec<Unsaved>,
    arrived: BTreeMap<String, Entry>,

    failed: BTreeMap<String, String>,
}

/// The progress of one download.
#[derive(Default)]
pub struct Download(Mutex<Progress>);

impl Download {
    /// Starts a try. `missing_because` explains the outputs that do not exist.
    pub fn begin(&self, listing: &Listing, missing_because: &str, checkpoint: WantedCheckpoint) {
        let mut progress = lock(&self.0);
        let wanted = files(&listing.entries).map(|entry| entry.path.clone());
        let of_checkpoint =
            files(&checkpoint.entries).map(|entry| format!("{}{}", checkpoint.prefix, entry.path));
        let wanted: BTreeSet<String> = wanted.chain(of_checkpoint).collect();
        let listed = versions(&listing.entries);
        progress.arrived.retain(|_, entry| listed.contains(&entry.version()));
        progress.wanted = Some(wanted.into_iter().collect());
        progress.checkpoint = checkpoint;
        progress.failed.clear();
        let missing = listing.missing.iter().map(|path| Unsaved::new(path, missing_because));
        progress.absent = missing.chain(listing.skipped.iter().cloned()).collect();
    }

    pub fn advance(&self, step: Step) {
        let (Step::Saved(entry) | Step::Held(entry)) = step else { return };
        lock(&self.0).arrived.insert(entry.path.clone(), entry.clone());
    }

    pub fn fail(&self, files: impl IntoIterator<Item = Unsaved>) {
        let mut progress = lock(&self.0);
        for Unsaved { path, why } in files {
            progress.arrived.remove(&path);
            progress.failed.insert(path, why);
        }
    }

    pub fn has_begun(&self) -> bool {
        lock(&self.0).wanted.is_some()
    }

    /// `why` explains each file that has neither arrived nor failed.
    pub fn collected(&self, why: &str, redactor: &Redactor) -> Collected {
        let progress = lock(&self.0);
        let mut failed = progress.failed.clone();
        for path in
            progress.wanted.iter().flatten().filter(|path| !progress.arrived.contains_key(*path))
        {
            failed.entry(path.clone()).or_insert_with(|| why.into());
        }
        // A job can put a secret into the name of a file.
        let masked =
            |path: &str, why: &str| Unsaved::new(redactor.mask_text(path), redactor.mask_text(why));
        let WantedCheckpoint { entries, prefix, is_unsure } = &progress.checkpoint;
        let with_digest = |entry: &Entry| {
            let arrived = progress.arrived.get(&format!("{prefix}{}", entry.path))?;
            Some(Entry { path: entry.path.clone(), ..*arrived })
        };
        Collected {
            arrived: progress.arrived.values().cloned().collect(),

            failed: failed.iter().map(|(path, why)| masked(path, why)).collect(),
            absent: progress.absent.iter().map(|file| masked(&file.path, &file.why)).collect(),
            checkpoint: files(entries).map(with_digest).collect::<Option<_>>().unwrap_or_default(),
            is_checkpoint_unsure: *is_unsure,
        }
    }
}
