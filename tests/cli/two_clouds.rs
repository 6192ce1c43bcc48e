//! Runpod and Vast together: one ranking, and each as the other's fallback.

use serde_json::{Value, json};

use crate::harness::*;
use crate::vast::{calls, each_of};

const BOTH: [&str; 2] = ["--on", "runpod,vast"];

/// Runpod's L40S costs $1.00.
fn world(mut runpod: Value, vast: Value) -> World {
    runpod["prices"] = json!({ "NVIDIA L40S": 1.0 });
    World::new(runpod).with_vast(vast)
}

fn down() -> Value {
    json!([{ "on": "", "effect": { "status": 503 }, "times": 1000 }])
}

fn vast_pods(world: &World) -> Value {
    world.control_vast(json!("state"))["pods"].take()
}

#[test]
fn the_offers_of_both_are_ranked_together_and_vast_is_asked_only_if_it_is_named() {
    let world = world(json!({}), json!({ "offers": [{ "usd": 0.6 }, { "usd": 1.4 }] }));
    let plan = ["plan", "--json", "--gpu-type", "L40S", "--command", "true"];
    assert_eq!(
        each_of(&world.run(&plan).exits(0).json()["candidates"], "provider"),
        json!(["runpod"])
    );
    assert_eq!(world.job("true", &[]).exits(0).json()["pods"][0]["provider"], "runpod");
    assert!(calls(&world, "").is_empty());
    for on in ["runpod,vast", "Vast, runpod"] {
        let plan = world.run(&[&plan[..], &["--on", on]].concat()).exits(0).json();
        assert_eq!(each_of(&plan["candidates"], "provider"), json!(["vast", "runpod", "vast"]));
    }
    let listed = world.run(&["gpus", "L40S", "--json", "--on", "runpod,vast"]).exits(0).json();
    assert_eq!(
        (&listed["gpus"][0]["provider"], &listed["gpus"][0]["usd_per_hour"]),
        (&json!("vast"), &json!(0.6))
    );
}

#[test]
fn when_one_cloud_is_sold_out_or_down_the_job_goes_to_the_other() {
    let (cheap, dear) = (json!([{ "usd": 0.5 }]), json!([{ "usd": 2.0 }]));
    let cases = [
        (json!({ "sold_out": ["NVIDIA L40S"] }), json!({ "offers": dear }), "vast"),
        (json!({ "faults": down() }), json!({ "offers": dear }), "vast"),
        (json!({ "balance": 0 }), json!({ "offers": dear }), "vast"),
        (json!({}), json!({ "offers": cheap, "faults": down() }), "runpod"),
        (json!({}), json!({ "offers": cheap, "search_quota": 0 }), "runpod"),
        (json!({}), json!({ "offers": cheap, "refuses_key": true }), "runpod"),
        (json!({}), json!({ "offers": [{ "usd": 0.5, "quirk": "parked" }] }), "runpod"),
    ];
    each(cases, |(runpod, vast, expected)| {
        let world = world(runpod, vast);
        let report = world.job("true", &BOTH).exits(0).json();
        assert_eq!(report["pods"].as_array().unwrap().last().unwrap()["provider"], expected);
        world.assert_no_pod_is_left();
        assert!(vast_pods(&world).as_array().unwrap().iter().all(|pod| pod["is_deleted"] == true));
    });
}

