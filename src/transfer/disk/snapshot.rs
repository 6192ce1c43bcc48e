//! Copies of files that a job changes or deletes faster than they can be sent.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Mutex;

use tempfile::TempDir;

use super::Disk;
use crate::transfer::{CHANGED, Entry, TransferError, TransferResult, files};
use crate::util::{lock, os};

/// The disk must have room for the copies, and for the job to write as much twice more.
const ROOM_FACTOR: u64 = 3;

/// A folder of copies, and for each file's path its entry and the place of its copy.
type Copies = (TempDir, HashMap<String, (Entry, PathBuf)>);

/// The copies that are read in place of their originals.
#[derive(Default)]
pub struct Snapshot(Mutex<Option<Copies>>);

impl Snapshot {
    pub fn path_of(&self, entry: &Entry) -> Option<PathBuf> {
        let copies = lock(&self.0);
        let (copied, path) = copies.as_ref()?.1.get(&entry.path)?;
        (copied.version() == entry.version()).then(|| path.clone())
    }

    /// The copies go beside the disk's root, where the job does not see them.
    pub fn replace(&self, disk: &Disk, entries: &[Entry]) -> TransferResult<()> {
        lock(&self.0).take();
        let Some(beside) = disk.root.parent().filter(|_| !entries.is_empty()) else {
            return Ok(());
        };
        let bytes: u64 = entries.iter().map(|entry| entry.size).sum();
        if os::free_bytes(beside) < Some(bytes * ROOM_FACTOR) {
            return Err(TransferError::Failed("the disk has too little room".into()));
        }
        let folder = TempDir::with_prefix_in("snapshot-", beside)?;
        let mut copies = HashMap::new();
        for (number, entry) in files(entries).enumerate() {
            let mut source = disk.open(entry)?;
            let path = folder.path().join(number.to_string());
            let mut copy = File::create(&path)?;
            std::io::copy(&mut source, &mut copy)?;
            let after = source.metadata()?;
            if !disk.is_as_listed(&after, entry) {
                return Err(TransferError::Failed(CHANGED.into()));
            }
            copy.set_modified(after.modified()?)?;
            copies.insert(entry.path.clone(), (entry.clone(), path));
        }
        *lock(&self.0) = Some((folder, copies));
        Ok(())
    }
}
