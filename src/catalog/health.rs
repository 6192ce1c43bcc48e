//! The limits by which a working GPU is judged.

use serde::{Deserialize, Serialize};

/// The contents of `health.toml`: the limits outside which a busy GPU gets a finding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Health {
    #[serde(default, skip_serializing)]
    pub source: String,
    pub warm_up_s: u64,
    pub longest_start_s: u64,
    pub hold_s: u64,
    pub idle_pct: f64,
    pub low_utilization_pct: f64,
    pub low_power_pct: f64,
    pub memory_high_pct: f64,
    pub memory_low_pct: f64,
    pub hot_c: f64,
    pub slow_clock_pct: f64,
}
