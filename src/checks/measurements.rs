//! The figures of a `smoke` stage, as the ledger stores them and as JSON and reports show them.

use serde::{Deserialize, Serialize};

use super::gate::{Exercise, Figures, Level, PeerPath, Resources, Smoke};
use super::observed::{Gpu, Host};
use crate::cuda::throttle;
use crate::util::text::{self, or_dash};

/// The `measurements` of a `smoke` stage.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measurements {
    pub level: Level,
    pub simulated: bool,
    pub gpus: Vec<GpuMeasurements>,
    pub peers: Vec<PeerMeasurements>,
    /// The warnings that say that a GPU is slower than its model should be.
    pub slow: Vec<String>,
    #[serde(flatten)]
    pub machine: Resources,
}

/// The figures of one GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuMeasurements {
    /// Its number in the `host` stage.
    pub index: usize,
    pub name: String,
    pub uuid: String,
    pub memory_mib: u64,
    pub multiprocessors: Option<u32>,
    pub memory_tested_mib: u64,
    pub memory_gb_s: Option<f64>,
    pub copy_gb_s: Option<f64>,
    pub power_limit_w: Option<u32>,
    pub throttle_reasons: Vec<String>,
    #[serde(flatten)]
    pub figures: Figures,
}

/// The figures of one copy between GPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerMeasurements {
    pub from: usize,
    pub to: usize,
    pub path: Option<PeerPath>,
    pub gb_s: Option<f64>,
}

/// One GPU that the `smoke` stage tested, with what the `host` stage saw of it.
pub(super) struct Tested<'a> {
    pub index: usize,
    pub gpu: &'a Gpu,
    pub run: &'a Exercise,
}

/// `None` if the two stages did not see the same GPUs.
pub(super) fn match_gpus<'a>(smoke: &'a Smoke, host: &'a Host) -> Option<Vec<Tested<'a>>> {
    let seen = smoke.gpus.len() + smoke.unavailable.len();
    if seen == 0 || seen != host.gpus.len() && !smoke.is_subset {
        return None;
    }
    let find = |(position, run): (usize, &'a Exercise)| {
        // An older agent sends no UUID, and the slices of one card may share theirs.
        let is_in_place = |gpu: &Gpu| run.uuid.is_empty() || gpu.uuid == run.uuid;
        let index = match host.gpus.get(position).is_some_and(is_in_place) {
            true => position,
            false => host.gpus.iter().position(|gpu| gpu.uuid == run.uuid)?,
        };
        Some(Tested { index: host.number_of(index), gpu: &host.gpus[index], run })
    };
    smoke.gpus.iter().enumerate().map(find).collect()
}

impl Measurements {
    pub(super) fn new(smoke: &Smoke, tested: &[Tested], simulated: bool) -> Self {
        let gpu = |&Tested { index, gpu, run }: &Tested| GpuMeasurements {
            index,
            name: gpu.name.clone(),
            uuid: gpu.uuid.clone(),
            memory_mib: gpu.memory_mib,
            multiprocessors: gpu.multiprocessors,
            memory_tested_mib: run.tested_mib,
            memory_gb_s: run.memory_gb_s(),
            copy_gb_s: run.bandwidth,
            power_limit_w: gpu.counters.power_limit.map(|(limit, _)| limit),
            throttle_reasons: throttle::names(run.figures.throttle_bits.unwrap_or(0))
                .map(String::from)
                .collect(),
            figures: run.figures.clone(),
        };
        let peers = smoke.peers.iter().filter_map(|copy| {
            Some(PeerMeasurements {
                from: tested.get(copy.from)?.index,
                to: tested.get(copy.to)?.index,
                path: copy.path,
                gb_s: copy.bandwidth,
            })
        });
        Self {
            level: smoke.level,
            simulated,
            gpus: tested.iter().map(gpu).collect(),
            peers: peers.collect(),
            slow: Vec::new(),
            machine: smoke.machine.clone().unwrap_or_default(),
        }
    }

    pub const HEADER: [&'static str; 7] =
        ["GPU", "clock", "power", "heat", "memory", "PCIe in, out", "tensor"];

    /// A row for each GPU whose speed was measured.
    pub fn rows(&self) -> impl Iterator<Item = [String; 7]> {
        self.gpus.iter().filter(|gpu| gpu.memory_gb_s.is_some()).map(|gpu| {
            let figures = &gpu.figures;
            let clock = figures.clock_mhz.zip(figures.max_clock_mhz);
            let power = figures.power_w.zip(gpu.power_limit_w);
            let pcie = figures.pcie_to_gpu_gb_s.zip(figures.pcie_from_gpu_gb_s);
            [
                gpu.index.to_string(),
                or_dash(clock.map(|(now, most)| format!("{now}/{most} MHz"))),
                or_dash(power.map(|(now, limit)| format!("{now}/{limit} W"))),
                or_dash(figures.temperature_c.map(|celsius| format!("{celsius} C"))),
                or_dash(gpu.memory_gb_s.map(|speed| format!("{speed:.0} GB/s"))),
                or_dash(pcie.map(|(to, from)| format!("{to:.1}, {from:.1} GB/s"))),
                or_dash(figures.tensor_tflops.map(|speed| format!("{speed:.0} TFLOPS"))),
            ]
        })
    }

    /// The figures that belong to no single GPU, as one line. It is empty if there are none.
    pub fn machine_line(&self) -> String {
        let Resources { cpus, ram_mib, shm_mib, disk_mb_s, .. } = self.machine;
        let gib = |mib: u64| mib as f64 / 1024.0;
        let slowest_peer = self.peers.iter().filter_map(|peer| peer.gb_s).reduce(f64::min);
        let parts = [
            cpus.map(|cpus| text::plural(cpus as usize, "CPU core")),
            ram_mib.map(|mib| format!("{:.0} GiB of RAM", gib(mib))),
            shm_mib.map(|mib| format!("{:.1} GiB of /dev/shm", gib(mib))),
            disk_mb_s.map(|speed| format!("disk {speed:.0} MB/s")),
            slowest_peer.map(|speed| format!("{speed:.1} GB/s between GPUs")),
        ];
        text::join(parts.into_iter().flatten(), ", ")
    }
}