#[test]
fn ps_cost_extend_and_down_all_reach_the_pods_of_both() {
    let world = world(json!({}), json!({ "offers": [{ "usd": 0.5 }] }));
    let detach = [&BOTH[..], &["--detach", "--max-time", "1h"]].concat();
    world.job("sleep 600", &detach).exits(0);
    let label = vast_pods(&world)[0]["name"].clone();
    world.run(&["extend", "last", "--max-time", "2h"]).exits(0);
    assert!(vast_pods(&world)[0]["name"].as_str() > label.as_str());
    world.job("sleep 600", &detach).exits(0);
    let runs = world.run(&["ps", "--json"]).exits(0).json()["runs"].take();
    assert_eq!(
        [&runs[0]["pods"][0]["provider"], &runs[1]["pods"][0]["provider"]],
        ["runpod", "vast"]
    );
    let elsewhere = world.elsewhere();
    assert_eq!(
        elsewhere.run(&["ps", "--json"]).exits(0).json()["other_pods"].as_array().unwrap().len(),
        2
    );
    assert_eq!(
        world.run(&["down", "--all", "--json"]).exits(0).json()["terminated"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    let costs = world.run(&["cost", "--json"]).exits(0).json();
    assert!(
        each_of(&costs["runs"], "billed_usd").as_array().unwrap().iter().all(Value::is_f64),
        "{costs}"
    );
}

#[test]
fn trouble_with_a_cloud_is_only_a_warning_until_it_is_named_or_in_the_ledger() {
    let mut world = world(json!({}), json!({ "refuses_key": true }));
    for command in [&["gc"][..], &["down", "--all"], &["ps"]] {
        let ran = world
            .run(&[command, &["--json"]].concat())
            .exits(0)
            .says("warning: Vast.ai is left out");
        assert_eq!(ran.json()["unchecked_clouds"], json!(["vast"]));
    }
    let said = world.run(&["down", "--all"]).exits(0).stdout;
    assert_eq!(said, "Pods on Vast.ai could not be listed, and may be billing.\n");
    world.run(&["gc", "--on", "vast"]).exits(2);
    world.set("VAST_API_KEY", "two words").run(&["gc"]).exits(0).says("unusual character");
    world.set("VAST_API_KEY", VAST_KEY).control_vast(json!({ "set": { "refuses_key": false } }));
    world.job("true", &["--on", "vast"]).exits(0);
    world.control_vast(json!({ "set": { "refuses_key": true } }));
    world.run(&["gc"]).exits(2).says("Invalid user key");
    world.env.retain(|(name, _)| name != "VAST_API_KEY");
    world.run(&["gc"]).exits(0).says("has no key for it");
}

#[test]
fn the_key_of_the_cloud_that_is_not_used_is_never_recorded() {
    let world = world(json!({}), json!({}));
    world.job("true", &["--env", &format!("K={VAST_KEY}")]).exits(2).says("--secret");
    world.write("notes", VAST_KEY);
    let ran = world
        .job("cat notes", &["--upload", "notes"])
        .exits(0)
        .says("notes holds your Vast.ai key");
    let log = world.run(&["logs", "last"]).exits(0).stdout;
    assert!(
        !ran.stderr.contains(VAST_KEY) && log.contains("***") && !log.contains(VAST_KEY),
        "{log}"
    );
}

#[test]
fn a_plan_says_which_clouds_prices_are_not_live() {
    let mut world = world(json!({}), json!({}));
    world.env.retain(|(name, _)| name != "RUNPOD_API_KEY");
    let plan = world.run(&[&["plan", "--json"], &BOTH[..]].concat()).exits(0).json();
    let notes = plan["notes"].to_string();
    assert!(
        notes.contains("Runpod's prices are those of 20") && !notes.contains("Vast.ai's"),
        "{notes}"
    );
}

#[test]
fn choose_and_validate_measure_gpus_on_both() {
    let world =
        world(json!({}), json!({ "offers": [{ "gpu": "RTX 4090", "gb": 24, "usd": 0.2 }] }));
    let job = [&BOTH[..], &["--json", "--command", "echo loss=0.5"]].concat();
    let choice =
        world.run(&[&["choose", "--gpu-type", "L40S,RTX 4090"], &job[..]].concat()).exits(0).json();
    assert!(
        choice.to_string().contains("RTX 4090")
            && world.pods().len() == 1
            && vast_pods(&world)[1].is_null(),
        "{choice}"
    );
    let validate = ["validate", "--metric", "loss:lower", "--from", "L40S", "--to", "RTX 4090"];
    let report = world.run(&[&validate, &job[..]].concat()).exits(0).json();
    assert!(
        report["hourly_saving_pct"].as_f64().unwrap().round() == 80.0
            && vast_pods(&world)[1]["is_deleted"] == true,
        "{report}"
    );
    world.assert_no_pod_is_left();
}

#[test]
fn both_are_rehearsed_at_once() {
    let world = World::offline();
    let report = world
        .job("true", &["--rehearse", "--on", "runpod,vast"])
        .exits(0)
        .says("Runpod, Vast.ai and the GPU")
        .json();
    assert_eq!(report["pods"][0]["terminated"], true);
}

#[test]
fn a_plan_asks_for_no_key_when_it_has_one_and_the_cloud_is_down() {
    let world = world(json!({}), json!({ "search_quota": 0 }));
    let said = world.run(&["plan", "--on", "vast"]).exits(0).says("showing the prices of").stdout;
    assert!(said.contains("stock is unknown.") && !said.contains("API key"), "{said}");
}
