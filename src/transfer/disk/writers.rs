//! Finds the files that a process is in the middle of writing.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::Instant;

use super::Disk;
use crate::transfer::checkpoint::{LONGEST_WRITE, is_log};
use crate::transfer::{Entry, files};
use crate::util::{lock, os};

/// For each file seen so far, since when it has been open. `None` once it was seen closed.
///
/// A file that has been open for long, and was never seen closed, is one that the job keeps open.
#[derive(Default)]
pub struct Writers(Mutex<HashMap<String, Option<Instant>>>);

impl Writers {
    pub fn look(&self, disk: &Disk, entries: &[Entry]) -> Vec<String> {
        let open: HashSet<_> = os::files_open_for_writing().collect();
        let mut seen = lock(&self.0);
        let before = std::mem::take(&mut *seen);
        let mut unfinished = Vec::new();
        for entry in files(entries).filter(|entry| !is_log(&entry.path)) {
            let metadata = disk.source_of(&entry.path).ok().and_then(|path| path.metadata().ok());
            let is_open =
                metadata.and_then(|file| os::file_id(&file)).is_some_and(|id| open.contains(&id));
            let since = before
                .get(&entry.path)
                .copied()
                .unwrap_or(Some(Instant::now()))
                .filter(|_| is_open);
            if is_open && since.is_none_or(|since| since.elapsed() < LONGEST_WRITE) {
                unfinished.push(entry.path.clone());
            }
            seen.insert(entry.path.clone(), since);
        }
        unfinished
    }
}
