//! Checkpoints: sets of files that were stable together, and are saved while a job runs.

mod index;
mod saver;
#[cfg(test)]
mod tests;
mod wholeness;

pub use index::SavedCheckpoint;
pub use saver::Saver;
pub use wholeness::{Wholeness, is_log, judge_after_exit, judge_after_stop, look_before_stop};

/// Files must be unchanged for this long to count as completely written.
const UNCHANGED_FOR: std::time::Duration = std::time::Duration::from_secs(2);
