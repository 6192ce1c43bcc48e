//! Finds problems in the counters of busy GPUs over time. This module does no I/O.

mod findings;
pub mod smi;
#[cfg(test)]
mod tests;
mod usage;
mod watch;

use serde::{Deserialize, Serialize};

pub use findings::{Finding, Kind};
pub use usage::Usage;
pub use watch::Watch;

use crate::cuda::throttle;

/// The counters of one GPU at one moment. A counter that could not be read is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    pub index: u32,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub utilization_pct: Option<f64>,
    pub memory_used_mib: Option<f64>,
    pub memory_total_mib: Option<f64>,
    pub temperature_c: Option<f64>,
    pub power_w: Option<f64>,
    pub power_limit_w: Option<f64>,
    pub sm_clock_mhz: Option<f64>,
    pub max_sm_clock_mhz: Option<f64>,
    pub memory_clock_mhz: Option<f64>,
    pub throttle_bits: Option<u64>,
    pub processes: Option<Vec<Process>>,
}

/// A process that is using a GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub name: Option<String>,
    pub memory_mib: Option<u64>,
}

fn percent(part: Option<f64>, whole: Option<f64>) -> Option<f64> {
    Some(part? / whole.filter(|whole| *whole > 0.0)? * 100.0)
}

impl Reading {
    pub fn memory_pct(&self) -> Option<f64> {
        percent(self.memory_used_mib, self.memory_total_mib)
    }

    pub fn throttle_reasons(&self) -> Option<Vec<&'static str>> {
        Some(throttle::names(self.throttle_bits?).collect())
    }
}
