//! The limits by which the host and smoke stages judge a machine.

use serde::{Deserialize, Serialize};

/// The contents of `gate.toml`, which says what each limit measures.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gate {
    pub source: String,
    pub memory_size_pct: Limit,
    pub mig_memory_size_pct: Limit,
    pub used_mib: Limit,
    pub taken_mib: Limit,
    pub clock_pct: Limit,
    pub capped_clock_pct: Limit,
    pub power_limit_pct: Limit,
    pub bandwidth_pct: Limit,
    pub impossible_bandwidth_pct: Limit,
    pub pcie_gb_s: Limit,
    pub pcie_width: Limit,
    pub pcie_replays: Limit,
    pub peer_gb_s: Limit,
    pub nvlink_gb_s: Limit,
    pub cpus_per_gpu: Limit,
    pub ram_pct: Limit,
    pub sold_pct: Limit,
    pub disk_mb_s: Limit,
    pub shm_mib: Limit,
    pub earlier_runs_pct: Limit,
    pub nvlink: Nvlink,
}

/// The two thresholds of one figure.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    pub warn: Option<f64>,
    pub replace: Option<f64>,
    pub source: String,
}

/// The GPU models that always have NVLink.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nvlink {
    pub gpus: Vec<String>,
    pub source: String,
}

/// Which threshold of a [`Limit`] a figure is past.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    Warn,
    Replace,
}

impl Limit {
    /// Judges a figure that must not be too low.
    pub fn as_floor(&self, figure: f64) -> Option<Severity> {
        self.judge(|threshold| figure < threshold)
    }

    /// Judges a figure that must not be too high.
    pub fn as_ceiling(&self, figure: f64) -> Option<Severity> {
        self.judge(|threshold| figure > threshold)
    }

    /// The first threshold that a rising figure passes.
    pub fn lowest(&self) -> f64 {
        self.warn.into_iter().chain(self.replace).fold(f64::MAX, f64::min)
    }

    fn judge(&self, is_past: impl Fn(f64) -> bool) -> Option<Severity> {
        if self.replace.is_some_and(&is_past) {
            Some(Severity::Replace)
        } else {
            self.warn.is_some_and(is_past).then_some(Severity::Warn)
        }
    }
}
