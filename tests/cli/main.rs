//! The real binary, as a user would run it. Every address that it is given is on loopback.

mod budgets;
mod cases;
mod clusters;
mod detached;
mod diagnosis;
mod driver;
mod everywhere;
mod exports;
mod harness;
mod images;
mod killed;
mod monitor;
mod offline;
mod packages;
mod provider;
mod python;
mod registry;
mod running;
mod selftest;
mod serving;
mod sizing;
mod specification;
mod stores;
mod sweep;
mod validation;
mod windows;
