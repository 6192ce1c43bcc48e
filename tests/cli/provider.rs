//! Runpod at its most awkward.

use serde_json::{Value, json};

use crate::harness::*;

fn on_create(effect: Value) -> Value {
    json!({ "faults": [{ "on": "POST /v2/pods$", "effect": effect }] })
}

#[test]
fn live_prices_leave_out_placeholders_and_what_has_no_stock() {
    let world =
        World::new(json!({ "prices": { "NVIDIA L40S": 0.11 }, "no_stock": ["NVIDIA A40"] }));
    let plan = world.run(&["plan", "--json", "--cloud", "any", "--min-vram", "48"]).exits(0).json();
    assert_eq!(
        (&plan["prices"], &plan["candidates"][0]["gpu"], &plan["candidates"][0]["usd_per_hour"]),
        (&json!("live"), &json!("L40S"), &json!(0.11))
    );
    assert!(
        plan["candidates"]
            .as_array()
            .unwrap()
            .iter()
            .all(|candidate| candidate["usd_per_hour"] != 0.5 && candidate["gpu"] != "A40")
    );
    assert!(
        plan["rejected"]
            .as_array()
            .unwrap()
            .iter()
            .any(|rejected| rejected["gpu"] == "A40" && rejected["cause"] == "out-of-stock")
    );
    assert!(world.creates().is_empty());
}

#[test]
fn a_sold_out_or_forbidden_gpu_gives_way_to_the_next() {
    let world = World::new(
        json!({ "sold_out": ["NVIDIA L40"], "faults": on_create(json!({ "status": 403 }))["faults"] }),
    );
    assert_eq!(
        world.run(&["--json", "--gpu-type", "L40S,L40,A40", "--attempts", "1"]).exits(0).json()["gpu"],
        "L40S"
    );
    assert_eq!(
        world
            .creates()
            .iter()
            .map(|create| create["gpu"]["id"].as_str().unwrap())
            .collect::<Vec<_>>(),
        ["NVIDIA A40", "NVIDIA L40", "NVIDIA L40S"]
    );
    assert_eq!(
        world.run(&["--json", "--gpu-type", "L40"]).exits(3).json()["cause"],
        "out-of-stock"
    );
}

#[test]
fn each_refusal_of_a_create_has_its_own_outcome_and_is_sent_once() {
    let cases = [
        (400, 4, "request-rejected"),
        (401, 2, "bad-key"),
        (402, 2, "no-funds"),
        (404, 2, "not-found"),
        (413, 4, "request-rejected"),
        (422, 4, "request-rejected"),
    ];
    each(cases, |(status, code, cause)| {
        let world = World::new(on_create(json!({ "status": status })));
        assert_eq!(world.job("true", &[]).exits(code).json()["cause"], cause);
        assert_eq!((world.creates().len(), world.pods().len()), (1, 0));
    });
}

#[test]
fn an_unclear_create_is_settled_by_listing_and_never_sent_again() {
    each(
        [json!("lose-reply"), json!({ "works-but-says": 500 }), json!({ "lands-late": 2000 })],
        |effect| {
            let world = World::new(on_create(effect));
            world.control(json!({ "set": { "page_size": 1 } }));
            let faults = world.control(json!("state"))["faults"].take();
            world.control(json!({ "set": { "faults": [] } }));
            world.post(
                "/v2/pods",
                &json!({ "name": "not ours", "image": "x", "gpu": { "id": "NVIDIA L4" } }),
            );
            world.control(json!({ "set": { "faults": faults } }));
            world.job("true", &[]).exits(0);
            assert_eq!(
                world.pods().iter().map(|pod| pod["is_deleted"] == true).collect::<Vec<_>>(),
                [false, true]
            );
            assert_eq!(world.creates().len(), 2);
        },
    );
}

