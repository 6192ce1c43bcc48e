//! Runpod's own stop time, `stopAt`.

use serde_json::{Value, json};

use crate::harness::*;

/// Compares the newest pod's stop time with the deadline in its name.
#[track_caller]
fn assert_stops_soon_after_its_deadline(world: &World) {
    let pod = world.pods().pop().unwrap();
    let deadline: i64 = pod["name"].as_str().unwrap().rsplit('-').next().unwrap().parse().unwrap();
    let gap = pod["stop_at"].as_i64().unwrap() / 1000 - deadline;
    assert!((60..=300).contains(&gap), "{gap}");
}

fn max_time(report: &Value) -> u64 {
    report["max_time_seconds"].as_u64().unwrap()
}

#[test]
fn the_stop_time_follows_the_billed_price_and_each_extend() {
    let world = World::new(json!({ "price_factor": 2.0 }));
    world.job("sleep 600", &["--detach", "--max-cost", "1", "--max-time", "40m"]).exits(0);
    assert_stops_soon_after_its_deadline(&world);
    let raised = world
        .run(&["extend", "last", "--max-time", "+1h", "--max-cost", "+9", "--json"])
        .exits(0)
        .json();
    assert_eq!((max_time(&raised), &raised["max_cost_usd"]), (6000, &json!(10.0)));
    assert_stops_soon_after_its_deadline(&world);
    world.run(&["exec", "last", "--", "true"]).exits(0);
    world.run(&["down", "last"]).exits(0);
}

#[test]
fn a_stop_time_that_cannot_be_moved_refuses_extend() {
    let world = World::new(json!({ "stop_time": "fixed" }));
    let name = |world: &World| world.pods()[0]["name"].take();
    world.job("sleep 600", &["--detach", "--max-time", "20m"]).exits(0);
    let before = name(&world);
    assert_eq!(
        world
            .run(&["extend", "last", "--max-time", "2h", "--json"])
            .exits(4)
            .says("--no-stop-time")
            .json()["cause"],
        "stop-time-fixed"
    );
    assert_eq!(
        (max_time(&world.run(&["ps", "--json"]).json()["runs"][0]), name(&world)),
        (1200, before)
    );
    world.run(&["down", "last"]).exits(0);
}

#[test]
fn reuse_moves_the_stop_time_or_rents_a_new_pod() {
    each([("honoured", 1), ("fixed", 2)], |(behaviour, pods)| {
        let world = World::new(json!({ "stop_time": behaviour }));
        world.job("exit 1", &["--max-time", "20m", "--keep-on-failure", "10m"]).exits(1);
        world.job("true", &["--max-time", "2h", "--reuse"]).exits(0);
        assert_eq!(world.pods().len(), pods);
        assert_stops_soon_after_its_deadline(&world);
        world.assert_no_pod_is_left();
    });
}

#[test]
fn without_a_stop_time_a_run_works_and_can_be_extended() {
    each(
        [("refused", &[][..], 2), ("fixed", &["--no-stop-time"][..], 1)],
        |(behaviour, flags, creates)| {
            let world = World::new(json!({ "stop_time": behaviour }));
            world.job("sleep 600", &[&["--detach", "--max-time", "20m"], flags].concat()).exits(0);
            assert_eq!((world.creates().len(), world.pods().len()), (creates, 1));
            assert!(world.creates().pop().unwrap().get("stopAt").is_none());
            world.run(&["extend", "last", "--max-time", "2h"]).exits(0);
            world.run(&["down", "last"]).exits(0);
        },
    );
}

#[test]
fn a_series_sets_it_once_for_its_overall_cap() {
    let sweep = [
        "sweep",
        "--gpu-type",
        "L40S",
        "--command",
        "echo loss={x}",
        "--param",
        "x=1,2",
        "--parallel",
        "1",
    ];
    let validate = [
        "validate",
        "--from",
        "L4",
        "--to",
        "L40S",
        "--command",
        "echo loss=1",
        "--metric",
        "loss:lower",
    ];
    each([&sweep[..], &validate[..]], |args| {
        let world = World::new(json!({}));
        world.run(&[args, &["--max-time", "3h"]].concat());
        let pods = world.pods();
        let first_create = pods[0]["created_at"].as_i64().unwrap();
        for pod in &pods {
            let after_cap = (pod["stop_at"].as_i64().unwrap() - first_create) / 1000 - 3 * 3600;
            assert!((60..=300).contains(&after_cap), "{after_cap}");
        }
        assert!(
            !world
                .journal()
                .iter()
                .any(|call| call["method"] == "PATCH" && call["request"].get("stopAt").is_some())
        );
    });
}

#[test]
fn after_selftest_saw_a_move_restart_the_pod_no_running_job_is_put_at_risk() {
    let world = World::new(json!({ "stop_time": "restarts-when-moved" }));
    assert!(world.run(&["selftest", "--yes"]).exits(1).stdout.contains("restarted the container"));
    world.job("sleep 600", &["--detach", "--max-time", "20m"]).exits(0);
    world.run(&["extend", "last", "--max-time", "2h"]).exits(4).says("restarts the pod");
    world.run(&["exec", "last", "--", "true"]).exits(0);
    world.run(&["down", "last"]).exits(0);
}
