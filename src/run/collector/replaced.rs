//! Keeps the files that a download would overwrite. Such a file may be the only copy of another run's result.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::Manifest;
use crate::run::outputs::{REPORT_FILE, RUNS_FOLDER, SIMULATED_FILE, hide_from_git, side_folder};
use crate::transfer::{Digest, Entry, ReplaceGuard};
use crate::util::{lock, os};

/// The file in a run's folder that has the digest of each file that the run has written, one on each line.
const WRITTEN: &str = "written";

/// Moves a file that the run did not write itself to `gpudeploy-runs/before-RUN/`, before it is replaced.
pub struct KeepReplaced {
    run: String,
    list: PathBuf,
    /// The list, open for appending, and what it holds. It is read at the first write.
    written: Mutex<Option<(Option<File>, HashSet<Digest>)>>,
    /// For a download beside the supervisor's own: when it began.
    yields_since: Option<SystemTime>,
    /// The run's own files that are kept all the same.
    results: HashSet<Digest>,
}

impl KeepReplaced {
    pub fn new(run: &str, run_folder: &Path, is_supervised: bool) -> Self {
        Self {
            run: run.into(),
            list: run_folder.join(WRITTEN),
            written: Mutex::default(),
            yields_since: is_supervised.then(SystemTime::now),
            results: HashSet::new(),
        }
    }

    /// Also keeps the results that the run has recorded. Later work on its pod may be worse than they are.
    pub fn and_results(self, manifest: &Manifest) -> Self {
        let files = manifest.files.iter().chain(&manifest.checkpoint);
        Self { results: files.filter_map(|entry| entry.digest).collect(), ..self }
    }

    /// Where the replaced files are, if there are any.
    pub fn folder_in(root: &Path, run: &str) -> Option<PathBuf> {
        Some(root.join(side_folder("before", run))).filter(|folder| folder.exists())
    }

    fn with_written<T>(
        &self,
        work: impl FnOnce(&mut Option<File>, &mut HashSet<Digest>) -> T,
    ) -> T {
        let open = || {
            let lines = fs::read_to_string(&self.list).unwrap_or_default();
            (
                os::private().append(true).create(true).open(&self.list).ok(),
                lines.lines().flat_map(str::parse).collect(),
            )
        };
        let mut written = lock(&self.written);
        let (file, digests) = written.get_or_insert_with(open);
        work(file, digests)
    }

    fn is_replaceable(&self, digest: Digest) -> bool {
        !self.results.contains(&digest) && self.with_written(|_, digests| digests.contains(&digest))
    }

    /// If the list cannot be written, a later download only keeps more than it had to.
    fn note_as_own(&self, digest: Digest) {
        self.with_written(|file, digests| {
            if let Some(file) = file.as_mut().filter(|_| digests.insert(digest)) {
                let _ = file.write_all(format!("{digest}\n").as_bytes());
            }
        });
    }

    fn move_aside(&self, root: &Path, relative: &Path) -> io::Result<()> {
        let mut folder = root.join(side_folder("before", &self.run));
        for number in 2.. {
            if folder.join(relative).symlink_metadata().is_err() {
                break;
            }
            folder = root.join(side_folder("before", &format!("{}-{number}", self.run)));
        }
        if !folder.exists() {
            fs::create_dir_all(&folder)?;
            hide_from_git(&root.join(RUNS_FOLDER));
            // They say which run the files are from, and whether it was simulated.
            for name in [REPORT_FILE, SIMULATED_FILE] {
                let _ = fs::copy(root.join(name), folder.join(name));
            }
        }
        let target = folder.join(relative);
        fs::create_dir_all(target.parent().unwrap_or(&folder))?;
        fs::rename(root.join(relative), target)
    }
}

impl ReplaceGuard for KeepReplaced {
    fn may_replace(&self, root: &Path, relative: &Path, new: &Entry) -> io::Result<bool> {
        let path = root.join(relative);
        if let Some(old) = path.symlink_metadata().ok().filter(|old| old.is_file()) {
            let is_newer =
                old.modified()? > UNIX_EPOCH + Duration::from_nanos(new.modified_ns.max(0) as u64);
            if is_newer && self.yields_since.is_some() && os::changed_at(&old) > self.yields_since {
                return Ok(false);
            }
            let digest = File::open(&path).and_then(|file| Digest::of_file(&file)).ok();
            if digest.is_some() && digest == new.digest {
                // It may still be another run's result too.
                return Ok(true);
            } else if !digest.is_some_and(|digest| self.is_replaceable(digest)) {
                self.move_aside(root, relative)?;
            }
        }
        if let Some(digest) = new.digest {
            self.note_as_own(digest);
        }
        Ok(true)
    }
}
