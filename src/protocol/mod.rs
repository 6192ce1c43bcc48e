//! The messages between the client and the agent, and the client's code for sending them.

pub mod bundle;
mod link;
pub mod log;
mod messages;
pub mod results;

pub use link::{CheckpointPlaces, Link, LinkError};
pub use messages::*;
