//! The tables by which work is sized to a GPU: training settings, workloads and serving.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Names;
use crate::cuda::Version;
use crate::util::{Failure, Result, text};

/// A PyTorch feature that the training table can turn on.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Feature {
    Checkpointing,
    Tf32,
    Flash,
    Compile,
}

/// A mixed-precision optimization level. `O0` is full precision.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Level {
    #[serde(alias = "o0")]
    O0,
    #[serde(alias = "o1")]
    O1,
    #[serde(alias = "o2")]
    O2,
    #[serde(alias = "o3")]
    O3,
}

/// The training settings for one GPU model, or for a tier of memory sizes.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrainingRow {
    pub gpu: Option<String>,
    pub gb: u32,
    pub batch: u32,
    pub level: Level,
    pub on: Vec<Feature>,
}

/// The allocator and data loader settings for GPUs up to some memory size.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryRow {
    pub up_to_gb: Option<u32>,
    pub fraction: f64,
    pub max_split_size_mb: u32,
    pub workers: u32,
    pub channels_last: bool,
}

/// Defines `Config` with all of these settings, and `Profile` with each of them optional.
macro_rules! settings {
    ($($key:ident: $type:ty,)*) => {
        /// The `config` of `gpu_config.json`.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        pub struct Config {
            $(pub $key: $type,)*
        }

        /// A named set of changes to the training settings.
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Profile {
            pub batch_size_multiplier: Option<f64>,
            description: Option<String>,
            $(#[serde(skip_serializing_if = "Option::is_none")] pub $key: Option<$type>,)*
        }

        impl Profile {
            pub fn over(&self, config: Config) -> Config {
                Config { $($key: self.$key.clone().unwrap_or(config.$key),)* }
            }
        }
    };
}

settings! {
    device: String,
    mixed_precision: bool,
    batch_size: u32,
    num_workers: u32,
    pin_memory: bool,
    optimization_level: Level,
    gradient_checkpointing: bool,
    use_tf32: bool,
    compile_model: bool,
    use_channels_last: bool,
    use_flash_attention: bool,
    max_split_size_mb: u32,
    persistent_workers: bool,
    prefetch_factor: u32,
}

/// The contents of `tuning.toml`: the tables that `tune` chooses settings from.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tuning {
    pub source: String,
    pub rows: Vec<TrainingRow>,
    pub tiers: Vec<TrainingRow>,
    pub memory: Vec<MemoryRow>,
    /// The CPU cores that are assumed for each GPU of a machine that we cannot see.
    pub cores_per_gpu: u32,
    pub without_tensor_cores: Vec<String>,
    pub profiles: BTreeMap<String, Profile>,
    pub multiprocessors: BTreeMap<String, u32>,
}

/// A kind of GPU work, with the memory that it needs and the number of GPUs that it can use.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub name: String,
    pub min_vram_gb: u32,
    pub max_gpus: Option<u32>,
    #[serde(default)]
    pub speedup: Vec<(u32, f64)>,
    #[serde(default)]
    pub by_memory: Vec<(u32, String)>,
    pub note: Option<String>,
}

impl Workload {
    /// How many of `count` GPUs this workload leaves idle.
    pub fn idle_of(&self, count: u32) -> u32 {
        count.saturating_sub(self.max_gpus.unwrap_or(count))
    }

    /// The speedup compared with one GPU. `None` if it is not known.
    pub fn speedup_on(&self, count: u32) -> Option<f64> {
        match count - self.idle_of(count) {
            1 => Some(1.0),
            used => {
                self.speedup.iter().find(|(gpus, _)| *gpus == used).map(|(_, speedup)| *speedup)
            }
        }
    }
}

/// The contents of `workloads.toml`, which explains each field.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workloads {
    pub source: String,
    pub min_capability: Version,
    pub min_cuda: Version,
    pub gpus: Vec<String>,
    pub counts: Vec<u32>,
    pub workloads: Vec<Workload>,
}

impl Workloads {
    pub fn find(&self, typed: &str) -> Result<&Workload> {
        let is_it = |workload: &&Workload| {
            workload
                .name
                .replace('_', "-")
                .eq_ignore_ascii_case(&typed.trim().replace(['_', ' '], "-"))
        };
        self.workloads.iter().find(is_it).ok_or_else(|| {
            let names = text::join(self.workloads.iter().map(|workload| &workload.name), ", ");
            Failure::input(
                format!("no workload is called `{}`", text::excerpt(typed)),
                format!("use one of {names}, or add it to workloads.toml"),
            )
        })
    }
}

/// The default serving settings for GPUs with at least `from_gb` of memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServingTier {
    pub from_gb: u32,
    pub quantization: String,
    pub context: u64,
}

/// A way to store a model's weights in fewer bits.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quantization {
    pub name: String,
    pub bits: f64,
    /// It is tried automatically when the model does not fit as it is stored.
    #[serde(default)]
    pub tried: bool,
    /// The most similar method that vLLM can apply while it loads a model.
    pub vllm: Option<String>,
}

/// Model architectures that `fit` understands, with the values that their files may leave out.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Family {
    pub types: Names,
    #[serde(default)]
    pub defaults: serde_json::Map<String, serde_json::Value>,
}

/// The contents of `serving.toml`: the rules for the memory that serving a model needs.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Serving {
    pub source: String,
    pub usable_share: f64,
    pub margin_share: f64,
    pub margin_gb: f64,
    pub batch_tokens: u64,
    pub vllm_min_capability: Version,
    /// The bits of one weight, for each of vLLM's methods.
    pub vllm_bits: BTreeMap<String, f64>,
    pub tiers: Vec<ServingTier>,
    pub quantizations: Vec<Quantization>,
    pub families: Vec<Family>,
    pub gguf_families: Vec<Family>,
}
