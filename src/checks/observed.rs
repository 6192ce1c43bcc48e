//! What the checks observe on a machine. The other modules here judge it.

use serde::{Deserialize, Serialize};

use super::gate::Smoke;
use crate::cuda::{Binary, Driver, Version};
use crate::size::tune::{Card, Hardware};

/// Why a check could not run.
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

impl ProbeFailure {
    /// Whether the driver returned one of these codes.
    pub fn is(&self, codes: &[i32]) -> bool {
        matches!(self, Self::Cuda { code, .. } if codes.contains(code))
    }
}

/// What a check observed, or why it could not run.
pub type Probed<T> = Result<T, ProbeFailure>;

/// What the `host` stage observes: the driver, GPUs, disk and CPUs of a machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub simulated: bool,
    pub driver: Option<Driver>,
    /// The CUDA version of the loaded `libcuda`. With forward compatibility, it is newer than the driver's.
    pub cuda: Version,
    pub gpus: Vec<Gpu>,
    pub disk_free_bytes: Option<u64>,
    pub disk_error: Option<String>,
    /// What the agent had to change so that CUDA would start.
    pub repair: Option<String>,
    /// The number of CPU cores that the job may use.
    pub cpus: u32,
    pub cudnn: Option<u64>,
    #[serde(default)]
    pub is_arm: bool,
}

/// What the checks observed on one of the other nodes of a multi-node job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub host: Probed<Host>,
    pub smoke: Probed<Smoke>,
    pub program: Probed<Program>,
}

impl Host {
    /// What messages call the GPU at this position: its number in the machine, which the user can act on.
    pub fn number_of(&self, position: usize) -> usize {
        self.gpus.get(position).and_then(|gpu| gpu.number).unwrap_or(position)
    }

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

/// One GPU, as the driver reports it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub uuid: String,
    pub capability: Version,
    pub memory_mib: u64,
    pub multiprocessors: Option<u32>,
    /// The GPU uses the system's RAM, as a GB10 or a Jetson does.
    #[serde(default)]
    pub has_unified_memory: bool,
    /// The number by which `CUDA_VISIBLE_DEVICES` chose it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<usize>,
    pub counters: Counters,
}

/// The health counters of a GPU. A counter is `None` if reading it was denied or is not supported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub used_mib: Option<u64>,
    pub uncorrected_ecc: Option<u64>,
    pub retirement_pending: Option<bool>,
    pub remap_pending_or_failed: Option<bool>,
    pub throttle_bits: Option<u64>,
    /// The current power limit and the default one, in watts.
    pub power_limit: Option<(u32, u32)>,
}

/// What the `program` stage observes: the job's files, their libraries, and whether their GPU code loads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub binaries: Vec<Binary>,
    /// What is wrong with each file that is absent or damaged.
    pub unreadable: Vec<String>,
    /// Pairs of file and the library that the loader cannot find for it.
    pub missing_libraries: Vec<(String, String)>,
    /// The loader's errors about symbol versions that a library lacks.
    pub too_old: Vec<String>,
    /// Files whose libraries could not be listed.
    pub unlisted: Vec<String>,
    /// Pairs of file and a library that it may open at run time, which the pod cannot supply.
    #[serde(default)]
    pub unopenable: Vec<(String, String)>,
    pub loads: Vec<Load>,
    pub operations: Vec<Operation>,
    /// The tests of the host that the deep level makes through torch.
    #[serde(default)]
    pub torch_tests: Vec<(TorchTest, TorchResult)>,
    /// A digest of the programs that are named by an absolute path, since the client cannot read those.
    pub digest: Option<String>,
}

impl Program {
    /// Whether a test through torch showed the host to be faulty.
    pub fn shows_bad_host(&self) -> bool {
        self.torch_tests
            .iter()
            .any(|(_, result)| matches!(result, TorchResult::Wrong | TorchResult::Hung))
    }
}

/// One small calculation through a Python framework.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    /// The framework's name and version.
    pub framework: String,
    pub result: OperationResult,
}

/// The result of an [`Operation`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OperationResult {
    Worked,
    CpuOnly,
    Slow,
    /// It failed. The text is the end of its output.
    Failed(String),
}

/// A test of the host through the job's own torch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TorchTest {
    /// One matrix product, repeated on each GPU.
    Products,
    /// A sum over all GPUs, through NCCL.
    AllReduce,
}

/// The result of a [`TorchTest`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TorchResult {
    Right,
    Wrong,
    Hung,
    /// It did not get far enough to show anything. The text says why.
    NotRun(String),
}

/// One attempt to load a module of GPU code with the driver.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub path: String,
    pub offset: u64,
    pub size: u64,
    /// `None` if time ran out first.
    pub result: Option<Probed<()>>,
}
