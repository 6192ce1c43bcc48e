//! The hidden files that hold a file until it is whole.
//!
//! No two writers share a part. Each locks its own, so that the parts of a writer that was killed can be found.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crate::transfer::Entry;
use crate::util::{lock, os, process};

pub const PART_PREFIX: &str = ".gpudeploy-part-";

/// Stands for one version of a file. It is a hash, since the file's own name may already have the maximum length.
fn key_of(entry: &Entry) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(entry.path.as_bytes());
    hasher.update(&entry.size.to_le_bytes()).update(&entry.modified_ns.to_le_bytes());
    hasher.finalize().to_hex()[..24].into()
}

/// A hidden file that is being written. Dropping it removes the file, unless that was renamed.
pub struct Part {
    pub file: File,
    path: PathBuf,
    is_renamed: AtomicBool,
}

impl Part {
    pub fn create(folder: &Path, entry: &Entry) -> io::Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let path = folder.join(format!(
            "{PART_PREFIX}{}-{}-{number}",
            key_of(entry),
            process::unique_id()
        ));
        let file = os::private().read(true).write(true).create_new(true).open(&path)?;
        // Where there are no locks, no other writer can lock it either.
        let _ = file.try_lock();
        Ok(Self { file, path, is_renamed: AtomicBool::new(false) })
    }

    pub fn rename(&self, target: &Path) -> io::Result<()> {
        fs::rename(&self.path, target).map(|()| self.is_renamed.store(true, Ordering::Relaxed))
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if !*self.is_renamed.get_mut() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// The parts of the files that arrive in several pieces.
#[derive(Default)]
pub struct Parts {
    open: Mutex<HashMap<String, Arc<Part>>>,
    committed: Mutex<HashSet<String>>,
    /// The folders that have been written to.
    folders: Mutex<HashSet<PathBuf>>,
}

impl Parts {
    pub fn open(&self, folder: &Path, entry: &Entry) -> io::Result<Arc<Part>> {
        let mut open = lock(&self.open);
        let key = key_of(entry);
        if !open.contains_key(&key) {
            open.insert(key.clone(), Arc::new(Part::create(folder, entry)?));
        }
        Ok(open[&key].clone())
    }

    pub fn take(&self, entry: &Entry) -> Option<Arc<Part>> {
        lock(&self.open).remove(&key_of(entry))
    }

    pub fn clear(&self) {
        lock(&self.open).clear();
    }

    pub fn mark_committed(&self, entry: &Entry) {
        lock(&self.committed).insert(key_of(entry));
    }

    /// Frees the space that other writers have left in a folder, before the first write to it.
    pub fn enter(&self, folder: &Path) {
        if lock(&self.folders).insert(folder.into()) {
            remove_leftovers(folder, &HashSet::new());
        }
    }

    /// Also removes other writers' parts of the files that are now whole. Such a writer may be stopped for good.
    pub fn leave_all(&self) {
        let committed = std::mem::take(&mut *lock(&self.committed));
        for folder in std::mem::take(&mut *lock(&self.folders)) {
            remove_leftovers(&folder, &committed);
        }
    }
}

fn remove_leftovers(folder: &Path, committed: &HashSet<String>) {
    for item in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = item.file_name();
        let Some(rest) = name.to_str().and_then(|name| name.strip_prefix(PART_PREFIX)) else {
            continue;
        };
        let is_abandoned = || {
            // A part is locked before its first byte is written.
            item.metadata().is_ok_and(|part| part.is_file() && part.len() > 0)
                && File::open(item.path()).is_ok_and(|part| part.try_lock_shared().is_ok())
        };
        if committed.contains(rest.split('-').next().unwrap_or_default()) || is_abandoned() {
            let _ = fs::remove_file(item.path());
        }
    }
}
