//! Decides what the workers of one copy do next, and how large a batch is. It does no I/O.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use super::{Digest, Entry, Piece, TransferError, Unsaved};

pub const LARGEST_BATCH: u64 = 4 << 20;
const FIRST_BATCH: u64 = 256 << 10;
pub const SMALLEST_BATCH: u64 = 32 << 10;
/// Batches grow while they take less than this, and shrink when they take four times as long.
const QUICK: Duration = Duration::from_secs(2);
/// The bytes that a piece's description adds to a batch, besides its name.
const PIECE_OVERHEAD: u64 = 1024;
/// After this many files have failed, the problem is not with single files, and the rest are not tried.
const MAX_FAILURES: usize = 50;

/// One step of a copy.
pub enum Task {
    Batch(Vec<Piece>),
    /// Ask the source for the digest of a file that is sent in several pieces.
    Digest(Entry),
    /// All its pieces have arrived.
    Commit(Entry),
}

/// A file that is sent in several pieces.
struct SplitFile {
    entry: Entry,
    bytes_left: u64,
    waits_for_digest: bool,
}

/// The work that is left of one copy.
pub struct Queue<'a> {
    /// The largest file is first, and files are taken from the end.
    not_started: Vec<&'a Entry>,
    /// Pieces that were split off or must be retried, each with whether it must be sent alone.
    pending: VecDeque<(Piece, bool)>,
    /// Digests and commits, which go before any batch.
    urgent: VecDeque<Task>,
    split: HashMap<String, SplitFile>,
    failed: BTreeMap<String, String>,
    /// The size of the next batch in bytes, and the most that the connection has not refused.
    limit: u64,
    ceiling: u64,
    has_lost_a_batch: bool,
    fixed_piece: Option<u64>,
}

impl<'a> Queue<'a> {
    /// Small files go first, so that a cap or a lost pod costs as few files as possible.
    pub fn new(entries: &'a [Entry], fixed_piece: Option<u64>) -> Self {
        let mut not_started: Vec<&Entry> = entries.iter().collect();
        // Tiny files keep their order, which keeps those of one folder together.
        not_started.sort_by_key(|entry| entry.size.max(SMALLEST_BATCH));
        not_started.reverse();
        Self {
            not_started,
            pending: VecDeque::new(),
            urgent: VecDeque::new(),
            split: HashMap::new(),
            failed: BTreeMap::new(),
            limit: FIRST_BATCH,
            ceiling: LARGEST_BATCH,
            has_lost_a_batch: false,
            fixed_piece,
        }
    }

    pub fn next_task(&mut self) -> Option<Task> {
        self.urgent.pop_front().or_else(|| {
            let batch = self.next_batch();
            (!batch.is_empty()).then_some(Task::Batch(batch))
        })
    }

    fn next_piece(&mut self) -> Option<(Piece, bool)> {
        self.pending.pop_front().or_else(|| {
            let entry = self.not_started.pop()?.clone();
            Some((Piece { offset: 0, len: entry.size, entry }, false))
        })
    }

    fn next_batch(&mut self) -> Vec<Piece> {
        let mut batch = Vec::new();
        let mut used = 0;
        while let Some((mut piece, alone)) = self.next_piece() {
            if self.failed.len() >= MAX_FAILURES {
                self.fail(&piece.entry, "too many other files had failed".into());
            }
            if self.has_failed(&piece.entry) {
                continue;
            }
            if !batch.is_empty() && (alone || piece.len > self.limit.saturating_sub(used)) {
                self.pending.push_front((piece, alone));
                break;
            }
            let largest = self.fixed_piece.unwrap_or(self.limit);
            if piece.len > largest {
                self.split_off(&mut piece, largest, alone);
            }
            used += piece.len + piece.entry.path.len() as u64 + PIECE_OVERHEAD;
            batch.push(piece);
            if alone || used >= self.limit {
                break;
            }
        }
        batch
    }

    /// Cuts `piece` to `len` bytes, and queues the rest.
    fn split_off(&mut self, piece: &mut Piece, len: u64, alone: bool) {
        let entry = piece.entry.clone();
        if piece.is_whole() {
            let waits_for_digest = entry.digest.is_none();
            if waits_for_digest {
                self.urgent.push_back(Task::Digest(entry.clone()));
            }
            let file = SplitFile { entry: entry.clone(), bytes_left: entry.size, waits_for_digest };
            self.split.insert(entry.path.clone(), file);
        }
        let rest = Piece { entry, offset: piece.offset + len, len: piece.len - len };
        self.pending.push_front((rest, alone));
        piece.len = len;
    }

    pub fn batch_arrived(&mut self, batch: &[Piece], took: Duration) {
        for piece in batch.iter().filter(|piece| !piece.is_whole()) {
            self.advance(&piece.entry, |file| file.bytes_left -= piece.len);
        }
        if took < QUICK {
            let more = if self.has_lost_a_batch { self.limit / 8 } else { self.limit };
            self.limit = self.ceiling.min(self.limit + more);
        } else if took > QUICK * 4 {
            self.limit = SMALLEST_BATCH.max(self.limit / 2);
        }
    }

    pub fn batch_failed(&mut self, batch: Vec<Piece>, error: TransferError) {
        let bytes: u64 = batch.iter().map(|piece| piece.len + PIECE_OVERHEAD).sum();
        let half = SMALLEST_BATCH.max(bytes / 2);
        match (&error, batch.as_slice()) {
            (TransferError::Failed(why), [piece]) => return self.fail(&piece.entry, why.clone()),
            (TransferError::Failed(_), _) => {}
            (TransferError::TooLarge, _) => self.ceiling = self.ceiling.min(half),
            // On a link that resets, a smaller batch is more likely to get through.
            (TransferError::Unreachable(_), _) => {
                self.has_lost_a_batch = true;
                self.limit = self.limit.min(half);
            }
        }
        self.limit = self.limit.min(self.ceiling);
        // Retry each piece alone after a failure, so that one bad file does not fail the others.
        let alone = matches!(error, TransferError::Failed(_));
        for piece in batch.into_iter().rev() {
            self.pending.push_front((piece, alone));
        }
    }

    /// `None` is from a source that cannot take digests.
    pub fn digest_arrived(&mut self, entry: &Entry, digest: Option<Digest>) {
        self.advance(entry, |file| {
            file.entry.digest = digest;
            file.waits_for_digest = false;
        });
    }

    fn advance(&mut self, entry: &Entry, change: impl FnOnce(&mut SplitFile)) {
        let Some(file) = self.split.get_mut(&entry.path) else { return };
        change(file);
        if file.bytes_left == 0 && !file.waits_for_digest {
            self.urgent.push_front(Task::Commit(file.entry.clone()));
            self.split.remove(&entry.path);
        }
    }

    pub fn fail(&mut self, entry: &Entry, why: String) {
        self.split.remove(&entry.path);
        self.failed.entry(entry.path.clone()).or_insert(why);
    }

    pub fn has_failed(&self, entry: &Entry) -> bool {
        self.failed.contains_key(&entry.path)
    }

    pub fn unsaved(&self) -> Vec<Unsaved> {
        self.failed.iter().map(|(path, why)| Unsaved::new(path, why)).collect()
    }
}
