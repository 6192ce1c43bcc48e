//! The real binary, as a user would run it. Every address that it is given is on loopback.

// Tests hold long tables of cases.
#![allow(clippy::too_many_lines)]

mod boot_failures;
mod budgets;
mod cases;
mod checkpoints;
mod choose;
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
mod full_disks;
mod gate;
mod guides;
mod harness;
mod http;
mod images;
mod killed;
mod line;
mod lints;
mod manual;
mod metrics;
mod mistakes;
mod monitor;
mod native;
mod offline;
mod only_copy;
mod packages;
mod projects;
mod provider;
mod ptx;
mod python;
mod real_gpu;
mod registry;
mod released;
mod running;
mod saving;
mod selftest;
mod serving;
mod signals;
mod sizing;
mod slurm_sites;
mod snapshots;
mod specification;
mod stop_time;
mod stores;
mod sweep;
mod validation;
mod windows;
