//! A migration.

pub mod adopt;
mod chart;
pub mod evidence;
pub mod measure;
pub mod plan;
pub mod report;
pub mod runner;
