//! Copies listed files from one tree to another, over a connection that may drop or refuse large pieces.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use backon::Retryable;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::{Entry, Folder, Piece, TransferError, TransferResult, Tree};
use crate::util::backoff::doubling;
use crate::util::{Backoff, lock};

const WORKERS: usize = 4;
pub const FIRST_BATCH: u64 = 4 << 20;
const SMALLEST_BATCH: u64 = 32 << 10;
/// The bytes that a piece's description adds to a batch, besides its name.
const PIECE_OVERHEAD: u64 = 1024;
/// After this many files have failed, the problem is not with single files, and the rest are not tried.
const MAX_FAILURES: usize = 50;
const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_millis(3200);

/// A file that was not copied, and the reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unsaved {
    pub path: String,
    pub why: String,
}

/// The queue that the workers of one copy share.
struct Work<'a> {
    not_started: std::slice::Iter<'a, Entry>,
    /// Pieces that were split off or must be retried, each with whether it must be sent alone.
    pending: VecDeque<(Piece, bool)>,
    /// The largest batch, in bytes. It shrinks when a batch is too large, unless `is_fixed`.
    limit: u64,
    is_fixed: bool,
    in_pieces: HashSet<Entry>,
    failed: BTreeMap<String, String>,
}

impl Work<'_> {
    fn next_batch(&mut self) -> Vec<Piece> {
        let mut batch = Vec::new();
        let mut used = 0;
        let whole =
            |entry: &Entry| (Piece { entry: entry.clone(), offset: 0, len: entry.size }, false);
        while let Some((mut piece, alone)) =
            self.pending.pop_front().or_else(|| self.not_started.next().map(whole))
        {
            if self.failed.len() >= MAX_FAILURES {
                self.failed
                    .entry(piece.entry.path.clone())
                    .or_insert_with(|| "too many other files had failed".into());
            }
            if self.failed.contains_key(&piece.entry.path) {
                continue;
            }
            if !batch.is_empty() && (alone || piece.len > self.limit.saturating_sub(used)) {
                self.pending.push_front((piece, alone));
                break;
            }
            if piece.len > self.limit {
                let rest = Piece {
                    offset: piece.offset + self.limit,
                    len: piece.len - self.limit,
                    entry: piece.entry.clone(),
                };
                self.pending.push_front((rest, alone));
                self.in_pieces.insert(piece.entry.clone());
                piece.len = self.limit;
            }
            used += piece.len + piece.entry.path.len() as u64 + PIECE_OVERHEAD;
            batch.push(piece);
            if alone || used >= self.limit {
                break;
            }
        }
        batch
    }

    fn requeue(&mut self, batch: Vec<Piece>, error: TransferError, limit_when_sent: u64) {
        match (error, batch.as_slice()) {
            (TransferError::Failed(why), [piece]) => {
                self.failed.insert(piece.entry.path.clone(), why);
            }
            // Retry each piece alone after a failure, so that one bad file does not fail the others.
            (error, _) => {
                if error == TransferError::TooLarge && !self.is_fixed {
                    self.limit = self.limit.min(limit_when_sent / 2).max(SMALLEST_BATCH);
                }
                let alone = matches!(error, TransferError::Failed(_));
                for piece in batch.into_iter().rev() {
                    self.pending.push_front((piece, alone));
                }
            }
        }
    }
}

/// Copies the files, and returns those that failed. Network errors are retried for ever, so the caller must set a time
/// limit.
pub async fn copy(
    entries: &[Entry],
    from: &dyn Tree,
    to: &dyn Tree,
    on_bytes: &(dyn Fn(u64) + Sync),
) -> Vec<Unsaved> {
    let work = Mutex::new(Work {
        not_started: entries.iter(),
        pending: VecDeque::new(),
        limit: to.fixed_piece().unwrap_or(FIRST_BATCH),
        is_fixed: to.fixed_piece().is_some(),
        in_pieces: HashSet::new(),
        failed: BTreeMap::new(),
    });
    let worker = || async {
        let mut backoff = Backoff::new(FIRST_DELAY, LONGEST_DELAY);
        loop {
            let (batch, limit) = {
                let mut work = lock(&work);
                (work.next_batch(), work.limit)
            };
            if batch.is_empty() {
                return;
            }
            match async { to.write(&batch, from.read(&batch).await?).await }.await {
                Ok(()) => {
                    backoff = Backoff::new(FIRST_DELAY, LONGEST_DELAY);
                    on_bytes(batch.iter().map(|piece| piece.len).sum());
                }
                Err(error) => {
                    if !matches!(error, TransferError::Failed(_)) {
                        backoff.wait().await;
                    }
                    lock(&work).requeue(batch, error, limit);
                }
            }
        }
    };
    join_all((0..WORKERS).map(|_| worker())).await;

    let Work { in_pieces, mut failed, .. } =
        work.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner);
    for entry in entries.iter().filter(|entry| in_pieces.contains(entry)) {
        if !failed.contains_key(&entry.path)
            && let Err(error) = retry_transfer(|| to.commit(std::slice::from_ref(entry))).await
        {
            failed.insert(entry.path.clone(), error.to_string());
        }
    }
    if !entries.is_empty()
        && let Err(error) = retry_transfer(|| to.commit(&[])).await
    {
        failed.extend(entries.iter().map(|entry| (entry.path.clone(), error.to_string())));
    }
    failed.into_iter().map(|(path, why)| Unsaved { path, why }).collect()
}

/// Like [`copy`], but skips files that `to` already has. Also returns how many files it sent.
pub async fn copy_changed(
    entries: &[Entry],
    from: &dyn Tree,
    to: &dyn Folder,
    on_bytes: &(dyn Fn(u64) + Sync),
) -> (usize, Vec<Unsaved>) {
    let mut changed = Vec::new();
    for group in entries.chunks(2000) {
        let held = retry_transfer(|| to.holds(group)).await.unwrap_or_default();
        for (index, entry) in group.iter().enumerate() {
            if held.get(index) == Some(&true) {
                on_bytes(entry.size)
            } else {
                changed.push(entry.clone())
            }
        }
    }
    (changed.iter().filter(|entry| !entry.is_dir).count(), copy(&changed, from, to, on_bytes).await)
}

/// Retries a call until it succeeds or fails permanently.
pub async fn retry_transfer<T, F: Future<Output = TransferResult<T>>>(
    call: impl Fn() -> F,
) -> TransferResult<T> {
    call.retry(doubling(FIRST_DELAY, LONGEST_DELAY))
        .when(|error| matches!(error, TransferError::TooLarge | TransferError::Unreachable(_)))
        .await
}
