//! `monitor`, and what a run finds while it watches its GPUs.

use serde_json::{Value, json};

use crate::driver::{host, stand_ins};
use crate::harness::*;

fn kinds(report: &Value) -> Vec<&str> {
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|finding| finding["kind"].as_str().unwrap())
        .collect()
}

#[test]
#[ignore = "needs NVIDIA's headers, and four minutes"]
fn seven_idle_gpus_are_flagged_within_five_minutes_and_a_slow_start_is_not() {
    each([true, false], |is_wasteful| {
        let world = World::offline();
        let busy = world.outside("busy");
        let world = world.with_runpod(json!({ "hosts": [host(json!({ "GPUS": 8, "BUSY": 0, "BUSY_FILE": busy, "WORKING_MIB": if is_wasteful { 8800 } else { 35000 } }))] }));
        let work = if is_wasteful {
            format!("echo 15,0 >'{busy}'; {}", world.gate())
        } else {
            format!("echo 15,0 >'{busy}'; sleep 100; echo 95 >'{busy}'; sleep 150")
        };
        let mut job = world.start_job(&work, &["--gpu-count", "8"]);
        if is_wasteful {
            job.wait_for("7 of 8 GPUs are idle, which wastes $7.63/h");
            let now = world.run(&["monitor", "last", "--json"]).exits(0).json();
            assert_eq!(
                (
                    now["gpus"].as_array().unwrap().len(),
                    &now["gpus"][0]["utilization_pct"],
                    kinds(&now)[0]
                ),
                (8, &json!(15.0), "idle-gpus")
            );
            assert!(
                now["cost_usd"].as_f64() > Some(0.5) && now["left_usd"].as_f64() > Some(100.0),
                "{now}"
            );
            world.open_gate();
        }
        let report = job.finish().exits(0).json();
        if is_wasteful {
            println!("{}\n{}", report["findings"], report["advice"]);
            assert!(report["findings"][0]["after_seconds"].as_u64().unwrap() < 300);
            assert!(
                ["--gpu-count 1 would do", "peak 9 GB of 48: the "]
                    .iter()
                    .all(|words| report["advice"].to_string().contains(words)),
                "{report}"
            );
        } else {
            assert_eq!(
                (kinds(&report), report["usage"]["samples"].as_u64() > Some(200)),
                (vec![], true)
            );
        }
    });
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn this_machine_is_read_through_nvml_and_a_denied_counter_is_unknown() {
    let mut world = World::offline();
    world
        .set("LD_LIBRARY_PATH", stand_ins().display())
        .set("STAND_IN_GPUS", 2)
        .set("STAND_IN_BUSY", "90,0")
        .set("STAND_IN_THROTTLE", 0x20)
        .set("STAND_IN_WORKING_MIB", 30000);
    let seen = world.run(&["monitor", "--once", "--json", "--price", "4"]).exits(0).json();
    let first = &seen["gpus"][0];
    assert_eq!(
        [
            &first["power_w"],
            &first["sm_clock_mhz"],
            &first["throttle_reasons"],
            &first["processes"][0]["memory_mib"]
        ],
        [&json!(305.0), &json!(2520.0), &json!(["heat"]), &json!(30000)]
    );
    assert_eq!(
        (kinds(&seen), &seen["findings"][0]["wasted_usd_per_hour"]),
        (vec!["idle-gpus", "throttled"], &json!(2.0))
    );
    let mut stream = world.start(&["monitor", "--csv", "--interval", "0.1s"]);
    stream.wait_for("\n1.").signal(rustix::process::Signal::INT).finish().exits(0);

    world.set("STAND_IN_MIG", 1);
    let seen = world.run(&["monitor", "--json"]).exits(0).json();
    assert_eq!((&seen["gpus"][0]["utilization_pct"], kinds(&seen)), (&Value::Null, vec![]));
    assert!(world.run(&["monitor", "--once", "--csv"]).stdout.contains("NVIDIA L40S,,,,"));
    assert!(world.run(&["monitor", "--once"]).stdout.contains("?%"));
}

#[test]
fn a_saved_log_is_judged_and_an_error_in_place_of_one_is_named() {
    let world = World::offline();
    let rows = (0..600).flat_map(|second| {
        (0..2).map(move |gpu| {
            format!(
                "{gpu}, =HYPERLINK(), {} %, {}\r\n",
                if gpu == 0 { 90 } else { 0 },
                70 + second / 20
            )
        })
    });
    world.write(
        "smi.csv",
        "index, name, utilization.gpu [%], temperature.gpu\r\n".to_owned()
            + &rows.collect::<String>(),
    );
    assert_eq!(
        kinds(&world.run(&["monitor", "--from", "smi.csv", "--json"]).exits(0).json()),
        ["idle-gpus", "hot"]
    );
    let csv = world
        .run(&["monitor", "--from", "smi.csv", "--csv"])
        .exits(0)
        .says("1 of 2 GPUs is idle")
        .stdout;
    assert_eq!(
        (csv.lines().count(), csv.lines().nth(1)),
        (1201, Some("0.0,0,'=HYPERLINK(),90,,,70,,,,,,false"))
    );
    world.write("smi.csv", "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 570.148\n");
    world.run(&["monitor", "--from", "smi.csv"]).exits(1).says("version mismatch");
    world.write("smi.csv", "97, 400\n");
    world.run(&["monitor", "--from", "smi.csv"]).exits(2).says("--query-gpu");
}

#[test]
fn random_bytes_and_other_tables_are_not_taken_for_a_log() {
    let world = World::offline();
    let monitor = |more: &[&str]| world.run(&[&["monitor", "--from", "log"], more].concat());
    for seed in 0..5 {
        let mut random = fastrand::Rng::with_seed(seed);
        world.write("log", (0..1 << 20).map(|_| random.u8(..)).collect::<Vec<u8>>());
        for flags in [&[][..], &["--json"], &["--query-gpu", "utilization.gpu"]] {
            monitor(flags).exits(2).says("is binary data");
        }
    }
    for text in ["name,age\nAda,36\n", "timestamp,loss\n1,0.5\n", "x, y%\nz, w%\n"] {
        world.write("log", text);
        monitor(&[]).exits(2).says("holds no reading");
    }
    world.write("log", "index, utilization.gpu [%]\n0, 97 %\n\x01\x02\n0, [N/A]\n");
    assert_eq!(monitor(&["--json"]).exits(0).says("are skipped").json()["usage"]["samples"], 2);
}
