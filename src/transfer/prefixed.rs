//! Lets a copy put some of its files into another folder of its target.

use async_trait::async_trait;
use bytes::Bytes;

use super::{Digest, Entry, Piece, TransferResult, Tree};

/// A source in which `PREFIX/NAME` is another name for `NAME`.
pub struct Prefixed<'a> {
    pub source: &'a dyn Tree,
    /// It ends in `/`, or is empty.
    pub prefix: &'a str,
}

impl Prefixed<'_> {
    fn original(&self, entry: &Entry) -> Entry {
        let path = entry.path.strip_prefix(self.prefix).unwrap_or(&entry.path);
        Entry { path: path.into(), ..*entry }
    }

    fn originals(&self, entries: &[Entry]) -> Vec<Entry> {
        entries.iter().map(|entry| self.original(entry)).collect()
    }

    fn original_pieces(&self, pieces: &[Piece]) -> Vec<Piece> {
        pieces.iter().map(|piece| Piece { entry: self.original(&piece.entry), ..*piece }).collect()
    }
}

#[async_trait]
impl Tree for Prefixed<'_> {
    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        self.source.read(&self.original_pieces(pieces)).await
    }

    async fn digests(&self, entries: &[Entry]) -> TransferResult<Vec<Option<Digest>>> {
        self.source.digests(&self.originals(entries)).await
    }

    async fn write(&self, pieces: &[Piece], data: Bytes) -> TransferResult<()> {
        self.source.write(&self.original_pieces(pieces), data).await
    }

    async fn commit(&self, entries: &[Entry]) -> TransferResult<()> {
        self.source.commit(&self.originals(entries)).await
    }
}
