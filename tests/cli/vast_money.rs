//! What Vast bills besides the hours, and bids.

use serde_json::{Value, json};

use crate::harness::*;
use crate::vast::{calls, each_of, job, start, world};

/// What the simulated Vast has billed in all.
fn billed(world: &World) -> f64 {
    let request = client().get(format!("{}/api/v0/charges/", world.get("GPUDEPLOY_VAST_URL")));
    let bill: Value = request.bearer_auth(VAST_KEY).send().unwrap().json().unwrap();
    bill["results"]
        .as_array()
        .unwrap()
        .iter()
        .map(|charge| charge["amount"].as_f64().unwrap())
        .sum()
}

/// Counts 500 MB a second as the first pod's traffic, until `is_done`.
fn download_until(world: &World, mut is_done: impl FnMut() -> bool) {
    let pod = world.pods()[0]["id"].clone();
    eventually("the end of the download", || {
        world.control(json!({ "traffic": { "pod": pod, "more": { "bytes_in": 100_000_000 } } }));
        std::thread::sleep(std::time::Duration::from_millis(175));
        is_done().then_some(())
    });
}

#[test]
fn traffic_counts_against_the_cap_and_the_job_can_still_save() {
    let world =
        world(json!({ "offers": [{ "usd_per_gb": 0.04 }], "seconds_billed_after_end": 290 }));
    let told = world.outside("told");
    let command = format!(
        "trap 'touch {told}; echo saved >model; exit' TERM; echo started; sleep 600 & wait"
    );
    let mut run = start(&world, &command, &["--max-cost", "0.5", "--output", "model"]);
    run.wait_for("started\n");
    download_until(&world, || std::fs::exists(&told).unwrap());
    let report = run.finish().exits(5).says("for traffic").json();
    assert_eq!(
        (&report["cause"], world.read("out/model").as_str()),
        (&json!("max-cost"), "saved\n")
    );
    assert!(
        report["pods"][0]["traffic_usd"].as_f64() > Some(0.1) && billed(&world) <= 0.5,
        "{report}"
    );
    world.assert_no_pod_is_left();
}

#[test]
fn with_this_machine_off_the_pod_destroys_itself_before_traffic_passes_the_cap() {
    let world =
        world(json!({ "offers": [{ "usd_per_gb": 0.04 }], "seconds_billed_after_end": 290 }));
    job(&world, "sleep 600", &["--max-cost", "0.4", "--detach"]).exits(0);
    world.kill_guardian();
    download_until(&world, || world.pods()[0]["is_deleted"] == true);
    assert!(
        (0.3..=0.4).contains(&billed(&world)) && world.pods()[0]["ended_by"] == "pod",
        "{}",
        billed(&world)
    );
}

#[test]
fn a_sudden_burst_of_traffic_ends_the_job_and_not_the_pod_with_its_outputs() {
    let world = world(json!({ "offers": [{ "usd_per_gb": 0.04 }] }));
    let command = "echo partial >model; echo started; sleep 600";
    let mut run = start(&world, command, &["--max-cost", "1", "--output", "model"]);
    run.wait_for("started\n");
    let burst = json!({ "bytes_in": 10_000_000_000_u64 });
    world.control(json!({ "traffic": { "pod": world.pods()[0]["id"], "more": burst } }));
    run.finish().exits(5).says("the rest was reserved");
    assert!(world.read("out/model") == "partial\n" && billed(&world) <= 1.0);
    world.assert_no_pod_is_left();
}

#[test]
fn a_cap_that_the_minutes_after_the_end_would_use_up_rents_nothing() {
    let world = world(json!({ "offers": [{ "usd": 1.2 }] }));
    job(&world, "true", &["--max-cost", "0.09"])
        .exits(3)
        .says("billed after the pod's end")
        .says("raise --max-cost");
    assert!(world.pods().is_empty());
}

#[test]
fn offers_are_ranked_by_the_whole_job_and_not_by_the_hour() {
    let world = world(
        json!({ "offers": [{ "usd": 0.50, "usd_per_gb": 0.04 }, { "usd": 0.68, "usd_per_gb": 0.001 }] }),
    );
    let first = |more: &[&str]| {
        let plan = world
            .run(&[&["plan", "--json", "--on", "vast", "--command", "true"], more].concat())
            .exits(0)
            .json();
        plan["candidates"][0]["usd_per_hour"].as_f64().unwrap()
    };
    std::fs::File::create(world.path("data")).unwrap().set_len(5_000_000_000).unwrap();
    assert_eq!(first(&[]), 0.50);
    assert_eq!(first(&["--upload", "data"]), 0.68);
    assert_eq!(first(&["--upload", "data", "--max-time", "10h"]), 0.50);
    assert_eq!(first(&["--upload", "data", "--pick", "price"]), 0.50);
}

#[test]
fn an_outbid_pod_is_destroyed_before_the_job_resumes_on_the_next_offer() {
    each([false, true], |wins_back| {
        let offers = json!([{ "usd": 1.0, "min_bid": 0.2, "machine": 1 }, { "usd": 1.1, "min_bid": 0.3, "machine": 2 }]);
        let world = world(json!({ "offers": offers }));
        let starts = world.outside("starts");
        let command = format!(
            "echo $CONTAINER_ID >>{starts}; if [ -e ck ]; then cp ck model; else echo step-7 >ck; sleep 600; fi"
        );
        let flags = [
            "--spot",
            "--checkpoint",
            "ck",
            "--checkpoint-every",
            "1s",
            "--output",
            "model",
            "--attempts",
            "1",
        ];
        let mut run = start(&world, &command, &flags);
        let is_index = |file: &std::path::PathBuf| {
            file.ends_with("checkpoint.json")
                && std::fs::read_to_string(file).is_ok_and(|index| index.contains("\"ck\""))
        };
        eventually("a saved checkpoint", || {
            files_under(&world.home().join("runs")).into_iter().find(is_index)
        });
        let first = world.pods()[0]["id"].clone();
        world.control(json!({ "outbid": first }));
        if wins_back {
            world.control(json!({ "win-back": first }));
        }
        let ran = run.finish().exits(0).says("It was outbid 1 time");
        let report = ran.json();
        assert_eq!(world.read("out/model"), "step-7\n");
        assert_eq!(std::fs::read_to_string(starts).unwrap(), "5000001\n5000002\n");
        assert_eq!(
            (each_of(&report["pods"], "fault"), each_of(&report["pods"], "spot")),
            (json!(["outbid", null]), json!([true, true]))
        );
        let pods = world.pods();
        assert!(
            pods[0]["ended_at"].as_i64() < pods[1]["created_at"].as_i64()
                && pods[1]["order"]["price"] == 0.33
        );
        assert!(
            report["spot"]["saved_usd"].is_f64()
                && report["spot"]["lost_seconds"].as_f64() > Some(0.0),
            "{report}"
        );
        // Losing a bid does not make a machine bad.
        world.run(&["plan", "--on", "vast"]).exits(0);
        assert!(
            calls(&world, "POST /api/v0/bundles/").pop().unwrap()["request"]["machine_id"]
                .is_null()
        );
        world.assert_no_pod_is_left();
    });
}
