//! Holds one file of a wheel or an image layer while it is inspected.
//!
//! An ELF file cannot be parsed as a stream, since its table of sections is at the end.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use super::span::{DiskFile, Span};
use crate::util::Failure;
use crate::util::os::create_private_dir;

const LARGEST_IN_MEMORY: u64 = 16 << 20;
pub const BUFFER_SIZE: usize = 256 << 10;

/// A file from an archive. A large one is in a temporary file, which the system deletes even if we are killed.
pub enum Unpacked {
    InMemory(Vec<u8>),
    OnDisk(DiskFile),
}

/// Why a file could not be unpacked.
#[derive(Debug, thiserror::Error)]
pub enum UnpackError {
    #[error(transparent)]
    Read(io::Error),
    #[error("could not write a temporary file of {} MiB in {}: {error}", size >> 20, folder.display())]
    Write { size: u64, folder: PathBuf, error: io::Error },
}

impl UnpackError {
    /// The failure for a [`Self::Write`]. `what` names the file or the layer.
    pub fn no_room(&self, what: &str) -> Failure {
        Failure::input(
            format!("{what} cannot be unpacked: {self}"),
            "free some disk space there, or set GPUDEPLOY_HOME to a folder on another disk",
        )
    }
}

impl Unpacked {
    /// Reads at most `size` bytes. A large file goes into `cache`, since /tmp is often small or in memory.
    pub fn read(source: impl Read, size: u64, cache: Option<&Path>) -> Result<Self, UnpackError> {
        let mut source = source.take(size);
        if size <= LARGEST_IN_MEMORY {
            let mut content = Vec::with_capacity(size as usize);
            source.read_to_end(&mut content).map_err(UnpackError::Read)?;
            return Ok(Self::InMemory(content));
        }
        let (folder, file) = temporary_file(cache);
        let unwritable = |error| UnpackError::Write { size, folder: folder.clone(), error };
        let mut file = file.map_err(unwritable)?;
        let mut buffer = vec![0; BUFFER_SIZE];
        loop {
            match source.read(&mut buffer).map_err(UnpackError::Read)? {
                0 => return DiskFile::new(file).map(Self::OnDisk).map_err(unwritable),
                count => file.write_all(&buffer[..count]).map_err(unwritable)?,
            }
        }
    }

    pub fn span(&self) -> Span<'_> {
        match self {
            Self::InMemory(content) => content.as_slice().into(),
            Self::OnDisk(file) => file.into(),
        }
    }
}

/// Also returns the file's folder, which is the system's if `cache` is read-only.
fn temporary_file(cache: Option<&Path>) -> (PathBuf, io::Result<std::fs::File>) {
    let in_cache = |cache| create_private_dir(cache).and_then(|()| tempfile::tempfile_in(cache));
    match cache.map(|cache| (cache, in_cache(cache))) {
        Some((cache, Ok(file))) => (cache.into(), Ok(file)),
        _ => (std::env::temp_dir(), tempfile::tempfile()),
    }
}
