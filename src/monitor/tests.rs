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

#[test]
fn dmon_is_read_by_its_header() {
    let old = "# gpu   pwr  temp    sm   mem   enc   dec  mclk  pclk\n# Idx     W     C     %     %     %     %   MHz   MHz\n";
    let row = "    0   110    70    25     7     0     0  4513  1683";
    let cases = [
        (format!("{old}{row}\n{old}{row}\n{row}"), "0: 0/25/?; 1: 0/25/?; 2: 0/25/?"),
        (format!("{old}{row}\n{row}\n{}", &row[..row.len() - 2]), "0: 0/25/?; 1: 0/25/?"),
        (
            "#Date Time gpu pwr gtemp mtemp sm mem fb bar1\n#YYYYMMDD HH:MM:SS Idx W C C % % MB MB\n\
             20260301 23:59:58 0 200 50 - 90 40 16000 3\n20260301 23:59:58 1 - 31 - - - 5 3\n\
             20260302 00:00:03 0 200 50 - 91 40 16001 3\n"
                .into(),
            "0: 0/90/16000 1/?/5; 5: 0/91/16001",
        ),
        ("#Time gpu sm\n23:59:59 0 1\n00:00:09 0 2\n00:00:19 0 3\n".into(), "0: 0/1/?; 10: 0/2/?; 20: 0/3/?"),
        ("#gpu, sm, mem\r\n#Idx, %, %\r\n2, 80, 9\r\nepoch 1, loss 2\r\n".into(), "0: 2/80/?"),
        ("node7: # gpu sm mem\nnode7: # Idx % %\nnode7: 0 80 9\n".into(), "0: 0/80/?"),
        ("# gpu pid type sm mem enc dec command\n0 4242 C 80 9 - - python\n0 - - - - - - -\n".into(), ""),
    ];
    for (log, expected) in cases {
        assert_eq!(read(&log, None), expected, "{log}");
    }
}

fn last_sample(saved: &str) -> Vec<Reading> {
    let mut log = smi::Log::new(None, secs(1));
    let mut last = Vec::new();
    saved.lines().for_each(|line| log.line(line.trim(), true, |_, gpus| last = gpus));
    log.flush(|_, gpus| last = gpus);
    assert_eq!(log.caveats(), [""; 0]);
    last
}

#[test]
fn dmon_gives_heat_power_clocks_and_slowdowns() {
    let log =
        "Hello, world\n# gpu pwr gtemp mtemp mclk pclk pviol tviol\n0 250 88 95 1593 1100 40 1";
    let expected = Reading {
        temperature_c: Some(88.0),
        power_w: Some(250.0),
        sm_clock_mhz: Some(1100.0),
        memory_clock_mhz: Some(1593.0),
        throttle_bits: Some(0x24),
        ..Reading::default()
    };
    assert_eq!(last_sample(log), [expected]);
}

const TABLE: &str = "\
Sun Mar  1 10:00:00 2026
+-----------------------------------------------------------------------------------------+
| NVIDIA-SMI 580.95.05              Driver Version: 580.95.05      CUDA Version: 13.0     |
+-----------------------------------------+------------------------+----------------------+
| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
| Fan  Temp   Perf          Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |
|                                         |                        |               MIG M. |
|=========================================+========================+======================|
|   0  NVIDIA L40S                    On  |   00000000:1A:00.0 Off |                    0 |
| 35%   61C    P0            290W /  350W |   30100MiB /  46068MiB |     97%      Default |
|                                         |                        |                  N/A |
+-----------------------------------------+------------------------+----------------------+
|   1  NVIDIA A100-SXM4-40GB          On  |   00000000:1B:00.0 Off |                   On |
| N/A   30C    P0             ERR! / 400W |      74MiB /  40960MiB |     N/A      Default |
|                                         |                        |              Enabled |
+-----------------------------------------+------------------------+----------------------+
| MIG devices:                                                                            |
|  1    1   0   0  |              37MiB / 19968MiB    | 42      0 |  3   0    2    0    0 |
|                  |                 0MiB / 32767MiB  |           |                       |
+-----------------------------------------------------------------------------------------+
| Processes:                                                                              |
|  GPU   GI   CI              PID   Type   Process name                        GPU Memory |
|    0   N/A  N/A            4242    C+G   python train.py                       30090MiB |
+-----------------------------------------------------------------------------------------+
";

#[test]
fn the_table_gives_each_counter_and_process() {
    let process =
        Process { pid: 4242, name: Some("python train.py".into()), memory_mib: Some(30090) };
    let expected = Reading {
        name: Some("NVIDIA L40S".into()),
        utilization_pct: Some(97.0),
        memory_used_mib: Some(30100.0),
        memory_total_mib: Some(46068.0),
        temperature_c: Some(61.0),
        power_w: Some(290.0),
        power_limit_w: Some(350.0),
        processes: Some(vec![process]),
        ..Reading::default()
    };
    let gpus = last_sample(TABLE);
    assert_eq!((&gpus[0], gpus[1].power_w, gpus[1].power_limit_w), (&expected, None, Some(400.0)));
}

#[test]
fn the_table_is_read_in_old_and_new_layouts_and_among_other_lines() {
    let once = "0: 0/97/30100 1/?/74";
    let prefixed: String = TABLE.lines().map(|line| format!("trainer-1  | {line}\n")).collect();
    let cases = [
        (prefixed, once.to_owned()),
        (text::join(TABLE.split(' ').filter(|word| !word.is_empty()), " "), once.into()),
        (format!("{TABLE}{}", TABLE.replace("10:00:00", "10:00:30")), format!("{once}; 3{once}")),
        (format!("{TABLE}utilization.gpu [%]\n50 %\n"), format!("{once}; 1: 0/50/?")),
        (
            "|   0  GeForce GTX 108...  WDDM | 0000:01:00.0      On |      N/A |\n\
             | 23%   35C    P8     9W / 250W |    512MiB / 11264MiB |   2%      Default |\n"
                .into(),
            "0: 0/2/512".into(),
        ),
        (
            "| 0.  Tesla M2090   | 0000:03:00.0  Off   |   0     0 |\n\
             |  30%   55 C  P0    N/A /  N/A |   2%   90MB / 5375MB |   61%     Default    |\n"
                .into(),
            "0: 0/61/90".into(),
        ),
        (
            "|   0  NVIDIA GB10    On  |   0000000F:01:00.0 Off |   N/A |\n\
             | N/A   40C    P8    4W /  N/A  | Not Supported    |      8%      Default |\n"
                .into(),
            "0: 0/8/?".into(),
        ),
        ("| 0 epoch | 12:30:01 | 5 |\n| 40C | 1MiB / 2MiB | 9% |\n".into(), String::new()),
    ];
    for (log, expected) in cases {
        assert_eq!(read(&log, None), expected, "{log}");
    }
}
