//! Finds a job's outputs on its pod, also when the job wrote them into another folder.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::Job;
use crate::transfer::{Entry, Folder, Listing, TransferResult, files, retry_transfer};
use crate::util::text;
use crate::util::time::secs;

/// A named output that is missing, and some of the files of that name that are saved in its place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Misplaced {
    pub name: String,
    pub found: String,
}

/// The files to save for a job.
#[derive(Clone, Default)]
pub struct JobOutputs {
    pub listing: Listing,
    pub misplaced: Vec<Misplaced>,
}

impl JobOutputs {
    pub async fn list(folder: &dyn Folder, names: &[String]) -> TransferResult<Self> {
        Ok(Self { listing: retry_transfer(|| folder.list(names)).await?, misplaced: Vec::new() })
    }

    /// Adds the files that the job wrote under a missing output's name, but in another folder.
    pub async fn add_misplaced(&mut self, folder: &dyn Folder, is_new: impl Fn(&Entry) -> bool) {
        if self.listing.missing.is_empty() {
            return;
        }
        let everything = [String::new()];
        let look = tokio::time::timeout(secs(20), retry_transfer(|| folder.list(&everything)));
        let Ok(Ok(Listing { entries: mut written, .. })) = look.await else { return };
        written.retain(|entry| !is_clutter(&entry.path) && is_new(entry));
        for name in &self.listing.missing {
            let found = with_name(name, &written, &self.listing.entries);
            if !found.is_empty() {
                let paths = text::join(found.iter().take(10).map(|entry| &entry.path), ", ");
                self.misplaced.push(Misplaced { name: name.clone(), found: paths });
            }
            self.listing.entries.extend(found);
        }
    }
}

/// The files whose name, or whose folder's name, is the last part of the path `missing`.
fn with_name(missing: &str, written: &[Entry], listed: &[Entry]) -> Vec<Entry> {
    let name = missing.rsplit('/').next().unwrap_or_default();
    // A name that matches everything, as in `out/*`, says nothing of where its files went.
    let Some(glob) = globset::Glob::new(name).ok().filter(|_| name.contains(|c| c != '*')) else {
        return Vec::new();
    };
    let matcher = glob.compile_matcher();
    let listed: HashSet<&str> = listed.iter().map(|entry| &*entry.path).collect();
    let has_name = |entry: &&Entry| {
        entry.path.split('/').any(|part| part == name || matcher.is_match(part))
            && !listed.contains(&*entry.path)
    };
    files(written).filter(has_name).cloned().collect()
}

/// The files in the job's folder that are neither its outputs nor its inputs, and that could be results.
pub async fn unnamed_files(folder: &dyn Folder, job: &Job) -> TransferResult<Vec<Entry>> {
    let named = [job.output_names_in_folder(), job.input_places()].concat();
    let mut found = retry_transfer(|| folder.list_except(&named)).await?.entries;
    found.retain(|entry| !entry.is_dir && !is_clutter(&entry.path));
    Ok(found)
}

/// Whether a path is of a kind that tools leave behind, and that is no result.
fn is_clutter(path: &str) -> bool {
    path.split('/').any(|part| {
        part.starts_with('.')
            || part.ends_with(".egg-info")
            || ["__pycache__", "site-packages", "node_modules"].contains(&part)
    })
}
