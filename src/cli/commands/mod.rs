//! One file for each command. Each parses its arguments, calls the layers below, and prints.

pub mod adopt;
pub mod attach;
pub mod bench;
pub mod bug_report;
pub mod check;
pub mod choose;
pub mod cluster;
pub mod compare;
pub mod cost;
pub mod diagnose;
#[cfg(unix)]
pub mod doctor;
pub mod down;
pub mod exec;
pub mod export;
pub mod extend;
pub mod fit;
pub mod gc;
pub mod gpus;
pub mod init;
pub mod inspect;
pub mod logs;
pub mod matrix;
pub mod monitor;
pub mod plan;
pub mod ps;
pub mod pull;
pub mod rerun;
pub mod run;
pub mod selftest;
pub mod show;
pub mod sweep;
pub mod tune;
pub mod validate;
