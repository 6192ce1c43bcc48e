//! Copies listed files from one tree to another, over a connection that may drop or refuse large pieces.
//!
//! Each file is checked against a digest from its source, and gets its name as soon as it is whole.

use std::sync::Mutex;
use std::time::Duration;

use backon::Retryable;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::queue::{Queue, Task};
use super::{
    CHANGED, DAMAGED, Digest, Entry, Folder, Piece, TransferError, TransferResult, Tree, split,
};
use crate::util::backoff::doubling;
use crate::util::{Backoff, lock};

pub const WORKERS: usize = 4;
const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_millis(3200);
/// How many files one call asks about.
pub(super) const GROUP: usize = 2000;

/// A file that was not copied, and the reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unsaved {
    pub path: String,
    pub why: String,
}

impl Unsaved {
    pub fn new(path: impl Into<String>, why: impl ToString) -> Self {
        Self { path: path.into(), why: why.to_string() }
    }
}

/// The progress of a copy. It tells a caller what has arrived, even if the copy is cancelled.
#[derive(Clone, Copy)]
pub enum Step<'a> {
    Bytes(u64),
    /// This file or folder now has its name. A file's entry has its digest.
    Saved(&'a Entry),
    /// It was already there.
    Held(&'a Entry),
    /// A call failed for this reason, and will be tried again.
    Retrying(&'a str),
}

/// A callback for each step of a copy.
pub type OnStep<'a> = &'a (dyn for<'s> Fn(Step<'s>) + Sync);

/// One copy, which its workers share.
struct Transfer<'a> {
    queue: Mutex<Queue<'a>>,
    from: &'a dyn Tree,
    to: &'a dyn Tree,
    on_step: OnStep<'a>,
}

impl Transfer<'_> {
    async fn work(&self) {
        let mut backoff = Backoff::new(FIRST_DELAY, LONGEST_DELAY);
        loop {
            let Some(task) = lock(&self.queue).next_task() else { return };
            let large_files: Vec<Entry> = match &task {
                Task::Batch(batch) => {
                    let parts = batch.iter().filter(|piece| !piece.is_whole());
                    parts.map(|piece| piece.entry.clone()).collect()
                }
                Task::Digest(entry) | Task::Commit(entry) => vec![entry.clone()],
            };
            match task {
                Task::Batch(batch) => self.send_or_requeue(batch, &mut backoff).await,
                Task::Digest(entry) => self.take_digest(&entry).await,
                Task::Commit(entry) => self.commit(&entry).await,
            }
            // After every task, since a piece that was on its way may have started the file again.
            for entry in large_files {
                if lock(&self.queue).has_failed(&entry) {
                    self.to.discard(&entry).await;
                }
            }
        }
    }

    async fn send_or_requeue(&self, mut batch: Vec<Piece>, backoff: &mut Backoff) {
        let started = Instant::now();
        match self.send(&mut batch).await {
            Ok(()) => {
                *backoff = Backoff::new(FIRST_DELAY, LONGEST_DELAY);
                lock(&self.queue).batch_arrived(&batch, started.elapsed());
                (self.on_step)(Step::Bytes(batch.iter().map(|piece| piece.len).sum()));
                for piece in batch.iter().filter(|piece| piece.is_whole()) {
                    (self.on_step)(Step::Saved(&piece.entry));
                }
            }
            Err(error) => {
                let may_pass = !matches!(error, TransferError::Failed(_));
                let why = error.to_string();
                lock(&self.queue).batch_failed(batch, error);
                if may_pass {
                    (self.on_step)(Step::Retrying(&why));
                    backoff.wait().await;
                }
            }
        }
    }

    /// A file in one piece gets its digest here. The checksum of the message that it came in was taken at its source.
    async fn send(&self, batch: &mut [Piece]) -> TransferResult<()> {
        let data = self.from.read(batch).await?;
        let digest_if_whole = |(piece, data): (&Piece, bytes::Bytes)| {
            (piece.is_whole() && !piece.entry.is_dir).then(|| Digest::of(&data))
        };
        let digests: Vec<_> = split(batch, &data)?.into_iter().map(digest_if_whole).collect();
        for (piece, digest) in batch.iter_mut().zip(digests) {
            if digest.is_some_and(|digest| *piece.entry.digest.get_or_insert(digest) != digest) {
                return Err(TransferError::Failed(DAMAGED.into()));
            }
        }
        self.to.write(batch, data).await
    }

    async fn take_digest(&self, entry: &Entry) {
        let digests = retry_transfer(|| self.from.digests(std::slice::from_ref(entry))).await;
        let mut queue = lock(&self.queue);
        match digests.as_deref() {
            Ok([]) => queue.digest_arrived(entry, None),
            Ok([Some(digest)]) => queue.digest_arrived(entry, Some(*digest)),
            Ok(_) => queue.fail(entry, CHANGED.into()),
            Err(error) => queue.fail(entry, error.to_string()),
        }
    }

    async fn commit(&self, entry: &Entry) {
        let commit = || self.to.commit(std::slice::from_ref(entry));
        match retry_reporting(commit, self.on_step).await {
            Ok(()) => (self.on_step)(Step::Saved(entry)),
            Err(error) => lock(&self.queue).fail(entry, error.to_string()),
        }
    }
}

