//! `sweep`.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn billed(world: &World) -> f64 {
    let cost = |pod: &Value| {
        (pod["ended_at"].as_f64().unwrap() - pod["created_at"].as_f64().unwrap()) / 3.6e6
            * pod["usd_per_hour"].as_f64().unwrap()
    };
    world.wait_until_nothing_bills().iter().map(cost).sum()
}

fn started(world: &World) -> Vec<String> {
    let mut lines: Vec<String> = std::fs::read_to_string(world.outside("started"))
        .unwrap_or_default()
        .lines()
        .map(String::from)
        .collect();
    lines.sort();
    lines
}

#[test]
fn trials_share_a_pod_start_clean_and_are_ranked() {
    let world = World::new(json!({}));
    world.write("data", "fresh");
    let command = "test ! -e left; test $(cat data) = fresh; test {x} != 2; touch left; echo spoilt >data; echo {x} {note} >model; echo loss=0.$((9-{x}))";
    let args = [
        "sweep",
        "--gpu-type",
        "L40S",
        "--max-cost",
        "1",
        "--param",
        "x=1,2,3",
        "--param",
        r"note==1+1\, $(id)",
        "--upload",
        "data",
        "--output",
        "model",
        "--into",
        "out",
    ];
    let sweep = |more: &[&str]| {
        world.run(&[&args[..], &["--command", &format!("set -e; {command}")], more].concat())
    };
    let report = sweep(&["--json"])
        .exits(1)
        .says("Forecast: $")
        .says("1 combination did not succeed")
        .json();
    let summary =
        |run: &Value| format!("{} {} {}", run["params"]["x"], run["state"], run["metrics"]["loss"]);
    assert_eq!(
        report["runs"].as_array().unwrap().iter().map(summary).collect::<Vec<_>>(),
        [r#""3" "succeeded" 0.6"#, r#""1" "succeeded" 0.8"#, r#""2" "failed" null"#]
    );
    assert_eq!(
        (world.read("out/3/model"), world.path("out/2/model").exists()),
        ("3 =1+1, $(id)\n".into(), false)
    );
    assert_eq!(world.creates().len(), 1);
    assert!(!world.journal().iter().any(|call| call["method"] == "PATCH"));
    world.assert_no_pod_is_left();
    assert!(
        sweep(&["--resume", "--csv"])
            .exits(1)
            .stdout
            .contains("\"'=1+1, $(id)\",3,0.6,succeeded (simulated)")
    );
    assert_eq!(world.creates().len(), 1);
}

#[test]
fn a_failed_canary_or_an_unused_name_rents_no_more() {
    let world = World::new(json!({}));
    world
        .run(&["sweep", "--param", "lr=1,2", "--command", "echo {rl}"])
        .exits(2)
        .says("never uses {lr}");
    world
        .run(&["sweep", "--param", "lr=1,2", "--command", "echo {lr}", "--resume"])
        .exits(2)
        .says("no sweep of this job");
    let report = world
        .run(&[
            "sweep",
            "--json",
            "--parallel",
            "3",
            "--param",
            "lr=1,2,3",
            "--command",
            "exit {lr}",
        ])
        .exits(1)
        .says("the first combination failed")
        .json();
    assert_eq!(
        (
            report["runs"].as_array().unwrap().len(),
            report["not_started"].as_array().unwrap().len(),
            world.creates().len()
        ),
        (1, 2, 1)
    );
    world.assert_no_pod_is_left();
}

#[test]
fn a_sweep_stops_at_its_cap_and_a_higher_one_resumes_it() {
    // A cent a second.
    let world = World::new(json!({ "prices": { "NVIDIA L40S": 36.0 } }));
    let command = format!("sleep 4; echo {{x}} >>'{}'", world.outside("started"));
    let sweep = |cap| {
        world.run(&[
            "sweep",
            "--json",
            "--gpu-type",
            "L40S",
            "--param",
            "x=1,2,3,4,5,6",
            "--command",
            &command,
            "--max-cost",
            cap,
        ])
    };
    let report = sweep("0.22").exits(5).says("over the cap").says("a higher cap").json();
    assert!(
        billed(&world) <= 0.22
            && report["cost_usd"].as_f64() <= Some(0.22)
            && !started(&world).is_empty()
    );
    sweep("2").exits(0).says("Resuming");
    assert_eq!(started(&world), ["1", "2", "3", "4", "5", "6"]);
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "takes minutes, since it waits out the rate limit; .ci/run runs it"]
fn sixty_four_trials_finish_exactly_once_though_the_client_is_killed_half_way() {
    let world = World::new(json!({}));
    // After the canary, trials wait until all eight pods are at work.
    let command = format!(
        "echo {{a}}{{b}} >>'{}'; test {{a}}{{b}} = 11 || {}; sleep 1; echo loss={{a}}.{{b}}",
        world.outside("started"),
        world.gate()
    );
    let args = [
        "sweep",
        "--json",
        "--gpu-type",
        "L40S",
        "--parallel",
        "8",
        "--max-cost",
        "1.50",
        "--param",
        "a=1,2,3,4,5,6,7,8",
        "--param",
        "b=1,2,3,4,5,6,7,8",
        "--command",
        &command,
    ];
    let mut first = world.start(&args);
    eventually("eight at once", || (started(&world).len() == 9).then_some(()));
    world.run(&args).exits(2).says("running in another process");
    // Were everything here to die now, the pods' own deadlines would keep to the cap.
    let most = |pod: &Value| {
        let deadline: f64 =
            pod["name"].as_str().unwrap().rsplit('-').next().unwrap().parse().unwrap();
        (deadline - pod["created_at"].as_f64().unwrap() / 1000.0) / 3600.0
            * pod["usd_per_hour"].as_f64().unwrap()
    };
    assert!(world.pods().len() == 8 && world.pods().iter().map(most).sum::<f64>() <= 1.5);
    world.open_gate();
    first.wait_for("[32/64]").signal(Signal::KILL).finish();
    assert!(started(&world).len() < 64);

    let report = world.run(&args).exits(0).says("Resuming").json();
    let all: Vec<String> = (1..=8).flat_map(|a| (1..=8).map(move |b| format!("{a}{b}"))).collect();
    assert_eq!(started(&world), all);
    let runs = report["runs"].as_array().unwrap();
    assert!(
        runs.len() == 64
            && runs.iter().all(|run| run["state"] == "succeeded")
            && runs[0]["metrics"]["loss"] == 1.1
    );
    let calls: Vec<i64> = world
        .journal()
        .iter()
        .filter(|call| call["path"].as_str().unwrap().starts_with("/v2"))
        .map(|call| call["at"].as_i64().unwrap())
        .collect();
    let busiest = calls
        .iter()
        .map(|from| calls.iter().filter(|at| (*from..from + 60_000).contains(at)).count())
        .max()
        .unwrap();
    println!(
        "{} pods, ${:.2} of $1.50, {} calls, at most {busiest} in a minute",
        world.pods().len(),
        billed(&world),
        calls.len()
    );
    assert!(busiest < 60 && billed(&world) <= 1.5);
    world.assert_no_pod_is_left();
}

#[test]
fn a_trial_whose_outputs_did_not_arrive_keeps_its_pod_and_stops_the_sweep() {
    let world = World::new(json!({}));
    world.write("out/2/res", "a file where the folder should go");
    let job = ["--command", "mkdir res; echo {x} >res/a", "--output", "res", "--into", "out"];
    world.run(&[&["sweep", "--param", "x=1,2,3", "--parallel", "1"][..], &job].concat()).exits(4);
    world.run(&["pull", "trial-2", "--into", "saved"]).exits(0);
    assert_eq!((world.read("saved/res/a").as_str(), world.path("out/3").exists()), ("2\n", false));
    world.assert_no_pod_is_left();
}
