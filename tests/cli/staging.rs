//! With a store, data waits there and not on a GPU.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::harness::*;
use crate::http::{relay, reply};
use crate::line::Shape;
use crate::stores::{endpoint, rclone, with_bucket};

#[test]
#[ignore = "needs an S3 server"]
fn large_files_pass_through_the_store_once_and_the_pod_is_gone_before_they_come_home() {
    let mut world = with_bucket();
    let line =
        world.slow_down(Shape { round_trip: Default::default(), up_mbit: 1e4, ..Shape::down(1e4) });
    let (api, calls) =
        (world.get("GPUDEPLOY_RUNPOD_URL").to_owned(), Arc::new(Mutex::new(Vec::new())));
    let seen = calls.clone();
    let has_live_pod = move || {
        let state: serde_json::Value = client()
            .post(format!("{api}/control"))
            .bearer_auth(KEY)
            .json("state")
            .send()
            .unwrap()
            .json()
            .unwrap();
        state["pods"].as_array().unwrap().iter().any(|pod| pod["is_deleted"] != true)
    };
    let watched = relay(&endpoint(), move |head, pass_on| {
        seen.lock().unwrap().push((head.lines().next().unwrap().to_owned(), has_live_pod()));
        pass_on()
    });
    world.set("AWS_ENDPOINT_URL", watched);
    let take = |method: &str, folder: &str| -> Vec<bool> {
        let calls = calls.lock().unwrap();
        calls
            .iter()
            .filter(|(line, _)| line.starts_with(method) && line.contains(folder))
            .map(|(_, is_billing)| *is_billing)
            .collect()
    };
    world.write("d/big", noise(9 << 20));
    world.write("d/note", "one");
    let flags = ["--store", "s3://results/staged", "--upload", "d", "--output", "model"];
    let job = "cat d/big d/note >model; touch stray";
    world.job(job, &flags).exits(0).says("from the store").says("no --output names it: stray");
    assert!(
        std::fs::read(world.path("out/model")).unwrap() == [noise(9 << 20), "one".into()].concat()
    );
    // A large file, a pack and the manifest.
    assert_eq!(take("PUT", "/uploads/"), [false; 3]);
    let reads = take("GET", "/outputs/model");
    assert!(!reads.is_empty() && !reads.contains(&true), "{:?}", calls.lock().unwrap());
    assert!(line.downloaded() < 1 << 20);

    calls.lock().unwrap().clear();
    world.write("d/note", "two");
    world.job(job, &flags).exits(0).says("3 B of uploads put in the store");
    assert_eq!(take("PUT", "/uploads/").len(), 2);
    assert!(std::fs::read(world.path("out/model")).unwrap().ends_with(b"two"));

    calls.lock().unwrap().clear();
    world.write("d/note", "three");
    world.job(job, &[&flags[..], &["--direct"]].concat()).exits(0);
    assert!(take("PUT", "/uploads/").is_empty() && line.downloaded() > 9 << 20);
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs an S3 server"]
fn a_store_that_loses_uploads_or_refuses_results_costs_no_result() {
    let mut world = with_bucket();
    let broken = relay(&endpoint(), |head, pass_on| {
        let is_refused =
            head.starts_with("GET") && head.contains("/uploads/") || head.contains("/outputs/");
        if is_refused { reply("403 Forbidden", b"") } else { pass_on() }
    });
    world.set("AWS_ENDPOINT_URL", broken).write("big", noise(9 << 20));
    let flags = ["--store", "s3://results/broken", "--upload", "big", "--output", "size"];
    world
        .job("wc -c <big >size", &flags)
        .exits(0)
        .says("so they are sent from here")
        .says("not all in the store");
    assert_eq!(world.read("out/size"), "9437184\n");
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs an S3 server"]
fn a_store_that_fails_during_the_uploads_is_reported_at_once_and_tried_again() {
    let mut world = with_bucket();
    let is_broken = Arc::new(AtomicBool::new(true));
    let fails = is_broken.clone();
    let failing = relay(&endpoint(), move |head, pass_on| {
        if head.starts_with("PUT") && head.contains("/uploads/") && fails.load(Ordering::Relaxed) {
            return reply("500 Internal Server Error", b"the disk is on fire");
        }
        pass_on()
    });
    world.set("AWS_ENDPOINT_URL", failing).write("big", noise(9 << 20));
    let mut run = world.start_job("true", &["--store", "s3://results/failing", "--upload", "big"]);
    run.wait_for("the disk is on fire");
    assert!(world.creates().is_empty());
    is_broken.store(false, Ordering::Relaxed);
    run.finish().exits(0).says("from the store");
}

#[test]
#[ignore = "needs an S3 server"]
fn another_machine_collects_a_run_with_no_ledger_and_no_runpod_key() {
    let world = with_bucket();
    let store = "s3://results/elsewhere";
    let job = format!("{}; echo trained >model; exit 3", world.gate());
    let id = world
        .job(&job, &["--detach", "--store", store, "--output", "model", "--name", "nightly"])
        .exits(0)
        .json()["run"]
        .take();
    let id = id.as_str().unwrap();
    world.kill_guardian();
    let mut other = World::offline();
    other.env.extend(world.env.iter().filter(|(name, _)| name.starts_with("AWS_")).cloned());
    other.run(&["pull", id, "--store", store]).exits(4).says("has no results");
    world.open_gate();
    world.wait_until_nothing_bills();

    for wanted in [id, &id[..4], "nightly", "last"] {
        let pulled = other
            .run(&["pull", wanted, "--store", store, "--into", wanted, "--json"])
            .exits(0)
            .json();
        assert_eq!(
            json!([pulled["run"], pulled["state"], pulled["exit_code"], pulled["simulated"]]),
            json!([id, "failed", 3, true])
        );
        assert_eq!(other.read(&format!("{wanted}/model")), "trained\n");
    }
    assert!(
        other.read("last/gpudeploy-run.json").contains("echo trained")
            && other.path("last/SIMULATED.txt").exists()
    );
    other.run(&["pull", "weekly", "--store", store]).exits(2).says("has no run `weekly`");
    // The first release wrote no record.
    rclone(&world, &["deletefile", &format!(":s3:results/elsewhere/{id}/run.json")]);
    other.run(&["pull", id, "--store", store]).exits(0);
    assert_eq!(other.read(&format!("gpudeploy-runs/{id}/model")), "trained\n");
    assert_eq!(other.run(&["ps", "--all", "--json"]).json()["runs"], json!([]));
}
