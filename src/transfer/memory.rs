//! Files in memory, for tests on a virtual clock.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;

use super::store::Store;
use super::*;
use crate::util::lock;

#[derive(Default)]
struct Files {
    whole: BTreeMap<String, (i64, Bytes)>,
    parts: BTreeMap<String, Vec<u8>>,
    writes: i64,
}

/// A [`Folder`] and [`Store`] that keeps its files in memory.
#[derive(Clone, Default)]
pub struct Memory {
    prefix: String,
    files: Arc<Mutex<Files>>,
}

impl Memory {
    pub fn within(&self, name: &str) -> Self {
        Self { prefix: format!("{}{name}/", self.prefix), files: self.files.clone() }
    }

    pub fn set(&self, name: &str, data: impl Into<Bytes>) {
        let mut files = lock(&self.files);
        files.writes += 1;
        let modified = files.writes;
        files.whole.insert(format!("{}{name}", self.prefix), (modified, data.into()));
    }

    pub fn content(&self, name: &str) -> Option<Bytes> {
        self.find(name).map(|(_, data)| data)
    }

    fn find(&self, name: &str) -> Option<(Entry, Bytes)> {
        let (modified_ns, data) =
            lock(&self.files).whole.get(&format!("{}{name}", self.prefix))?.clone();
        Some((
            Entry {
                path: name.into(),
                size: data.len() as u64,
                mode: 0o644,
                modified_ns,
                is_dir: false,
            },
            data,
        ))
    }
}

#[async_trait]
impl Tree for Memory {
    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        let mut all = Vec::new();
        for piece in pieces {
            let found = self.find(&piece.entry.path).filter(|(entry, _)| *entry == piece.entry);
            let (_, data) = found.ok_or(TransferError::Failed("changed".into()))?;
            all.extend_from_slice(&data[piece.offset as usize..][..piece.len as usize]);
        }
        Ok(all.into())
    }

    async fn write(&self, pieces: &[Piece], data: Bytes) -> TransferResult<()> {
        let mut files = lock(&self.files);
        for (piece, data) in split(pieces, &data)? {
            let name = format!("{}{}", self.prefix, piece.entry.path);
            files.writes = files.writes.max(piece.entry.modified_ns);
            if piece.is_whole() {
                files.whole.insert(name, (piece.entry.modified_ns, data));
            } else {
                let part =
                    files.parts.entry(name).or_insert_with(|| vec![0; piece.entry.size as usize]);
                part[piece.offset as usize..][..data.len()].copy_from_slice(&data);
            }
        }
        Ok(())
    }

    async fn commit(&self, entries: &[Entry]) -> TransferResult<()> {
        let mut files = lock(&self.files);
        for entry in entries {
            let name = format!("{}{}", self.prefix, entry.path);
            if let Some(data) = files.parts.remove(&name) {
                files.whole.insert(name, (entry.modified_ns, data.into()));
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Folder for Memory {
    async fn list(&self, patterns: &[String]) -> TransferResult<Listing> {
        let (found, missing): (Vec<_>, Vec<_>) =
            patterns.iter().cloned().partition(|name| self.find(name).is_some());
        Ok(Listing {
            entries: found
                .iter()
                .flat_map(|name| self.find(name))
                .map(|(entry, _)| entry)
                .collect(),
            missing,
            skipped: vec![],
        })
    }

    async fn holds(&self, entries: &[Entry]) -> TransferResult<Vec<bool>> {
        Ok(entries
            .iter()
            .map(|entry| self.find(&entry.path).is_some_and(|(here, _)| here == *entry))
            .collect())
    }
}

#[async_trait]
impl Store for Memory {
    fn folder(&self, name: &str) -> Arc<dyn Tree> {
        Arc::new(self.within(name))
    }

    async fn put(&self, name: &str, data: Bytes) -> TransferResult<()> {
        self.set(name, data);
        Ok(())
    }

    async fn get(&self, name: &str) -> TransferResult<Option<Bytes>> {
        Ok(self.content(name))
    }

    async fn remove(&self, name: &str) -> TransferResult<()> {
        lock(&self.files).whole.remove(&format!("{}{name}", self.prefix));
        Ok(())
    }
}
