//! The messages between the client and the agent, and the client's code for sending them.

pub mod bundle;
pub mod compression;
mod encoding;
mod job;
mod link;
pub mod log;
mod messages;
pub mod notice;
pub mod outputs;
pub mod results;
mod status;
pub mod stream;

pub use encoding::*;
pub use job::*;
pub use link::{CheckpointPlaces, Link, LinkError};
pub use messages::*;
pub use status::*;
