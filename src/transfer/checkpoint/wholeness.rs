//! Judges whether a job's checkpoint was completely written when the job ended.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::saver::first_change;
use super::{LONGEST_WRITE, UNCHANGED_FOR};
use crate::transfer::{Entry, Folder, files};

/// How long a stop may wait, to see whether a checkpoint that has just changed is still growing.
const LONGEST_LOOK: Duration = Duration::from_millis(1500);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// A smaller file is text, whose size varies.
const SMALLEST_STEADY: u64 = 4096;
/// A shell's exit code for a command that a signal killed is this plus the signal's number.
const KILLED: i32 = 128;
const SIGKILLED: i32 = KILLED + 9;

/// The state in which a job left its checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Wholeness {
    Whole,
    /// It changed just before the end, or nobody saw the end.
    #[default]
    Unsure,
    /// The job was ended while it was writing it.
    HalfWritten,
}

impl Wholeness {
    /// Judges again, beside the last checkpoint that was saved. A file that has shrunk was probably cut short.
    pub fn beside(self, last: &[Entry], saved: &[Entry]) -> Self {
        let is_cut =
            self == Self::Unsure && has_grown(last, saved) || shrunken(saved, last).is_some();
        if is_cut { Self::HalfWritten } else { self }
    }
}

/// Whether a file's name says that it is a log. A log is always open, and says nothing about the files beside it.
pub fn is_log(name: &str) -> bool {
    let path = Path::new(name);
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    path.extension().is_some_and(|ending| {
        ["log", "out", "err", "csv", "jsonl", "wandb"].iter().any(|log| ending == *log)
    }) || stem == "log"
        || stem.ends_with("_log")
        || stem.contains("tfevents")
}

/// Whether a name says that the file, or its folder, is to be renamed once it is complete.
pub fn is_temporary(name: &str) -> bool {
    name.split('/').any(|part| {
        let mut words = part.split(['.', '-', '_']).filter(|word| !word.is_empty()).peekable();
        let starts_so = words.peek().is_some_and(|first| *first == "tmp") && part != "tmp";
        starts_so
            || words.skip(1).any(|word| {
                ["tmp", "temp", "part", "partial", "incomplete"].contains(&word)
                    && part.ends_with(word)
            })
    })
}

/// A file that has lost over a tenth of its size. The files of a checkpoint keep their sizes from one step to the next.
pub fn shrunken<'a>(before: &[Entry], now: &'a [Entry]) -> Option<&'a Entry> {
    let sizes: HashMap<&str, u64> = files(before).map(|entry| (&*entry.path, entry.size)).collect();
    let has_shrunk =
        |entry: &Entry, size: u64| size >= SMALLEST_STEADY && entry.size < size / 10 * 9;
    files(now).find(|entry| {
        !is_log(&entry.path) && sizes.get(&*entry.path).is_some_and(|size| has_shrunk(entry, *size))
    })
}

fn has_grown(before: &[Entry], now: &[Entry]) -> bool {
    let sizes: HashMap<&str, u64> = files(before).map(|entry| (&*entry.path, entry.size)).collect();
    files(now).any(|entry| {
        !is_log(&entry.path) && sizes.get(&*entry.path).is_some_and(|size| *size < entry.size)
    })
}

fn is_older_than(entries: &[Entry], now_ns: i64, age: Duration) -> bool {
    entries.iter().all(|entry| now_ns - entry.modified_ns >= age.as_nanos() as i64)
}

async fn list(folder: &dyn Folder, patterns: &[String]) -> Vec<Entry> {
    let mut entries = folder.list(patterns).await.unwrap_or_default().entries;
    entries.retain(|entry| !entry.is_dir && !is_log(&entry.path) && !is_temporary(&entry.path));
    entries
}

/// The checkpoint just before the job is signalled.
pub struct BeforeStop {
    wholeness: Wholeness,
    entries: Vec<Entry>,
}

/// `now_ns` is on the clock of the files' times. This takes no longer than `limit`.
pub async fn look_before_stop(
    folder: &dyn Folder,
    patterns: &[String],
    now_ns: i64,
    limit: Duration,
) -> BeforeStop {
    let until = Instant::now() + limit.min(LONGEST_LOOK);
    let mut entries = list(folder, patterns).await;
    let mut wholeness = if is_older_than(&entries, now_ns, UNCHANGED_FOR) {
        Wholeness::Whole
    } else {
        Wholeness::Unsure
    };
    while wholeness == Wholeness::Unsure && Instant::now() < until {
        sleep(LOOK_INTERVAL).await;
        let now = list(folder, patterns).await;
        if has_grown(&entries, &now) {
            wholeness = Wholeness::HalfWritten;
        }
        entries = now;
    }
    let open = if entries.is_empty() { Vec::new() } else { folder.being_written(patterns).await };
    if !open.iter().all(|name| is_temporary(name)) {
        wholeness = Wholeness::HalfWritten;
    } else if !open.is_empty() && entries.len() > 1 && wholeness == Wholeness::Whole {
        // Some files may already be from the step that is being written.
        wholeness = Wholeness::Unsure;
    }
    BeforeStop { wholeness, entries }
}

/// For a job that was signalled. `was_killed` says that some of its processes outlasted SIGTERM.
pub async fn judge_after_stop(
    folder: &dyn Folder,
    patterns: &[String],
    now_ns: i64,
    before: &BeforeStop,
    (exit_code, was_killed): (Option<i32>, bool),
) -> Wholeness {
    let entries = list(folder, patterns).await;
    if before.wholeness == Wholeness::HalfWritten
        || first_change(&before.entries, &entries).is_none()
    {
        before.wholeness
    } else if (was_killed || exit_code == Some(SIGKILLED))
        && !is_older_than(&entries, now_ns, UNCHANGED_FOR)
    {
        Wholeness::HalfWritten
    } else {
        // The job wrote it in answer to the signal, and had time to finish.
        Wholeness::Whole
    }
}

/// For a job that exited by itself.
pub async fn judge_after_exit(
    folder: &dyn Folder,
    patterns: &[String],
    now_ns: i64,
    exit_code: i32,
) -> Wholeness {
    let entries = list(folder, patterns).await;
    // A job that fails while it writes may take a while to shut down.
    if exit_code == 0 || is_older_than(&entries, now_ns, LONGEST_WRITE) {
        Wholeness::Whole
    } else if exit_code > KILLED && !is_older_than(&entries, now_ns, UNCHANGED_FOR) {
        Wholeness::HalfWritten
    } else {
        Wholeness::Unsure
    }
}
