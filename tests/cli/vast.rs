//! Renting on the simulated Vast: its offers, its bad hosts, and its awkward replies.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

pub fn world(scenario: Value) -> World {
    World::offline().with_vast(scenario)
}

#[track_caller]
pub fn job(world: &World, command: &str, more: &[&str]) -> Ran {
    start(world, command, more).finish()
}

pub fn start(world: &World, command: &str, more: &[&str]) -> Started {
    world.start_job(command, &[&["--on", "vast"], more].concat())
}

/// The calls to Vast whose `METHOD /path` starts so.
pub fn calls(world: &World, start: &str) -> Vec<Value> {
    let journal: Vec<Value> =
        serde_json::from_value(world.control_vast(json!("state"))["journal"].take()).unwrap();
    let line = |call: &Value| {
        format!("{} {}", call["method"].as_str().unwrap(), call["path"].as_str().unwrap())
    };
    journal.into_iter().filter(|call| line(call).starts_with(start)).collect()
}

pub fn each_of(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

/// Makes a pod as another tool would, and returns its id.
pub fn rent(world: &World, offer: u64, label: &str, env: Value) -> String {
    let order = json!({ "image": "x", "env": env, "disk": 10, "label": label, "runtype": "ssh" });
    eventually("a turn to create", || {
        let request =
            client().put(format!("{}/api/v0/asks/{offer}/", world.get("GPUDEPLOY_VAST_URL")));
        let reply: Value =
            request.bearer_auth(VAST_KEY).json(&order).send().unwrap().json().ok()?;
        Some(reply["new_contract"].as_u64().unwrap().to_string())
    })
}

#[test]
fn a_rehearsal_needs_no_key_and_says_that_it_is_simulated() {
    let world = World::offline();
    let ran = job(&world, "echo made >model", &["--rehearse", "--output", "model"]);
    let report = ran.exits(0).says("SIMULATED: Vast.ai and the GPU").json();
    assert_eq!(
        (&report["simulated"], &report["pods"][0]["provider"]),
        (&json!(true), &json!("vast"))
    );
    assert_eq!(world.read("out/model"), "made\n");
}

#[test]
fn among_mostly_bad_offers_the_job_runs_on_the_cheapest_good_one_and_the_bad_machines_are_not_rented_again()
 {
    let refused = json!({ "is_stuck": true, "system_log": ["OCI runtime create failed: ping_group_range: invalid argument"] });
    let offers = json!([
        { "usd": 0.20, "quirk": "taken" },
        { "usd": 0.21, "quirk": "refused-but-made", "machine": 1 },
        { "usd": 0.22, "machine": 2, "host": refused },
        { "usd": 0.23, "machine": 2 },
        { "usd": 0.24, "quirk": "offline", "machine": 3 },
        { "usd": 0.25, "machine": 4, "host": { "cuda": "11.0" } },
        { "usd": 0.26, "reliability": 0.9 },
        { "usd": 0.27, "ports": 0 },
        { "usd": 0.28, "hours_left": 2 },
        { "usd": 0.29, "is_datacenter": false },
        { "usd": 0.50, "machine": 5 },
        { "usd": 0.60 },
    ]);
    let world = world(json!({ "offers": offers, "ignores_filters": true }));
    let report = job(&world, "true", &[]).exits(0).json();
    assert_eq!(each_of(&report["pods"], "machine"), json!(["1", "2", "3", "4", "5"]));
    assert_eq!(report["pods"][1]["fault"], "container-refused");
    world.assert_no_pod_is_left();

    let cost = &world.run(&["cost", "--json"]).exits(0).json()["runs"][0];
    let of_bad: f64 = (0..4).map(|index| report["pods"][index]["cost_usd"].as_f64().unwrap()).sum();
    assert!(
        of_bad > 0.03 && (cost["bad_hosts_usd"].as_f64().unwrap() - of_bad).abs() < 1e-4,
        "{cost}"
    );
    let (ours, billed) = (cost["cost_usd"].as_f64().unwrap(), cost["billed_usd"].as_f64().unwrap());
    assert!((0.95..1.3).contains(&(ours / billed)), "{cost}");

    let plan = world.run(&["plan", "--json", "--on", "vast"]).exits(0).json();
    assert!(plan["notes"].to_string().contains("4 machines that failed"), "{plan}");
    let again = job(&world, "true", &[]).exits(0).json();
    assert_eq!(each_of(&again["pods"], "machine"), json!(["5"]));
    assert_eq!(
        calls(&world, "POST /api/v0/bundles/").pop().unwrap()["request"]["machine_id"],
        json!({ "notin": [4, 3, 2, 1] })
    );
    assert!(
        calls(&world, "PUT /api/v0/instances/5")
            .iter()
            .all(|call| call["request"]["state"].is_null())
    );
}

#[test]
fn a_driver_that_is_too_old_is_never_rented_even_with_force() {
    let offers = json!([
        { "usd": 0.2, "driver": "550.54.14", "cuda": "12.4" },
        { "usd": 0.3, "driver": "570.86.10", "cuda": "13.0" },
        { "usd": 0.9, "driver": "580.65.06", "cuda": "13.0" },
    ]);
    let program = fixture("cuda13.0-sm75-to-sm120");
    let plan = ["plan", "--json", "--on", "vast", "--binary", &program, "--force"];
    for ignores_filters in [false, true] {
        let world = world(json!({ "offers": offers, "ignores_filters": ignores_filters }));
        assert_eq!(
            each_of(&world.run(&plan).exits(0).json()["candidates"], "usd_per_hour"),
            json!([0.9])
        );
        let request = &calls(&world, "POST /api/v0/bundles/")[0]["request"];
        assert!(
            request["driver_version"]["gte"].as_u64() >= Some(580_000_000)
                && request["cuda_max_good"]["gte"] == 13.0,
            "{request}"
        );
    }
}

#[test]
fn cheap_gpus_that_cannot_run_the_program_do_not_crowd_out_those_that_can() {
    let mut offers = vec![json!({ "gpu": "RTX 3090", "gb": 24, "usd": 0.1 }); 70];
    offers.push(json!({ "usd": 0.7 }));
    let world = world(json!({ "offers": offers }));
    let program = fixture("cuda12.9-sm89-sass-only");
    let plan = world.run(&["plan", "--json", "--on", "vast", "--binary", &program]).exits(0).json();
    assert_eq!(each_of(&plan["candidates"], "gpu"), json!(["L40S"]));
    let listed = world.run(&["gpus", "--json", "--on", "vast"]).exits(0).json();
    assert_eq!(each_of(&listed["gpus"], "name"), json!(["RTX 3090", "L40S"]));
}

#[test]
fn a_create_with_no_clear_answer_is_never_sent_again_and_its_pod_is_found_by_its_label() {
    each([json!({ "works-but-says": 502 }), json!("lose-reply")], |effect| {
        let world = world(
            json!({ "hidden_ms": 3000, "faults": [{ "on": "PUT /api/v0/asks/", "effect": effect }] }),
        );
        job(&world, "true", &[]).exits(0);
        assert_eq!((calls(&world, "PUT /api/v0/asks/").len(), world.pods().len()), (1, 1));
        world.assert_no_pod_is_left();
    });
}

#[test]
fn a_pod_that_reads_as_gone_at_first_is_still_destroyed() {
    each([Signal::INT, Signal::KILL], |signal| {
        let world = world(json!({ "hidden_ms": 8000, "host": { "is_stuck": true } }));
        start(&world, "true", &[]).wait_for("pod 5000001").signal(signal).finish();
        // After SIGKILL, the guardian has only the ledger to tell it that the pod is new.
        world.wait_until_nothing_bills();
        world.assert_no_pod_is_left();
    });
}

#[test]
fn the_404_of_a_bad_key_never_counts_as_a_pod_that_is_gone() {
    let world = world(json!({ "refuses_key": true }));
    assert_eq!(job(&world, "true", &[]).exits(2).says("VAST_API_KEY").json()["cause"], "bad-key");

    let id = {
        world.control(json!({ "set": { "refuses_key": false } }));
        job(&world, "sleep 600", &["--detach"]).exits(0).json()["pods"][0]["id"].clone()
    };
    world.kill_guardian();
    // Stopped, so that its own key cannot destroy it either.
    world.control(json!({ "outbid": id }));
    world.control(json!({ "set": { "refuses_key": true } }));
    let down = world.run(&["down", "last", "--now", "--json"]).exits(4).json();
    assert_eq!(
        (&down["terminated"], &down["runs"][0]["pods"][0]["terminated"]),
        (&json!([]), &json!(false))
    );
    world.control(json!({ "set": { "refuses_key": false } }));
    world.run(&["down", "last", "--now"]).exits(0);
    world.assert_no_pod_is_left();
}

#[test]
fn a_spent_search_quota_is_named_and_not_retried() {
    let world = world(json!({ "search_quota": 0 }));
    let ran = job(&world, "true", &[]).exits(4).says("T00:00:00Z");
    assert_eq!(
        (&ran.json()["cause"], calls(&world, "POST /api/v0/bundles/").len()),
        (&json!("search-quota-spent"), 1)
    );
}

#[test]
fn gc_reads_every_page_and_destroys_stopped_and_overdue_pods_but_no_others() {
    let stuck = json!({ "host": { "is_stuck": true } });
    let world = world(json!({ "page_size": 2, "offers": [{}, {}, {}, stuck, {}] }));
    let far = "4000000000";
    rent(&world, 1001, "mine", json!({}));
    rent(&world, 1002, &format!("gpudeploy-00000000aa-1-{far}"), json!({}));
    let stopped = rent(&world, 1003, &format!("gpudeploy-00000000bb-1-{far}"), json!({}));
    let loading = rent(
        &world,
        1004,
        &format!("gpudeploy-00000000cc-1-{far}"),
        json!({ "GPUDEPLOY_BOOT_DEADLINE": "1700000000" }),
    );
    let overdue = rent(&world, 1005, "gpudeploy-00000000dd-1-1700000000", json!({}));
    world.control(json!({ "outbid": stopped }));
    assert_eq!(
        world.elsewhere().run(&["gc", "--json"]).exits(0).json()["terminated"],
        json!([stopped, loading, overdue])
    );
    world.run(&["down", "--all"]).exits(0);
    assert_eq!(each_of(&json!(world.pods()), "is_deleted"), json!([false, true, true, true, true]));
}

#[test]
fn the_key_that_vasts_own_cli_saved_is_used() {
    let mut world = world(json!({}));
    world.env.retain(|(name, _)| name != "VAST_API_KEY");
    job(&world, "true", &[]).exits(2).says("set VAST_API_KEY");
    let file = world.home().join(".config/vastai/vast_api_key");
    std::fs::create_dir_all(file.parent().unwrap()).unwrap();
    std::fs::write(file, format!("\u{feff}{VAST_KEY}\r\n")).unwrap();
    world.run(&["gc"]).exits(0);
    world.write("notes", VAST_KEY);
    job(&world, "true", &["--upload", "notes"]).exits(2).says("holds the account key");
}

#[test]
fn a_place_with_no_offers_is_named() {
    job(&world(json!({})), "true", &["--data-center", "Germany"])
        .exits(3)
        .says("in `GERMANY`")
        .says("such as DE");
}

#[test]
fn what_vast_cannot_do_is_refused_before_any_call() {
    let world = World::offline();
    let refused = |more: &[&str], words| {
        _ = world
            .run(&[&["plan", "--offline", "--command", "true"], more].concat())
            .exits(2)
            .says(words)
    };
    refused(&["--on", "vast", "--volume", "v"], "--store");
    refused(&["--on", "runpod,vast", "--volume", "v"], "--store");
    refused(&["--on", "vast", "--spot"], "--checkpoint");
    refused(&["--spot", "--checkpoint", "ck"], "--on vast");
    refused(&["--on", "vast,local"], "named alone");
    refused(&["--on", "vast", "--secret", "VAST_API_KEY"], "cannot be given to a job");
}

#[test]
fn a_sweep_shares_one_search_and_passes_its_pods_on() {
    let world = world(json!({}));
    let sweep = [
        "sweep",
        "--json",
        "--on",
        "vast",
        "--gpu-type",
        "L40S",
        "--command",
        "echo loss={x}",
        "--param",
        "x=1,2,3,4",
        "--parallel",
        "2",
        "--max-cost",
        "1",
    ];
    world.run(&sweep).exits(0);
    assert!(world.pods().len() <= 2 && calls(&world, "POST /api/v0/bundles/").len() <= 2);
    assert!(calls(&world, "PUT /api/v0/asks/").iter().all(|call| call["status"] == 200));
    world.assert_no_pod_is_left();
}

#[test]
fn selftest_answers_vasts_own_questions() {
    let world = world(json!({ "hidden_ms": 1000 }));
    let report = world
        .run(&["selftest", "--json", "--yes", "--on", "vast", "--gpu-type", "RTX 4090"])
        .exits(0)
        .json();
    let item = |name: &str| {
        report["items"].as_array().unwrap().iter().find(|item| item["item"] == name).unwrap()["detail"].to_string()
    };
    assert!(item("create-body").contains("16000 bytes passed, and 17000 bytes failed"), "{report}");
    assert!(
        item("variable-size").contains("were refused")
            && item("new-pod-visible").contains("read as gone"),
        "{report}"
    );
    assert!(
        item("disk-after-restart").contains("kept")
            && item("pod-key-delete").contains("was gone")
            && report["simulated"] == true,
        "{report}"
    );
    world.assert_no_pod_is_left();
}
