//! `selftest` must tell each Runpod that the simulator can be from every other.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn statuses(report: &Value) -> String {
    let word = |item: &Value| {
        format!("{}={}", item["item"].as_str().unwrap(), item["status"].as_str().unwrap())
    };
    report["items"].as_array().unwrap().iter().map(word).collect::<Vec<_>>().join(" ")
}

fn detail<'a>(report: &'a Value, item: &str) -> &'a str {
    report["items"].as_array().unwrap().iter().find(|found| found["item"] == item).unwrap()["detail"].as_str().unwrap()
}

fn selftest(scenario: Value, exit: i32) -> (World, Value) {
    let world = World::new(scenario);
    let ran = world.run(&["selftest", "--yes", "--json"]).exits(exit);
    world.assert_no_pod_is_left();
    let tokens = files_under(&world.home()).into_iter().filter(|file| file.ends_with("token"));
    for secret in
        tokens.map(|file| std::fs::read_to_string(file).unwrap()).chain([KEY.into(), "rps_".into()])
    {
        assert!(!ran.stdout.contains(&secret) && !ran.stderr.contains(&secret));
    }
    assert_eq!(ran.json()["simulated"], true);
    (world, ran.json())
}

#[test]
fn a_healthy_runpod_passes_on_three_pods_that_end_without_the_client() {
    let (world, report) = selftest(json!({}), 0);
    assert_eq!(
        statuses(&report),
        "stages=passed receiver=passed create-body=passed proxy-chunk=passed exec-part=passed stop-time-moves=passed \
         pod-key-delete=passed logs-after-deletion=observed disk-after-restart=observed pod-key-stop=passed stop-time-stops=passed"
    );
    assert!(
        detail(&report, "create-body").starts_with("100000 bytes passed, and 110000 bytes failed")
    );
    assert_eq!(detail(&report, "logs-after-deletion"), "they are deleted with the pod");
    assert!(detail(&report, "disk-after-restart").ends_with("kept"));
    assert_eq!(
        world.pods().iter().map(|pod| &pod["ended_by"]).collect::<Vec<_>>(),
        ["pod", "pod", "stop-time"]
    );
    assert!(report["cost_usd"].as_f64().unwrap() < 0.25);
}

#[test]
fn each_shortcoming_of_a_runpod_fails_its_own_item() {
    let awkward = json!({ "pod_key": "only-stops", "no_exec": true, "proxy_body_limit": 1 << 20, "wipes_on_restart": true, "keeps_logs": true });
    let (_world, report) = selftest(awkward, 1);
    assert_eq!(
        statuses(&report),
        "stages=passed receiver=passed create-body=passed proxy-chunk=failed exec-part=untried stop-time-moves=passed \
         pod-key-delete=failed logs-after-deletion=observed disk-after-restart=observed pod-key-stop=passed stop-time-stops=passed"
    );
    assert!(
        detail(&report, "proxy-chunk").starts_with("262144 bytes passed, and 4194304 bytes failed")
    );
    assert!(detail(&report, "logs-after-deletion").contains("can still be read"));
    assert!(detail(&report, "disk-after-restart").ends_with("wiped"));
}

#[test]
fn a_refused_key_and_a_missing_receiver_are_found_and_the_key_is_remembered() {
    let world = World::offline();
    let path = only_tools(&world, &[]);
    let (world, report) =
        selftest(json!({ "pod_key": "refused", "hosts": [{ "env": { "PATH": path } }] }), 1);
    assert_eq!(
        statuses(&report),
        "stages=passed receiver=failed create-body=passed proxy-chunk=passed exec-part=passed stop-time-moves=passed \
         pod-key-delete=failed logs-after-deletion=observed disk-after-restart=observed pod-key-stop=failed stop-time-stops=passed"
    );
    world
        .job(&world.gate(), &["--detach"])
        .exits(0)
        .says("That FAILED on this account")
        .says("may be unable to terminate itself");
}

#[test]
fn nothing_is_rented_unasked_and_an_interrupt_ends_the_pod() {
    let world = World::new(json!({ "hosts": [{ "is_stuck": true }] }));
    world.run(&["selftest"]).exits(2).says("at most $0.").says("pass --yes");
    assert!(world.creates().is_empty());
    let report = world
        .start(&["selftest", "--yes", "--json"])
        .wait_for("rent ")
        .signal(Signal::INT)
        .finish()
        .exits(130)
        .json();
    assert!(!statuses(&report).contains("passed"));
    world.assert_no_pod_is_left();
}

#[test]
fn a_lost_pod_and_a_create_that_is_refused_for_its_gpu_fail_no_item() {
    let forbidden =
        json!({ "on": "POST /v2/pods$", "effect": { "status": 403 }, "skip": 1, "times": 2 });
    let world = World::new(json!({ "faults": [forbidden] }));
    let mut run = world.start(&["selftest", "--yes", "--json"]);
    eventually("the creates that are refused", || (world.creates().len() >= 3).then_some(()));
    world.control(json!({ "remove": world.pods()[0]["id"] }));
    let found = statuses(&run.finish().exits(6).json());
    assert!(
        found.contains("create-body=untried")
            && !found.contains("failed")
            && found.ends_with("pod-key-stop=passed stop-time-stops=passed"),
        "{found}"
    );
    assert_eq!(world.pods().len(), 4);
    world.assert_no_pod_is_left();
}
