//! Nothing destroys the only copy of a result.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_pod_with_outputs_that_did_not_arrive_is_never_reused() {
    let world = World::new(json!({}));
    world.write("out/res", "a file where the folder should go");
    let failed = world.job("mkdir res; echo a >res/a", &["--output", "res"]).exits(4);
    assert!(!failed.stderr.contains("--reuse"));
    world.job("true", &["--reuse"]).exits(2).says("has outputs that did not arrive");

    // `down` tries once more.
    std::fs::remove_file(world.path("out/res")).unwrap();
    world.run(&["down", "--all"]).exits(0);
    assert_eq!(world.read("out/res/a"), "a\n");
    world.assert_no_pod_is_left();
}

#[test]
fn two_runs_in_one_folder_keep_their_own_results() {
    let world = World::new(json!({}));
    // Both files have the same size and time.
    let run = |name, loss| {
        let job = format!("printf 'loss\\n{loss}\\n' >m.csv; touch -d 2020-01-01 m.csv");
        world.job(&job, &["--name", name, "--output", "m.csv"]).exits(0)
    };
    assert!(!run("good", "0.1").stderr.contains("earlier files"));
    let id = run("bad", "9.0").says("the earlier files of the same names are now in").json()["run"]
        .take();
    assert_eq!(world.read("out/m.csv"), "loss\n9.0\n");
    let kept = format!("out/gpudeploy-runs/before-{}", id.as_str().unwrap());
    assert!(
        world.read(&format!("{kept}/gpudeploy-run.json")).contains("good")
            && world.path(&kept).join("SIMULATED.txt").exists()
    );

    let compare = [
        "compare",
        "--baseline",
        "good",
        "--candidate",
        "bad",
        "--metric",
        "loss:lower",
        "--metrics-file",
        "m.csv",
        "--json",
    ];
    assert_eq!(world.run(&compare).exits(1).json()["verdict"], "fail");
    for (name, loss) in [("good", "0.1"), ("bad", "9.0"), ("good", "0.1")] {
        world.run(&["pull", name]).exits(0);
        assert_eq!(world.read("out/m.csv"), format!("loss\n{loss}\n"));
        assert!(world.read("out/gpudeploy-run.json").contains(&format!(r#""name": "{name}""#)));
    }

    std::fs::remove_dir_all(world.path("out/gpudeploy-runs")).unwrap();
    world.run(&compare).exits(2).says("is no longer the file that run");
    assert_eq!(
        unsaved(&world.run(&["pull", "bad", "--into", "other", "--json"]).exits(4).json()),
        ["m.csv"]
    );
    assert!(!world.path("other/m.csv").exists());
}

#[test]
fn a_price_above_the_limit_stops_the_job_and_saves_its_outputs_first() {
    let world = World::new(json!({}));
    let job = "trap 'echo saved >model; exit' TERM; echo started; while :; do echo working; sleep 0.2; done";
    let mut run = world.start_job(job, &["--output", "model", "--max-price", "2"]);
    run.wait_for("started\n");
    world.control(json!({ "price": { "pod": world.pods()[0]["id"], "usd_per_hour": 3.0 } }));
    // A few failed calls have the client ask Runpod about the pod at once.
    world.control(json!({ "set": { "faults": [{ "on": "POST /proxy", "effect": { "html": 502 }, "times": 9 }] } }));
    assert_eq!(run.finish().exits(3).json()["cause"], "over-max-price");
    assert_eq!(world.read("out/model"), "saved\n");
    world.assert_no_pod_is_left();
}

#[test]
fn with_the_account_key_revoked_a_failed_trials_pod_ends_itself_at_once() {
    let world = World::new(json!({}));
    let mut run =
        world.start_job("true", &["--trial", &format!("echo started; {}; exit 1", world.gate())]);
    run.wait_for("started\n");
    world.control(json!({ "set": { "key": "another" } }));
    world.open_gate();
    run.finish().exits(4);
    let state = client()
        .post(format!("{}/control", world.get("GPUDEPLOY_RUNPOD_URL")))
        .bearer_auth("another")
        .json(&json!("state"));
    assert_eq!(
        state.send().unwrap().json::<serde_json::Value>().unwrap()["pods"][0]["ended_by"],
        "pod"
    );
}

#[test]
fn an_output_with_the_name_of_our_report_is_kept() {
    let world = World::new(json!({}));
    world.job("echo mine >gpudeploy-run.json", &["--output", "gpudeploy-run.json"]).exits(0);
    assert_eq!(world.read("out/gpudeploy-run.json"), "mine\n");
}
