//! Workflows: several runs with one purpose.

pub mod migration;
pub mod selftest;
pub mod sweep;
