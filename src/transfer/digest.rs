//! Digests of the content of files.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::path::Path;
use std::str::FromStr;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use crate::util::os::{self, FileExt};
use crate::util::{lock, serde_as_text};

const BUFFER: u64 = 256 << 10;
/// A smaller file is quick to read again.
const SMALLEST_REMEMBERED: u64 = 1 << 20;
/// File times are coarse, so a file that changed this recently could change again and keep its time.
const RECENT: Duration = Duration::from_secs(2);

/// A file's id, and the last time that anything about it changed. No program can set that time back.
type Stamp = ((u64, u64), SystemTime);

static REMEMBERED: Mutex<BTreeMap<Stamp, Digest>> = Mutex::new(BTreeMap::new());

/// The BLAKE3 hash of a file's whole content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(blake3::Hash);

serde_as_text!(Digest);

impl Digest {
    pub fn of(data: &[u8]) -> Self {
        Self(blake3::hash(data))
    }

    /// Whether the file at this path has this digest.
    pub fn is_of(self, path: &Path) -> bool {
        File::open(path).and_then(|file| Self::of_file(&file)).is_ok_and(|digest| digest == self)
    }

    pub fn of_file(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let stamp = stamp_of(&metadata);
        if let Some(digest) = stamp.and_then(|stamp| lock(&REMEMBERED).get(&stamp).copied()) {
            return Ok(digest);
        }
        let mut hasher = blake3::Hasher::new();
        let mut buffer = vec![0; BUFFER.min(metadata.len()) as usize];
        for offset in (0..metadata.len()).step_by(BUFFER as usize) {
            let part = &mut buffer[..BUFFER.min(metadata.len() - offset) as usize];
            file.read_exact_at(part, offset)?;
            hasher.update(part);
        }
        let digest = Self(hasher.finalize());
        lock(&REMEMBERED).extend(stamp.map(|stamp| (stamp, digest)));
        Ok(digest)
    }
}

fn stamp_of(metadata: &Metadata) -> Option<Stamp> {
    let changed_at = os::changed_at(metadata)?;
    let is_worth_it = metadata.len() >= SMALLEST_REMEMBERED && changed_at.elapsed().ok()? > RECENT;
    Some((os::file_id(metadata).filter(|_| is_worth_it)?, changed_at))
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Digest {
    type Err = blake3::HexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}
