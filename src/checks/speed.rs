//! Holds the figures of the `smoke` stage against the limits in `gate.toml`.

use super::gate::{PeerPath, Resources, Smoke};
use super::measurements::Tested;
use crate::catalog::{self, Catalog, Gate, Severity};
use crate::cuda::throttle;
use crate::util::{Cause, text};

/// A card that draws this much of its power limit is really held back by it.
const AT_POWER_LIMIT: f64 = 0.85;
/// A card that reports less of its memory than this is a slice. The largest is a half.
const LARGEST_SLICE: f64 = 0.6;
/// The most that one lane of PCIe carries, in GB/s.
const FASTEST_LANE: f64 = 8.0;

/// A figure that is past one of its limits.
#[derive(Debug)]
pub(super) struct Shortfall {
    /// The GPU and the figure, by which a second measurement is matched with the first.
    pub subject: (Option<usize>, &'static str),
    pub severity: Severity,
    pub cause: Cause,
    pub message: String,
}

/// The shortfalls of one GPU, or of the machine.
struct Found {
    gpu: Option<usize>,
    shortfalls: Vec<Shortfall>,
}

impl Found {
    fn add(
        &mut self,
        figure: &'static str,
        severity: Option<Severity>,
        cause: Cause,
        message: String,
    ) {
        let message = match self.gpu {
            Some(index) => format!("GPU {index} {message}"),
            None => message,
        };
        let subject = (self.gpu, figure);
        self.shortfalls.extend(severity.map(|severity| Shortfall {
            subject,
            severity,
            cause,
            message,
        }));
    }
}

pub(super) fn shortfalls(smoke: &Smoke, tested: &[Tested], catalog: &Catalog) -> Vec<Shortfall> {
    let mut found = Found { gpu: None, shortfalls: Vec::new() };
    for gpu in tested {
        found.gpu = Some(gpu.index);
        judge_clock_and_power(gpu, &catalog.gate, &mut found);
        judge_bandwidth(gpu, catalog, &mut found);
        judge_pcie(gpu, &catalog.gate, &mut found);
    }
    judge_peers(smoke, tested, catalog, &mut found);
    if let Some(machine) = &smoke.machine {
        found.gpu = None;
        judge_machine(machine, tested, &catalog.gate, &mut found);
    }
    found.shortfalls
}

fn judge_clock_and_power(&Tested { gpu, run, .. }: &Tested, gate: &Gate, found: &mut Found) {
    let figures = &run.figures;
    let bits = figures.throttle_bits.unwrap_or(0);
    let mut is_at_normal_cap = false;
    if let Some((limit, default)) = gpu.counters.power_limit {
        let severity = gate.power_limit_pct.as_floor(100.0 * f64::from(limit) / f64::from(default));
        let message = format!("is limited to {limit} W of its {default} W, and may be slower");
        found.add("power limit", severity, Cause::SlowGpu, message);
        is_at_normal_cap = severity.is_none()
            && bits & throttle::POWER_CAP != 0
            && figures.power_w.is_none_or(|watts| watts >= AT_POWER_LIMIT * f64::from(limit));
    }
    if let Some((clock, most)) = figures.clock_mhz.zip(figures.max_clock_mhz) {
        // Where NVML is denied, a low clock may well be the normal power cap.
        let may_be_capped = is_at_normal_cap || figures.throttle_bits.is_none();
        let limit = if may_be_capped { &gate.capped_clock_pct } else { &gate.clock_pct };
        let message = format!("runs at {clock} MHz of its {most} MHz under load");
        found.add("clock", limit.as_floor(100.0 * clock / most), Cause::SlowGpu, message);
    }
    let reasons = text::join(throttle::names(bits & throttle::FAULTY), " and ");
    let severity = (!reasons.is_empty()).then_some(Severity::Replace);
    found.add(
        "throttling",
        severity,
        Cause::SlowGpu,
        format!("is throttled under load: {reasons}"),
    );
}

fn models(tested: &Tested, catalog: &Catalog) -> Vec<catalog::Gpu> {
    catalog.find_gpus(&tested.gpu.name).map(|found| found.gpus).unwrap_or_default()
}

fn judge_bandwidth(tested: &Tested, catalog: &Catalog, found: &mut Found) {
    let cards = models(tested, catalog);
    // A MIG slice may report the whole card's name, and has a share of its bandwidth.
    let memory_gb = tested.gpu.memory_mib as f64 / 1024.0;
    let share = |card: &catalog::Gpu| {
        let share = memory_gb / f64::from(card.vram_gb);
        if card.mig_slices > 0 && share < LARGEST_SLICE { share } else { 1.0 }
    };
    let rated = cards.iter().map(|card| f64::from(card.bandwidth) * share(card)).reduce(f64::min);
    let most = cards.iter().map(|card| f64::from(card.bandwidth)).reduce(f64::max);
    let (Some(measured), Some(rated), Some(most)) = (tested.run.memory_gb_s(), rated, most) else {
        return;
    };
    let gate = &catalog.gate;
    let severity = gate.bandwidth_pct.as_floor(100.0 * measured / rated);
    let message = format!("moves {measured:.0} GB/s, and is rated for about {rated:.0}");
    found.add("bandwidth", severity, Cause::SlowMemory, message);
    let severity = gate.impossible_bandwidth_pct.as_ceiling(100.0 * measured / most);
    let message =
        format!("claims {measured:.0} GB/s and is rated for {most:.0}, so its timer is wrong");
    found.add("timer", severity, Cause::HardwareFault, message);
}

fn judge_pcie(&Tested { run, .. }: &Tested, gate: &Gate, found: &mut Found) {
    let figures = &run.figures;
    if let Some(speed) = figures.pcie_gb_s() {
        let message = format!("copies only {speed:.2} GB/s over PCIe");
        found.add("PCIe speed", gate.pcie_gb_s.as_floor(speed), Cause::SlowPcie, message);
        // A Grace Hopper has a narrow link too, but its copies take a faster one.
        if let Some(width) =
            figures.pcie_width.filter(|width| speed <= f64::from(*width) * FASTEST_LANE)
        {
            let message = format!("has only a PCIe x{width} link");
            found.add(
                "PCIe width",
                gate.pcie_width.as_floor(width.into()),
                Cause::SlowPcie,
                message,
            );
        }
    }
    if let Some(replays) = figures.new_pcie_replays {
        let message = format!("had to resend {replays} PCIe packets during the test");
        found.add(
            "replays",
            gate.pcie_replays.as_ceiling(replays as f64),
            Cause::SlowPcie,
            message,
        );
    }
}

fn judge_peers(smoke: &Smoke, tested: &[Tested], catalog: &Catalog, found: &mut Found) {
    let gate = &catalog.gate;
    for (position, from) in tested.iter().enumerate() {
        let copies = smoke.peers.iter().filter(|copy| copy.from == position && copy.intact);
        let speeds =
            copies.filter_map(|copy| Some((copy.bandwidth?, copy.path, tested.get(copy.to)?)));
        let Some((speed, path, to)) = speeds.min_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
        let cards = models(from, catalog);
        let has_nvlink = path == Some(PeerPath::Direct)
            && !cards.is_empty()
            && cards.iter().all(|card| gate.nvlink.gpus.contains(&card.name));
        let (limit, note) = if has_nvlink {
            (&gate.nvlink_gb_s, ", which is slow for NVLink")
        } else {
            (&gate.peer_gb_s, "")
        };
        found.gpu = Some(from.index);
        let message = format!("copies to GPU {} at only {speed:.2} GB/s{note}", to.index);
        found.add("peer speed", limit.as_floor(speed), Cause::SlowPcie, message);
    }
}

fn judge_machine(machine: &Resources, tested: &[Tested], gate: &Gate, found: &mut Found) {
    let mut add = |figure, severity, message| found.add(figure, severity, Cause::WeakHost, message);
    if let Some(cpus) = machine.cpus {
        let has = format!("a job gets only {}", text::plural(cpus as usize, "CPU core"));
        let severity = gate.cpus_per_gpu.as_floor(f64::from(cpus) / tested.len() as f64);
        let gpus = text::plural(tested.len(), "GPU");
        add("CPUs", severity, format!("{has} for {gpus}, so loading data may be slow"));
        if let Some(sold) = machine.cpus_sold {
            let severity = gate.sold_pct.as_floor(100.0 * f64::from(cpus) / f64::from(sold));
            add("CPUs sold", severity, format!("{has} of the {sold} that were sold"));
        }
    }
    if let Some(ram) = machine.ram_mib {
        let has = format!("a job gets only {ram} MiB of RAM");
        let separate = tested.iter().filter(|tested| !tested.gpu.has_unified_memory);
        let on_gpus: u64 = separate.map(|tested| tested.gpu.memory_mib).sum();
        let severity = gate.ram_pct.as_floor(100.0 * ram as f64 / on_gpus as f64);
        add(
            "RAM",
            severity,
            format!("{has}, so a model that fills the {on_gpus} MiB of GPU memory may not load"),
        );
        if let Some(sold) = machine.ram_sold_mib {
            let severity = gate.sold_pct.as_floor(100.0 * ram as f64 / sold as f64);
            add("RAM sold", severity, format!("{has} of the {sold} MiB that were sold"));
        }
    }
    if let Some(mib) = machine.shm_mib {
        let message = format!(
            "/dev/shm has only {mib} MiB free, which may be too little for data loaders and NCCL"
        );
        add("shared memory", gate.shm_mib.as_floor(mib as f64), message);
    }
    if let Some(speed) = machine.disk_mb_s {
        add(
            "disk",
            gate.disk_mb_s.as_floor(speed),
            format!("the disk writes only {speed:.0} MB/s"),
        );
    }
}
