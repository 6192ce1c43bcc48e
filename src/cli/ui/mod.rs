//! Everything that the user sees or presses: results, progress, help and signals.

pub mod conclusion;
pub mod debug_log;
pub mod help;
pub mod output;
mod progress;
pub mod session;
pub mod signals;
pub mod table;
pub mod terminal;
pub mod wrap;
