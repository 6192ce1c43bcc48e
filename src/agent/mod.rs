//! What runs on the pod, and the client's side of talking to it.

pub mod bundle;
mod environment;
mod group;
pub mod guest;
mod job;
mod life;
mod link;
pub mod log;
mod machine;
pub mod nodes;
pub mod probe;
mod program;
pub mod protocol;
mod python;
pub mod results;
mod serve;
mod state;
mod system;
mod tunnel;

pub use life::Agent;
pub use link::{CheckpointPlaces, Link, LinkError};
pub use machine::{Landlord, Machine};
#[cfg(test)]
pub use machine::{Process, Signal};
pub use state::AFTER_SAVING;
#[cfg(test)]
pub use state::State;
pub use system::System;
