//! A run's debug log on disk: its first part and its two latest, so that its size is bounded.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

const PART_BYTES: u64 = 512 << 10;
const FIRST: &str = "debug.log.0";
const PREVIOUS: &str = "debug.log.1";
const CURRENT: &str = "debug.log";

/// Errors are ignored, because a full disk must never stop a run.
pub fn append(folder: &Path, text: &str) {
    let write = || -> io::Result<()> {
        let mut file = File::options().create(true).append(true).open(folder.join(CURRENT))?;
        file.write_all(text.as_bytes())?;
        if file.metadata()?.len() >= PART_BYTES {
            let name = if folder.join(FIRST).exists() { PREVIOUS } else { FIRST };
            fs::rename(folder.join(CURRENT), folder.join(name))?;
        }
        Ok(())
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
}
