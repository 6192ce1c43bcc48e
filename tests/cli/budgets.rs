//! Caps, `gc`, `cost`, and the ledger under strain.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// The shell does not pass SIGTERM on to the inner one, which takes a moment over its checkpoint.
const CHECKPOINTS_ON_SIGTERM: &str = "sh -c 'trap \"sleep 0.3; echo saved >model; exit\" TERM; echo started; while :; do sleep 0.1; done'; echo unreachable";

fn billed_seconds(pod: &Value) -> f64 {
    (pod["ended_at"].as_f64().unwrap() - pod["created_at"].as_f64().unwrap()) / 1000.0
}

#[test]
fn before_a_cap_the_job_gets_sigterm_and_its_checkpoint_comes_back() {
    // $0.02 lasts 66 s at the listed price, and 22 s at the billed one.
    each(
        [(["--max-time", "22s"], "max-time"), (["--max-cost", "0.02"], "max-cost")],
        |(cap, cause)| {
            let world = World::new(json!({ "price_factor": 3.0, "clock_skew_s": 4000 }));
            let report = world
                .job(CHECKPOINTS_ON_SIGTERM, &[&cap[..], &["--output", "model"]].concat())
                .exits(5)
                .json();
            assert_eq!(
                (&report["state"], &report["cause"], world.read("out/model").as_str()),
                (&json!("capped"), &json!(cause), "saved\n")
            );
            assert!(
                (3.27..3.28).contains(&report["pods"][0]["usd_per_hour"].as_f64().unwrap()),
                "the disk is billed too"
            );
            let pod = &world.pods()[0];
            let named: f64 =
                pod["name"].as_str().unwrap().rsplit('-').next().unwrap().parse().unwrap();
            assert!(
                named * 1000.0 - pod["created_at"].as_f64().unwrap() < 25_000.0
                    && billed_seconds(pod) < 32.0,
                "{}",
                pod["name"]
            );
        },
    );
}

#[test]
fn a_pod_billed_above_the_price_limit_is_ended_at_once() {
    let world = World::new(json!({ "price_factor": 2.0 }));
    let report = world.job("true", &["--max-price", "1.09"]).exits(3).says("bills pod").json();
    assert_eq!(
        (&report["cause"], stages(&report).matches("skipped").count()),
        (&json!("over-max-price"), 4)
    );
    world.assert_no_pod_is_left();
}

#[test]
fn ctrl_c_during_the_job_saves_its_outputs_and_then_ends_the_pod() {
    let world = World::new(json!({}));
    let report = world
        .start_job(CHECKPOINTS_ON_SIGTERM, &["--output", "model"])
        .wait_for("started\n")
        .signal(Signal::INT)
        .finish()
        .exits(130)
        .json();
    assert_eq!(
        (&report["state"], world.read("out/model").as_str()),
        (&json!("stopped"), "saved\n")
    );
    let mut deaf = world.start_job("trap '' TERM; echo started; sleep 600", &[]);
    deaf.wait_for("started\n")
        .signal(Signal::INT)
        .wait_for("a second Ctrl-C")
        .signal(Signal::INT)
        .finish()
        .exits(130);
    world.assert_no_pod_is_left();
}

#[test]
fn gc_from_another_machine_ends_only_our_overdue_pods_and_spares_an_extended_one() {
    let world = World::new(json!({ "page_size": 2, "hosts": [{}, { "is_stuck": true }] }));
    world.job("sleep 600", &["--detach", "--max-time", "20s"]).exits(0);
    let deadline_of = |pod: &Value| {
        pod["name"].as_str().unwrap().rsplit('-').next().unwrap().parse::<i64>().unwrap()
    };
    let first_deadline = deadline_of(&world.pods()[0]);
    world.run(&["extend", "last", "--max-time", "10s"]).exits(2).says("already 20s");
    world.run(&["extend", "last", "--max-time", "1h"]).exits(0);
    let create = |name: &str, boot_deadline: &str| {
        let order = json!({ "name": name, "image": "x", "gpu": { "id": "NVIDIA L4" }, "env": { "GPUDEPLOY_BOOT_DEADLINE": boot_deadline } });
        world.post("/v2/pods", &order).json::<Value>().unwrap()["id"].take()
    };
    let overdue = [
        create("gpudeploy-00000000aa-1-1700000000", "9000000000"),
        create("gpudeploy-00000000bb-1-9000000000", "1"),
        create("gpudeploy-00000000cc-1-9000000000", "9000000000"),
    ];
    world.post(
        &format!("/v2/pods/{}/action", overdue[2].as_str().unwrap()),
        &json!({ "action": "stop" }),
    );
    create("gpudeploy-00000000dd-1-9000000000", "9000000000");
    create("gpudeploy-notebook-1-1700000000", "1");
    let other = world.elsewhere();
    for command in ["ps", "plan", "gpus"] {
        other.run(&[command]).exits(0).says("is overdue");
    }
    assert_eq!(
        other.run(&["gc", "--dry-run", "--json"]).exits(0).json()["terminated"],
        json!(overdue)
    );
    assert!(world.pods().iter().all(|pod| pod["is_deleted"] == false));

    eventually("the first deadline", || {
        (world.control(json!("state"))["now"].as_i64().unwrap() / 1000 > first_deadline + 5)
            .then_some(())
    });
    assert_eq!(other.run(&["gc", "--json"]).exits(0).json()["terminated"], json!(overdue));
    assert_eq!(
        world.pods().iter().map(|pod| pod["is_deleted"] == true).collect::<Vec<_>>(),
        [false, true, true, true, false, false]
    );
    assert_eq!(world.run(&["ps", "--json"]).json()["runs"][0]["state"], "running");
    let quiet = other.run(&["gc"]).exits(0);
    assert_eq!(quiet.stdout + &quiet.stderr, "");
}

