//! Writes files to a disk, so that each is whole or absent under its name.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;

use super::parts::Part;
use super::{Disk, Durability};
use crate::transfer::{DAMAGED, Digest, Entry, Piece, TransferError, TransferResult, Twin, split};
use crate::util::os::{self, FileExt};

/// Above this many files at once, one sync of the file system is much faster than one each.
const MANY_FILES: usize = 16;

impl Disk {
    pub(super) fn write_now(&self, pieces: &[Piece], data: &Bytes) -> TransferResult<()> {
        let defers_sync = self.durability == Durability::AtCommit
            && pieces.len() > MANY_FILES
            && cfg!(target_os = "linux");
        let parts = &self.shared.parts;
        let mut last_folder = None;
        for (piece, data) in split(pieces, data)? {
            let entry = &piece.entry;
            let (root, relative) = self.target_of(&entry.path)?;
            let relative_folder =
                if entry.is_dir { &relative } else { relative.parent().unwrap_or(Path::new("")) };
            let folder = root.join(relative_folder);
            if last_folder.as_ref() != Some(&folder) {
                make_folders(&root, relative_folder)?;
                parts.enter(&folder);
                last_folder = Some(folder.clone());
            }
            if entry.is_dir {
                continue;
            } else if piece.is_whole() {
                let part = Part::create(&folder, entry)?;
                write_with_holes(&part.file, &data, piece)?;
                self.finish(&part, entry, defers_sync)?;
                continue;
            }
            let part = parts.open(&folder, entry)?;
            write_with_holes(&part.file, &data, piece).inspect_err(|_| drop(parts.take(entry)))?;
            #[cfg(target_os = "linux")]
            if self.durability != Durability::None {
                start_writeback(&part.file, piece);
            }
        }
        Ok(())
    }

    pub(super) fn duplicate_now(&self, Twin { original, entry }: &Twin) -> TransferResult<()> {
        let (root, relative) = self.target_of(original)?;
        let mut source = fs::File::open(root.join(relative))?;
        let (root, relative) = self.target_of(&entry.path)?;
        let folder = relative.parent().unwrap_or(Path::new(""));
        make_folders(&root, folder)?;
        let part = Part::create(&root.join(folder), entry)?;
        io::copy(&mut source, &mut &part.file)?;
        if entry.digest != Some(Digest::of_file(&part.file)?) {
            return Err(TransferError::Failed(DAMAGED.into()));
        }
        self.finish(&part, entry, false)
    }

    /// Makes `name` another name of a file. It is a symbolic link where the file is on another disk.
    pub fn link(&self, file: &Path, name: &str, keeps_existing: bool) -> TransferResult<()> {
        let (root, relative) = self.target_of(name)?;
        make_folders(&root, relative.parent().unwrap_or(Path::new("")))?;
        let path = root.join(relative);
        match path.symlink_metadata() {
            Ok(_) if keeps_existing => return Ok(()),
            Ok(_) => fs::remove_file(&path)?,
            Err(_) => {}
        }
        Ok(fs::hard_link(file, &path).or_else(|_| os::symlink(file, &path))?)
    }

    /// Gives a whole file its name.
    fn finish(&self, part: &Part, entry: &Entry, defers_sync: bool) -> TransferResult<()> {
        // Some volumes keep neither modes nor times; the content is what must not be lost.
        let _ = os::set_mode(&part.file, entry.mode & 0o777 | 0o600);
        let _ = part
            .file
            .set_modified(UNIX_EPOCH + Duration::from_nanos(entry.modified_ns.max(0) as u64));
        if defers_sync {
            self.shared.has_unsynced.store(true, Ordering::Relaxed);
        } else if self.durability != Durability::None {
            part.file.sync_all()?;
        }
        let (root, relative) = self.target_of(&entry.path)?;
        if self
            .guard
            .as_ref()
            .map_or(Ok(true), |guard| guard.may_replace(&root, &relative, entry))?
        {
            part.rename(&root.join(relative))?;
        }
        Ok(())
    }

    pub(super) fn commit_now(&self, entries: &[Entry]) -> TransferResult<()> {
        for entry in entries {
            // An earlier try of this call, or another process, may have finished the same file.
            self.commit_one(entry)
                .or_else(|error| if self.holds_now(entry) { Ok(()) } else { Err(error) })?;
            self.shared.parts.mark_committed(entry);
        }
        if entries.is_empty() {
            self.shared.parts.leave_all();
        }
        #[cfg(target_os = "linux")]
        if entries.is_empty() && self.shared.has_unsynced.load(Ordering::Relaxed) {
            rustix::fs::syncfs(fs::File::open(&self.root)?).map_err(io::Error::from)?;
        }
        Ok(())
    }

    fn commit_one(&self, entry: &Entry) -> TransferResult<()> {
        let is_long_enough =
            |part: &Part| part.file.metadata().is_ok_and(|file| file.len() == entry.size);
        let Some(part) = self.shared.parts.take(entry).filter(|part| is_long_enough(part)) else {
            return Err(TransferError::Failed(format!("pieces of {} are missing", entry.path)));
        };
        if entry.digest.is_some() && entry.digest != Some(Digest::of_file(&part.file)?) {
            return Err(TransferError::Failed(DAMAGED.into()));
        }
        self.finish(&part, entry, false)
    }
}

/// Leaves out long runs of zeros, so that a sparse file stays sparse.
fn write_with_holes(file: &fs::File, data: &[u8], piece: &Piece) -> io::Result<()> {
    static HOLE: [u8; 64 << 10] = [0; 64 << 10];
    // The file's last block is always written, which gives the file its length.
    let is_last = |end: usize| piece.offset + end as u64 == piece.entry.size;
    let mut start = 0;
    for (index, block) in data.chunks(HOLE.len()).enumerate() {
        let (at, end) = (index * HOLE.len(), index * HOLE.len() + block.len());
        if block == HOLE && !is_last(end) {
            file.write_all_at(&data[start..at], piece.offset + start as u64)?;
            start = end;
        }
    }
    file.write_all_at(&data[start..], piece.offset + start as u64)
}

/// Makes the folders down to `relative`, and follows no link on the way, since one could lead outside.
pub(super) fn make_folders(root: &Path, relative: &Path) -> TransferResult<()> {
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

/// Lets the disk work while the rest arrives, so that the last sync is short.
#[cfg(target_os = "linux")]
fn start_writeback(file: &fs::File, piece: &Piece) {
    let _ = rustix::fs::fadvise(
        file,
        piece.offset,
        std::num::NonZeroU64::new(piece.len),
        rustix::fs::Advice::DontNeed,
    );
}
