//! How well a workload uses a given number of GPUs of one type.

use serde::Serialize;

use crate::catalog::Gpu;
use crate::catalog::sizing::{Workload, Workloads};
use crate::util::{Usd, text};

/// Whether a workload uses all of the GPUs, leaves some idle, or does not fit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Full,
    IdleGpus,
    NoFit,
}

/// One cell of the `matrix` table: a workload on some number of GPUs of one type.
#[derive(Debug, Serialize)]
pub struct Cell {
    pub workload: String,
    pub gpu: String,
    pub count: u32,
    pub status: Status,
    pub idle_gpus: u32,
    pub usd_per_hour: Option<Usd>,
    pub wasted_usd_per_hour: Option<Usd>,
    pub speedup: Option<f64>,
    pub reason: String,
}

/// Judges a workload on `count` GPUs. `price` is the hourly price of one GPU.
pub fn cell(
    workload: &Workload,
    gpu: &Gpu,
    count: u32,
    price: Option<Usd>,
    table: &Workloads,
) -> Cell {
    let name = &workload.name;
    let idle = workload.idle_of(count);
    let wasted = price.map(|price| price * idle);
    let speedup = workload.speedup_on(count);
    let (status, reason) = if gpu.capability < Some(table.min_capability) {
        (Status::NoFit, format!("{name} needs compute capability {} or more", table.min_capability))
    } else if gpu.vram_gb < workload.min_vram_gb {
        (
            Status::NoFit,
            format!(
                "{name} needs {} GB, and {} has {}",
                workload.min_vram_gb, gpu.name, gpu.vram_gb
            ),
        )
    } else if idle > 0 {
        let cost = wasted.map(|wasted| format!(", wasting {wasted}/h")).unwrap_or_default();
        (
            Status::IdleGpus,
            format!(
                "{name} uses {}, so {idle} of {count} would sit idle{cost}",
                text::plural((count - idle) as usize, "GPU")
            ),
        )
    } else {
        let scaling = speedup.filter(|_| count > 1).map(|speedup| {
            format!("on {count} GPUs it is {speedup} times as fast, so a run costs {:.0}% more than on one", (f64::from(count) / speedup - 1.0) * 100.0)
        });
        let ability = workload
            .by_memory
            .iter()
            .filter(|(from, _)| gpu.vram_gb >= *from)
            .max()
            .map(|(_, words)| words);
        (Status::Full, text::join(scaling.iter().chain(ability).chain(&workload.note), "; "))
    };
    let fits = status != Status::NoFit;
    Cell {
        workload: name.clone(),
        gpu: gpu.name.clone(),
        count,
        status,
        idle_gpus: if fits { idle } else { 0 },
        usd_per_hour: price.map(|price| price * count),
        wasted_usd_per_hour: wasted.filter(|_| fits),
        speedup: speedup.filter(|_| fits),
        reason,
    }
}
