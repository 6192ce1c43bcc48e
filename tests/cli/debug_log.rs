//! The debug log, `bug-report`, and what is told of a pod that was replaced while nobody watched.

use serde_json::json;

use crate::harness::*;

fn kept_log(world: &World, run: &str) -> String {
    std::fs::read_to_string(world.home().join("runs").join(run).join("debug.log")).unwrap()
}

#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    let mut rest = text;
    for part in parts {
        rest =
            rest.split_once(part).unwrap_or_else(|| panic!("no `{part}` in order in:\n{text}")).1;
    }
}

#[test]
fn every_run_keeps_its_provider_calls_its_decisions_and_the_agents_log() {
    let world =
        World::new(json!({ "faults": [{ "on": "POST /v2/pods$", "effect": { "status": 429 } }] }));
    let ran = world.job("echo hello", &[]).exits(0);
    assert!(!ran.stderr.contains("POST /pods"), "{}", ran.stderr);
    let log = kept_log(&world, ran.json()["run"].as_str().unwrap());
    let calls = ["GET /catalog/gpus", "POST /pods: 429 ms=", "POST /pods: 201 ms="];
    assert_in_order(&log, &calls);
    let states = ["Unconfirmed", "Booting", "Checking", "Running", "Terminating", "Closed"];
    assert_in_order(&log, &states);
    let agent: Vec<&str> = log.lines().filter(|line| line.contains("] agent: ")).collect();
    assert_in_order(
        &agent.join("\n"),
        &["started, protocol", "Smoke check", "job: Running", "job: Ended"],
    );
}

#[test]
fn the_log_is_shown_by_the_flag_in_any_place_or_by_the_variable() {
    let mut world = World::new(json!({}));
    for args in [&["-v", "gpus", "--json"][..], &["gpus", "--json", "--verbose"]] {
        let ran = world.run(args).exits(0).says("GET /catalog/gpus");
        assert_eq!(ran.json()["prices"], "live");
    }
    world.run(&["-v", "--gpu-type", "L40S"]).exits(0).says("now Closed");
    for (value, shows_calls, shows_requests) in
        [("1", true, true), ("debug", true, true), ("info", true, false), ("off", false, false)]
    {
        let stderr = world.set("GPUDEPLOY_LOG", value).run(&["gpus"]).exits(0).stderr;
        let shown = (stderr.contains("runpod offers"), stderr.contains("GET /catalog"));
        assert_eq!(shown, (shows_calls, shows_requests), "{value}");
    }
}

#[test]
fn no_secret_is_in_the_log_on_stderr_or_in_a_bug_report() {
    let mut world = World::new(json!({}));
    world.set("HANDED", "named\"secret-1");
    let job = "echo \"$HANDED $RUNPOD_API_KEY\"; : --api-key inline-2 'https://me:login-3@host/x?sig=query-4'; \
               echo \"ValueError: $HANDED\" >&2; exit 3";
    let flags = [
        "-v",
        "--secret",
        "HANDED",
        "--env",
        "WANDB_TOKEN=variable-5",
        "--env",
        "OTHER=variable-6",
    ];
    let ran = world.job(job, &flags).exits(1);
    let run = ran.json()["run"].as_str().unwrap().to_owned();
    let token =
        std::fs::read_to_string(world.home().join("runs").join(&run).join("token")).unwrap();

    // The shell that makes the report need not have the run's secrets.
    world.set("HANDED", "");
    let path = world.run(&["bug-report", "--into", "new/folder", "--json"]).exits(0).json()["path"]
        .clone();
    let report = std::fs::read_to_string(path.as_str().unwrap()).unwrap();
    assert_in_order(
        &report,
        &[
            env!("CARGO_PKG_VERSION"),
            "SIMULATED",
            &run,
            "user-error",
            "--secret",
            "POST /pods",
            "agent: ",
            "record",
        ],
    );
    // The simulator's pod keys start with `rps_`.
    let secrets = [
        KEY,
        &token,
        "rps_",
        "secret-1",
        "inline-2",
        "login-3",
        "query-4",
        "variable-5",
        "variable-6",
    ];
    for text in [&ran.stderr, &kept_log(&world, &run), &report] {
        for secret in secrets {
            assert!(!text.contains(secret), "{secret} is in:\n{text}");
        }
    }
}

#[test]
fn a_secret_that_python_prints_with_escapes_is_masked_everywhere() {
    let mut world = World::new(json!({}));
    world.set("LOGIN", "first-half\nsecond'\"half");
    world.write(
        "a.py",
        "import os\nraise ValueError(f\"{os.environ['LOGIN']!r} {os.environ['PLAIN']}\")",
    );
    let ran =
        world.job("python3 a.py", &["--secret", "LOGIN", "--env", "PLAIN=any-variable"]).exits(1);
    world.set("LOGIN", "");
    let report =
        std::fs::read_to_string(world.run(&["bug-report"]).exits(0).stdout.trim()).unwrap();
    assert!(report.contains("ValueError: '***' ***"), "{report}");
    let listed = world.run(&["ps", "--json"]).stdout;
    for text in [&ran.stderr, &ran.stdout, &listed, &report] {
        assert!(!text.contains("half"), "{text}");
    }
}

