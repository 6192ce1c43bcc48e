//! GPU models, and their MIG slices.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::name_parts::{Parts, Vocabulary};
use crate::cuda::{Driver, Version};

/// The product line of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Class {
    DataCenter,
    Workstation,
    Geforce,
    Jetson,
    Amd,
}

impl Class {
    /// Whether NVIDIA's forward-compatibility libraries work on it. `None` if that depends on the board.
    pub fn allows_forward_compat(self) -> Option<bool> {
        match self {
            Self::DataCenter | Self::Jetson => Some(true),
            Self::Workstation => None,
            Self::Geforce | Self::Amd => Some(false),
        }
    }
}

/// One GPU model in the catalog.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gpu {
    pub name: String,
    pub class: Class,
    /// `None` for a GPU that does not run CUDA.
    pub capability: Option<Version>,
    pub vram_gb: u32,
    /// Memory bandwidth in GB/s.
    pub bandwidth: u32,
    pub min_driver: Option<Driver>,
    #[serde(default)]
    pub arm_host: bool,
    /// A rare variant, which matches only a name that gives its memory or its tag.
    #[serde(default)]
    pub named_only: bool,
    #[serde(default)]
    pub tags: Vec<String>,
    #[serde(default)]
    pub mig_slices: u32,
}

impl Gpu {
    /// The memory sizes that a driver may report for it: up to an eighth less than the advertised size.
    pub fn reported_mib(&self) -> std::ops::Range<u64> {
        Self::least_reported_mib(self.vram_gb)..u64::from(self.vram_gb) * 1024 * 102 / 100
    }

    pub fn least_reported_mib(vram_gb: u32) -> u64 {
        u64::from(vram_gb) * 1024 * 86 / 100
    }

    pub fn could_report(&self, memory_mib: u64) -> bool {
        self.reported_mib().contains(&memory_mib)
    }

    /// The MIG instance with this memory, if the card can be divided that way.
    pub(super) fn mig_slice(&self, compute: Option<u32>, vram_gb: u32) -> Option<Self> {
        // Pairs of compute slices and eighths of the memory.
        let profiles: &[(u32, u32)] = match self.mig_slices {
            7 => &[(1, 1), (2, 2), (1, 2), (3, 4), (4, 4), (7, 8)],
            4 => &[(1, 2), (2, 4), (4, 8)],
            _ => &[],
        };
        let &(slices, _) = profiles.iter().find(|&&(slices, eighths)| {
            let share = f64::from(vram_gb) * 8.0 / f64::from(self.vram_gb * eighths);
            compute.is_none_or(|compute| compute == slices) && (0.9..1.1).contains(&share)
        })?;
        Some(self.with_memory(&format!("MIG {slices}g.{vram_gb}gb"), vram_gb))
    }

    /// A slice of this card, or the same card modified to have more memory.
    pub(super) fn with_memory(&self, suffix: &str, vram_gb: u32) -> Self {
        let board = self
            .name
            .split(' ')
            .filter(|word| !["SXM", "PCIe", "Server", "Workstation", "Max-Q"].contains(word));
        Self {
            name: board.chain([suffix]).collect::<Vec<_>>().join(" "),
            bandwidth: self.bandwidth * vram_gb.min(self.vram_gb) / self.vram_gb.max(1),
            vram_gb,
            mig_slices: 0,
            ..self.clone()
        }
    }
}

/// The contents of `gpus.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuFile {
    source: String,
    gpus: Vec<Gpu>,
    synonyms: BTreeMap<String, String>,
    pools: BTreeMap<String, Vec<String>>,
}

/// The GPU models, indexed by the parts of their names.
pub struct Gpus {
    pub source: String,
    pub(super) rows: Vec<(Gpu, Parts)>,
    pub(super) vocabulary: Vocabulary,
    pub(super) pools: BTreeMap<String, Vec<String>>,
}

impl Gpus {
    pub(super) fn new(file: GpuFile) -> Self {
        let mut vocabulary = Vocabulary::new(file.synonyms);
        let rows = file.gpus.into_iter().map(|gpu| {
            let parts = vocabulary.learn(&gpu.name, &gpu.tags);
            (gpu, parts)
        });
        Self { rows: rows.collect(), source: file.source, vocabulary, pools: file.pools }
    }

    pub fn all(&self) -> impl Iterator<Item = &Gpu> {
        self.rows.iter().map(|(gpu, _)| gpu)
    }
}
