//! What runs on the pod, and the client's side of talking to it.

mod environment;
#[cfg(unix)]
mod group;
#[cfg(unix)]
mod job;
pub mod libraries;
#[cfg(unix)]
mod life;
#[cfg(unix)]
pub mod process_terminator;

mod machine;
#[cfg(unix)]
pub mod nodes;
pub mod probe;
mod program;

mod python;

#[cfg(unix)]
mod serve;
#[cfg(unix)]
mod setup_record;
mod state;
#[cfg(unix)]
mod system;
mod tunnel;

#[cfg(unix)]
pub use life::Agent;

pub use machine::{Machine, SelfTerminator};
#[cfg(test)]
pub use machine::{Process, Signal};
pub use state::AFTER_SAVING;
#[cfg(test)]
pub use state::State;
#[cfg(unix)]
pub use system::System;
