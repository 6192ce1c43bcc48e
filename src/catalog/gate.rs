//! The limits by which the host and smoke stages judge a machine.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

/// The contents of `gate.toml`, which says what each limit measures.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gate {
    pub source: String,
    #[serde(deserialize_with = "percent")]
    pub memory_size_pct: Limit,
    #[serde(deserialize_with = "percent")]
    pub mig_memory_size_pct: Limit,
    pub used_mib: Limit,
    pub taken_mib: Limit,
    #[serde(deserialize_with = "percent")]
    pub clock_pct: Limit,
    #[serde(deserialize_with = "percent")]
    pub capped_clock_pct: Limit,
    #[serde(deserialize_with = "percent")]
    pub power_limit_pct: Limit,
    #[serde(deserialize_with = "percent")]
    pub bandwidth_pct: Limit,
    pub impossible_bandwidth_pct: Limit,
    pub pcie_gb_s: Limit,
    pub pcie_width: Limit,
    pub pcie_replays: Limit,
    pub peer_gb_s: Limit,
    pub nvlink_gb_s: Limit,
    pub cpus_per_gpu: Limit,
    #[serde(deserialize_with = "percent")]
    pub ram_pct: Limit,
    #[serde(deserialize_with = "percent")]
    pub sold_pct: Limit,
    pub disk_mb_s: Limit,
    pub shm_mib: Limit,
    #[serde(deserialize_with = "percent")]
    pub earlier_runs_pct: Limit,
    pub nvlink: Nvlink,
}

/// The two thresholds of one figure.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    #[serde(default, deserialize_with = "threshold")]
    pub warn: Option<f64>,
    #[serde(default, deserialize_with = "threshold")]
    pub replace: Option<f64>,
    pub source: String,
}

fn threshold<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    let number =
        f64::deserialize(deserializer).ok().filter(|number| number.is_finite() && *number >= 0.0);
    number.map(Some).ok_or_else(|| {
        Error::custom("`warn` and `replace` must be numbers of 0 or more, with no quotes")
    })
}

fn percent<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Limit, D::Error> {
    let limit = Limit::deserialize(deserializer)?;
    match limit
        .warn
        .into_iter()
        .chain(limit.replace)
        .find(|pct| *pct != 0.0 && !(1.0..=100.0).contains(pct))
    {
        Some(wrong) => Err(Error::custom(format!(
            "a limit that ends in `_pct` is a percentage from 1 to 100, or 0 for none, and {wrong} is not"
        ))),
        None => Ok(limit),
    }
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
