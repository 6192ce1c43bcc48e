//! Our requests and our simulator, against Vast's own CLI.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::harness::*;
use crate::vast::{calls, job, world};

#[track_caller]
fn vastai(world: &World, args: &[&str]) -> Ran {
    let mut command =
        world.program("python3", &[tool("vastai/bin/vastai").to_str().unwrap(), "--raw"]);
    command
        .args(args)
        .env("PYTHONPATH", tool("vastai"))
        .env("VAST_URL", world.get("GPUDEPLOY_VAST_URL"));
    Started::new(&mut command).finish().exits(0)
}

#[test]
#[ignore = "needs Vast's CLI"]
fn vasts_own_cli_searches_creates_lists_labels_and_destroys_on_the_simulator() {
    let world = world(json!({}));
    let query = "gpu_name in [RTX_4090,L40S] num_gpus=1 gpu_ram>=24 cuda_max_good>=12.8 compute_cap>=890 driver_version>=570.86.10 datacenter=true";
    let offers =
        vastai(&world, &["search", "offers", query, "--limit", "5", "-o", "dph_total"]).json();
    assert_eq!((offers.as_array().unwrap().len(), &offers[0]["gpu_name"]), (5, &json!("L40S")));
    let offer = offers[0]["id"].to_string();
    let ran = world.outside("ran");
    let script = format!("echo $GREETING >{ran}; sleep 600");
    let create = [
        "create",
        "instance",
        &offer,
        "--image",
        "ubuntu:24.04",
        "--disk",
        "40",
        "--label",
        "first",
        "--env",
        "-e GREETING=hello -p 8000:8000",
    ];
    let id = vastai(
        &world,
        &[&create[..], &["--entrypoint", "/bin/sh", "--args", "-c", &script]].concat(),
    )
    .json()["new_contract"]
        .to_string();
    eventually("its container", || {
        std::fs::read_to_string(&ran).ok().filter(|text| text == "hello\n")
    });
    vastai(&world, &["label", "instance", &id, "second"]);
    let listed = vastai(&world, &["show", "instances", "--label", "second"]).json();
    assert!(
        listed[0]["id"].as_u64() == id.parse().ok()
            && listed[0]["actual_status"] == "running"
            && listed[0]["ports"]["8000/tcp"][0]["HostPort"].is_string(),
        "{listed}"
    );
    vastai(&world, &["destroy", "instance", &id, "-y"]);
    world.assert_no_pod_is_left();
    assert_eq!(vastai(&world, &["show", "instances"]).json(), json!([]));
}

/// `METHOD /path`, with no id and no last slash.
fn route(method: &Value, target: &Value) -> String {
    let path = target.as_str().unwrap().split('?').next().unwrap().trim_end_matches('/');
    format!("{} {}", method.as_str().unwrap(), path.trim_end_matches(|c: char| c.is_ascii_digit()))
}

/// The kind of a value. Vast's CLI writes many of a filter's numbers as strings.
fn kind(value: &Value) -> String {
    match value {
        Value::String(text) if text.parse::<f64>().is_err() => "text".into(),
        Value::String(_) | Value::Number(_) => "number".into(),
        Value::Array(items) => format!("list of {}", kind(&items[0])),
        Value::Object(fields) if fields.len() == 1 => {
            format!("condition on {}", kind(fields.values().next().unwrap()))
        }
        Value::Object(_) => "object".into(),
        other => other.to_string().replace("true", "false"),
    }
}

#[test]
#[ignore = "needs ../shared"]
fn shared_our_requests_have_the_shapes_of_those_that_vasts_cli_sends() {
    let world = world(
        json!({ "offers": [{ "usd": 0.1, "quirk": "offline", "min_bid": 0.1 }, { "min_bid": 0.3 }] }),
    );
    job(&world, "sleep 600", &["--detach", "--max-time", "1h", "--spot", "--checkpoint", "ck"])
        .exits(0);
    [
        &["extend", "last", "--max-time", "2h"][..],
        &["down", "last"],
        &["cost"],
        &["plan", "--on", "vast"],
    ]
    .iter()
    .for_each(|command| _ = world.run(command).exits(0));

    let mut recorded: BTreeMap<String, Vec<Value>> = BTreeMap::new();
    for case in shared("vast/requests.json")["cases"].as_array().unwrap() {
        for request in case["requests"].as_array().unwrap() {
            recorded
                .entry(route(&request["method"], &request["target"]))
                .or_default()
                .push(request.clone());
        }
    }
    let mut routes = BTreeSet::new();
    for call in
        calls(&world, "").iter().filter(|call| call["path"].as_str().unwrap().starts_with("/api/"))
    {
        let route = route(&call["method"], &call["path"]);
        let theirs = recorded.get(&route).unwrap_or_else(|| panic!("the CLI never sends {route}"));
        for name in call["query"]
            .as_str()
            .iter()
            .flat_map(|query| query.split('&'))
            .map(|pair| pair.split('=').next().unwrap())
        {
            assert!(
                theirs.iter().any(|request| request["query"][name].is_string()),
                "{route}?{name}"
            );
        }
        // These two filters are in Vast's specification, and in no recorded search.
        for (name, value) in call["request"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| !["gpu_arch", "inet_up_cost"].contains(&name.as_str()))
        {
            let is_alike = |other: &Value| {
                kind(other) == kind(value).replace("on list of number", "on number")
                    || kind(other) == kind(value)
            };
            assert!(
                theirs.iter().filter_map(|request| request["body"].get(name)).any(is_alike),
                "{route}: {name} = {value}"
            );
        }
        if route.contains("asks") {
            let keys =
                |body: &Value| body.as_object().unwrap().keys().cloned().collect::<BTreeSet<_>>();
            assert_eq!(keys(&call["request"]), keys(&theirs[0]["body"]));
        }
        routes.insert(route);
    }
    assert_eq!(routes.len(), 9, "{routes:?}");
}
