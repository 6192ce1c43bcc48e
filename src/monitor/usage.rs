//! How much a job used its GPUs, over its whole run.

use serde::{Deserialize, Serialize};

use super::Reading;

/// The mean and peak use of a job's GPUs. It is stored in the ledger.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub samples: u64,
    /// The mean over all GPUs.
    pub mean_utilization_pct: Option<f64>,
    /// The number of readings in that mean.
    readings: u64,
    /// The most memory that any one GPU used.
    pub peak_memory_mib: Option<f64>,
    pub memory_total_mib: Option<f64>,
    pub peak_temperature_c: Option<f64>,
}

impl Usage {
    pub(super) fn add(&mut self, gpus: &[Reading]) {
        let higher =
            |known: Option<f64>, new: Option<f64>| known.into_iter().chain(new).reduce(f64::max);
        self.samples += 1;
        for gpu in gpus {
            if let Some(percent) = gpu.utilization_pct {
                self.readings += 1;
                let mean = self.mean_utilization_pct.get_or_insert(0.0);
                *mean += (percent - *mean) / self.readings as f64;
            }
            self.peak_memory_mib = higher(self.peak_memory_mib, gpu.memory_used_mib);
            self.memory_total_mib = higher(self.memory_total_mib, gpu.memory_total_mib);
            self.peak_temperature_c = higher(self.peak_temperature_c, gpu.temperature_c);
        }
    }

    /// `None` if no counter could be read.
    pub fn summary(&self) -> Option<String> {
        let memory = self.peak_memory_mib.zip(self.memory_total_mib);
        let parts = [
            self.mean_utilization_pct.map(|mean| format!("{mean:.0}% busy")),
            memory.map(|(peak, total)| {
                format!("peak {:.1} of {:.0} GiB", peak / 1024.0, total / 1024.0)
            }),
            self.peak_temperature_c.map(|peak| format!("up to {peak:.0} °C")),
        ];
        parts.into_iter().flatten().reduce(|words, part| format!("{words}, {part}"))
    }
}