#[test]
fn a_damaged_ledger_rents_nothing_and_down_all_still_works() {
    let world = World::new(json!({}));
    world.job("sleep 600", &["--detach"]).exits(0);
    world.kill_guardian();
    std::fs::write(world.home().join("ledger.sqlite"), "not a database".repeat(500)).unwrap();
    std::fs::create_dir(world.home().join("catalog")).unwrap();
    assert_eq!(world.job("true", &[]).exits(2).json()["cause"], "ledger-unusable");
    std::fs::write(world.home().join("catalog/gpus.toml"), "broken too").unwrap();
    assert_eq!(
        world.run(&["down", "--all", "--json"]).exits(0).json()["terminated"],
        json!([world.pods()[0]["id"]])
    );
    assert_eq!(world.pods().len(), 1);
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs bubblewrap, for a disk that can be filled"]
fn a_full_disk_rents_nothing_and_down_all_still_works() {
    let world = World::new(json!({}));
    world.job("sleep 600", &["--detach"]).exits(0);
    world.kill_guardian();
    let script = format!(
        "cp -r '{}'/* /mnt; cat /dev/zero >/mnt/filler; export GPUDEPLOY_HOME=/mnt; {BINARY} --gpu-type L4; echo run=$?; {BINARY} down --all; echo down=$?",
        world.home().display()
    );
    let mut sandbox = std::process::Command::new("bwrap");
    sandbox
        .args(["--dev-bind", "/", "/", "--size", "1048576", "--tmpfs", "/mnt", "sh", "-c", &script])
        .env_clear()
        .envs(world.env.clone());
    let ran = Started::new(&mut sandbox).finish().says("free some disk space");
    assert!(ran.stdout.contains("run=2") && ran.stdout.contains("down=0"), "{ran:?}");
    assert_eq!(world.pods().len(), 1);
    world.assert_no_pod_is_left();
}

#[test]
fn a_ledger_of_format_one_opens_whole_and_a_newer_one_is_left_alone() {
    let world = World::offline();
    let ledger = rusqlite::Connection::open(world.home().join("ledger.sqlite")).unwrap();
    ledger.execute_batch(&std::fs::read_to_string(fixture("ledger-1.sql")).unwrap()).unwrap();
    let run = &world.run(&["ps", "--all", "--json"]).exits(0).json()["runs"][0];
    assert_eq!(
        (&run["name"], &run["state"], &run["exit_code"], &run["pods"][0]["terminated"]),
        (&json!("mandelbrot"), &json!("succeeded"), &json!(0), &json!(true))
    );
    assert_eq!(stages(run), "host=simulated smoke=simulated program=simulated trial=passed");
    ledger.pragma_update(None, "user_version", 99).unwrap();
    world.run(&["ps"]).exits(2).says("a newer gpudeploy");
}

#[test]
fn several_runs_share_a_ledger_and_cost_adds_them_up_beside_the_bill() {
    let world = World::new(json!({}));
    let mut runs: Vec<_> =
        ["=1+1", "b", "c", "d"].map(|name| world.start_job("sleep 1", &["--name", name])).into();
    let total: f64 =
        runs.iter_mut().map(|run| run.finish().exits(0).json()["cost_usd"].as_f64().unwrap()).sum();
    world.assert_no_pod_is_left();
    let cost = world.run(&["cost", "--json"]).exits(0).json();
    let (sum, gpu) = (&cost["simulated_total"], &cost["gpus"][0]);
    assert!(
        (sum["cost_usd"].as_f64().unwrap() - total).abs() < 1e-5
            && sum["billed_usd"].as_f64() > Some(0.0),
        "{cost}"
    );
    assert!(
        gpu["key"] == "L40S"
            && (1.0..99.0).contains(&gpu["lost_pct"].as_f64().unwrap())
            && cost["runs"].as_array().unwrap().len() == 4
    );
    let csv = world.run(&["cost", "--csv"]).exits(0).stdout;
    assert!(
        csv.starts_with("run,name,simulated,")
            && csv.contains(",'=1+1,true,")
            && csv.lines().count() == 5,
        "{csv}"
    );
}

#[test]
fn gc_spares_a_working_pod_that_shows_no_container_even_with_a_key_that_reads_no_log() {
    let world = World::new(json!({ "hosts": [{ "hides_runtime": true }] }));
    world.job("sleep 600", &["--detach", "--boot-timeout", "15s"]).exits(0);
    let pod = world.pods().remove(0);
    let boot_deadline: i64 =
        pod["order"]["env"]["GPUDEPLOY_BOOT_DEADLINE"].as_str().unwrap().parse().unwrap();
    eventually("the boot deadline", || {
        (world.control(json!("state"))["now"].as_i64().unwrap() / 1000 > boot_deadline + 1)
            .then_some(())
    });
    let no_logs = json!([{ "on": format!("GET /v2/pods/{}/logs", pod["id"].as_str().unwrap()), "effect": { "status": 403 }, "times": 99 }]);
    for faults in [json!([]), no_logs] {
        world.control(json!({ "set": { "faults": faults } }));
        assert_eq!(
            world.elsewhere().run(&["gc", "--json"]).exits(0).json()["terminated"],
            json!([])
        );
    }
    assert!(
        world.journal().iter().any(|call| call["status"] == 403),
        "gc should have suspected the pod"
    );
}
