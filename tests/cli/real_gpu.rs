//! `validations/real-gpu.py`, which checks our claims on a machine with a real GPU.

use serde_json::Value;

use crate::driver::stand_ins;
use crate::harness::*;

fn validate(world: &World, steps: &[&str]) -> Ran {
    let script = repository("validations/real-gpu.py");
    let arguments = [&[script.to_str().unwrap(), BINARY, "out"], steps].concat();
    Started::new(world.program("python3", &arguments).env("PYTHONDONTWRITEBYTECODE", "1")).finish()
}

#[test]
fn with_no_gpu_it_fails_and_records_nothing() {
    let mut world = World::offline();
    world.set("CUDA_VISIBLE_DEVICES", "-1");
    validate(&world, &[]).exits(1).says("no usable NVIDIA GPU");
    assert!(!world.path("out").exists());
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn a_stand_in_driver_is_recorded_as_simulated_and_its_faults_refute_a_claim() {
    let mut world = World::offline();
    world.set("LD_LIBRARY_PATH", stand_ins().display());
    assert!(
        validate(&world, &["record", "stages", "calibrate", "deep"])
            .exits(0)
            .stdout
            .contains("SIMULATED")
    );
    assert!(world.read("out/summary.md").contains("| holds | every multiprocessor is tested |"));
    let recording: Value = serde_json::from_str(&world.read("out/recording.json")).unwrap();
    assert_eq!(recording["simulated"], true);

    world.set("STAND_IN_FAULT", "wrong-answer");
    validate(&world, &["stages"]).exits(1);
    assert!(world.read("out/summary.md").contains("| REFUTED | doctor 1 passes |"));
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn the_monitor_step_reads_the_headers_that_nvidia_smi_really_prints() {
    let mut world = World::offline();
    world.set("LD_LIBRARY_PATH", stand_ins().display());
    world.set("PATH", format!("{}:/usr/bin:/bin", repository("tests/stand_in/bin").display()));
    validate(&world, &["monitor"]).exits(0);
    assert!(world.read("out/summary.md").contains("| holds | monitor's median sm_clock_mhz |"));
    let real = repository("tests/fixtures/recorded/h200-580.178.04/monitor.csv");
    let real = std::fs::read_to_string(real).unwrap();
    assert_eq!(world.read("out/monitor.csv").lines().next(), real.lines().next());
}
