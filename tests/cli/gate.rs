//! What the host and smoke stages let through, what they measure, and which GPUs they touch. `driver.rs` has what they
//! refuse.

use std::process::Command;

use serde_json::{Value, json};

use crate::driver::host;
use crate::harness::*;

/// The warnings about GPUs. The others are about the machine that runs the tests.
pub fn gpu_warnings(ran: &Ran) -> Vec<String> {
    let stages = ran.json()["stages"].as_array().unwrap().clone();
    let warnings = stages.iter().flat_map(|stage| stage["warnings"].as_array().unwrap());
    let is_about_machine = |text: &&str| {
        ["a job gets only", "the disk", "/dev/shm"].iter().any(|start| text.starts_with(start))
    };
    warnings
        .filter_map(Value::as_str)
        .filter(|text| !is_about_machine(text))
        .map(String::from)
        .collect()
}

fn smoke(ran: &Ran) -> Value {
    ran.json()["stages"][1].clone()
}

/// This machine, with stand-in GPUs that log their contexts and allocations.
fn workstation(settings: Value) -> World {
    let mut world = World::offline();
    for (name, value) in host(settings)["env"].as_object().unwrap() {
        world.set(name, value.as_str().unwrap());
    }
    let log = world.path("driver.log");
    world.set("STAND_IN_LOG", log.display());
    world
}

fn run_here(world: &World, flags: &[&str]) -> Ran {
    world.run(&[&["--on", "local", "--json", "--command", "true"], flags].concat())
}

