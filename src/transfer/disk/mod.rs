//! A folder on this machine's disk.

mod parts;
mod replace;
mod snapshot;
mod write;
mod writers;

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use async_trait::async_trait;
use bytes::Bytes;

pub use self::parts::PART_PREFIX;
use self::parts::Parts;
pub use self::replace::{Replaced, Replacement};
use self::snapshot::Snapshot;
use self::writers::Writers;
use super::sources::Sources;
use super::store::Store;
use super::{
    CHANGED, Digest, Entry, Folder, Listing, Piece, TransferError, TransferResult, Tree, Twin,
    listing, names,
};
use crate::util::Clock;
use crate::util::http::LARGEST_BODY;

/// Decides what happens to a file that a copy is about to replace.
pub trait ReplaceGuard: Send + Sync {
    /// It may move the file at `root/relative` away. Returns false to leave it there, and drop the new one.
    fn may_replace(&self, root: &Path, relative: &Path, new: &Entry) -> io::Result<bool>;
}

/// What the clones of one [`Disk`] share. Dropping the last clone removes the unfinished files.
#[derive(Default)]
struct Shared {
    parts: Parts,
    snapshot: Snapshot,
    writers: Writers,
    has_unsynced: AtomicBool,
}

/// The point at which written files are synced to the disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Durability {
    /// Never. For the pod's own disk, which does not outlive a crash anyway.
    None,
    /// By the end of `commit`.
    AtCommit,
    /// After each file. A network volume reports an exceeded quota only then.
    EachFile,
}

/// A folder on this machine's disk, usable as a [`Folder`] or a [`Store`].
#[derive(Clone)]
pub struct Disk {
    root: Arc<Path>,
    /// Names that are read from somewhere else than under `root`.
    sources: Arc<Sources>,
    /// Whether those names are also written there.
    writes_in_place: bool,
    /// Whether to compare modification times. False in a store, which may not keep them, and whose files never change.
    trusts_times: bool,
    obey_gitignore: bool,
    durability: Durability,
    guard: Option<Arc<dyn ReplaceGuard>>,
    shared: Arc<Shared>,
}

impl Disk {
    pub fn new(root: &Path, durability: Durability) -> Self {
        Self {
            root: root.into(),
            sources: Arc::default(),
            writes_in_place: false,
            trusts_times: true,
            obey_gitignore: false,
            durability,
            guard: None,
            shared: Arc::default(),
        }
    }

    pub fn reading_from(self, sources: impl IntoIterator<Item = (String, PathBuf)>) -> Self {
        Self { sources: Arc::new(Sources::new(sources)), ..self }
    }

    pub fn writing_in_place(self) -> Self {
        Self { writes_in_place: true, ..self }
    }

    pub fn obeying_gitignore(self) -> Self {
        Self { obey_gitignore: true, ..self }
    }

    /// For files that are checked by their digests, and may have lost their times.
    pub fn ignoring_times(self) -> Self {
        Self { trusts_times: false, ..self }
    }

    pub fn guarded_by(self, guard: Arc<dyn ReplaceGuard>) -> Self {
        Self { guard: Some(guard), ..self }
    }

    /// Removes all files that have only partly arrived.
    pub fn discard_parts(&self) {
        self.shared.parts.clear();
    }

    pub fn source_of(&self, name: &str) -> TransferResult<PathBuf> {
        let path = if name.is_empty() { PathBuf::new() } else { names::to_path(name)? };
        let (source, rest) = self.sources.find(&path).unwrap_or((&self.root, &path));
        Ok(source.iter().chain(rest).collect())
    }

    /// Where a name is written: a folder whose path may contain links, and the path below it, which must not.
    fn target_of(&self, name: &str) -> TransferResult<(PathBuf, PathBuf)> {
        let path = names::to_path(name)?;
        Ok(match self.sources.find(&path).filter(|_| self.writes_in_place) {
            Some((source, rest)) if rest.iter().next().is_some() => (source.into(), rest.into()),
            Some((source, _)) => {
                (source.with_file_name(""), source.file_name().unwrap_or_default().into())
            }
            None => (self.root.to_path_buf(), path),
        })
    }

