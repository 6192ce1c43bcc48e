use super::*;
use crate::catalog::Catalog;
use crate::util::lines::Lines;
use crate::util::time::secs;
use crate::util::{Usd, text};

fn working(index: u32, busy: f64) -> Reading {
    Reading {
        index,
        utilization_pct: Some(busy),
        memory_used_mib: Some(if busy > 0.0 { 800.0 } else { 5.0 }),
        memory_total_mib: Some(1000.0),
        temperature_c: Some(70.0),
        power_w: Some(150.0 + busy),
        power_limit_w: Some(300.0),
        sm_clock_mhz: Some(if busy > 0.0 { 1900.0 } else { 210.0 }),
        max_sm_clock_mhz: Some(2000.0),
        throttle_bits: Some(0x4),
        ..Reading::default()
    }
}

fn watched(seconds: u64, gpus: u32, reading: impl Fn(u64, u32) -> Reading) -> Watch {
    let mut watch = Watch::new(Catalog::built_in().health.clone());
    for second in 0..seconds {
        watch.add(secs(second), (0..gpus).map(|gpu| reading(second, gpu)).collect());
    }
    watch
}

fn kinds(watch: &Watch) -> String {
    text::join(
        watch
            .findings
            .iter()
            .map(|finding| format!("{:?}@{}", finding.kind, finding.after_seconds)),
        " ",
    )
}

#[test]
fn one_gpu_at_fifteen_percent_and_seven_idle_is_flagged_in_four_minutes_with_its_cost() {
    let watch = watched(600, 8, |_, gpu| working(gpu, if gpu == 0 { 15.0 } else { 0.0 }));
    assert_eq!(kinds(&watch), "IdleGpus@240 LowUtilization@240");
    assert_eq!(
        watch.findings[0].priced(Some(Usd::from_dollars(32.0))).message,
        "7 of 8 GPUs are idle, which wastes $28.00/h"
    );
}

#[test]
fn slow_starts_pauses_and_unreadable_counters_are_not_findings() {
    let healthy: [fn(u64, u32) -> f64; 4] = [
        |second, _| if second < 800 { 0.0 } else { 95.0 },
        |second, gpu| if second > 120 { 95.0 } else { f64::from(gpu == 0) * 15.0 },
        |second, _| if second % 600 < 60 { 0.0 } else { 95.0 },
        |second, _| if second % 4 == 0 { 0.0 } else { 100.0 },
    ];
    for busy in healthy {
        assert_eq!(kinds(&watched(2000, 8, |second, gpu| working(gpu, busy(second, gpu)))), "");
    }
    let blind = watched(2000, 2, |_, index| Reading { index, ..Reading::default() });
    assert_eq!((kinds(&blind), blind.usage.summary()), (String::new(), None));
}

#[test]
fn each_limit_gives_its_finding_only_once_it_is_passed() {
    type Setter = fn(&mut Reading, f64);
    let cases: [(Setter, f64, f64, &str); 7] = [
        (|gpu, to| gpu.utilization_pct = Some(to), 50.0, 49.0, "LowUtilization@240"),
        (|gpu, to| gpu.power_w = Some(to), 91.0, 89.0, "LowPower@240"),
        (|gpu, to| gpu.memory_used_mib = Some(to), 949.0, 951.0, "MemoryHigh@240"),
        (|gpu, to| gpu.memory_used_mib = Some(to), 401.0, 399.0, "MemoryLow@240"),
        (|gpu, to| gpu.temperature_c = Some(to), 85.0, 86.0, "Hot@240"),
        (|gpu, to| gpu.sm_clock_mhz = Some(to), 1410.0, 1390.0, "Throttled@240"),
        (|gpu, to| gpu.throttle_bits = Some(to as u64), 4.0, 32.0, "Throttled@240"),
    ];
    for (change, within, past, expected) in cases {
        let with = |value| {
            let mut reading = working(0, 95.0);
            change(&mut reading, value);
            kinds(&watched(300, 1, |_, _| reading.clone()))
        };
        assert_eq!((with(within), with(past)), (String::new(), expected.into()));
    }
    assert_eq!(kinds(&watched(1200, 1, |_, _| working(0, 0.0))), "IdleGpus@1080");
}

