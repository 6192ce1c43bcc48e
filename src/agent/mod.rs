//! The agent: the gpudeploy process on a pod. It runs the checks and the job, and terminates the pod at its deadline.
//!
//! `life.rs` holds its state and its main loop, and `serve.rs` answers the client. Both use the pod only through
//! [`Machine`], which `system.rs` implements. The client's side is in `protocol/`.

#[cfg(unix)]
mod activity;
mod environment;
#[cfg(unix)]
mod fetching;
#[cfg(unix)]
mod group;
#[cfg(unix)]
mod inputs;
#[cfg(unix)]
mod job;
pub mod libraries;
#[cfg(unix)]
mod life;
mod machine;
#[cfg(unix)]
pub mod nodes;
pub mod probe;
#[cfg(unix)]
pub mod process_terminator;
mod program;
mod python;
pub mod resources;
#[cfg(unix)]
mod save_plan;
#[cfg(unix)]
mod saving;
#[cfg(unix)]
mod serve;
#[cfg(unix)]
mod setup_record;
#[cfg(unix)]
mod sigterm;
#[cfg(unix)]
mod slow_calls;
#[cfg(unix)]
mod smoke;
mod state;
#[cfg(unix)]
mod streams;
#[cfg(unix)]
mod system;
#[cfg(unix)]
mod traffic;
mod tunnel;

#[cfg(test)]
pub use environment::CLOUD_KEY_VARIABLES;
#[cfg(unix)]
pub use life::Agent;
pub use machine::{Machine, SelfTerminator};
#[cfg(test)]
pub use machine::{Process, Reach, Signal};
pub use state::AFTER_SAVING;
#[cfg(test)]
pub use state::State;
#[cfg(unix)]
pub use streams::sftp;
#[cfg(unix)]
pub use system::System;
