//! A run's debug log on disk. Only its first part and its two latest parts are kept, to limit its size.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use crate::util::os;

const PART_BYTES: u64 = 512 << 10;
const FIRST: &str = "debug.log.0";
const PREVIOUS: &str = "debug.log.1";
const CURRENT: &str = "debug.log";

/// Adds lines to the log. Errors are ignored, because a full disk must never stop a run.
pub fn append(folder: &Path, text: &str) {
    let current = folder.join(CURRENT);
    let write = || -> io::Result<()> {
        // Rotate first: if that fails, nothing is written, and so the file cannot grow for ever.
        if fs::metadata(&current).is_ok_and(|file| file.len() >= PART_BYTES) {
            let name = if folder.join(FIRST).exists() { PREVIOUS } else { FIRST };
            fs::rename(&current, folder.join(name))?;
        }
        os::private().create(true).append(true).open(&current)?.write_all(text.as_bytes())
    };
    if !text.is_empty() {
        let _ = write();
    }
}

/// The log that is kept in this folder, oldest line first.
pub fn read(folder: &Path) -> String {
    let part = |name| fs::read(folder.join(name)).unwrap_or_default();
    let previous = part(PREVIOUS);
    let gap = if previous.is_empty() { "" } else { "[lines may have been dropped here]\n" };
    String::from_utf8_lossy(&[part(FIRST), gap.into(), previous, part(CURRENT)].concat())
        .into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_keeps_its_start_and_its_end_within_the_limit() {
        let folder = tempfile::tempdir().unwrap();
        for number in 0..5000 {
            append(folder.path(), &format!("line {number} {}\n", "x".repeat(1000)));
        }
        let log = read(folder.path());
        assert!(log.starts_with("line 0 ") && log.contains("line 4999 "));
        assert!(log.contains("dropped here") && !log.contains("line 2000 "));
        assert!(log.len() as u64 <= 3 * (PART_BYTES + 1100));
    }

    #[test]
    fn a_log_that_cannot_be_rotated_stops_growing() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join(FIRST)).unwrap();
        fs::create_dir(folder.path().join(PREVIOUS)).unwrap();
        for _ in 0..3 {
            append(folder.path(), &"x".repeat(PART_BYTES as usize));
        }
        assert_eq!(fs::metadata(folder.path().join(CURRENT)).unwrap().len(), PART_BYTES);
    }
}
