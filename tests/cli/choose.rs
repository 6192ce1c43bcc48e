//! `choose`, and what `plan` makes of its result.

use serde_json::{Value, json};

use crate::harness::*;

/// The L40S costs twice as much as the L4.
fn world() -> World {
    World::new(json!({ "prices": { "NVIDIA L4": 0.5, "NVIDIA L40S": 1.0, "NVIDIA A40": 0.6 } }))
}

fn choose(world: &World, gpus: &str, more: &[&str]) -> Ran {
    world.run(&[&["choose", "--json", "--gpu-type", gpus, "--upload", "job.py"], more].concat())
}

/// `L40S=measured L4=beaten`
fn ranking(report: &Value) -> String {
    let word = |one: &Value| {
        format!("{}={}", one["gpu"].as_str().unwrap(), one["status"].as_str().unwrap())
    };
    report["ranking"].as_array().unwrap().iter().map(word).collect::<Vec<_>>().join(" ")
}

/// The L40S takes steps four times as fast, but it is the slower to start.
const STEPS: &str = r#"import os, sys, time
gpu = os.environ["GPUDEPLOY_SIMULATED_GPU"]
if "A40" in gpu:
    sys.exit("CUDA error: no kernel image is available for execution on the device")
time.sleep(3 if "L40S" in gpu else 0)
start = time.monotonic()
for step in range(1, 100001):
    time.sleep(max(0, start + step * (0.05 if "L40S" in gpu else 0.2) - time.monotonic()))
    print(f"step {step}/{sys.argv[1]}", flush=True)
    if step == int(sys.argv[1]):
        break
"#;

#[test]
fn twice_the_price_and_four_times_the_speed_wins_under_the_cap_and_orders_the_plan() {
    let world = world();
    world.write("job.py", STEPS);
    let job = ["--command", "python3 job.py 300"];
    let ran = choose(&world, "L4,L40S,A40", &[&job[..], &["--max-cost", "0.30"]].concat());
    let report = ran.exits(0).says("L4: stopping, since a run costs less on L40S").json();
    assert_eq!(ranking(&report), "L40S=measured L4=measured A40=failed");
    let cost = |place: usize| report["ranking"][place]["cost_per_run_usd"].as_f64().unwrap();
    assert!((1.5..2.7).contains(&(cost(1) / cost(0))), "{report}");
    assert_eq!(report["simulated"], true);
    let billed =
        world.run(&["cost", "--json"]).json()["simulated_total"]["cost_usd"].as_f64().unwrap();
    assert!(billed < 0.30 && (report["cost_usd"].as_f64().unwrap() - billed).abs() < 2e-5);
    world.assert_no_pod_is_left();

    let order = || {
        let args = ["plan", "--json", "--gpu-type", "L4,L40S,A40", "--upload", "job.py"];
        let plan = world.run(&[&args[..], &job].concat()).exits(0).json();
        plan["candidates"]
            .as_array()
            .unwrap()
            .iter()
            .map(|one| one["gpu"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(order(), ["L4", "A40", "L40S"], "a simulated result is no evidence");
    world.pretend_all_was_real();
    assert_eq!(order(), ["L40S", "L4", "A40"]);
    world.write("job.py", "print('another program')");
    assert_eq!(order(), ["L4", "A40", "L40S"]);
}

#[test]
fn a_job_with_no_steps_is_stopped_once_it_has_cost_more_than_a_finished_one() {
    let world = world();
    world.write("job.py", "");
    let trial = "case $GPUDEPLOY_SIMULATED_GPU in *L40S) ;; *) sleep 600;; esac";
    let report =
        choose(&world, "L4,L40S", &["--trial", trial, "--command", "false"]).exits(0).json();
    assert_eq!(
        (&ranking(&report)[..], &report["measured"]),
        ("L40S=measured L4=beaten", &json!("trial"))
    );
    world.assert_no_pod_is_left();
}

#[test]
fn the_caps_of_all_pods_add_up_to_the_one_that_was_given() {
    let world = world();
    world.write("job.py", "");
    let ran = choose(&world, "L4,L40S", &["--command", "sleep 600", "--max-cost", "0.006"]);
    let report = ran.exits(5).says("no GPU could be measured").json();
    assert!((0.002..=0.006).contains(&report["cost_usd"].as_f64().unwrap()), "{report}");
    assert_eq!(world.pods().len(), 2);
    world.assert_no_pod_is_left();
}

#[test]
fn with_no_gpu_named_it_picks_a_few_and_says_why() {
    let ran =
        World::offline().run(&["choose", "--rehearse", "--json", "--command", "true"]).exits(0);
    let ran = ran.says("the lowest price").says("much faster GPUs").says("at most 10m each");
    assert!((2..=4).contains(&ran.json()["ranking"].as_array().unwrap().len()));
}

#[test]
fn a_folder_named_choose_still_runs_its_job() {
    let world = world();
    world.write("choose/gpudeploy.toml", "command = 'echo from the folder'\n[gpu]\ntype = 'L4'");
    assert!(world.run(&["choose"]).exits(0).stdout.contains("from the folder"));
    assert_eq!(world.pods().len(), 1);
}

#[test]
fn a_crash_that_a_pipe_hides_does_not_make_a_gpu_the_cheapest() {
    let world = world();
    world.write("job.py", "import os, time\nif 'L40S' not in os.environ['GPUDEPLOY_SIMULATED_GPU']: raise MemoryError\ntime.sleep(1)");
    let report = choose(&world, "L4,L40S", &["--command", "python3 job.py | cat"]).exits(0).json();
    assert_eq!(ranking(&report), "L40S=measured L4=failed");
}
