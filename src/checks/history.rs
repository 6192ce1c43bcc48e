//! Compares a GPU's speed with that of the same model in earlier runs.

use serde::{Deserialize, Serialize};

use super::measurements::GpuMeasurements;
use crate::catalog::Gate;
use crate::util::{median, text};

const KEPT_RUNS: usize = 20;

/// The speeds of one GPU model in its latest runs on real hardware, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History(Vec<Speeds>);

/// The figures that depend on the GPU alone, and not on the machine around it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Speeds {
    memory_gb_s: Option<f64>,
    billion_answers_per_s: Option<f64>,
    tensor_tflops: Option<f64>,
}

type Figure = fn(&Speeds) -> Option<f64>;
const FIGURES: [(&str, Figure); 3] = [
    ("memory", |speeds| speeds.memory_gb_s),
    ("arithmetic", |speeds| speeds.billion_answers_per_s),
    ("tensor cores", |speeds| speeds.tensor_tflops),
];

impl GpuMeasurements {
    /// Names its model. A MIG slice may have its whole card's name, and fewer multiprocessors.
    pub fn model(&self) -> String {
        format!("{} with {} multiprocessors", self.name, text::or_dash(self.multiprocessors))
    }

    fn speeds(&self) -> Speeds {
        Speeds {
            memory_gb_s: self.memory_gb_s,
            billion_answers_per_s: self.figures.billion_answers_per_s,
            tensor_tflops: self.figures.tensor_tflops,
        }
    }
}

impl History {
    /// Adds one run: the median of its GPUs of this model.
    pub fn add(&mut self, gpus: &[&GpuMeasurements]) {
        let [memory_gb_s, billion_answers_per_s, tensor_tflops] =
            FIGURES.map(|(_, figure)| median(gpus.iter().filter_map(|gpu| figure(&gpu.speeds()))));
        self.0.push(Speeds { memory_gb_s, billion_answers_per_s, tensor_tflops });
        self.0.drain(..self.0.len().saturating_sub(KEPT_RUNS));
    }

    /// A warning, if the GPU is clearly slower than usual.
    pub fn compare(&self, gpu: &GpuMeasurements, gate: &Gate) -> Option<String> {
        let slower = |(name, figure): (&str, Figure)| {
            let pct = 100.0 * figure(&gpu.speeds())? / median(self.0.iter().filter_map(figure))?;
            gate.earlier_runs_pct.as_floor(pct).map(|_| format!("{name} {pct:.0}%"))
        };
        let slower: Vec<String> = FIGURES.into_iter().filter_map(slower).collect();
        (!slower.is_empty()).then(|| {
            format!(
                "GPU {} is slower than this model was in {}: {} of the usual speed",
                gpu.index,
                text::plural(self.0.len(), "earlier run"),
                slower.join(", ")
            )
        })
    }
}
