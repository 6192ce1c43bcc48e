//! Files in memory, for tests on a virtual clock.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use super::store::Store;
use super::*;
use crate::util::lock;

/// How a [`Memory`] misbehaves.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quirks {
    pub is_full: bool,
    /// The next piece of a large file is accepted and not written.
    pub loses_a_piece: bool,
    /// How long a write takes for each kilobyte.
    pub delay_per_kb: Duration,
    /// Files are compared by size and time alone, and nothing is checked at a commit.
    pub lacks_digests: bool,
    /// A large file gets its name only when the whole copy is done.
    pub commits_late: bool,
}

#[derive(Default)]
struct Files {
    whole: BTreeMap<String, (i64, Bytes)>,
    /// By writer, name and modification time.
    parts: HashMap<(u64, String, i64), Vec<u8>>,
    late: Vec<(String, (i64, Bytes))>,
    snapshot: BTreeMap<String, (i64, Bytes)>,
    open: BTreeSet<String>,
    /// The names of the large files that passed their commit.
    committed: BTreeSet<String>,
    writes: i64,
    writers: u64,
    quirks: Quirks,
}

/// A [`Folder`] and [`Store`] that keeps its files in memory.
#[derive(Clone, Default)]
pub struct Memory {
    prefix: String,
    writer: u64,
    files: Arc<Mutex<Files>>,
}

impl Memory {
    pub fn with(quirks: Quirks) -> Self {
        let memory = Self::default();
        lock(&memory.files).quirks = quirks;
        memory
    }

    pub fn within(&self, name: &str) -> Self {
        Self { prefix: format!("{}{name}/", self.prefix), ..self.for_new_writer() }
    }

    /// The same files, as another process sees them.
    pub fn for_new_writer(&self) -> Self {
        let mut files = lock(&self.files);
        files.writers += 1;
        Self { writer: files.writers, ..self.clone() }
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn set(&self, name: &str, data: impl Into<Bytes>) {
        let modified_ns = lock(&self.files).writes + 1;
        self.set_at(name, data, modified_ns);
    }

    pub fn set_at(&self, name: &str, data: impl Into<Bytes>, modified_ns: i64) {
        let mut files = lock(&self.files);
        files.writes = files.writes.max(modified_ns);
        files.whole.insert(self.full_name(name), (modified_ns, data.into()));
    }

    pub fn set_open(&self, name: Option<&str>) {
        lock(&self.files).open = name.into_iter().map(String::from).collect();
    }

    pub fn retain(&self, keeps: impl Fn(&str) -> bool) {
        lock(&self.files)
            .whole
            .retain(|name, _| name.strip_prefix(&self.prefix).is_none_or(&keeps));
    }

    pub fn content(&self, name: &str) -> Option<Bytes> {
        lock(&self.files).whole.get(&self.full_name(name)).map(|(_, data)| data.clone())
    }

    pub fn all(&self) -> Vec<(Entry, Bytes)> {
        let files = lock(&self.files);
        let describe = |(name, (modified_ns, data)): (&String, &(i64, Bytes))| {
            let path = name.strip_prefix(&self.prefix)?.into();
            let entry = Entry {
                path,
                size: data.len() as u64,
                mode: 0o644,
                modified_ns: *modified_ns,
                ..Entry::default()
            };
            Some((entry, data.clone()))
        };
        files.whole.iter().filter_map(describe).collect()
    }

    /// The large files that arrived whole, and do not have their names.
    pub fn whole_but_hidden(&self) -> Vec<String> {
        let files = lock(&self.files);
        files.committed.iter().filter(|name| !files.whole.contains_key(*name)).cloned().collect()
    }

    fn as_listed(&self, entry: &Entry, reads_snapshot: bool) -> Option<Bytes> {
        let files = lock(&self.files);
        let name = self.full_name(&entry.path);
        let copies = [files.snapshot.get(&name).filter(|_| reads_snapshot), files.whole.get(&name)];
        let is_listed = |(time, data): &&(i64, Bytes)| {
            (*time, data.len() as u64) == (entry.modified_ns, entry.size)
        };
        copies.into_iter().flatten().find(is_listed).map(|(_, data)| data.clone())
    }

    fn matches(&self, entry: &Entry, data: &[u8]) -> bool {
        lock(&self.files).quirks.lacks_digests
            || entry.digest.is_none_or(|digest| digest == Digest::of(data))
    }

    fn part_key(&self, entry: &Entry) -> (u64, String, i64) {
        (self.writer, self.full_name(&entry.path), entry.modified_ns)
    }

    async fn spend_time_on(&self, data: &[u8]) {
        let delay = lock(&self.files).quirks.delay_per_kb * (data.len() / 1000) as u32;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
    }
}

#[async_trait]
impl Tree for Memory {
    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        let mut all = Vec::new();
        for piece in pieces {
            let data =
                self.as_listed(&piece.entry, true).ok_or(TransferError::Failed(CHANGED.into()))?;
            all.extend_from_slice(&data[piece.offset as usize..][..piece.len as usize]);
        }
        Ok(all.into())
    }