    pub fn list_now(&self, patterns: &[String]) -> TransferResult<Listing> {
        let mut found = Listing::default();
        for pattern in patterns {
            let source = self.source_of(pattern)?;
            if !listing::add(&source, pattern, self.obey_gitignore, &mut found)?
                && !listing::add_matches(&source, pattern, &mut found)?
            {
                found.missing.push(pattern.clone());
            }
        }
        found.entries.sort_by(|a, b| a.path.cmp(&b.path));
        found.entries.dedup_by(|a, b| a.path == b.path);
        found.skipped.retain(|skipped| {
            skipped.why != listing::LINKED_FOLDER
                || !found.entries.iter().any(|entry| entry.path == skipped.path)
        });
        Ok(found)
    }

    /// It does not enter a folder that a pattern names.
    fn list_except_now(&self, patterns: &[String]) -> TransferResult<Listing> {
        let root = self.source_of("")?;
        let folders = patterns.iter().flat_map(|name| names::to_path(name));
        let folders = folders.map(|folder| root.join(folder)).collect();
        let mut found = Listing::default();
        listing::walk(&root, "", self.obey_gitignore, folders, &mut found)?;
        found.entries.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(found.without(patterns))
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> TransferResult<T> + Send + 'static,
    ) -> TransferResult<T> {
        let disk = self.clone();
        tokio::task::spawn_blocking(move || work(disk))
            .await
            .map_err(|error| TransferError::Failed(error.to_string()))?
    }

    /// Opens a listed file, or its copy in the snapshot.
    fn open(&self, entry: &Entry) -> TransferResult<File> {
        let path =
            self.shared.snapshot.path_of(entry).map_or_else(|| self.source_of(&entry.path), Ok)?;
        Ok(File::open(path)?)
    }

    fn is_as_listed(&self, metadata: &fs::Metadata, entry: &Entry) -> bool {
        let now = listing::entry(String::new(), metadata);
        now.size == entry.size && (now.modified_ns == entry.modified_ns || !self.trusts_times)
    }

    fn read_now(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        let total = pieces.iter().fold(0_u64, |total, piece| total.saturating_add(piece.len));
        if total > LARGEST_BODY as u64 {
            return Err(TransferError::TooLarge);
        }
        let mut data = Vec::with_capacity(total as usize);
        for piece in pieces.iter().filter(|piece| piece.len > 0) {
            let mut file = self.open(&piece.entry)?;
            if piece.offset > 0 {
                file.seek(io::SeekFrom::Start(piece.offset))?;
            }
            let read = (&file).take(piece.len).read_to_end(&mut data)?;
            if read as u64 != piece.len || !self.is_as_listed(&file.metadata()?, &piece.entry) {
                return Err(TransferError::Failed(CHANGED.into()));
            }
        }
        Ok(data.into())
    }

    fn digest_now(&self, entry: &Entry) -> Option<Digest> {
        let file = self.open(entry).ok()?;
        let is_as_listed = || file.metadata().is_ok_and(|now| self.is_as_listed(&now, entry));
        is_as_listed().then(|| Digest::of_file(&file).ok())?.filter(|_| is_as_listed())
    }

    pub fn holds_now(&self, entry: &Entry) -> bool {
        let Ok((root, relative)) = self.target_of(&entry.path) else { return false };
        let path = root.join(relative);
        match path.symlink_metadata() {
            Ok(here) if entry.is_dir => here.is_dir(),
            Ok(here) => {
                here.is_file()
                    && self.is_as_listed(&here, entry)
                    && entry.digest.is_none_or(|digest| digest.is_of(&path))
            }
            Err(_) => false,
        }
    }
}

