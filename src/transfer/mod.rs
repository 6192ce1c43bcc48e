//! Moves files between a disk, a pod and a store, in parallel pieces that are each safe to repeat.

pub mod checkpoint;
mod copy;
mod digest;
mod disk;
pub mod inputs;
mod listing;
#[cfg(test)]
pub mod memory;
mod names;
pub mod packed;
mod prefixed;
mod queue;
pub mod rate;
mod s3;
mod sources;
pub mod store;
#[cfg(test)]
mod tests;
mod twins;
mod watchdog;

use std::collections::HashSet;
use std::io::ErrorKind;

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use copy::{OnStep, Step, Unsaved, copy, copy_changed, retry_reporting, retry_transfer};
pub use digest::Digest;
pub use disk::{Disk, Durability, ReplaceGuard, Replaced, Replacement};
pub use names::{is_glob, place_of, stays_inside, take_case_clashes};
pub use prefixed::Prefixed;
pub use queue::LARGEST_BATCH;
pub use s3::{Bucket, RequestError, S3, UPLOADS_FOLDER};
pub use sources::is_under;
pub use twins::Twin;
pub use watchdog::Watchdog;

/// Why a file that is no longer as it was listed cannot be copied.
const CHANGED: &str = "it changed while it was being copied";
const DAMAGED: &str = "its content does not match its digest";
/// The reads that a pod makes at once from a service. In a data centre, one connection is the limit.
const DATA_CENTER_WORKERS: usize = 12;
pub const DISK_FULL: &str = "the disk is full";

/// A file or folder in a listing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Entry {
    /// Relative, with `/` between its parts.
    pub path: String,
    pub size: u64,
    pub mode: u32,
    pub modified_ns: i64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_dir: bool,
    /// The digest of its content, once that has been read. A listing has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
}

/// What tells two states of a file apart without reading it: its path, size and modification time.
pub type FileVersion<'a> = (&'a str, u64, i64);

impl Entry {
    pub fn version(&self) -> FileVersion<'_> {
        (&self.path, self.size, self.modified_ns)
    }
}

/// The entries that are not folders.
pub fn files(entries: &[Entry]) -> impl Iterator<Item = &Entry> + Clone {
    entries.iter().filter(|entry| !entry.is_dir)
}

pub fn versions(entries: &[Entry]) -> HashSet<FileVersion<'_>> {
    files(entries).map(Entry::version).collect()
}

/// A range of bytes of one file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    pub entry: Entry,
    pub offset: u64,
    pub len: u64,
}

impl Piece {
    pub fn is_whole(&self) -> bool {
        self.len == self.entry.size
    }
}

/// The files and folders that some patterns matched.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub entries: Vec<Entry>,
    /// Patterns that matched nothing.
    pub missing: Vec<String>,
    /// What was found and is not in `entries`, and why.
    pub skipped: Vec<Unsaved>,
}

impl Listing {
    pub fn bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.size).sum()
    }

    /// Leaves out the entries that are under these patterns.
    pub fn without(mut self, patterns: &[String]) -> Self {
        let is_left_out = is_under(patterns);
        self.entries.retain(|entry| !is_left_out(&entry.path));
        self
    }
}

/// A failed transfer call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum TransferError {
    /// A retry with smaller pieces may work.
    #[error("the piece was too large for the connection")]
    TooLarge,
    /// The same call may work when it is retried.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Failed(String),
}

impl From<std::io::Error> for TransferError {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::Failed(DISK_FULL.into()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

/// The result of a transfer call.
pub type TransferResult<T> = Result<T, TransferError>;

/// A place that holds files, such as a disk, a pod or a bucket.
#[async_trait]
pub trait Tree: Send + Sync {
    /// The size that pieces of a large file must have, for a tree that cannot take any other.
    fn fixed_piece(&self) -> Option<u64> {
        None
    }

    /// How many reads are made at once.
    fn workers(&self) -> usize {
        copy::WORKERS
    }

    /// The pieces' bytes, one after another. Fails if a file is no longer as listed.
    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes>;

    /// A whole file appears at once. One in several pieces stays hidden until `commit`.
    async fn write(&self, pieces: &[Piece], data: Bytes) -> TransferResult<()>;

    /// The digest of each file, or `None` for one that is no longer as listed. Empty if this tree cannot take digests.
    async fn digests(&self, _entries: &[Entry]) -> TransferResult<Vec<Option<Digest>>> {
        Ok(Vec::new())
    }
    /// Checks these files against their digests, and gives them their names. With no files, it returns once all that
    /// was written is safe.
    async fn commit(&self, entries: &[Entry]) -> TransferResult<()>;
    /// Frees the pieces of a file that will not be completed.
    async fn discard(&self, _entry: &Entry) {}
}

/// A tree that can also list its files.
#[async_trait]
pub trait Folder: Tree {
    /// Each pattern is a file, a folder or a glob.
    async fn list(&self, patterns: &[String]) -> TransferResult<Listing>;

    /// Lists all that is not under these patterns.
    async fn list_except(&self, patterns: &[String]) -> TransferResult<Listing> {
        Ok(self.list(&[String::new()]).await?.without(patterns))
    }

    /// For each entry, whether a file of that size and time is already here. If the entry has a digest, that must match too.
    async fn holds(&self, entries: &[Entry]) -> TransferResult<Vec<bool>>;
    /// Makes each twin from its original, and returns which of them were made.
    async fn duplicate(&self, _twins: &[Twin]) -> TransferResult<Vec<bool>> {
        Ok(Vec::new())
    }
    /// Moves files from the folder `from`, which is then removed, to their places.
    async fn replace(&self, _from: &str, _files: &[Replacement]) -> TransferResult<Vec<Replaced>> {
        Err(TransferError::Failed("its files cannot be replaced".into()))
    }
    /// The files under these patterns that a process has open and has not finished. Logs do not count.
    async fn being_written(&self, _patterns: &[String]) -> Vec<String> {
        Vec::new()
    }
    /// Keeps these files readable as they are now, until the next call, if there is room for a copy of them.
    async fn snapshot(&self, _entries: &[Entry]) {}
}

/// Pairs each piece with its part of `data`.
fn split<'a>(pieces: &'a [Piece], data: &Bytes) -> TransferResult<Vec<(&'a Piece, Bytes)>> {
    let fits = |piece: &Piece| {
        piece.offset.checked_add(piece.len).is_some_and(|end| end <= piece.entry.size)
    };
    let total = pieces
        .iter()
        .try_fold(0_u64, |total, piece| total.checked_add(piece.len).filter(|_| fits(piece)));
    if total != Some(data.len() as u64) {
        return Err(TransferError::Failed("the data does not match its description".into()));
    }
    let mut rest = data.clone();
    Ok(pieces.iter().map(|piece| (piece, rest.split_to(piece.len as usize))).collect())
}
