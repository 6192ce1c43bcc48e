//! A folder on this machine's disk.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use bytes::Bytes;

use super::sources::Sources;
use super::store::Store;
use super::{
    Entry, Folder, Listing, Piece, TransferError, TransferResult, Tree, listing, names, split,
};
use crate::util::Clock;
use crate::util::http::LARGEST_BODY;
use crate::util::os::{self, FileExt};

pub const PART_PREFIX: &str = ".gpudeploy-part-";
/// Above this many files at once, one sync of the file system is much faster than one each.
const MANY_FILES: usize = 16;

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
    has_unsynced: Arc<AtomicBool>,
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
            has_unsynced: Arc::default(),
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

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> TransferResult<T> + Send + 'static,
    ) -> TransferResult<T> {
        let disk = self.clone();
        tokio::task::spawn_blocking(move || work(disk))
            .await
            .map_err(|error| TransferError::Failed(error.to_string()))?
    }

    fn read_now(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        let total = pieces.iter().fold(0_u64, |total, piece| total.saturating_add(piece.len));
        if total > LARGEST_BODY as u64 {
            return Err(TransferError::TooLarge);
        }
        let mut data = Vec::with_capacity(total as usize);
        for piece in pieces.iter().filter(|piece| piece.len > 0) {
            let mut file = File::open(self.source_of(&piece.entry.path)?)?;
            if piece.offset > 0 {
                file.seek(io::SeekFrom::Start(piece.offset))?;
            }
            let read = (&file).take(piece.len).read_to_end(&mut data)?;
            let now = listing::entry(String::new(), &file.metadata()?);
            if (read as u64, now.size) != (piece.len, piece.entry.size)
                || self.trusts_times && now.modified_ns != piece.entry.modified_ns
            {
                return Err(TransferError::Failed("it changed while it was being copied".into()));
            }
        }
        Ok(data.into())
    }

    fn write_now(&self, pieces: &[Piece], data: &Bytes) -> TransferResult<()> {
        let defers_sync = self.durability == Durability::AtCommit
            && pieces.len() > MANY_FILES
            && cfg!(target_os = "linux");
        let mut last_folder = None;
        for (piece, data) in split(pieces, data)? {
            let (root, relative) = self.target_of(&piece.entry.path)?;
            let folder = if piece.entry.is_dir {
                &relative
            } else {
                relative.parent().unwrap_or(Path::new(""))
            };
            let full_folder = Some(root.join(folder));
            if full_folder != last_folder {
                make_folders(&root, folder)?;
                last_folder = full_folder;
            }
            if piece.entry.is_dir {
                continue;
            }
            let target = root.join(&relative);
            let part = temporary_path_of(&target);
            let file = open_part(&part, true)?;
            file.write_all_at(&data, piece.offset)?;
            if piece.is_whole() {
                self.finish(&file, &piece.entry, &part, &target, defers_sync)?;
            } else if self.durability != Durability::None {
                #[cfg(target_os = "linux")]
                start_writeback(&file, piece);
            }
        }
        Ok(())
    }

    fn finish(
        &self,
        file: &File,
        entry: &Entry,
        part: &Path,
        target: &Path,
        defers_sync: bool,
    ) -> TransferResult<()> {
        if file.metadata()?.len() > entry.size {
            file.set_len(entry.size)?;
        }
        // Some volumes keep neither modes nor times; the content is what must not be lost.
        let _ = os::set_mode(file, entry.mode & 0o777 | 0o600);
        let _ =
            file.set_modified(UNIX_EPOCH + Duration::from_nanos(entry.modified_ns.max(0) as u64));
        if defers_sync {
            self.has_unsynced.store(true, Ordering::Relaxed);
        } else if self.durability != Durability::None {
            file.sync_all()?;
        }
        Ok(fs::rename(part, target)?)
    }

    fn commit_now(&self, entries: &[Entry]) -> TransferResult<()> {
        for entry in entries {
            let target = self.target_of(&entry.path).map(|(root, relative)| root.join(relative))?;
            let part = temporary_path_of(&target);
            match open_part(&part, false) {
                Ok(file) if file.metadata()?.len() >= entry.size => {
                    self.finish(&file, entry, &part, &target, false)?
                }
                // An earlier try of this call has already finished the file.
                _ if self.holds_now(entry) => {}
                _ => {
                    return Err(TransferError::Failed(format!(
                        "pieces of {} are missing",
                        entry.path
                    )));
                }
            }
        }
        #[cfg(target_os = "linux")]
        if self.has_unsynced.load(Ordering::Relaxed) {
            rustix::fs::syncfs(File::open(&self.root)?).map_err(io::Error::from)?;
        }
        Ok(())
    }

    fn holds_now(&self, entry: &Entry) -> bool {
        let here = self
            .target_of(&entry.path)
            .ok()
            .and_then(|(root, path)| root.join(path).symlink_metadata().ok());
        here.map(|metadata| listing::entry(String::new(), &metadata)).is_some_and(|here| {
            here.is_dir == entry.is_dir
                && (entry.is_dir
                    || here.size == entry.size
                        && (here.modified_ns == entry.modified_ns || !self.trusts_times))
        })
    }
}

