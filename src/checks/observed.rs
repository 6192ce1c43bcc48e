//! What the checks see on a machine, before anyone judges it.

use serde::{Deserialize, Serialize};

use crate::cuda::{Binary, Driver, Version};
use crate::size::tune::{Card, Hardware};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "kebab-case")]
pub enum ProbeFailure {
    #[error("the driver did not answer within {seconds} s")]
    Hung { seconds: u64 },
    #[error("the check crashed: {detail}")]
    Crashed { detail: String },
    #[error("NVIDIA's driver could not be loaded: {detail}")]
    NoDriver { detail: String },
    #[error("{call} failed with CUDA error {code} ({text})")]
    Cuda { call: String, code: i32, text: String },
}

pub type Probed<T> = Result<T, ProbeFailure>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub simulated: bool,
    pub driver: Option<Driver>,
    /// What the loaded `libcuda` speaks, which under forward compatibility is more than the driver's.
    pub cuda: Version,
    pub gpus: Vec<Gpu>,
    pub disk_free_bytes: Option<u64>,
    pub disk_error: Option<String>,
    /// What was changed for CUDA to start.
    pub repair: Option<String>,
    /// As many as the job may use.
    pub cpus: u32,
    pub cudnn: Option<u64>,
    #[serde(default)]
    pub is_arm: bool,
}

/// All that was seen on one more node of a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub host: Probed<Host>,
    pub smoke: Probed<Smoke>,
    pub program: Probed<Program>,
}

impl Host {
    pub fn hardware(&self) -> Hardware {
        let card = |(index, gpu): (usize, &Gpu)| {
            Card::new(index, &gpu.name, gpu.capability, gpu.memory_mib, gpu.multiprocessors)
        };
        let cuda = (!self.gpus.is_empty()).then_some(self.cuda);
        Hardware {
            cudnn_version: self.cudnn,
            ..Hardware::new(self.gpus.iter().enumerate().map(card).collect(), cuda)
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub uuid: String,
    pub capability: Version,
    pub memory_mib: u64,
    pub multiprocessors: Option<u32>,
    pub counters: Counters,
}

/// `None` is a counter that was denied or is not supported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub used_mib: Option<u64>,
    pub uncorrected_ecc: Option<u64>,
    pub retirement_pending: Option<bool>,
    pub remap_pending_or_failed: Option<bool>,
    pub throttle_bits: Option<u64>,
    /// Watts: in force, and the default.
    pub power_limit: Option<(u32, u32)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Smoke {
    pub gpus: Vec<Exercise>,
    pub peers: Vec<PeerCopy>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Exercise {
    pub wrong_answers: u64,
    pub tested_mib: u64,
    pub wrong_words: u64,
    /// GB/s, read plus written; `None` on a simulated device.
    pub bandwidth: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerCopy {
    pub from: usize,
    pub to: usize,
    pub intact: bool,
    pub bandwidth: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub binaries: Vec<Binary>,
    /// What is wrong with each file that is absent or damaged.
    pub unreadable: Vec<String>,
    /// Pairs of file and the library that the loader cannot find for it.
    pub missing_libraries: Vec<(String, String)>,
    /// The loader's complaints about symbol versions.
    pub too_old: Vec<String>,
    /// Files whose libraries could not be listed.
    pub unlisted: Vec<String>,
    /// Pairs of file and a library that it may open at run time, which the pod cannot supply.
    #[serde(default)]
    pub unopenable: Vec<(String, String)>,
    pub loads: Vec<Load>,
    pub operations: Vec<Operation>,
    /// Of the programs named by an absolute path, which the client cannot read.
    pub digest: Option<String>,
}

/// One small calculation through a Python framework.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    /// With its version.
    pub framework: String,
    pub result: Operated,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operated {
    Worked,
    CpuOnly,
    Slow,
    /// With the end of what it printed.
    Failed(String),
}

/// One module handed to the driver.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub path: String,
    pub offset: u64,
    pub size: u64,
    /// `None` if time ran out first.
    pub result: Option<Probed<()>>,
}
