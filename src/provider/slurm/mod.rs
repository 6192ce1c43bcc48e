//! Slurm.

pub mod commands;
pub mod request;
pub mod submit;
