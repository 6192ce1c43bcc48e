//! Checkpoints: sets of files that were stable together, and are saved while a job runs.

mod index;
mod saver;
#[cfg(test)]
mod tests;
mod wholeness;

use std::time::Duration;

pub use index::SavedCheckpoint;
pub use saver::Saver;
pub use wholeness::{
    Wholeness, is_log, is_temporary, judge_after_exit, judge_after_stop, look_before_stop,
};

/// Files must be unchanged for this long to count as completely written.
const UNCHANGED_FOR: Duration = Duration::from_secs(2);
/// How long a file that looks unfinished must stay as it is, to count as complete even so.
pub const LONGEST_WRITE: Duration = Duration::from_secs(60);
