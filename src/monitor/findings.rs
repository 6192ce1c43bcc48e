//! Finds problems with GPUs in one window of time.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Reading, Usage, percent};
use crate::catalog::Health;
use crate::cuda::throttle::{HARDWARE, HARDWARE_HEAT, HEAT, POWER_BRAKE};
use crate::util::{Usd, text};

/// The throttle reasons that are a problem. A power cap is normal at full load, so only its effect on the clock counts.
const SLOWED: u64 = HARDWARE | HEAT | HARDWARE_HEAT | POWER_BRAKE;

/// The type of problem that a finding reports.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    IdleGpus,
    LowUtilization,
    LowPower,
    MemoryHigh,
    MemoryLow,
    Hot,
    Throttled,
}

/// A problem with how a job uses its GPUs, such as idle or hot GPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    pub message: String,
    pub gpus: Vec<u32>,
    pub gpu_count: usize,
    pub after_seconds: u64,
    #[serde(default)]
    pub wasted_usd_per_hour: Option<Usd>,
}

impl Finding {
    /// Adds what idle GPUs cost, given the price of all of them.
    pub fn priced(&self, usd_per_hour: Option<Usd>) -> Self {
        let wasted = usd_per_hour
            .filter(|price| self.kind == Kind::IdleGpus && *price > Usd::ZERO)
            .map(|price| Usd(price.0 * self.gpus.len() as i64 / self.gpu_count.max(1) as i64));
        let cost = wasted.map(|wasted| format!(", which wastes {wasted}/h")).unwrap_or_default();
        Self {
            message: format!("{}{cost}", self.message),
            wasted_usd_per_hour: wasted,
            ..self.clone()
        }
    }
}

#[derive(Clone, Copy)]
enum Counter {
    Utilization,
    Memory,
    Power,
    Temperature,
    /// The clock, counted only while the GPU is busy. An idle GPU lowers its clock by itself.
    BusyClock,
    Slowed,
}

/// One reading, reduced to a value for each [`Counter`].
pub(super) struct Point {
    index: u32,
    values: [Option<f64>; 6],
}

impl Point {
    pub fn of(gpu: &Reading) -> Self {
        let clock = percent(gpu.sm_clock_mhz, gpu.max_sm_clock_mhz)
            .filter(|_| gpu.utilization_pct >= Some(50.0));
        let slowed = gpu.throttle_bits.map(|bits| if bits & SLOWED == 0 { 0.0 } else { 100.0 });
        Self {
            index: gpu.index,
            values: [
                gpu.utilization_pct,
                gpu.memory_pct(),
                percent(gpu.power_w, gpu.power_limit_w),
                gpu.temperature_c,
                clock,
                slowed,
            ],
        }
    }
}

/// The mean of each GPU's counters over a window of samples.
struct Means {
    /// By the GPU's index: for each [`Counter`], the sum and the number of its readings.
    sums: BTreeMap<u32, [(f64, usize); 6]>,
    samples: usize,
}

impl Means {
    fn of(window: &[&[Point]]) -> Self {
        let mut sums: BTreeMap<u32, [(f64, usize); 6]> = BTreeMap::new();
        for point in window.iter().copied().flatten() {
            for (sum, value) in sums.entry(point.index).or_default().iter_mut().zip(point.values) {
                *sum = value.map_or(*sum, |value| (sum.0 + value, sum.1 + 1));
            }
        }
        Self { sums, samples: window.len() }
    }

    /// `None` if the counter could not be read in most of the samples.
    fn get(&self, gpu: u32, counter: Counter) -> Option<f64> {
        let (sum, count) = self.sums[&gpu][counter as usize];
        (count * 2 >= self.samples).then(|| sum / count as f64)
    }
}

/// What is checked, in the order in which findings are reported.
const CHECKS: [(Kind, Counter); 8] = [
    (Kind::IdleGpus, Counter::Utilization),
    (Kind::LowUtilization, Counter::Utilization),
    (Kind::LowPower, Counter::Power),
    (Kind::MemoryHigh, Counter::Memory),
    (Kind::MemoryLow, Counter::Memory),
    (Kind::Hot, Counter::Temperature),
    (Kind::Throttled, Counter::Slowed),
    (Kind::Throttled, Counter::BusyClock),
];

