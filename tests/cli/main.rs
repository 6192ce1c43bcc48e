//! The real binary, as a user would run it. Every address that it is given is on loopback.

// Tests hold long tables of cases.
#![allow(clippy::too_many_lines)]

mod boot_failures;
mod budgets;
mod cases;
mod clusters;
mod containers;
mod debug_log;
mod detached;
mod diagnosis;
mod downloads;
mod driver;
mod environment;
mod everywhere;
mod exports;
mod guides;
mod harness;
mod http;
mod images;
mod killed;
mod lints;
mod manual;
mod mistakes;
mod monitor;
mod native;
mod offline;
mod packages;
mod projects;
mod provider;
mod python;
mod real_gpu;
mod registry;
mod released;
mod running;
mod selftest;
mod serving;
mod sizing;
mod slurm_sites;
mod snapshots;
mod specification;
mod stores;
mod sweep;
mod validation;
mod windows;
