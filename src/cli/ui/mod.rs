//! Everything that the user sees or presses: results, progress, help and signals.

pub mod conclusion;
pub mod help;
pub mod output;
pub mod signals;
pub mod terminal;
