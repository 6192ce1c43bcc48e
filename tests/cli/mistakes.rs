//! Job files in the wrong format, commands that `sh` would not run as the user expects, and damaged records.

use serde_json::json;

use crate::harness::*;

const SET_E: &str = "add `set -e` as its first line";

#[test]
fn a_yaml_or_json_job_file_is_named_as_such_with_the_next_step() {
    let world = World::offline();
    let yaml = "resources:\n  accelerators: A100:1\nrun: python train.py\n";
    let json = r#"{ "command": "true" }"#;
    let cases = [
        ("sky.yaml", yaml, "YAML"),
        ("sky.yml", yaml, "YAML"),
        ("yaml.toml", yaml, "YAML"),
        ("job.json", json, "JSON"),
        ("json.toml", json, "JSON"),
    ];
    for (name, content, format) in cases {
        world.write(name, content);
        world
            .run(&[name])
            .exits(2)
            .says(&format!("{name} is {format}, but job files are TOML"))
            .says("gpudeploy init");
    }
}

#[test]
fn a_conda_environment_given_as_a_job_file_is_answered_with_its_flag() {
    let world = World::offline();
    world.write("environment.yml", "name: train\ndependencies:\n  - numpy\n");
    world.run(&["environment.yml"]).exits(2).says("--requirements environment.yml");
}

#[test]
fn a_mistake_in_toml_is_still_reported_with_its_line() {
    let world = World::offline();
    world.write("job.toml", "command = 'true'\nname: train\n");
    world.run(&["job.toml"]).exits(2).says("job.toml, line 2");
}

#[test]
fn a_command_of_several_lines_gets_a_warning_unless_it_stops_at_an_error() {
    let world = World::offline();
    let plan = |flag: &str, command: &str| world.run(&["plan", flag, command]).exits(0);
    plan("--command", "mkdir out\ntouch out/a").says("the command has several lines").says(SET_E);
    plan("--trial", "mkdir out\ntouch out/a").says("the trial has several lines");
    for command in [
        "set -eu\nmkdir out\ntouch out/a",
        "mkdir out &&\n  touch \\\n  out/a",
        "bash -c 'mkdir out\ntouch out/a'",
        "sh -e <<END\nmkdir out\ntouch out/a\nEND",
    ] {
        let stderr = plan("--command", command).stderr;
        assert!(!stderr.contains(SET_E), "{command}: {stderr}");
    }
}

#[test]
fn source_is_answered_with_the_form_that_sh_has() {
    const FIX: &str = "write `. ./env.sh` instead";
    let world = World::offline();
    world.write("env.sh", "export A=1\n");
    let plan = |command: &str, more: &[&str]| {
        world.run(&[&["plan", "--upload", "env.sh", "--command", command], more].concat())
    };
    plan("source env.sh\ntouch a", &[]).exits(0).says("uses `source`").says(FIX);
    // Here nothing runs after the failure, so the job is refused.
    plan("source env.sh && touch a", &[]).exits(2).says(FIX);
    // The `sh` of another image may be bash, so the job only gets a warning.
    plan("source env.sh && touch a", &["--image", "example/own:1"]).exits(0).says(FIX);
    for command in
        [". ./env.sh && touch a", "bash -c 'source env.sh && touch a'", "echo source env.sh"]
    {
        let stderr = plan(command, &[]).exits(0).stderr;
        assert!(!stderr.contains("works in bash"), "{command}: {stderr}");
    }
}

/// Cuts off the record of the run with this name, and returns the run's id.
fn damage_record(world: &World, name: &str) -> String {
    let ledger = rusqlite::Connection::open(world.home().join("ledger.sqlite")).unwrap();
    let statement = "UPDATE runs SET record = substr(record, 1, 40) WHERE name = ?1 RETURNING id";
    ledger.query_row(statement, [name], |row| row.get(0)).unwrap()
}

#[test]
fn a_damaged_run_is_named_once_and_does_not_hide_the_others() {
    let world = World::new(json!({}));
    world.job("sleep 600", &["--detach", "--name", "bad"]).exits(0);
    world.kill_guardian();
    world.job("sleep 600", &["--detach", "--name", "good"]).exits(0);
    let id = damage_record(&world, "bad");
    let damaged = format!("the record of run {id} in the ledger is damaged");
    let list = |args: &[&str]| {
        let ran = world.run(args).exits(0);
        assert_eq!(ran.stderr.matches(&damaged).count(), 1, "{ran:?}");
        ran
    };
    for command in ["ps", "cost"] {
        let report = list(&[command, "--json"]).json();
        assert_eq!(report["runs"].as_array().unwrap().len(), 1);
        assert_eq!(report["damaged_runs"], json!([id]));
    }
    assert!(list(&["ps"]).stdout.contains(&format!("belongs to run {id}")));
    for command in ["logs", "attach", "pull", "down"] {
        world.run(&[command, "bad"]).exits(2).says(&damaged).says("down --all");
    }
    world.run(&["gc"]).exits(0);
    let report = list(&["down", "--all", "--json"]).json();
    assert_eq!(report["runs"][0]["state"], "stopped");
    assert_eq!(report["terminated"].as_array().unwrap().len(), 2);
    world.assert_no_pod_is_left();
}

#[test]
fn the_guardian_of_a_damaged_run_rents_no_other_pod_after_down_all() {
    let world = World::new(json!({}));
    world.job("sleep 600", &["--detach", "--name", "bad", "--checkpoint", "ck"]).exits(0);
    eventually("the guardian's supervision", || {
        let id = world.run(&["ps", "--json"]).json()["runs"][0]["run"].take();
        let lock = std::fs::File::open(
            world.home().join("runs").join(id.as_str()?).join("supervisor.lock"),
        );
        lock.ok()?.try_lock_shared().is_err().then_some(())
    });
    damage_record(&world, "bad");
    world.run(&["down", "--all"]).exits(0);
    eventually("the guardian's end", || {
        assert_eq!(world.pods().len(), 1);
        world.guardians().is_empty().then_some(())
    });
    world.assert_no_pod_is_left();
}

#[test]
fn a_sweep_with_a_damaged_run_is_not_resumed_but_a_new_one_can_start() {
    let world = World::new(json!({}));
    let sweep = |flag: &str| {
        let grid = ["--param", "x=1,2", "--command", "echo loss={x}"];
        world.run(&[&["sweep", "--gpu-type", "L40S", "--max-cost", "1", flag], &grid[..]].concat())
    };
    sweep("--fresh").exits(0);
    let id = damage_record(&world, "trial-1");
    let pods = world.pods().len();
    sweep("--resume").exits(2).says(&id).says("not known how much sweep").says("--fresh");
    assert_eq!(world.pods().len(), pods);
    sweep("--fresh").exits(0);
}