    async fn digests(&self, entries: &[Entry]) -> TransferResult<Vec<Option<Digest>>> {
        Ok(entries.iter().map(|entry| Some(Digest::of(&self.as_listed(entry, true)?))).collect())
    }

    async fn write(&self, pieces: &[Piece], data: Bytes) -> TransferResult<()> {
        self.spend_time_on(&data).await;
        if lock(&self.files).quirks.is_full {
            return Err(TransferError::Failed(DISK_FULL.into()));
        }
        for (piece, data) in split(pieces, &data)? {
            if piece.is_whole() {
                self.set_at(&piece.entry.path, data, piece.entry.modified_ns);
                continue;
            }
            let mut files = lock(&self.files);
            let is_lost = std::mem::take(&mut files.quirks.loses_a_piece);
            let part = files
                .parts
                .entry(self.part_key(&piece.entry))
                .or_insert_with(|| vec![0; piece.entry.size as usize]);
            if !is_lost {
                part[piece.offset as usize..][..data.len()].copy_from_slice(&data);
            }
        }
        Ok(())
    }

    async fn commit(&self, entries: &[Entry]) -> TransferResult<()> {
        for entry in entries {
            let part = lock(&self.files).parts.remove(&self.part_key(entry));
            let copies = [part.map(Bytes::from), self.as_listed(entry, false)];
            let data = copies.into_iter().flatten().find(|data| self.matches(entry, data));
            let data = data.ok_or(TransferError::Failed(DAMAGED.into()))?;
            let mut files = lock(&self.files);
            files.committed.insert(self.full_name(&entry.path));
            files.late.push((self.full_name(&entry.path), (entry.modified_ns, data)));
        }
        let files = &mut *lock(&self.files);
        if entries.is_empty() || !files.quirks.commits_late {
            files.whole.extend(files.late.drain(..));
        }
        Ok(())
    }

    async fn discard(&self, entry: &Entry) {
        lock(&self.files).parts.remove(&self.part_key(entry));
    }
}

#[async_trait]
impl Folder for Memory {
    async fn list(&self, patterns: &[String]) -> TransferResult<Listing> {
        let is_wanted = is_under(patterns);
        let entries: Vec<Entry> = self
            .all()
            .into_iter()
            .map(|(entry, _)| entry)
            .filter(|entry| is_wanted(&entry.path))
            .collect();
        let is_missing =
            |pattern: &&String| !entries.iter().any(|entry| entry.path.starts_with(*pattern));
        let missing = patterns.iter().filter(is_missing).cloned().collect();
        Ok(Listing { entries, missing, skipped: vec![] })
    }

    async fn holds(&self, entries: &[Entry]) -> TransferResult<Vec<bool>> {
        let holds =
            |entry| self.as_listed(entry, false).is_some_and(|data| self.matches(entry, &data));
        Ok(entries.iter().map(holds).collect())
    }

    async fn being_written(&self, _: &[String]) -> Vec<String> {
        lock(&self.files).open.iter().cloned().collect()
    }

    async fn snapshot(&self, entries: &[Entry]) {
        let copy = |entry: &Entry| {
            Some((self.full_name(&entry.path), (entry.modified_ns, self.as_listed(entry, false)?)))
        };
        let copies = entries.iter().filter_map(copy).collect();
        lock(&self.files).snapshot = copies;
    }
}

#[async_trait]
impl Store for Memory {
    fn folder(&self, name: &str) -> Arc<dyn Tree> {
        Arc::new(self.within(name))
    }

    async fn put(&self, name: &str, data: Bytes) -> TransferResult<()> {
        self.spend_time_on(&data).await;
        self.set(name, data);
        Ok(())
    }

    async fn get(&self, name: &str) -> TransferResult<Option<Bytes>> {
        Ok(self.content(name))
    }

    async fn remove(&self, name: &str) -> TransferResult<()> {
        lock(&self.files).whole.remove(&self.full_name(name));
        Ok(())
    }
}