#[test]
fn error_pages_and_rate_limits_are_ridden_out() {
    let faults = json!([
        { "on": "GET /v2/catalog", "effect": { "html": 502 }, "times": 2 },
        { "on": "POST /v2/pods$", "effect": { "status": 429 } },
        { "on": "DELETE", "effect": { "html": 404 }, "times": 3 },
        { "on": "POST /proxy", "effect": { "html": 524 }, "every": 4, "times": 8 },
    ]);
    let world = World::new(
        json!({ "faults": faults, "rate_limit": [6, 2], "pod_key": "refused", "hosts": [{ "pull_ms": 500, "route_ms": 1000 }] }),
    );
    world.job("echo done >f", &["--output", "f"]).exits(0);
    assert_eq!((world.read("out/f").as_str(), world.pods().len()), ("done\n", 1));
    world.assert_no_pod_is_left();
    world.job("true", &["--detach"]).exits(0).says("That FAILED on this account");
}

#[test]
fn an_image_that_cannot_be_pulled_is_reported_from_the_log_and_not_tried_again() {
    let line = "error pulling image: Error response from daemon: pull access denied for me/private, repository does not exist";
    let world = World::new(
        json!({ "registries": ["my login"], "hosts": [{ "is_stuck": true, "system_log": [line] }] }),
    );
    let report = world
        .job("true", &["--image", "me/private:1", "--registry-auth", "my login"])
        .exits(2)
        .says("pull access denied")
        .json();
    assert_eq!(
        (&report["cause"], &world.creates()[0]["registry"], world.creates().len()),
        (&json!("image-pull-failed"), &json!("id-my login"), 1)
    );
    world.assert_no_pod_is_left();
    world
        .job("true", &["--image", "me/private:1", "--registry-auth", "other"])
        .exits(2)
        .says("it has: `my login`");
}

#[test]
fn a_host_that_refuses_the_container_is_replaced_by_one_with_the_driver_it_named() {
    let line = "error starting container: nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0, please update your driver";
    let world = World::new(json!({ "hosts": [{ "is_stuck": true, "system_log": [line] }, {}] }));
    world.job("true", &["--image", "me/plain:1"]).exits(0).says("replacing the pod");
    assert_eq!(world.creates()[1]["gpu"]["minCudaVersion"], "13.0");
    world.assert_no_pod_is_left();
}

#[test]
fn the_digest_that_the_pull_prints_is_recorded() {
    let digest = format!("sha256:{}", "ab".repeat(32));
    let host = json!({ "pull_ms": 1500, "system_log": [format!("Digest: {digest}")] });
    let world = World::new(json!({ "hosts": [host] }));
    let image = world.job("true", &[]).exits(0).json()["image"].take();
    assert!(image.as_str().unwrap().ends_with(&format!("@{digest}")), "{image}");
}

#[test]
fn pods_that_never_start_are_given_up_each_in_another_data_centre() {
    let world = World::new(json!({ "hosts": [{ "is_stuck": true }] }));
    assert_eq!(
        world.job("true", &["--boot-timeout", "1s", "--attempts", "2"]).exits(4).json()["cause"],
        "boot-timeout"
    );
    assert_eq!(
        world.pods().iter().map(|pod| pod["data_center"].as_str().unwrap()).collect::<Vec<_>>(),
        ["EU-RO-1", "US-KS-2"]
    );
    world.assert_no_pod_is_left();
}

#[test]
fn wait_rents_once_there_is_stock() {
    let world = World::new(json!({ "no_stock": ["NVIDIA L40S"] }));
    world.job("true", &[]).exits(3).says("--wait");
    world.job("true", &["--wait", "1s"]).exits(3);
    let asked = || world.journal().iter().filter(|call| call["path"] == "/v2/catalog/gpus").count();
    let (before, mut run) = (asked(), world.start_job("true", &["--wait"]));
    eventually("a second look at the stock", || (asked() > before + 1).then_some(()));
    world.control(json!({ "set": { "no_stock": [] } }));
    run.finish().exits(0);
}

