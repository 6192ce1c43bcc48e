//! What the `smoke` stage is asked to test, and what it observes. Every field has a default, since an older agent
//! sends fewer.

use serde::{Deserialize, Serialize};

use super::observed::ProbeFailure;
use crate::catalog::Catalog;

/// How thoroughly a pod is tested: the value of `--health`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// About ten seconds
    #[default]
    Quick,
    /// About three minutes, for a long or expensive job
    Deep,
}

/// How data gets from one GPU to another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PeerPath {
    Direct,
    ThroughHost,
}

/// What the `smoke` stage is to test.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GateOrder {
    pub level: Level,
    /// The machine is not rented, so other people may be using its GPUs.
    pub is_own_machine: bool,
    /// `None` for a job that needs no copies between GPUs.
    pub peers: Option<PeerPath>,
    /// An earlier run has measured this pod, so only its answers are checked again.
    pub was_timed_before: bool,
    /// A GPU is in use by others above either of these; see `gate.toml`.
    pub max_used_mib: u64,
    pub max_taken_mib: u64,
}

impl GateOrder {
    pub fn new(level: Level, is_own_machine: bool, catalog: &Catalog) -> Self {
        Self {
            level,
            is_own_machine,
            peers: Some(PeerPath::Direct),
            was_timed_before: false,
            max_used_mib: catalog.gate.used_mib.lowest() as u64,
            max_taken_mib: catalog.gate.taken_mib.lowest() as u64,
        }
    }

    /// The path that a job with these variables uses, since NCCL can be told to avoid the direct one.
    pub fn peers_with(&self, variable: impl Fn(&str) -> Option<String>) -> Option<PeerPath> {
        let is = |name, values: &[&str]| {
            variable(name)
                .is_some_and(|value| values.contains(&value.trim().to_uppercase().as_str()))
        };
        let avoids = is("NCCL_P2P_DISABLE", &["1"]) || is("NCCL_P2P_LEVEL", &["LOC", "0"]);
        self.peers.map(|path| if avoids { PeerPath::ThroughHost } else { path })
    }
}

impl Default for GateOrder {
    fn default() -> Self {
        Self {
            level: Level::Quick,
            is_own_machine: false,
            peers: Some(PeerPath::Direct),
            was_timed_before: false,
            max_used_mib: u64::MAX,
            max_taken_mib: u64::MAX,
        }
    }
}

/// What the `smoke` stage observes: each GPU, the copies between them, and the rest of the machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Smoke {
    pub level: Level,
    pub was_timed_before: bool,
    pub gpus: Vec<Exercise>,
    /// The UUID of each GPU that is too full to be tested, with the driver's error.
    pub unavailable: Vec<(String, ProbeFailure)>,
    pub peers: Vec<PeerCopy>,
    /// The test of this path between GPUs hung or crashed.
    pub unfinished_peers: Option<PeerPath>,
    /// The job's `CUDA_VISIBLE_DEVICES` chose among the GPUs that the `host` stage saw.
    pub is_subset: bool,
    /// `None` from an agent that cannot measure a second time.
    pub machine: Option<Resources>,
}

/// The result of the test kernels on one GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exercise {
    pub uuid: String,
    /// The memory that was not free when the test began, our own context included.
    pub taken_mib: Option<u64>,
    /// Something else uses the GPU, so little of its memory was tested and its speed was not measured.
    pub is_in_use: bool,
    pub wrong_answers: u64,
    /// The wrong results of the tensor cores. `None` if they were not tested.
    pub wrong_products: Option<u64>,
    pub is_too_old_for_tensor_test: bool,
    pub tested_mib: u64,
    /// The number of memory words that did not keep a test pattern.
    pub wrong_words: u64,
    /// The words that were wrong after a copy within the GPU.
    pub lost_in_copy: u64,
    /// The words that were wrong after a copy to the host and back.
    pub lost_over_pcie: u64,
    /// The speed of a copy within the GPU in GB/s, reads plus writes.
    pub bandwidth: Option<f64>,
    pub figures: Figures,
    /// The tests that the driver refused, each with its error.
    pub not_run: Vec<(String, ProbeFailure)>,
}

impl Exercise {
    /// The memory bandwidth in GB/s: the faster of the two ways in which it was measured.
    pub fn memory_gb_s(&self) -> Option<f64> {
        self.bandwidth.into_iter().chain(self.figures.read_gb_s).reduce(f64::max)
    }
}

/// What was measured on one GPU. A figure is `None` if it was not measured. Readings are medians under load.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Figures {
    pub multiprocessors_tested: Option<u32>,
    pub billion_answers_per_s: Option<f64>,
    pub tensor_tflops: Option<f64>,
    pub clock_mhz: Option<f64>,
    pub max_clock_mhz: Option<f64>,
    pub power_w: Option<f64>,
    pub temperature_c: Option<f64>,
    /// The throttle reasons that most readings showed.
    pub throttle_bits: Option<u64>,
    pub read_gb_s: Option<f64>,
    pub pcie_to_gpu_gb_s: Option<f64>,
    pub pcie_from_gpu_gb_s: Option<f64>,
    pub pcie_width: Option<u32>,
    pub new_pcie_replays: Option<u64>,
    pub new_corrected_ecc_errors: Option<u64>,
    pub new_uncorrected_ecc_errors: Option<u64>,
}

impl Figures {
    /// The speed of the slower direction.
    pub fn pcie_gb_s(&self) -> Option<f64> {
        self.pcie_to_gpu_gb_s.into_iter().chain(self.pcie_from_gpu_gb_s).reduce(f64::min)
    }
}

/// The result of a test copy from one GPU to another. GPUs are numbered as in [`Smoke::gpus`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerCopy {
    pub from: usize,
    pub to: usize,
    /// The path that was really tested.
    pub path: Option<PeerPath>,
    pub intact: bool,
    /// In GB/s.
    pub bandwidth: Option<f64>,
    /// The driver's error. If the copy is intact, it is why the direct path could not be used.
    pub error: Option<String>,
}

/// What a job gets of the machine, besides its GPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub cpus: Option<u32>,
    pub cpus_sold: Option<u32>,
    pub ram_mib: Option<u64>,
    pub ram_sold_mib: Option<u64>,
    /// The free space in `/dev/shm`.
    pub shm_mib: Option<u64>,
    pub disk_mb_s: Option<f64>,
}
