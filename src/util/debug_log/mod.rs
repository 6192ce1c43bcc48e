//! The debug log. Code writes to it with `tracing`'s macros, and each run keeps a copy in its folder.
//!
//! Lines are masked when they leave this module, so a secret that is registered late is still hidden.

mod file;
mod layer;
mod secrets;

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, Weak};

pub use file::read;
pub use layer::{Echo, init};
pub use secrets::{looks_secret, mask, mask_if_long, masked};

use super::lock;

/// How many lines are kept in memory, for a run that is opened later and for the agent's client.
const RECENT_LINES: usize = 300;

struct Line {
    /// The run that it is about. `None` goes to every open run.
    run: Option<String>,
    text: String,
}

#[derive(Default)]
struct Log {
    recent: VecDeque<Line>,
    /// The number of lines written so far.
    total: u64,
    runs: HashMap<String, OpenRun>,
}

#[derive(Default)]
struct OpenRun {
    folder: Weak<PathBuf>,
    /// The number of the first line that has not yet been considered for its file.
    next: u64,
}

static LOG: LazyLock<Mutex<Log>> = LazyLock::new(Mutex::default);

/// A guard: while it exists, the log is also written to a run's folder.
pub struct Kept {
    _folder: Arc<PathBuf>,
}

impl Log {
    fn since(&self, number: u64) -> impl Iterator<Item = &Line> {
        let first = self.total - self.recent.len() as u64;
        self.recent.iter().skip(number.saturating_sub(first) as usize)
    }

    fn flush(&mut self) {
        for (id, run) in &self.runs {
            let Some(folder) = run.folder.upgrade() else { continue };
            let lines =
                self.since(run.next).filter(|line| line.run.as_ref().is_none_or(|run| run == id));
            let text: String = lines.map(|line| masked(&line.text) + "\n").collect();
            file::append(&folder, &text);
        }
        for run in self.runs.values_mut().filter(|run| run.folder.strong_count() > 0) {
            run.next = self.total;
        }
    }
}

fn push(line: Line) {
    let mut log = lock(&LOG);
    if log.recent.len() == RECENT_LINES {
        log.recent.pop_front();
    }
    log.recent.push_back(line);
    log.total += 1;
    log.flush();
}

/// Writes the recent lines, and all later ones, to this run's folder.
pub fn keep(run: &str, folder: &Path) -> Kept {
    let mut log = lock(&LOG);
    let open = log.runs.entry(run.into()).or_default();
    let folder = open.folder.upgrade().unwrap_or_else(|| Arc::new(folder.into()));
    open.folder = Arc::downgrade(&folder);
    log.flush();
    Kept { _folder: folder }
}

/// Whether any run has kept this process's log.
pub fn was_kept() -> bool {
    !lock(&LOG).runs.is_empty()
}

/// Returns the recent lines from number `first` on, and the number of the next line.
pub fn lines_from(first: u64) -> (Vec<String>, u64) {
    let log = lock(&LOG);
    // A reader that is ahead of us was reading a process that has since been restarted.
    let first = if first > log.total { 0 } else { first };
    (log.since(first).map(|line| masked(&line.text)).collect(), log.total)
}

/// Forgets the recent lines, as when a pod passes to another run.
pub fn clear() {
    lock(&LOG).recent.clear();
}
