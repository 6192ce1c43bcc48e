//! Keeps the speeds that each GPU model reached in runs on real hardware.

use std::collections::BTreeMap;

use super::{Evidence, Ledger};
use crate::catalog::Gate;
use crate::checks::{GpuMeasurements, History, Measurements};
use crate::util::{Result, Time};

/// A model is equally fast at every provider, so its speeds are stored under no API's address.
pub(super) const ANY_API: &str = "";

impl Ledger {
    fn history(&self, model: &str) -> History {
        let stored = self.recall(ANY_API, Evidence::Speeds(model));
        stored.and_then(|(json, _)| serde_json::from_str(&json).ok()).unwrap_or_default()
    }

    /// A warning for each GPU that is clearly slower than its model was in earlier runs.
    pub fn compare_speeds(&self, measured: &Measurements, gate: &Gate) -> Vec<String> {
        let compare = |gpu: &GpuMeasurements| self.history(&gpu.model()).compare(gpu, gate);
        measured.gpus.iter().filter_map(compare).collect()
    }

    /// Adds the speeds of a run. They must not be simulated.
    pub fn add_speeds(&self, measured: &Measurements, now: Time) -> Result<()> {
        let mut by_model: BTreeMap<String, Vec<&GpuMeasurements>> = BTreeMap::new();
        for gpu in measured.gpus.iter().filter(|gpu| gpu.figures.billion_answers_per_s.is_some()) {
            by_model.entry(gpu.model()).or_default().push(gpu);
        }
        by_model.into_iter().try_for_each(|(model, gpus)| {
            let mut history = self.history(&model);
            history.add(&gpus);
            self.note(
                ANY_API,
                Evidence::Speeds(&model),
                &serde_json::json!(history).to_string(),
                now,
            )
        })
    }
}
