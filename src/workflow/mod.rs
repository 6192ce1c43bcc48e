//! Workflows: several runs with one purpose.

pub mod migration;
pub mod selftest {
    pub mod findings;
    pub mod pod_test;
}
pub mod sweep;
