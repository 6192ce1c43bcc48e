//! CUDA's vocabulary: versions, targets, and the GPU code that a file holds.

mod build;
mod code;
mod library;
pub mod status;
mod target;
pub mod throttle;
mod version;

pub use build::build_variables;
pub use code::{Binary, Compression, Entry, Format, Kind, Module, Place, Runtime};
pub use library::{COPIES_FOLDER, OPENED_MARK, covers_version, library_stem};
pub use target::{Scope, Target};
pub use version::{Driver, Version};

/// The variable that chooses the GPUs that a process sees.
pub const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