/// Copies the files, and returns those that failed. Network errors are retried for ever, so the caller must set a time
/// limit.
pub async fn copy(
    entries: &[Entry],
    from: &dyn Tree,
    to: &dyn Tree,
    on_step: OnStep<'_>,
) -> Vec<Unsaved> {
    let queue = Mutex::new(Queue::new(entries, to.fixed_piece()));
    let transfer = Transfer { queue, from, to, on_step };
    join_all((0..from.workers()).map(|_| transfer.work())).await;
    if !entries.is_empty()
        && let Err(error) = retry_transfer(|| to.commit(&[])).await
    {
        for entry in entries {
            lock(&transfer.queue).fail(entry, error.to_string());
        }
    }
    lock(&transfer.queue).unsaved()
}

/// Like [`copy`], but skips files that `to` already has, and sends no content twice.
pub async fn copy_changed(
    entries: &[Entry],
    from: &dyn Tree,
    to: &dyn Folder,
    on_step: OnStep<'_>,
) -> Vec<Unsaved> {
    let mut changed = Vec::new();
    for groups in entries.chunks(GROUP * WORKERS) {
        let found = groups.chunks(GROUP).map(|group| find_changed(group, from, to, on_step));
        changed.extend(join_all(found).await.into_iter().flatten());
    }
    super::twins::copy_once(&changed, from, to, on_step).await
}

/// Returns the entries that `to` lacks, and reports the others as held.
async fn find_changed(
    group: &[Entry],
    from: &dyn Tree,
    to: &dyn Folder,
    on_step: OnStep<'_>,
) -> Vec<Entry> {
    let (similar, mut changed) = partition_by_held(group.to_vec(), to).await;
    // Two files of one size and time may still differ.
    let (mut held, mut unsure): (Vec<_>, Vec<_>) =
        similar.into_iter().partition(|entry| entry.is_dir || entry.digest.is_some());
    if !unsure.is_empty() {
        let digests = retry_transfer(|| from.digests(&unsure)).await.unwrap_or_default();
        for (entry, digest) in unsure.iter_mut().zip(digests) {
            entry.digest = digest;
        }
        changed.extend(unsure.extract_if(.., |entry| entry.digest.is_none()));
        let (same, different) = partition_by_held(unsure, to).await;
        held.extend(same);
        changed.extend(different);
    }
    for entry in &held {
        on_step(Step::Held(entry));
    }
    changed
}

/// The entries that `to` holds, and the others.
async fn partition_by_held(entries: Vec<Entry>, to: &dyn Folder) -> (Vec<Entry>, Vec<Entry>) {
    let mut answers = retry_transfer(|| to.holds(&entries)).await.unwrap_or_default().into_iter();
    entries.into_iter().partition(|_| answers.next() == Some(true))
}

/// Retries a call until it succeeds or fails permanently.
pub async fn retry_transfer<T, F: Future<Output = TransferResult<T>>>(
    call: impl Fn() -> F,
) -> TransferResult<T> {
    retry_reporting(call, &|_| {}).await
}

/// Like [`retry_transfer`], and reports each retry as a step.
pub async fn retry_reporting<T, F: Future<Output = TransferResult<T>>>(
    call: impl Fn() -> F,
    on_step: OnStep<'_>,
) -> TransferResult<T> {
    call.retry(doubling(FIRST_DELAY, LONGEST_DELAY))
        .when(|error| matches!(error, TransferError::TooLarge | TransferError::Unreachable(_)))
        .notify(|error, _| on_step(Step::Retrying(&error.to_string())))
        .await
}