#[test]
fn a_pod_that_cannot_be_confirmed_gone_is_never_called_gone() {
    let world = World::new(
        json!({ "pod_key": "refused", "faults": [{ "on": "DELETE", "effect": { "status": 403 }, "times": 1000 }] }),
    );
    let report = world.job("true", &[]).exits(4).says("NOT confirmed gone").json();
    assert_eq!(
        (&report["cause"], &report["pods"][0]["terminated"]),
        (&json!("pod-not-confirmed-gone"), &json!(false))
    );
    world.control(json!({ "set": { "faults": [] } }));
    world.wait_until_nothing_bills();
    eventually("the ledger's word", || {
        (world.run(&["ps", "--json"]).json()["usd_per_hour"] == 0.0).then_some(())
    });
}

#[test]
fn the_key_of_another_account_never_passes_for_proof_that_a_pod_is_gone() {
    let mut world = World::new(json!({ "other_key": "of-another-account", "pod_key": "refused" }));
    world.job("sleep 600", &["--detach"]).exits(0);
    world.kill_guardian();
    world.set("RUNPOD_API_KEY", "of-another-account");
    let said =
        world.run(&["down", "last", "--now", "--json"]).exits(4).says("to another account").json();
    assert_eq!((&said["terminated"], &world.pods()[0]["is_deleted"]), (&json!([]), &json!(false)));
}

const NO_STOCK: [&str; 2] = [
    "create pod: could not find any pods with required specifications",
    "This machine does not have the resources to deploy your pod. Please try a different machine",
];

fn asked_for(world: &World, field: &str) -> Vec<String> {
    let value = |create: &Value| create.pointer(field).unwrap().as_str().unwrap().to_owned();
    world.creates().iter().map(value).collect()
}

#[test]
fn each_wording_of_no_stock_moves_on_to_the_next_gpu_or_waits_as_a_400_and_as_a_500() {
    each(
        NO_STOCK.into_iter().flat_map(|words| [(words, false), (words, true)]),
        |(words, is_500)| {
            let sold_out = ["NVIDIA A40", "NVIDIA L40"];
            let world = World::new(
                json!({ "sold_out": sold_out, "no_stock_words": words, "refuses_with_500": is_500 }),
            );
            world.run(&["--gpu-type", "L40S,L40,A40", "--attempts", "1"]).exits(0);
            assert_eq!(asked_for(&world, "/gpu/id"), ["NVIDIA A40", "NVIDIA L40", "NVIDIA L40S"]);
            let report = world.run(&["--json", "--gpu-type", "L40"]).exits(3).says("--wait").json();
            assert_eq!((&report["cause"], world.creates().len()), (&json!("out-of-stock"), 4));

            let mut waiting = world.start(&["--gpu-type", "L40", "--wait", "--attempts", "1"]);
            eventually("a second create", || (world.creates().len() > 5).then_some(()));
            world.control(json!({ "set": { "sold_out": [] } }));
            waiting.finish().exits(0);
            world.assert_no_pod_is_left();
        },
    );
}

#[test]
fn a_pod_that_appears_after_a_500_said_no_stock_is_terminated() {
    let scenario = || on_create(json!({ "says-no-stock-but-lands": 2000 }));
    // With the run gone on to another GPU, the client finds it.
    let world = World::new(scenario());
    let mut run = world.start(&["--gpu-type", "L40S,A40", "--command", &world.gate()]);
    run.wait_for("appeared after Runpod refused it");
    world.open_gate();
    run.finish().exits(0);
    assert_eq!(world.pods().len(), 2);
    world.assert_no_pod_is_left();

    // With the run over, the guardian does.
    let world = World::new(scenario());
    world.job("true", &[]).exits(3);
    assert_eq!(world.wait_until_nothing_bills()[0]["ended_by"], "account");
}

