//! Remembers what a job's setup left in its folder, so that the next run of a series keeps it and does not set up again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// A file's size and time. A folder has neither, since it changes with its files.
type Stamp = Option<(u64, SystemTime)>;

/// A record of the files that the last setup created or changed.
#[derive(Default)]
pub struct Record {
    before: BTreeMap<PathBuf, Stamp>,
    /// The digest of the setup that ran.
    digest: Option<String>,
    /// The files that it created or changed.
    created: BTreeMap<PathBuf, Stamp>,
}

fn stamp(path: &Path) -> Option<Stamp> {
    let found = path.symlink_metadata().ok()?;
    Some((!found.is_dir()).then_some(found.len()).zip(found.modified().ok()))
}

fn scan(folder: &Path) -> BTreeMap<PathBuf, Stamp> {
    let entries = ignore::WalkBuilder::new(folder).standard_filters(false).build().flatten();
    // Python may rewrite its cache files at any time.
    let is_kept = |entry: &ignore::DirEntry| {
        entry.depth() > 0 && entry.path().extension().is_none_or(|extension| extension != "pyc")
    };
    entries
        .filter(is_kept)
        .filter_map(|entry| {
            Some((entry.path().strip_prefix(folder).ok()?.into(), stamp(entry.path())?))
        })
        .collect()
}

impl Record {
    pub fn begin(&mut self, folder: &Path) {
        *self = Self { before: scan(folder), ..Self::default() };
    }

    pub fn end(&mut self, digest: String, folder: &Path) {
        self.created = scan(folder);
        self.created.retain(|path, stamp| self.before.get(path) != Some(stamp));
        self.digest = Some(digest);
    }

    /// Returns the uploads that the setup changed. If another setup ran, or a job has changed its files, it clears the
    /// record and returns `None`.
    pub fn recall(&mut self, digest: &str, folder: &Path) -> Option<Vec<String>> {
        let is_intact = self
            .created
            .iter()
            .all(|(path, recorded)| stamp(&folder.join(path)) == Some(*recorded));
        if self.digest.as_deref() != Some(digest) || !is_intact {
            *self = Self::default();
            return None;
        }
        let changed = self.created.keys().filter(|path| self.before.contains_key(*path));
        Some(changed.map(|path| path.to_string_lossy().into_owned()).collect())
    }

    pub fn created(&self) -> impl Iterator<Item = &Path> {
        self.created.keys().map(PathBuf::as_path)
    }
}
