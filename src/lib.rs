//! gpudeploy runs a CUDA program on the cheapest cloud GPU that it works on, and never leaves a pod billing.
//!
//! The product is the command line. This library exists for the two binaries, and exports nothing else.

// A Windows build is only ever the client, which leaves the pod's half of the shared modules unused.
#![cfg_attr(windows, allow(dead_code, unused_imports))]
// Tests hold long tables. The build without them still checks every other function.
#![cfg_attr(test, allow(clippy::too_many_lines))]

mod agent;
mod bench;
mod catalog;
mod checks;
mod cli;
mod cluster;
mod compare;
mod cuda;
mod device;
mod diagnose;
mod export;
#[cfg(fuzzing)]
pub mod fuzz;
mod inspect;
mod job;
mod ledger;
mod monitor;
mod protocol;
mod provider;
#[cfg(test)]
mod replay;
mod resolve;
mod run;
mod size;
mod transfer;
mod util;
mod workflow;

pub use cli::{agent_main, main};