#[test]
fn a_report_has_the_debug_log_though_the_ledger_is_damaged() {
    let world = World::new(json!({}));
    let run = world.job("true", &[]).exits(0).json()["run"].as_str().unwrap().to_owned();
    eventually("the guardian's exit", || world.guardians().is_empty().then_some(()));
    std::fs::write(world.home().join("ledger.sqlite"), [7; 9000]).unwrap();
    for args in [&["bug-report"][..], &["bug-report", &run[..4]]] {
        let path = world.run(args).exits(0).says("ledger cannot be read").stdout;
        assert!(path.contains(&run));
        assert_in_order(
            &std::fs::read_to_string(path.trim()).unwrap(),
            &["not a database", "POST /pods"],
        );
    }
}

#[test]
fn the_loss_of_the_last_allowed_pod_is_told_too() {
    let world = World::new(json!({}));
    let flags = ["--detach", "--checkpoint", "ckpt", "--attempts", "1"];
    world.job("echo started; sleep 600", &flags).exits(0);
    let mut attached = world.start(&["attach"]);
    attached.wait_for("started\n");
    world.control(json!({ "restart": { "pod": world.pods()[0]["id"], "wipe": true } }));
    attached.finish().exits(4).says("allowed by --attempts").says("no checkpoint had been saved");
    world.run(&["logs"]).exits(0).says("no other pod is rented");
    assert!(world.run(&["ps"]).exits(0).stdout.contains("no other pod is rented"));
}

#[test]
fn a_command_that_fails_before_it_has_a_run_can_be_reported_too() {
    let mut world = World::new(json!({}));
    world.set("RUNPOD_API_KEY", "rpa_EXPIRED0123456789");
    world.job("true", &[]).exits(2);
    let path = world.run(&["bug-report"]).exits(0).stdout;
    let report = std::fs::read_to_string(path.trim()).unwrap();
    assert_in_order(&report, &[": 401 ms=", "bad-key"]);
    assert!(!report.contains("rpa_EXPIRED"));
    world.run(&["bug-report", "nothing"]).exits(2).says("there is no run");
}

#[test]
fn attach_logs_and_ps_tell_that_a_detached_runs_pod_was_replaced() {
    let world = World::new(json!({}));
    let job = format!("echo started >&2; {}", world.gate());
    world.job(&job, &["--detach", "--checkpoint", "ckpt"]).exits(0);
    let mut attached = world.start(&["attach", "--json"]);
    attached.wait_for("started\n");
    world.control(json!({ "restart": { "pod": world.pods()[0]["id"], "wipe": true } }));
    attached.wait_for("starts over");
    world.open_gate();
    let attached = attached.finish().exits(0);

    let second = world.pods()[1]["id"].as_str().unwrap().to_owned();
    let events = ["container was restarted", &second, "no checkpoint had been saved"];
    for stderr in [&attached.stderr, &world.run(&["logs"]).exits(0).stderr] {
        assert_in_order(stderr, &[&["started\n"], &events[..], &["started\n"]].concat());
        assert_eq!(stderr.matches("container was restarted").count(), 1, "{stderr}");
    }
    assert_in_order(&world.run(&["ps"]).exits(0).stdout, &events);
    assert_eq!(attached.json()["events"].as_array().unwrap().len(), 3);
}

#[test]
fn a_run_that_down_stopped_says_so_and_shows_no_error() {
    let world = World::new(json!({}));
    let mut run = world.start_job("echo serving; sleep 600", &[]);
    run.wait_for("serving\n");
    world.run(&["down", "last"]).exits(0);
    let ran = run.finish().exits(130).says("stopped by `gpudeploy down`");
    for misleading in ["FAILED", "Ctrl-C", "error:"] {
        assert!(!ran.stderr.contains(misleading), "{}", ran.stderr);
    }
    assert_eq!(ran.json()["cause"], "interrupted");
}

#[test]
fn a_failed_run_records_whose_fault_it_was() {
    let cases = [
        (json!({}), "exit 3", "job"),
        (json!({ "hosts": [{ "is_stuck": true }] }), "true", "host"),
        (json!({ "sold_out": ["NVIDIA L40S"] }), "true", "provider"),
    ];
    each(cases, |(scenario, command, expected)| {
        let timeout = if expected == "host" { "2s" } else { "5m" };
        let ran =
            World::new(scenario).job(command, &["--attempts", "1", "--boot-timeout", timeout]);
        assert_eq!(ran.json()["fault_of"], expected);
    });
}