#[test]
fn a_catalog_image_that_is_refused_at_create_gives_way_to_the_next() {
    each([false, true], |is_500| {
        let world = World::new(json!({ "refuses_with_500": is_500 }));
        let planned = world.run(&["plan", "--json"]).json()["candidates"][0]["image"].take();
        world.control(json!({ "set": { "missing_images": [planned] } }));
        world.run(&["--attempts", "1"]).exits(0).says("trying another image");
        let images = asked_for(&world, "/image");
        assert!(images.len() == 2 && images[0] == planned && images[1] != planned, "{images:?}");
        world.assert_no_pod_is_left();
    });
}

#[test]
fn with_every_image_missing_each_is_tried_once_and_the_users_own_is_not_replaced() {
    each([&[][..], &["--force"], &["--image", "me/gone:1"]], |flags| {
        let world = World::new(json!({ "missing_images": [""] }));
        let is_named = flags.contains(&"--image");
        let ran =
            world.run(&[&["run", "--json"], flags].concat()).exits(if is_named { 2 } else { 4 });
        assert_eq!(ran.says("--image").json()["cause"], "image-pull-failed");
        let images = asked_for(&world, "/image");
        let distinct: std::collections::BTreeSet<_> = images.iter().collect();
        assert!(distinct.len() == images.len() && (images.len() == 1) == is_named, "{images:?}");
    });
}

#[test]
fn a_catalog_image_that_is_missing_at_the_pull_gives_way_to_the_next() {
    let line = "error pulling image: Error response from daemon: manifest for x:1 not found: manifest unknown";
    let stuck = json!({ "is_stuck": true, "system_log": [line] });
    let world = World::new(json!({ "hosts": [stuck, {}] }));
    world.job("true", &["--attempts", "1"]).exits(0).says("trying another image");
    let images = asked_for(&world, "/image");
    assert!(images.len() == 2 && images[0] != images[1], "{images:?}");
    world.assert_no_pod_is_left();

    // Each of these is a pod that bills, so there are only so many.
    let world = World::new(json!({ "hosts": [stuck] }));
    world.run(&["--gpu-type", "L40S", "--attempts", "1"]).exits(2).says("name one with --image");
    assert_eq!(world.pods().len(), 7);
    world.assert_no_pod_is_left();
}

#[test]
fn the_key_that_the_python_sdk_saved_is_used() {
    let mut world = World::new(json!({}));
    world.env.retain(|(name, _)| name != "RUNPOD_API_KEY");
    std::fs::create_dir(world.home().join(".runpod")).unwrap();
    let saved = format!("[default]\napi_key = \"{KEY}\"\n");
    std::fs::write(world.home().join(".runpod/config.toml"), saved).unwrap();
    assert_eq!(world.run(&["plan", "--json"]).exits(0).json()["prices"], "live");
}

#[test]
fn the_start_command_is_short_and_the_job_does_not_inherit_the_receivers() {
    let world = World::new(json!({}));
    world.job("env >seen", &["--output", "seen"]).exits(0);
    let create = &world.creates()[0];
    let stored = json!({ "entrypoint": create["entrypoint"], "cmd": create["cmd"] });
    assert!(stored.to_string().len() < 4000);
    let seen = world.read("out/seen");
    assert!(seen.contains("GPUDEPLOY_PORT") && !seen.contains("_RECEIVER"), "{seen}");
}

pub fn delegation() -> Value {
    json!({
        "id": "deleg_1", "name": "my-ecr", "delegatorUserId": "user_1", "awsUser": "123456789012", "awsRegion": "us-east-2",
        "repository": "team/app", "tag": "v1", "createdAt": "2026-03-13T20:00:00Z",
    })
}

#[test]
fn a_delegation_that_is_named_as_a_login_is_explained() {
    let world = World::new(json!({ "delegations": [delegation()] }));
    world.job("true", &["--registry-auth", "my-ecr"]).exits(2).says("leave out --registry-auth");
}
