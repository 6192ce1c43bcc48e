//! Shows the debug log on stderr, for `-v` and `GPUDEPLOY_LOG`.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::level_filters::LevelFilter;

use crate::util::debug_log::{self, Echo};
use crate::util::env_var;

static IS_SHOWN: AtomicBool = AtomicBool::new(false);

/// The most detailed level that the user asked to see. A value that is not a level's name shows everything.
pub fn requested_level(verbose: bool) -> LevelFilter {
    match env_var("GPUDEPLOY_LOG").as_deref() {
        _ if verbose => LevelFilter::DEBUG,
        None | Some("0" | "false") => LevelFilter::OFF,
        // `tracing` would read a number as a level, and 1 as errors only.
        Some(level) if level.starts_with(char::is_alphabetic) => {
            level.parse().unwrap_or(LevelFilter::DEBUG)
        }
        Some(_) => LevelFilter::DEBUG,
    }
}

/// Starts the debug log, and shows it up to this level.
pub fn start(level: LevelFilter) {
    IS_SHOWN.store(level != LevelFilter::OFF, Ordering::Relaxed);
    debug_log::init(Echo { level, write: |line| drop(writeln!(std::io::stderr(), "{line}")) });
}

/// Whether the log goes to stderr, where a spinner would be drawn over its lines.
pub fn is_shown() -> bool {
    IS_SHOWN.load(Ordering::Relaxed)
}