/// The findings in one window of samples. `at` is the time since the job started.
pub(super) fn find(
    window: &[&[Point]],
    usage: &Usage,
    health: &Health,
    at: Duration,
) -> Vec<Finding> {
    let means = Means::of(window);
    let peak_memory_pct = percent(usage.peak_memory_mib, usage.memory_total_mib);
    let is_past_limit = |kind: Kind, counter: Counter, gpu: u32, mean: f64| {
        let is_idle =
            means.get(gpu, Counter::Utilization).is_some_and(|busy| busy <= health.idle_pct);
        match (kind, counter) {
            (Kind::IdleGpus, _) => is_idle,
            (Kind::LowUtilization, _) => !is_idle && mean < health.low_utilization_pct,
            (Kind::LowPower, _) => !is_idle && mean < health.low_power_pct,
            (Kind::MemoryHigh, _) => mean > health.memory_high_pct,
            (Kind::MemoryLow, _) => {
                !is_idle && peak_memory_pct.is_some_and(|peak| peak < health.memory_low_pct)
            }
            (Kind::Hot, _) => mean > health.hot_c,
            (Kind::Throttled, Counter::Slowed) => mean > 50.0,
            (Kind::Throttled, _) => mean < health.slow_clock_pct,
        }
    };
    let gpu_count = means.sums.len();
    let mut findings = Vec::new();
    for (kind, counter) in CHECKS {
        let (gpus, values): (Vec<u32>, Vec<f64>) = means
            .sums
            .keys()
            .filter_map(|&gpu| Some((gpu, means.get(gpu, counter)?)))
            .filter(|&(gpu, mean)| is_past_limit(kind, counter, gpu, mean))
            .unzip();
        if gpus.is_empty() {
            continue;
        }
        let value = match kind {
            Kind::MemoryLow => peak_memory_pct.unwrap_or_default(),
            _ => values.iter().sum::<f64>() / values.len() as f64,
        };
        findings.push(Finding {
            kind,
            message: message(kind, counter, &subject(kind, &gpus, gpu_count), value),
            gpus,
            gpu_count,
            after_seconds: at.as_secs(),
            wasted_usd_per_hour: None,
        });
    }
    findings
}

/// The start of a message, such as "GPU 0 is" or "7 of 8 GPUs are".
fn subject(kind: Kind, gpus: &[u32], gpu_count: usize) -> String {
    match gpus {
        [only] if gpu_count == 1 || kind != Kind::IdleGpus => format!("GPU {only} is"),
        [_] => format!("1 of {gpu_count} GPUs is"),
        _ if kind == Kind::IdleGpus => format!("{} of {gpu_count} GPUs are", gpus.len()),
        _ => format!("GPUs {} are", text::join(gpus, ", ")),
    }
}

fn message(kind: Kind, counter: Counter, who: &str, value: f64) -> String {
    match (kind, counter) {
        (Kind::IdleGpus, _) => format!("{who} idle"),
        (Kind::LowUtilization, _) => {
            format!("{who} {value:.0}% busy: starved by the CPU, or by small batches")
        }
        (Kind::LowPower, _) => format!("{who} drawing {value:.0}% of the power limit: underused"),
        (Kind::MemoryHigh, _) => format!(
            "{who} at {value:.0}% of memory: about to run out, unless the job reserves it on purpose"
        ),
        (Kind::MemoryLow, _) => {
            format!("{who} using at most {value:.0}% of memory: a smaller GPU would do")
        }
        (Kind::Hot, _) => format!("{who} at {value:.0} °C, hot enough to be slowed"),
        (Kind::Throttled, Counter::Slowed) => {
            format!("{who} being slowed for heat, or by the hardware")
        }
        (Kind::Throttled, _) => format!(
            "{who} at {value:.0}% of the highest clock while busy: slowed for heat or power"
        ),
    }
}
