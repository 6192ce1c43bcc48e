//! Readings as words, as JSON and as CSV. What could not be read is `?`, null or empty, and never zero.

use serde_json::{Value, json};

use super::feed::Frame;
use crate::cli::ui::table::table;
use crate::monitor::{Process, Reading};
use crate::util::text;
use crate::util::time::show_duration;

/// A value rounded to a whole number.
pub fn whole(value: Option<f64>) -> String {
    value.map_or("?".into(), |value| format!("{value:.0}"))
}

pub fn name(gpu: &Reading) -> String {
    gpu.name.as_deref().unwrap_or("?").replace("NVIDIA ", "").replace("GeForce ", "")
}

/// Utilization, memory, temperature, power, clock and throttle reasons.
pub fn counters(gpu: &Reading) -> [String; 6] {
    let gib = |mib: Option<f64>, digits: usize| {
        mib.map_or("?".into(), |mib| format!("{:.digits$}", mib / 1024.0))
    };
    [
        format!("{}%", whole(gpu.utilization_pct)),
        format!("{}/{}G", gib(gpu.memory_used_mib, 1), gib(gpu.memory_total_mib, 0)),
        format!("{}°C", whole(gpu.temperature_c)),
        format!("{}/{}W", whole(gpu.power_w), whole(gpu.power_limit_w)),
        whole(gpu.sm_clock_mhz),
        gpu.throttle_reasons().map_or("?".into(), |reasons| {
            if reasons.is_empty() { "-".into() } else { reasons.join(", ") }
        }),
    ]
}

pub fn processes(frame: &Frame) -> Vec<String> {
    let on_gpus = frame
        .gpus
        .iter()
        .flat_map(|gpu| gpu.processes.iter().flatten().map(|process| (gpu.index, process)));
    let line = |(gpu, process): (u32, &Process)| {
        format!(
            "GPU {gpu}: {} (pid {}), {} MiB",
            process.name.as_deref().unwrap_or("?"),
            process.pid,
            whole(process.memory_mib.map(|mib| mib as f64))
        )
    };
    on_gpus.map(line).collect()
}

pub fn headline(frame: &Frame) -> String {
    format!("{}{}", if frame.simulated { "SIMULATED " } else { "" }, text::excerpt(&frame.title))
}

pub fn money(frame: &Frame) -> Option<String> {
    let money = frame.money.as_ref()?;
    let left = (!money.time_left.is_zero()).then(|| {
        format!(
            " at {}/h; {} and {} left",
            money.usd_per_hour,
            money.left,
            show_duration(money.time_left)
        )
    });
    Some(format!("{} spent{}", money.spent, left.unwrap_or_default()))
}

pub fn describe(frame: &Frame) -> String {
    let rows = frame
        .gpus
        .iter()
        .map(|gpu| [gpu.index.to_string(), name(gpu)].into_iter().chain(counters(gpu)));
    let readings = (!frame.gpus.is_empty()).then(|| {
        table(["GPU", "name", "busy", "memory", "temp", "power", "MHz", "throttle"], rows)
    });
    let overall = frame
        .usage
        .summary()
        .filter(|_| frame.usage.samples > 1)
        .map(|usage| format!("Over {} readings: {usage}.", frame.usage.samples));
    let findings = frame.findings.iter().map(|finding| format!("! {}", finding.message));
    text::join(
        [headline(frame)]
            .into_iter()
            .chain(money(frame))
            .chain(readings)
            .chain(processes(frame))
            .chain(overall)
            .chain(findings),
        "\n",
    )
}

pub fn gpus(frame: &Frame) -> Vec<Value> {
    let with_reasons = |gpu: &Reading| {
        let mut json = json!(gpu);
        json["throttle_reasons"] = json!(gpu.throttle_reasons());
        json
    };
    frame.gpus.iter().map(with_reasons).collect()
}

pub fn csv(frame: &Frame, with_header: bool) -> String {
    const HEADER: &str = "seconds index name utilization_pct memory_used_mib memory_total_mib temperature_c power_w power_limit_w sm_clock_mhz memory_clock_mhz throttle_reasons simulated";
    let row = |gpu: &Reading| {
        let counters = [
            gpu.utilization_pct,
            gpu.memory_used_mib,
            gpu.memory_total_mib,
            gpu.temperature_c,
            gpu.power_w,
            gpu.power_limit_w,
            gpu.sm_clock_mhz,
            gpu.memory_clock_mhz,
        ];
        let start = [
            format!("{:.1}", frame.at.as_secs_f64()),
            gpu.index.to_string(),
            gpu.name.clone().unwrap_or_default(),
        ];
        let reasons = gpu
            .throttle_reasons()
            .map(|reasons| if reasons.is_empty() { "none".into() } else { reasons.join("; ") });
        let counters =
            counters.map(|value| value.map(|value| value.to_string()).unwrap_or_default());
        start
            .into_iter()
            .chain(counters)
            .chain([reasons.unwrap_or_default(), frame.simulated.to_string()])
            .collect::<Vec<_>>()
    };
    text::csv(
        with_header
            .then(|| HEADER.split(' ').map(String::from).collect())
            .into_iter()
            .chain(frame.gpus.iter().map(row)),
    )
}