/// Makes the folders down to `relative`, and follows no link on the way, since one could lead outside.
fn make_folders(root: &Path, relative: &Path) -> TransferResult<()> {
    fs::create_dir_all(root)?;
    let mut folder = root.to_path_buf();
    for part in relative {
        folder.push(part);
        match fs::create_dir(&folder) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(error.into());
            }
            Err(_) if !folder.symlink_metadata()?.is_dir() => {
                return Err(TransferError::Failed(format!(
                    "{} is a file or a link, not a folder",
                    folder.display()
                )));
            }
            _ => {}
        }
    }
    Ok(())
}

/// The temporary file for `target`. It is named by a hash, since the target's own name may already have the maximum
/// length.
fn temporary_path_of(target: &Path) -> PathBuf {
    let hash = blake3::hash(target.file_name().unwrap_or_default().as_encoded_bytes());
    target.with_file_name(format!("{PART_PREFIX}{}", &hash.to_hex()[..24]))
}

fn open_part(part: &Path, create: bool) -> io::Result<File> {
    os::private().write(true).create(create).open(part)
}

/// Lets the disk work while the rest arrives, so that the last sync is short.
#[cfg(target_os = "linux")]
fn start_writeback(file: &File, piece: &Piece) {
    let _ = rustix::fs::fadvise(
        file,
        piece.offset,
        std::num::NonZeroU64::new(piece.len),
        rustix::fs::Advice::DontNeed,
    );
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

    async fn holds(&self, entries: &[Entry]) -> TransferResult<Vec<bool>> {
        let entries = entries.to_vec();
        self.blocking(move |disk| Ok(entries.iter().map(|entry| disk.holds_now(entry)).collect()))
            .await
    }
}

#[async_trait]
impl Store for Disk {
    fn folder(&self, name: &str) -> Arc<dyn Tree> {
        Arc::new(Self { trusts_times: false, ..Self::new(&self.root.join(name), self.durability) })
    }

    async fn put(&self, name: &str, data: Bytes) -> TransferResult<()> {
        let size = data.len() as u64;
        let modified_ns = Clock::system().now().0 * 1_000_000;
        let entry = Entry { path: name.into(), size, mode: 0o644, modified_ns, is_dir: false };
        self.write(&[Piece { entry, offset: 0, len: size }], data).await
    }

    async fn get(&self, name: &str) -> TransferResult<Option<Bytes>> {
        let path = names::to_path(name)?;
        self.blocking(move |disk| unless_absent(fs::read(disk.root.join(path)).map(Bytes::from)))
            .await
    }

    async fn remove(&self, name: &str) -> TransferResult<()> {
        let path = names::to_path(name)?;
        self.blocking(move |disk| unless_absent(fs::remove_file(disk.root.join(path))).map(drop))
            .await
    }
}

fn unless_absent<T>(result: io::Result<T>) -> TransferResult<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => Ok(Some(other?)),
    }
}
