//! Moving a job to another GPU: validating the move, reporting on it, and adopting it.

pub mod adopt;
mod baseline;
mod chart;
pub mod criteria;
pub mod evidence;
mod judge;
pub mod measure;
pub mod plan;
mod render;
pub mod report;
mod runner;
pub mod validate;
