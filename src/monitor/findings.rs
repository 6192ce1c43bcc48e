//! What is wrong with GPUs over one window of time.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Reading, Usage, percent};
use crate::catalog::Health;
use crate::cuda::throttle::{HARDWARE, HARDWARE_HEAT, HEAT, POWER_BRAKE};
use crate::util::{Usd, text};

/// A power cap is normal at full load, and shows only in the clock.
const SLOWED: u64 = HARDWARE | HEAT | HARDWARE_HEAT | POWER_BRAKE;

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
    /// Only while busy, since an idle GPU lowers its clock by itself.
    BusyClock,
    Slowed,
}

/// A reading, cut down to the shares that are judged.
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

pub(super) fn find(
    window: &[&[Point]],
    usage: &Usage,
    health: &Health,
    at: Duration,
) -> Vec<Finding> {
    let mut sums: BTreeMap<u32, [(f64, usize); 6]> = BTreeMap::new();
    for point in window.iter().copied().flatten() {
        for (sum, value) in sums.entry(point.index).or_default().iter_mut().zip(point.values) {
            *sum = value.map_or(*sum, |value| (sum.0 + value, sum.1 + 1));
        }
    }
    // A counter that was mostly unreadable says nothing.
    let mean = |gpu: u32, counter: Counter| {
        Some(sums[&gpu][counter as usize])
            .filter(|(_, count)| count * 2 >= window.len())
            .map(|(sum, count)| sum / count as f64)
    };
    let is_idle = |gpu: u32| {
        mean(gpu, Counter::Utilization).is_some_and(|percent| percent <= health.idle_pct)
    };
    let mut findings = Vec::new();
    let mut look = |kind: Kind,
                    counter: Counter,
                    is_past: &dyn Fn(u32, f64) -> bool,
                    words: &dyn Fn(&str, f64) -> String| {
        let past: Vec<(u32, f64)> = sums
            .keys()
            .filter_map(|&gpu| Some((gpu, mean(gpu, counter)?)))
            .filter(|&(gpu, value)| is_past(gpu, value))
            .collect();
        let gpus: Vec<u32> = past.iter().map(|(gpu, _)| *gpu).collect();
        let who = match gpus[..] {
            [] => return,
            [only] if sums.len() == 1 || kind != Kind::IdleGpus => format!("GPU {only} is"),
            _ if kind == Kind::IdleGpus => format!(
                "{} of {} GPUs {}",
                gpus.len(),
                sums.len(),
                if gpus.len() == 1 { "is" } else { "are" }
            ),
            _ => format!("GPUs {} are", text::join(&gpus, ", ")),
        };
        let message =
            words(&who, past.iter().map(|(_, value)| value).sum::<f64>() / past.len() as f64);
        findings.push(Finding {
            kind,
            message,
            gpus,
            gpu_count: sums.len(),
            after_seconds: at.as_secs(),
            wasted_usd_per_hour: None,
        });
    };
    look(Kind::IdleGpus, Counter::Utilization, &|gpu, _| is_idle(gpu), &|who, _| {
        format!("{who} idle")
    });
    look(
        Kind::LowUtilization,
        Counter::Utilization,
        &|gpu, value| !is_idle(gpu) && value < health.low_utilization_pct,
        &|who, value| format!("{who} {value:.0}% busy: starved by the CPU, or by small batches"),
    );
    look(
        Kind::LowPower,
        Counter::Power,
        &|gpu, value| !is_idle(gpu) && value < health.low_power_pct,
        &|who, value| format!("{who} drawing {value:.0}% of the power limit: underused"),
    );
    look(
        Kind::MemoryHigh,
        Counter::Memory,
        &|_, value| value > health.memory_high_pct,
        &|who, value| {
            format!(
                "{who} at {value:.0}% of memory: about to run out, unless the job reserves it on purpose"
            )
        },
    );
    let peak = percent(usage.peak_memory_mib, usage.memory_total_mib)
        .filter(|peak| *peak < health.memory_low_pct);
    look(Kind::MemoryLow, Counter::Memory, &|gpu, _| !is_idle(gpu) && peak.is_some(), &|who, _| {
        format!(
            "{who} using at most {:.0}% of memory: a smaller GPU would do",
            peak.unwrap_or_default()
        )
    });
    look(Kind::Hot, Counter::Temperature, &|_, value| value > health.hot_c, &|who, value| {
        format!("{who} at {value:.0} °C, hot enough to be slowed")
    });
    look(Kind::Throttled, Counter::Slowed, &|_, value| value > 50.0, &|who, _| {
        format!("{who} being slowed for heat, or by the hardware")
    });
    look(
        Kind::Throttled,
        Counter::BusyClock,
        &|_, value| value < health.slow_clock_pct,
        &|who, value| {
            format!(
                "{who} at {value:.0}% of the highest clock while busy: slowed for heat or power"
            )
        },
    );
    findings
}
