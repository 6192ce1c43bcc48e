//! Judges whether a job's checkpoint was completely written when the job ended.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::UNCHANGED_FOR;
use super::saver::first_change;
use crate::transfer::{Entry, Folder, files};

/// How long a stop may wait, to see whether a checkpoint that has just changed is still growing.
const LONGEST_LOOK: Duration = Duration::from_millis(1500);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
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
    /// A doubtful file that is smaller than it was in the last whole checkpoint has been cut short.
    pub fn beside(self, last: &[Entry], saved: &[Entry]) -> Self {
        if self == Self::Unsure && has_grown(last, saved) { Self::HalfWritten } else { self }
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

fn has_grown(before: &[Entry], now: &[Entry]) -> bool {
    let sizes: HashMap<&str, u64> = files(before).map(|entry| (&*entry.path, entry.size)).collect();
    files(now).any(|entry| {
        !is_log(&entry.path) && sizes.get(&*entry.path).is_some_and(|size| *size < entry.size)
    })
}

fn is_stable(entries: &[Entry], now_ns: i64) -> bool {
    entries.iter().all(|entry| now_ns - entry.modified_ns >= UNCHANGED_FOR.as_nanos() as i64)
}

async fn list(folder: &dyn Folder, patterns: &[String]) -> Vec<Entry> {
    let mut entries = folder.list(patterns).await.unwrap_or_default().entries;
    entries.retain(|entry| !entry.is_dir && !is_log(&entry.path));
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
    let mut wholeness =
        if is_stable(&entries, now_ns) { Wholeness::Whole } else { Wholeness::Unsure };
    while wholeness == Wholeness::Unsure && Instant::now() < until {
        sleep(LOOK_INTERVAL).await;
        let now = list(folder, patterns).await;
        if has_grown(&entries, &now) {
            wholeness = Wholeness::HalfWritten;
        }
        entries = now;
    }
    if !entries.is_empty() && !folder.being_written(patterns).await.is_empty() {
        wholeness = Wholeness::HalfWritten;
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
    } else if (was_killed || exit_code == Some(SIGKILLED)) && !is_stable(&entries, now_ns) {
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
    if exit_code == 0 || is_stable(&list(folder, patterns).await, now_ns) {
        Wholeness::Whole
    } else if exit_code > KILLED {
        Wholeness::HalfWritten
    } else {
        Wholeness::Unsure
    }
}
