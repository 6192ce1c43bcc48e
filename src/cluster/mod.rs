//! The GPUs of a Slurm or Kubernetes cluster, parsed from the output of its tools. This module does no I/O.

pub mod kubernetes;
pub mod site;
pub mod slurm;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::catalog::{Catalog, Gpu};
use crate::cuda::{Binary, Driver, Version};
use crate::resolve::{Device, Host, Verdict, judge_and_advise};

/// The GPUs of one type on one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct NodeGpus {
    pub node: String,
    pub partitions: Vec<String>,
    pub state: String,
    /// The cluster's own name for the GPU type. Empty if it has none.
    pub label: String,
    pub total: u32,
    /// The number of free GPUs: zero on a node that accepts no jobs, and `None` if it is not known.
    pub free: Option<u32>,
    pub capability: Option<Version>,
    pub memory_mib: Option<u64>,
    pub driver: Option<Driver>,
}

/// All of a cluster's GPUs of one type.
#[derive(Debug)]
pub struct Pool<'a> {
    pub label: &'a str,
    /// The catalog GPUs that the label may mean.
    pub gpus: Vec<Gpu>,
    /// One entry for each node that has this type.
    pub holdings: Vec<&'a NodeGpus>,
}

pub fn free_gpus<'a>(holdings: impl IntoIterator<Item = &'a NodeGpus>) -> Option<u32> {
    holdings.into_iter().try_fold(0_u32, |sum, holding| Some(sum.saturating_add(holding.free?)))
}

pub fn total_gpus<'a>(holdings: impl IntoIterator<Item = &'a NodeGpus>) -> u32 {
    holdings.into_iter().fold(0, |sum, holding| sum.saturating_add(holding.total))
}

/// Groups the nodes' GPUs by type. Each label is looked up in the catalog only once.
pub fn pools<'a>(holdings: &'a [NodeGpus], catalog: &Catalog) -> Vec<Pool<'a>> {
    let mut by_label: BTreeMap<_, Vec<&NodeGpus>> = BTreeMap::new();
    for holding in holdings {
        let key = (holding.label.as_str(), holding.capability, holding.memory_mib);
        by_label.entry(key).or_default().push(holding);
    }
    let pool = |((label, capability, memory_mib), holdings): (
        (&'a str, Option<Version>, Option<u64>),
        _,
    )| {
        let mut gpus = catalog
            .find_gpus(label.trim_end_matches("-SHARED"))
            .map(|found| found.gpus)
            .unwrap_or_default();
        gpus.retain(|gpu| capability.is_none() || gpu.capability == capability);
        let has_the_memory = |gpu: &Gpu| memory_mib.is_some_and(|mib| gpu.could_report(mib));
        if gpus.iter().any(has_the_memory) {
            gpus.retain(has_the_memory);
        }
        // A name that several generations share does not identify the GPU.
        if gpus.iter().any(|gpu| gpu.capability != gpus[0].capability) {
            gpus.clear();
        }
        Pool { label, gpus, holdings }
    };
    by_label.into_iter().map(pool).collect()
}

impl Pool<'_> {
    /// The GPU's catalog name. If the label matches several GPUs, the words that their names share.
    pub fn name(&self) -> String {
        let Some(first) = self.gpus.first() else {
            return if self.label.is_empty() { "GPU".into() } else { self.label.into() };
        };
        let shared = first.name.split(' ').filter(|word| {
            self.gpus.iter().all(|gpu| gpu.name.split(' ').any(|other| other == *word))
        });
        shared.collect::<Vec<_>>().join(" ")
    }

    pub fn vram_gb(&self) -> Option<u32> {
        self.gpus
            .iter()
            .map(|gpu| gpu.vram_gb)
            .min()
            .or(self.holdings[0].memory_mib.map(|mib| mib.div_ceil(1024) as u32))
    }

    pub fn device(&self, catalog: &Catalog) -> Option<Device> {
        let of_model = self.gpus.first().map(|gpu| Device::of(gpu, &catalog.toolkits));
        of_model
            .or_else(|| {
                Some(Device::with_capability(self.holdings[0].capability?, &catalog.toolkits))
            })
            .map(|device| Device { name: self.name(), ..device })
    }

    /// Whether the program runs on this type of GPU. `None` if the type is not known.
    pub fn judge(
        &self,
        program: &[Binary],
        driver: Option<Driver>,
        catalog: &Catalog,
    ) -> Option<Verdict> {
        Some(judge_and_advise(
            program,
            &self.device(catalog)?,
            Host { driver, forward_compat: false },
            catalog,
        ))
    }

    pub fn by_partition(&self) -> BTreeMap<&str, Vec<&NodeGpus>> {
        let mut partitions: BTreeMap<&str, Vec<&NodeGpus>> = BTreeMap::new();
        for holding in &self.holdings {
            for partition in &holding.partitions {
                partitions.entry(partition).or_default().push(holding);
            }
        }
        partitions
    }
}