/// The MiB that were allocated on each GPU that got a context.
fn allocated(world: &World) -> Vec<(u32, u32)> {
    let mut totals = std::collections::BTreeMap::new();
    for line in world.read("driver.log").lines() {
        let numbers: Vec<u32> = line.split(' ').filter_map(|word| word.parse().ok()).collect();
        *totals.entry(numbers[0]).or_default() += numbers[1];
    }
    totals.into_iter().collect()
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn a_healthy_pod_passes_at_once_whatever_is_unusual_about_it() {
    let cases = [
        ("at its normal power cap", json!({ "THROTTLE": 4, "MHZ": 1100, "DRAW": 345 }), ""),
        ("a brief slowdown", json!({ "BRIEF_THROTTLE": 0x8 }), ""),
        ("a slow copy engine", json!({ "GBS": 200, "READ_GBS": 700 }), ""),
        ("no NVML", json!({ "NO_NVML": 1 }), ""),
        ("only small allocations", json!({ "LARGEST_MIB": 300 }), ""),
        (
            "a narrow link that is fast enough",
            json!({ "PCIE_WIDTH": 1, "PCIE_GBS": 3.5 }),
            "only a PCIe x1 link",
        ),
        ("a warm clock", json!({ "MHZ": 1600 }), "runs at 1600 MHz of its 2520"),
        ("no pinned memory", json!({ "FAULT": "cannot-pin" }), "not tested for PCIe copies"),
        (
            "a driver that refuses our PTX",
            json!({ "FAULT": "refuses-tensor-module" }),
            "not tested for tensor cores",
        ),
        ("idle multiprocessors", json!({ "SMS_REACHED": 71 }), "only 71 of the 142"),
        ("a noisy link", json!({ "REPLAYS": 81 }), "resend 81 PCIe packets"),
    ];
    each(cases, |(case, settings, warning)| {
        let world = World::new(json!({ "hosts": [host(settings)] }));
        let warnings = gpu_warnings(&world.job("true", &[]).exits(0));
        assert!(
            warnings.len() == usize::from(!warning.is_empty())
                && warnings.concat().contains(warning),
            "{case}: {warnings:?}"
        );
        assert_eq!(world.pods().len(), 1, "{case}");
    });
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn a_pod_that_is_slow_only_once_keeps_the_job() {
    let scratch = tempfile::tempdir().unwrap();
    let settings = json!({ "GBS": 100, "SLOW_ONCE": scratch.path().join("was-slow") });
    let world = World::new(json!({ "hosts": [host(settings)] }));
    let ran = world.job("true", &[]).exits(0).says("but not when measured again");
    assert_eq!(smoke(&ran)["measurements"]["gpus"][0]["memory_gb_s"], 650.0);
    assert_eq!(world.pods().len(), 1);
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn a_pod_with_far_less_than_was_sold_is_replaced() {
    let mut short = host(json!({}));
    short["env"]["RUNPOD_CPU_COUNT"] = json!("9999");
    let world = World::new(json!({ "hosts": [short] }));
    let ran = world.job("true", &["--attempts", "1"]).exits(4).says("of the 9999 that were sold");
    assert_eq!(ran.json()["cause"], "weak-host");
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn the_figures_are_in_the_json_and_a_reused_pod_is_not_timed_again() {
    let world = World::new(json!({ "hosts": [host(json!({ "GPUS": 3 }))] }));
    let flags = ["--gpu-count", "3", "--health", "deep", "--keep-on-failure", "5m"];
    let measured = smoke(&world.job("false", &flags).exits(1))["measurements"].clone();
    let gpu = &measured["gpus"][2];
    assert_eq!(
        json!([
            measured["level"],
            measured["simulated"],
            gpu["clock_mhz"],
            gpu["power_w"],
            gpu["pcie_to_gpu_gb_s"]
        ]),
        json!(["deep", true, 2520.0, 335.0, 25.0])
    );
    assert_eq!(measured["peers"].as_array().unwrap().len(), 6, "every pair, both ways");
    for figure in ["cpus", "ram_mib", "shm_mib", "disk_mb_s"] {
        assert!(measured[figure].as_f64() > Some(0.0), "{figure}: {measured}");
    }
    let again = world.job("true", &["--gpu-count", "3", "--reuse", "last"]).exits(0);
    let again = smoke(&again.says("an earlier run measured this pod's speed"));
    assert!(again["measurements"]["gpus"][0]["clock_mhz"].is_null());
}

#[test]
fn a_simulated_gpu_is_not_timed_even_at_the_deep_level() {
    let world = World::new(json!({}));
    let ran = world.job("true", &["--health", "Deep"]).exits(0);
    let measured = &smoke(&ran)["measurements"];
    assert!(measured["simulated"] == true && measured["level"] == "deep", "{measured}");
    assert!(
        measured["disk_mb_s"].is_null() && measured["gpus"][0]["clock_mhz"].is_null(),
        "{measured}"
    );
    world.job("true", &["--health", "thorough"]).exits(2).says("not quick or deep");
    world.job("true", &["--health", "deep", "--max-time", "4m"]).exits(2).says("about 3m");
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn broken_peer_copies_stop_only_a_job_that_would_use_them() {
    each(["peer-loses-data", "peer-hangs"], |fault| {
        let world = workstation(json!({ "GPUS": 2, "FAULT": fault }));
        run_here(&world, &[]).exits(0).says("the job asks for one GPU");
        run_here(&world, &["--gpu-count", "2"]).exits(4).says("NCCL_P2P_DISABLE=1");
        let ran = run_here(&world, &["--gpu-count", "2", "--env", "NCCL_P2P_DISABLE=1"]).exits(0);
        assert_eq!(smoke(&ran)["measurements"]["peers"][0]["path"], "through-host");
    });
    let world = workstation(json!({ "GPUS": 2, "FAULT": "no-peer-access" }));
    let ran = world.run(&["doctor"]).exits(0).says("cuCtxEnablePeerAccess failed");
    assert!(ran.stdout.contains("through the host"), "{ran:?}");

    // The host that was refused is good enough once the job follows the advice.
    let broken = host(json!({ "GPUS": 2, "FAULT": "peer-loses-data" }));
    let world = World::new(json!({ "hosts": [broken, broken] }));
    let flags = ["--gpu-count", "2", "--attempts", "1", "--env", "NCCL_P2P_DISABLE=1"];
    world.job("true", &flags[..4]).exits(4).says("NCCL_P2P_DISABLE=1");
    world.job("true", &flags).exits(0);
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn only_the_jobs_own_gpus_are_touched_and_a_shared_one_lightly() {
    let world = workstation(json!({ "GPUS": 4, "FAULT": "no-room-for-a-context" }));
    run_here(&world, &["--env", "CUDA_VISIBLE_DEVICES=2"]).exits(0);
    assert!(matches!(allocated(&world)[..], [(2, 36_000..)]), "{:?}", allocated(&world));
    run_here(&world, &[]).exits(0).says("GPU 3 is full or reserved");
    run_here(&world, &["--env", "CUDA_VISIBLE_DEVICES=3"]).exits(4).says("is full or reserved");

    let world = workstation(json!({ "FREE_MIB": 20_000 }));
    run_here(&world, &["--env", "CUDA_VISIBLE_DEVICES="]).exits(0).says("hides every GPU");
    assert!(!world.path("driver.log").exists());
    let ran = run_here(&world, &[]).exits(0).says("and not its speed");
    assert!(matches!(allocated(&world)[..], [(0, 1000..=1026)]), "{:?}", allocated(&world));
    assert!(smoke(&ran)["measurements"]["gpus"][0]["memory_gb_s"].is_null());

    let mut pod = host(json!({ "GPUS": 2 }));
    let world = workstation(json!({}));
    pod["env"]["STAND_IN_LOG"] = json!(world.path("driver.log"));
    let cloud = World::new(json!({ "hosts": [pod, pod] }));
    let ran = cloud.job("true", &["--gpu-count", "2", "--env", "CUDA_VISIBLE_DEVICES=1"]).exits(0);
    assert!(matches!(allocated(&world)[..], [(1, _)]));
    assert_eq!(smoke(&ran)["measurements"]["gpus"][0]["index"], 1);
    cloud.job("true", &["--gpu-count", "2", "--env", "CUDA_VISIBLE_DEVICES=-1"]).exits(0);
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn unified_memory_is_not_filled_and_an_old_gpu_skips_the_tensor_test_openly() {
    let gb10 = json!({ "NAME": "NVIDIA GB10", "UNIFIED": 1, "ARCH": 121, "MIB": 122_000, "FREE_MIB": 90_000,
                       "USED_MIB": 30_000, "GBS": 220, "PCIE_WIDTH": 1 });
    let world = workstation(gb10);
    assert_eq!(gpu_warnings(&world.run(&["doctor", "--json"]).exits(0)), [""; 0]);
    assert!(matches!(allocated(&world)[..], [(0, ..=1026)]));

    let world = workstation(json!({ "NAME": "Tesla V100-SXM2-16GB", "ARCH": 70, "MIB": 16144 }));
    let ran = world.run(&["doctor", "--json"]).exits(0);
    assert!(smoke(&ran)["detail"].as_str().unwrap().contains("tensor cores skipped"));
    assert_eq!(gpu_warnings(&ran), [""; 0]);
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn on_your_own_machine_speed_only_warns_and_is_compared_with_earlier_real_runs() {
    let world = workstation(
        json!({ "MHZ": 630, "THROTTLE": 0x60, "WATTS": 100, "GBS": 190, "PCIE_GBS": 1 }),
    );
    assert_eq!(gpu_warnings(&run_here(&world, &[]).exits(0)).len(), 6);

    let mut world = workstation(json!({}));
    assert!(world.run(&["doctor"]).exits(0).stdout.contains("2520/2520 MHz"));
    run_here(&world, &[]).exits(0);
    world.set("STAND_IN_GBS", 460);
    let expected = "slower than this model was in 1 earlier run: memory 71%";
    world.run(&["doctor"]).exits(0).says(expected);
    run_here(&world, &[]).exits(0).says(expected);

    let world = World::new(json!({ "hosts": [host(json!({})), host(json!({ "GBS": 460 }))] }));
    for _ in 0..2 {
        assert_eq!(
            gpu_warnings(&world.job("true", &[]).exits(0)),
            [""; 0],
            "a simulated pod is no evidence"
        );
    }
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn the_host_is_not_blamed_for_the_job_nor_the_hardware_for_the_software() {
    let world = World::new(json!({ "hosts": [host(json!({}))] }));
    let flags = [
        "--env",
        "CUDA_DISABLE_PTX_JIT=1",
        "--binary",
        &fixture("cuda12.9-sm80-sm90-ptx90.fatbin"),
        "--force",
    ];
    world.job("test $CUDA_DISABLE_PTX_JIT = 1", &flags).exits(0).says("1 module loaded");
    assert_eq!(world.pods().len(), 1);

    let cases = [
        ("INIT_ERROR", 3, "nvidia-uvm"),
        ("INIT_ERROR", 304, "sandbox"),
        ("INIT_ERROR", 805, "MPS"),
        ("LOAD_ERROR", 500, "-dlink"),
    ];
    each(cases, |(setting, code, advice)| {
        let world = workstation(json!({ setting: code }));
        let ran = world
            .run(&["doctor", "--json", &fixture("cuda12.9-compute80.ptx")])
            .exits(1)
            .says(advice);
        assert_ne!(ran.json()["cause"], "hardware-fault");
    });
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn tune_sees_the_gpus_that_cuda_sees() {
    let mut world = workstation(json!({ "GPUS": 4, "MIG": 1, "MIB": 9984 }));
    let seen = world.set("CUDA_VISIBLE_DEVICES", "2").run(&["tune", "--json"]).exits(0).json();
    assert!(
        seen["gpu_info"]["count"] == 1 && seen["gpu_info"]["devices"][0]["memory_mb"] == 9984,
        "{seen}"
    );
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn the_deep_level_replaces_a_host_on_which_torch_disagrees_with_itself() {
    // The agent's scripts get their first argument after `-c SCRIPT`.
    let python = r#"#!/bin/sh
        case $3 in
          list) printf '\n{"files": [], "frameworks": {"torch": "2.9"}, "has_cuda_libraries": false}\n' ;;
          products) exit "$PRODUCTS" ;;
          all-reduce) exit "$SUM" ;;
        esac"#;
    let cases = [
        (0, 0, 0, "all-reduce in torch was right"),
        (4, 0, 4, "gave different results"),
        (0, 5, 4, "never finished"),
        (1, 6, 0, "could not be tested"),
    ];
    each(cases, |(products, sum, code, words)| {
        let mut world = workstation(json!({ "GPUS": 2 }));
        world.write("bin/python3", python);
        crate::driver::succeeds(Command::new("chmod").arg("+x").arg(world.path("bin/python3")));
        let path = format!("{}:/usr/bin:/bin", world.path("bin").display());
        world.set("PATH", path).set("PRODUCTS", products).set("SUM", sum);
        let job =
            ["--on", "local", "--command", "python3 -V", "--gpu-count", "2", "--force", "--health"];
        world.run(&[&job[..], &["quick"]].concat()).exits(0);
        world.run(&[&job[..], &["deep"]].concat()).exits(code).says(words);
    });
}

#[test]
#[ignore = "needs PyTorch"]
fn the_torch_tests_tell_a_right_result_from_a_wrong_or_hung_one() {
    let script = std::fs::read_to_string(repository("src/agent/torch_tests.py")).unwrap();
    let cases = [
        ("products", "first = a @ b", "first = a @ b", 0),
        ("products", "first = a @ b", "first = a @ b; first[5, 5] += 8", 4),
        ("all-reduce", "dist.all_reduce(values)", "dist.all_reduce(values)", 0),
        ("all-reduce", "dist.all_reduce(values)", "values[9] += rank; dist.all_reduce(values)", 4),
        ("all-reduce", "dist.all_reduce(values)", "signal.alarm(1); time.sleep(60)", 5),
    ];
    for (test, line, changed, code) in cases {
        assert!(script.contains(line));
        let mut python = Command::new(tool("torch/bin/python"));
        python
            .args(["-c", &script.replace(line, changed), test, "cpu"])
            .env("GLOO_SOCKET_IFNAME", "lo");
        Started::new(&mut python).finish().exits(code);
    }
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn a_gpu_is_named_by_the_number_that_chose_it_and_less_memory_lowers_no_limit() {
    let mut world = workstation(json!({ "GPUS": 4, "FAULT": "bad-memory" }));
    let ran = run_here(world.set("CUDA_VISIBLE_DEVICES", "3"), &[]);
    ran.exits(4).says("GPU 3 lost").says("leave it out of CUDA_VISIBLE_DEVICES");
    let slow = run_here(&workstation(json!({ "MIB": 22000, "GBS": 200 })), &["--min-vram", "80"]);
    slow.exits(0).says("is rated for about 864").says("asks for 80 GB");
}
