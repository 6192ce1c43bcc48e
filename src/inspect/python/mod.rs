//! Reads Python source files and projects. Nothing is executed.

pub mod modules;
pub mod project;
pub mod source;
