//! Training settings for the GPUs and cores at hand.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::catalog::sizing::{Config, Feature, Level, Profile, TrainingRow};
use crate::catalog::{Catalog, Gpu};
use crate::cuda::Version;

pub const CONFIG_FILE: &str = "gpu_config.json";
pub const SCRIPT_FILE: &str = "set_gpu_env.sh";
const AMPERE: Version = Version::new(8, 0);
const VOLTA: Version = Version::new(7, 0);
const MOST_THREADS: u32 = 8;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Card {
    pub index: usize,
    pub name: String,
    pub compute_capability: Version,
    pub memory_gb: f64,
    pub memory_mb: u64,
    pub multi_processor_count: Option<u32>,
}

impl Card {
    pub fn new(
        index: usize,
        name: &str,
        capability: Version,
        memory_mib: u64,
        multiprocessors: Option<u32>,
    ) -> Self {
        let memory_gb = (memory_mib as f64 / 102.4).round() / 10.0;
        Self {
            index,
            name: name.into(),
            compute_capability: capability,
            memory_gb,
            memory_mb: memory_mib,
            multi_processor_count: multiprocessors,
        }
    }

    pub fn named(index: usize, gpu: &Gpu, catalog: &Catalog) -> Self {
        Self::new(
            index,
            &gpu.name,
            gpu.capability.unwrap_or_default(),
            u64::from(gpu.vram_gb) * 1024,
            catalog.tuning.multiprocessors.get(&gpu.name).copied(),
        )
    }

    /// Its name in the catalog, and the memory on its label.
    pub fn model(&self, catalog: &Catalog) -> (String, u32) {
        let reported = self.memory_mb as f64 / 1024.0;
        let members = catalog.find_gpus(&self.name).map(|found| found.gpus).unwrap_or_default();
        let could_be = |gpu: &Gpu| self.memory_mb == 0 || gpu.could_report(self.memory_mb);
        members.into_iter().find(could_be).map_or_else(
            || (self.name.replace("NVIDIA ", "").replace("GeForce ", ""), reported.round() as u32),
            |gpu| (gpu.name, gpu.vram_gb),
        )
    }
}

/// The `gpu_info` of `gpu_config.json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hardware {
    pub available: bool,
    pub count: usize,
    pub cuda_version: Option<Version>,
    pub cudnn_version: Option<u64>,
    pub devices: Vec<Card>,
}

impl Hardware {
    pub fn new(devices: Vec<Card>, cuda_version: Option<Version>) -> Self {
        Self {
            available: !devices.is_empty(),
            count: devices.len(),
            cuda_version,
            cudnn_version: None,
            devices,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Tuned {
    pub gpu_info: Hardware,
    pub config: Config,
    #[serde(skip)]
    pub env: BTreeMap<String, String>,
}

impl Tuned {
    pub fn config_file(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }
}

pub fn script(env: &BTreeMap<String, String>) -> String {
    let export = |(name, value): (&String, &String)| {
        format!("export {name}={}\n", crate::util::text::quote(value))
    };
    env.iter().map(export).collect()
}

/// `cpus` is what the cgroup allows. Several GPUs get the settings of the weakest.
pub fn tune(
    hardware: Hardware,
    cpus: u32,
    profile: &Profile,
    force_cpu: bool,
    catalog: &Catalog,
) -> Tuned {
    let (tuning, cpus) = (&catalog.tuning, cpus.max(1));
    let cards = if force_cpu || profile.device.as_deref() == Some("cpu") {
        &[][..]
    } else {
        &hardware.devices
    };
    let models: Vec<(String, u32)> = cards.iter().map(|card| card.model(catalog)).collect();
    let (name, gb) = models.iter().min_by_key(|(_, gb)| *gb).cloned().unwrap_or_default();
    let (capability, has_gpu) =
        (cards.iter().map(|card| card.compute_capability).min(), !cards.is_empty());
    let is_ampere = capability >= Some(AMPERE);
    let lacks_tensor_cores = |(name, _): &(String, u32)| {
        tuning.without_tensor_cores.iter().any(|start| name.starts_with(start))
    };
    let has_tensor_cores = capability >= Some(VOLTA) && !models.iter().any(lacks_tensor_cores);

    let is_its_row = |row: &&TrainingRow| {
        let rest = row
            .gpu
            .as_deref()
            .and_then(|model| name.strip_prefix(model))
            .filter(|rest| rest.is_empty() || rest.starts_with(' '));
        row.gb == gb
            && rest.is_some_and(|rest| {
                rest.split_whitespace()
                    .all(|word| ["Laptop", "SXM", "PCIe", &format!("{gb}GB")].contains(&word))
            })
    };
    let own_row = tuning.rows.iter().rfind(is_its_row);
    let row =
        own_row.or(tuning.tiers.iter().filter(|tier| gb >= tier.gb).max_by_key(|tier| tier.gb));
    let memory = tuning
        .memory
        .iter()
        .rev()
        .filter(|row| row.up_to_gb.is_none_or(|most| gb <= most))
        .min_by_key(|row| row.up_to_gb.unwrap_or(u32::MAX));
    // The tiers are for recent cards; an older one gets what its listed peers do.
    let is_modest = own_row.is_none() && !is_ampere;
    let is_on = |feature| has_gpu && row.is_some_and(|row| row.on.contains(&feature));
    let cores_each = cpus / cards.len().max(1) as u32;

    let mut config = profile.over(Config {
        device: String::new(),
        mixed_precision: true,
        batch_size: row.map_or(1, |row| row.batch),
        num_workers: memory.map_or(0, |memory| memory.workers).min(cores_each / 2),
        pin_memory: true,
        optimization_level: row.filter(|_| !is_modest).map_or(Level::O1, |row| row.level),
        gradient_checkpointing: is_on(Feature::Checkpointing),
        use_tf32: is_on(Feature::Tf32),
        compile_model: is_on(Feature::Compile) && !is_modest,
        use_channels_last: has_tensor_cores && memory.is_some_and(|memory| memory.channels_last),
        use_flash_attention: is_on(Feature::Flash),
        max_split_size_mb: memory.map_or(0, |memory| memory.max_split_size_mb),
        persistent_workers: true,
        prefetch_factor: 2,
    });
    config.batch_size = ((f64::from(config.batch_size)
        * profile.batch_size_multiplier.unwrap_or(1.0)) as u32)
        .max(1);
    config.device = if has_gpu { "cuda" } else { "cpu" }.into();
    config.use_tf32 &= is_ampere;
    config.use_flash_attention &= is_ampere;
    config.mixed_precision &= has_tensor_cores;
    config.pin_memory &= has_gpu;
    // PyTorch refuses persistent workers where there are none, and its compiler needs Volta.
    config.persistent_workers &= config.num_workers > 0;
    config.compile_model &= !has_gpu || capability >= Some(VOLTA);
    if !config.mixed_precision {
        config.optimization_level = Level::O0;
    }

    let threads = if has_gpu { (cores_each / 4).clamp(1, MOST_THREADS) } else { cpus }.to_string();
    let mut env = BTreeMap::from([
        ("OMP_NUM_THREADS", threads.clone()),
        ("MKL_NUM_THREADS", threads),
        ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()),
    ]);
    env.extend(
        memory
            .filter(|_| has_gpu)
            .map(|memory| ("CUDA_MEMORY_FRACTION", memory.fraction.to_string())),
    );
    Tuned {
        gpu_info: hardware,
        config,
        env: env.into_iter().map(|(name, value)| (name.into(), value)).collect(),
    }
}