#[test]
fn memory_use_does_not_grow_with_the_length_of_the_job() {
    let held = |seconds| watched(seconds, 1, |_, gpu| working(gpu, 90.0)).samples_held();
    assert_eq!(held(600), held(20_000));
}

/// Each sample as `seconds: index/busy/used …`.
fn read(saved: &str, query: Option<&str>) -> String {
    let mut log = smi::Log::new(query, secs(1));
    let mut lines = Lines::default();
    let mut samples = Vec::new();
    let mut take = |at: std::time::Duration, gpus: Vec<Reading>| {
        let known = |value: Option<f64>| value.map_or("?".into(), |value| value.to_string());
        let gpus = gpus.iter().map(|gpu| {
            format!(" {}/{}/{}", gpu.index, known(gpu.utilization_pct), known(gpu.memory_used_mib))
        });
        samples.push(format!("{}:{}", at.as_secs(), gpus.collect::<String>()));
    };
    lines.feed(saved.as_bytes(), |line| log.line(line, true, &mut take));
    lines.flush(|line| log.line(line, false, &mut take));
    log.flush(&mut take);
    samples.join("; ")
}

#[test]
fn a_saved_log_reads_alike_in_every_shape() {
    let cases = [
        (
            "index, utilization.gpu [%], memory.used [MiB]\n0, 97 %, 400 MiB\n1, 0 %, 3 MiB\n0, 96 %, 401 MiB\n",
            "0: 0/97/400 1/0/3; 1: 0/96/401",
        ),
        (
            "index, utilization.gpu [%], memory.used [MiB]\r\n0, 97, 400\r\nindex, utilization.gpu [%], memory.used [MiB]\r\n0, 96, 401\r\n0, 9",
            "0: 0/97/400; 1: 0/96/401",
        ),
        (
            "timestamp, utilization.gpu [%]\n2026/03/01 23:59:58.001, 97 %\n2026/03/01 23:59:58.020, 1 %\n2026/03/02 00:00:03.001, 96 %\n",
            "0: 0/97/? 1/1/?; 5: 0/96/?",
        ),
        (
            "name, memory.total [MiB], memory.free [MiB], utilization.gpu [%]\nNVIDIA H200, 1000 MiB, 600 MiB, [N/A]\nNVIDIA GB10, [N/A], N/A, 3 %\n",
            "0: 0/?/400 1/3/?",
        ),
        (
            "uuid, memory.used [MiB], utilization.gpu [%]\nGPU-a, [Insufficient Permissions], [Unknown Error]\nUnable to determine the device handle for GPU0000:41:00.0: Unknown Error\n",
            "0: 0/?/?",
        ),
        (
            "\u{feff}GPU log\n\nindex;utilization.gpu [%];memory.used [MiB]\n0;97 %;400,5\n;;\n",
            "0: 0/97/400.5",
        ),
        ("NVIDIA L40S, 595.80, 46068 MiB, 8.9, 97 %, 281.40 W\n", "0: 0/97/?"),
        ("NVIDIA L40S, 595.80, 46068, 8.9, 97, 281.40\n", "0: 0/?/?"),
        ("97, 400\n", ""),
    ];
    for (log, expected) in cases {
        assert_eq!(read(log, None), expected, "{log:?}");
    }
    assert_eq!(
        read("NVIDIA L40S, 97, 400\n", Some("gpu_name,utilization.gpu,memory.used")),
        "0: 0/97/400"
    );
    for (header, row) in [("", ""), ("timestamp, ", "03:12.3, ")] {
        let log = format!("{header}utilization.gpu [%]\n{}", format!("{row}97 %\n").repeat(20));
        assert!(read(&log, None).ends_with("18: 0/97/?; 19: 0/97/?"), "{log}");
    }
}
