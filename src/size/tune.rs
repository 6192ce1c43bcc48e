//! Chooses training settings for a machine's GPUs and CPU cores.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::catalog::sizing::{Config, Feature, Level, MemoryRow, Profile, TrainingRow, Tuning};
use crate::catalog::{Catalog, Gpu};
use crate::cuda::Version;
use crate::util::text;

pub const CONFIG_FILE: &str = "gpu_config.json";
pub const SCRIPT_FILE: &str = "set_gpu_env.sh";
const AMPERE: Version = Version::new(8, 0);
const VOLTA: Version = Version::new(7, 0);
const MAX_THREADS: u32 = 8;

/// Whether this is one of the files of GPU settings that gpudeploy writes into the job's folder.
pub fn is_own_file(path: &str) -> bool {
    [CONFIG_FILE, SCRIPT_FILE].contains(&path)
}

/// One GPU, as `gpu_config.json` lists it.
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

    /// Its name in the catalog, and its advertised memory in GB.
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

/// A machine's GPUs and CUDA versions: the `gpu_info` of `gpu_config.json`.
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

/// The chosen training settings: the contents of `gpu_config.json`, and environment variables.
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
    let export =
        |(name, value): (&String, &String)| format!("export {name}={}\n", text::quote(value));
    env.iter().map(export).collect()
}

/// Chooses the training settings. `cpus` is the number of cores that the cgroup allows.
pub fn tune(
    hardware: Hardware,
    cpus: u32,
    profile: &Profile,
    force_cpu: bool,
    catalog: &Catalog,
) -> Tuned {
    let cpus = cpus.max(1);
    let is_cpu_only = force_cpu || profile.device.as_deref() == Some("cpu");
    let cards = if is_cpu_only { &[][..] } else { &hardware.devices };
    let gpu = WeakestGpu::of(cards, catalog);
    let memory = memory_row(gpu.vram_gb, &catalog.tuning);
    let cores_per_gpu = cpus / cards.len().max(1) as u32;

    let mut config = profile.over(default_config(&gpu, memory, cores_per_gpu, &catalog.tuning));
    let multiplier = profile.batch_size_multiplier.unwrap_or(1.0);
    config.batch_size = ((f64::from(config.batch_size) * multiplier) as u32).max(1);
    limit_to_hardware(&mut config, &gpu);

    let threads = if gpu.is_present() { (cores_per_gpu / 4).clamp(1, MAX_THREADS) } else { cpus };
    let mut env = BTreeMap::from([
        ("OMP_NUM_THREADS".into(), threads.to_string()),
        ("MKL_NUM_THREADS".into(), threads.to_string()),
        ("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into()),
    ]);
    if let Some(memory) = memory.filter(|_| gpu.is_present()) {
        env.insert("CUDA_MEMORY_FRACTION".into(), memory.fraction.to_string());
    }
    Tuned { gpu_info: hardware, config, env }
}

/// The least that each of the machine's GPUs can do. All of them get the same settings.
struct WeakestGpu {
    name: String,
    vram_gb: u32,
    /// `None` when no GPU is used.
    capability: Option<Version>,
    has_tensor_cores: bool,
}

impl WeakestGpu {
    fn of(cards: &[Card], catalog: &Catalog) -> Self {
        let models: Vec<(String, u32)> = cards.iter().map(|card| card.model(catalog)).collect();
        let (name, vram_gb) = models.iter().min_by_key(|(_, gb)| *gb).cloned().unwrap_or_default();
        let capability = cards.iter().map(|card| card.compute_capability).min();
        let lacks_tensor_cores = |(name, _): &(String, u32)| {
            catalog.tuning.without_tensor_cores.iter().any(|start| name.starts_with(start))
        };
        let has_tensor_cores = capability >= Some(VOLTA) && !models.iter().any(lacks_tensor_cores);
        Self { name, vram_gb, capability, has_tensor_cores }
    }

    fn is_present(&self) -> bool {
        self.capability.is_some()
    }

    fn is_ampere_or_later(&self) -> bool {
        self.capability >= Some(AMPERE)
    }

    /// Whether the row is for this model and memory size.
    fn matches(&self, row: &TrainingRow) -> bool {
        let size = format!("{}GB", self.vram_gb);
        let is_variant = |word: &str| ["Laptop", "SXM", "PCIe", &size].contains(&word);
        let rest = row
            .gpu
            .as_deref()
            .and_then(|model| self.name.strip_prefix(model))
            .filter(|rest| rest.is_empty() || rest.starts_with(' '));
        row.gb == self.vram_gb && rest.is_some_and(|rest| rest.split_whitespace().all(is_variant))
    }
}

fn memory_row(vram_gb: u32, tuning: &Tuning) -> Option<&MemoryRow> {
    let rows = tuning.memory.iter().rev();
    rows.filter(|row| row.up_to_gb.is_none_or(|limit| vram_gb <= limit))
        .min_by_key(|row| row.up_to_gb.unwrap_or(u32::MAX))
}

/// The catalog's settings for the GPU, before the profile is applied.
fn default_config(
    gpu: &WeakestGpu,
    memory: Option<&MemoryRow>,
    cores_per_gpu: u32,
    tuning: &Tuning,
) -> Config {
    let own_row = tuning.rows.iter().rfind(|row| gpu.matches(row));
    let tier = tuning.tiers.iter().filter(|tier| gpu.vram_gb >= tier.gb).max_by_key(|tier| tier.gb);
    let row = own_row.or(tier);
    // The tiers are for recent cards. An older card with no row is treated like the older cards that have one.
    let is_old_and_unlisted = own_row.is_none() && !gpu.is_ampere_or_later();
    let is_on = |feature| gpu.is_present() && row.is_some_and(|row| row.on.contains(&feature));
    Config {
        device: String::new(),
        mixed_precision: true,
        batch_size: row.map_or(1, |row| row.batch),
        num_workers: memory.map_or(0, |memory| memory.workers).min(cores_per_gpu / 2),
        pin_memory: true,
        optimization_level: row.filter(|_| !is_old_and_unlisted).map_or(Level::O1, |row| row.level),
        gradient_checkpointing: is_on(Feature::Checkpointing),
        use_tf32: is_on(Feature::Tf32),
        compile_model: is_on(Feature::Compile) && !is_old_and_unlisted,
        use_channels_last: gpu.has_tensor_cores
            && memory.is_some_and(|memory| memory.channels_last),
        use_flash_attention: is_on(Feature::Flash),
        max_split_size_mb: memory.map_or(0, |memory| memory.max_split_size_mb),
        persistent_workers: true,
        prefetch_factor: 2,
    }
}

/// Turns off what the hardware cannot do, whatever the catalog or the profile says.
fn limit_to_hardware(config: &mut Config, gpu: &WeakestGpu) {
    config.device = if gpu.is_present() { "cuda" } else { "cpu" }.into();
    config.use_tf32 &= gpu.is_ampere_or_later();
    config.use_flash_attention &= gpu.is_ampere_or_later();
    config.mixed_precision &= gpu.has_tensor_cores;
    config.pin_memory &= gpu.is_present();
    // PyTorch refuses persistent workers when there are no workers, and its compiler needs Volta.
    config.persistent_workers &= config.num_workers > 0;
    config.compile_model &= !gpu.is_present() || gpu.capability >= Some(VOLTA);
    if !config.mixed_precision {
        config.optimization_level = Level::O0;
    }
}
