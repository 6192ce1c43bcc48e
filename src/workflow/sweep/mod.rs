//! A sweep.

pub mod grid;
pub mod scheduler;
