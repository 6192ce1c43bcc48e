//! Files that are kept by their digests, on this machine or in a store.
//!
//! A *blob* is a file whose name is its digest. A large file is a blob of its own. Small files are joined into blobs
//! called *packs*, since thousands of tiny files are slow on a disk and in a bucket.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Digest, Entry, Folder, Listing, Piece, TransferError, TransferResult, Tree};

/// Where a small file is within a pack.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct InPack {
    pub digest: Digest,
    pub size: u64,
    pub offset: u64,
}

/// One file or folder of a manifest. A file's entry has its digest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    pub entry: Entry,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pack: Option<InPack>,
}

/// The files that a run uploads. It is stored as JSON under zstd, so a field may be added but never renamed or removed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UploadManifest {
    pub files: Vec<Stored>,
    /// In the list of what a `sync` changed: the paths that it removed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed: Vec<String>,
}

pub fn blob(digest: Digest, size: u64) -> Entry {
    Entry { path: digest.to_string(), size, mode: 0o600, digest: Some(digest), ..Entry::default() }
}

impl Stored {
    /// The blob that holds its bytes: a pack, or the file itself. `None` for a folder or an empty file.
    pub fn holder(&self) -> Option<InPack> {
        let Entry { digest, size, .. } = self.entry;
        self.pack.or(digest.filter(|_| size > 0).map(|digest| InPack { digest, size, offset: 0 }))
    }
}

impl UploadManifest {
    pub fn encode(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).expect("a manifest is plain data");
        zstd::bulk::compress(&json, 1).expect("the level is valid")
    }

    pub fn decode(data: &[u8], digest: Digest) -> TransferResult<Self> {
        let json = (Digest::of(data) == digest).then(|| zstd::decode_all(data).ok()).flatten();
        let manifest = json.and_then(|json| serde_json::from_slice(&json).ok());
        manifest.ok_or_else(|| TransferError::Failed("the list of the uploads is damaged".into()))
    }

    /// The manifest after these changes, in their order.
    pub fn with(self, changes: Vec<Self>) -> Self {
        if changes.is_empty() {
            return self;
        }
        let mut by_path = BTreeMap::new();
        for Self { files, removed } in [self].into_iter().chain(changes) {
            removed.iter().for_each(|path| _ = by_path.remove(path));
            by_path.extend(files.into_iter().map(|file| (file.entry.path.clone(), file)));
        }
        Self { files: by_path.into_values().collect(), removed: Vec::new() }
    }

    pub fn listing(&self) -> Listing {
        Listing {
            entries: self.files.iter().map(|file| file.entry.clone()).collect(),
            ..Listing::default()
        }
    }

    /// Each blob once.
    pub fn blobs(&self) -> Vec<Entry> {
        let sizes: HashMap<Digest, u64> = self
            .files
            .iter()
            .filter_map(Stored::holder)
            .map(|held| (held.digest, held.size))
            .collect();
        let mut blobs: Vec<Entry> =
            sizes.into_iter().map(|(digest, size)| blob(digest, size)).collect();
        blobs.sort_by(|a, b| a.path.cmp(&b.path));
        blobs
    }
}

/// A read-only folder with the files of a manifest.
pub struct Unpacked {
    pub manifest: UploadManifest,
    pub blobs: Arc<dyn Tree>,
    index_of: HashMap<String, usize>,
}

impl Unpacked {
    pub fn new(manifest: UploadManifest, blobs: Arc<dyn Tree>) -> Self {
        let paths = manifest.files.iter().map(|file| file.entry.path.clone());
        Self { index_of: paths.zip(0..).collect(), manifest, blobs }
    }
}

fn read_only<T>() -> TransferResult<T> {
    Err(TransferError::Failed("a run's uploads cannot be changed".into()))
}

#[async_trait]
impl Tree for Unpacked {
    fn workers(&self) -> usize {
        self.blobs.workers()
    }

    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        let mut ranges: Vec<Piece> = Vec::new();
        for piece in pieces.iter().filter(|piece| piece.len > 0) {
            let found = self
                .index_of
                .get(&piece.entry.path)
                .and_then(|index| self.manifest.files[*index].holder());
            let InPack { digest, size, offset: start } =
                found.ok_or_else(|| TransferError::Failed("it is not among the uploads".into()))?;
            let offset = start + piece.offset;
            match ranges.last_mut() {
                Some(last)
                    if last.entry.digest == Some(digest) && last.offset + last.len == offset =>
                {
                    last.len += piece.len
                }
                _ => ranges.push(Piece { entry: blob(digest, size), offset, len: piece.len }),
            }
        }
        self.blobs.read(&ranges).await
    }

    async fn write(&self, _: &[Piece], _: Bytes) -> TransferResult<()> {
        read_only()
    }

    async fn commit(&self, _: &[Entry]) -> TransferResult<()> {
        read_only()
    }
}

#[async_trait]
impl Folder for Unpacked {
    /// The manifest is what the patterns matched at launch, so all of it is listed.
    async fn list(&self, _: &[String]) -> TransferResult<Listing> {
        Ok(self.manifest.listing())
    }

    async fn holds(&self, _: &[Entry]) -> TransferResult<Vec<bool>> {
        read_only()
    }
}