#[async_trait]
impl Tree for Disk {
    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        let pieces = pieces.to_vec();
        self.blocking(move |disk| disk.read_now(&pieces)).await
    }

    async fn write(&self, pieces: &[Piece], data: Bytes) -> TransferResult<()> {
        let pieces = pieces.to_vec();
        self.blocking(move |disk| disk.write_now(&pieces, &data)).await
    }

    async fn digests(&self, entries: &[Entry]) -> TransferResult<Vec<Option<Digest>>> {
        let entries = entries.to_vec();
        self.blocking(move |disk| Ok(entries.iter().map(|entry| disk.digest_now(entry)).collect()))
            .await
    }

    async fn discard(&self, entry: &Entry) {
        self.shared.parts.take(entry);
    }

    async fn commit(&self, entries: &[Entry]) -> TransferResult<()> {
        let entries = entries.to_vec();
        self.blocking(move |disk| disk.commit_now(&entries)).await
    }
}

#[async_trait]
impl Folder for Disk {
    async fn list(&self, patterns: &[String]) -> TransferResult<Listing> {
        let patterns = patterns.to_vec();
        self.blocking(move |disk| disk.list_now(&patterns)).await
    }

    async fn list_except(&self, patterns: &[String]) -> TransferResult<Listing> {
        let patterns = patterns.to_vec();
        self.blocking(move |disk| disk.list_except_now(&patterns)).await
    }

    async fn holds(&self, entries: &[Entry]) -> TransferResult<Vec<bool>> {
        let entries = entries.to_vec();
        self.blocking(move |disk| Ok(entries.iter().map(|entry| disk.holds_now(entry)).collect()))
            .await
    }

    async fn duplicate(&self, twins: &[Twin]) -> TransferResult<Vec<bool>> {
        let twins = twins.to_vec();
        self.blocking(move |disk| {
            Ok(twins.iter().map(|twin| disk.duplicate_now(twin).is_ok()).collect())
        })
        .await
    }

    async fn replace(&self, from: &str, files: &[Replacement]) -> TransferResult<Vec<Replaced>> {
        let (from, files) = (from.to_owned(), files.to_vec());
        self.blocking(move |disk| disk.replace_now(&from, &files)).await
    }

    async fn being_written(&self, patterns: &[String]) -> Vec<String> {
        let patterns = patterns.to_vec();
        self.blocking(move |disk| {
            Ok(disk.shared.writers.look(&disk, &disk.list_now(&patterns)?.entries))
        })
        .await
        .unwrap_or_default()
    }

    async fn snapshot(&self, entries: &[Entry]) {
        let entries = entries.to_vec();
        if let Err(error) =
            self.blocking(move |disk| disk.shared.snapshot.replace(&disk, &entries)).await
        {
            tracing::info!("no snapshot was taken: {error}");
        }
    }
}

#[async_trait]
impl Store for Disk {
    fn folder(&self, name: &str) -> Arc<dyn Tree> {
        Arc::new(Self::new(&self.root.join(name), self.durability).ignoring_times())
    }

    async fn put(&self, name: &str, data: Bytes) -> TransferResult<()> {
        let size = data.len() as u64;
        let modified_ns = Clock::system().now().0 * 1_000_000;
        let entry = Entry { path: name.into(), size, mode: 0o644, modified_ns, ..Entry::default() };
        self.write(&[Piece { entry, offset: 0, len: size }], data).await
    }

    async fn get(&self, name: &str) -> TransferResult<Option<Bytes>> {
        let path = names::to_path(name)?;
        self.blocking(move |disk| unless_absent(fs::read(disk.root.join(path)).map(Bytes::from)))
            .await
    }

    async fn remove(&self, name: &str) -> TransferResult<()> {
        let path = names::to_path(name)?;
        self.blocking(move |disk| {
            unless_absent(fs::remove_file(disk.root.join(&path)))?;
            // Only an empty folder can be removed.
            for folder in path.ancestors().skip(1).filter(|folder| *folder != Path::new("")) {
                let _ = fs::remove_dir(disk.root.join(folder));
            }
            Ok(())
        })
        .await
    }
}

fn unless_absent<T>(result: io::Result<T>) -> TransferResult<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => Ok(Some(other?)),
    }
}
