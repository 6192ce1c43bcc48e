//! `compare` on what real trainers wrote, and on what it must not pass.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Ran, World, each, files_under, fixture, repository};

fn compare(world: &World, baseline: &str, candidate: &str, more: &[&str]) -> Ran {
    world.run(&[&["compare", "--baseline", baseline, "--candidate", candidate], more].concat())
}

fn compare_logs(baseline: &str, candidate: &str, more: &[&str]) -> Ran {
    let world = World::offline();
    world.write("old.log", baseline);
    world.write("new.log", candidate);
    compare(&world, "old.log", "new.log", more)
}

fn row<'a>(report: &'a Value, name: &str) -> &'a Value {
    let found = report["metrics"].as_array().unwrap().iter().find(|row| row["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {report}"))
}

#[test]
fn a_real_trainers_repeat_raises_no_alarm_and_its_regression_fails() {
    // The values are those that each trainer printed, for the baseline and for the regression.
    let trainers = [
        ("transformers", "", "eval_accuracy", [0.5195, 0.4609]),
        ("lightning", "", "test_acc", [0.8457, 0.4902]),
        ("stable_baselines3", "", "rollout/ep_rew_mean", [9.97, 5.2]),
        ("keras", "/history.csv", "val_accuracy", [0.8379, 0.4619]),
    ];
    each(trainers, |(trainer, file, metric, printed)| {
        let world = World::offline();
        for ending in [".log", file] {
            let path = |run: &str| fixture(&format!("trainers/{trainer}/{run}{ending}"));
            let against = |run| compare(&world, &path("baseline"), &path(run), &["--json"]);
            let healthy = against("repeat").exits(0).json();
            assert_eq!(healthy["warnings"], json!([]), "{trainer}{ending}");
            let regressed = against("regressed").exits(1).json();
            let row = row(&regressed, metric);
            assert_eq!(row["verdict"], "fail", "{trainer}{ending}");
            for (side, printed) in ["baseline", "candidate"].into_iter().zip(printed) {
                let read = row[side].as_f64().unwrap();
                assert!((read / printed - 1.0).abs() < 1e-3, "{trainer}{ending}: {row}");
            }
        }
    });
}

#[test]
fn the_recordings_hold_no_path_of_the_machine_that_made_them() {
    let path =
        regex::bytes::Regex::new(r"(?-u)/(?:tmp|home|root|Users|usr|opt|var|work)/").unwrap();
    let files = files_under(&repository("tests/fixtures/trainers"));
    assert!(!files.is_empty());
    for file in files {
        let name = file.file_name().unwrap().to_string_lossy();
        assert!(!name.contains("tfevents") || name.contains(".host."), "{name}");
        assert!(!path.is_match(&fs::read(&file).unwrap()), "{}", file.display());
    }
}

#[test]
fn an_event_file_that_is_cut_short_or_damaged_does_not_pass() {
    let world = World::offline();
    let files = files_under(&repository("tests/fixtures/trainers/stable_baselines3/baseline"));
    let mut events = fs::read(&files[0]).unwrap();
    world.write("whole", &events);
    world.write("cut", &events[..100]);
    let last = events.len() - 1;
    events[last] ^= 1;
    world.write("damaged", &events);
    compare(&world, "whole", "whole", &[]).exits(0);
    compare(&world, "whole", "cut", &[]).exits(6).says("cut short");
    compare(&world, "whole", "damaged", &[]).exits(2).says("damaged");
}

#[test]
fn a_slower_candidate_fails_in_any_unit_of_time() {
    let cases = [
        ("55 seconds", "12 minutes", [55.0, 720.0]),
        ("50 minutes", "2 hours", [3000.0, 7200.0]),
        ("50 mins", "2 hrs", [3000.0, 7200.0]),
        ("1m 05s", "1m 58s", [65.0, 118.0]),
        ("1h 2m", "1h 55m", [3720.0, 6900.0]),
    ];
    each(cases, |(old, new, seconds)| {
        let [old, new] = [old, new].map(|time| format!("loss=1\nelapsed: {time}\n"));
        let time = &compare_logs(&old, &new, &["--json"]).exits(1).json()["time"];
        assert_eq!(json!([time["baseline"], time["candidate"]]), json!(seconds), "{new}");
    });
}

#[test]
fn an_unknown_unit_is_inconclusive_and_its_line_is_quoted() {
    let ran = compare_logs("loss=1\nelapsed: 50 minutes", "loss=1\nelapsed: 2 shifts", &["--json"]);
    let report = ran.exits(6).json();
    assert!(report["reason"].as_str().unwrap().contains("`elapsed: 2 shifts`"), "{report}");
}

#[test]
fn same_limits_a_change_in_both_directions() {
    let cases = [
        ("0.96", "loss:same", 0),
        ("0.0", "loss:same", 1),
        ("1.06", "loss:same", 1),
        ("0.9", "loss:same:20%", 0),
    ];
    each(cases, |(loss, metric, code)| {
        let ran =
            compare_logs("loss=1.0", &format!("loss={loss}"), &["--json", "--metric", metric]);
        assert_eq!(row(&ran.exits(code).json(), "loss")["better"], "same");
    });
}

#[test]
fn an_improvement_too_large_to_believe_passes_with_a_warning() {
    compare_logs("loss=1.0", "loss=0.0", &[]).exits(0).says("too large").says("loss:same");
    let believable = compare_logs("loss=1.0", "loss=0.9", &["--json"]).exits(0).json();
    assert_eq!(believable["warnings"], json!([]));
}

#[test]
fn what_was_seen_and_not_compared_is_listed() {
    let log = "step 9 loss=0.5 val_acc=0.8 grad_norm=1.5";
    let listed =
        |more: &[&str]| compare_logs(log, log, more).exits(0).json()["not_compared"].clone();
    assert_eq!(listed(&["--json"]), json!(["grad_norm"]));
    assert_eq!(listed(&["--json", "--metric", "loss"]), json!(["val_acc", "grad_norm"]));
    assert!(compare_logs(log, log, &[]).stdout.contains("Seen and not compared: grad_norm."));
}

#[test]
fn a_log_that_ends_in_an_error_never_passes_and_one_that_went_on_does() {
    let crash =
        "Traceback (most recent call last):\n  File \"t.py\", line 3, in <module>\nMemoryError\n";
    let healthy = "epoch 1 loss 0.6\nepoch 2 loss 0.5\n";
    let ran = compare_logs(healthy, &format!("{healthy}{crash}"), &["--json"]);
    assert!(
        ran.json()["verdict"] == "inconclusive" && ran.stdout.contains("new.log ends in an error"),
        "{ran:?}"
    );
    compare_logs(healthy, &format!("ConnectionError: retrying\n{healthy}"), &[]).exits(0);
}
