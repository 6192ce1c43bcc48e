//! Decides how to fit work to a GPU. This module does no I/O.

pub mod fit;
pub mod matrix;
pub mod model;
pub mod notes;
pub mod servers;
#[cfg(test)]
mod tests;
pub mod tune;
