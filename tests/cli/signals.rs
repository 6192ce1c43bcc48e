//! A client that is stopped or blocked, and the signals that reach a job.

use std::io::Read;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;
use crate::line::Shape;

#[test]
fn a_stopped_client_hands_over_to_the_guardian_and_catches_up_later() {
    // It is stopped during the job, or during the trial.
    each([false, true], |is_in_trial| {
        let mut world = World::new(json!({}));
        world.slow_down(Shape::down(100.0));
        let wait = format!("echo waiting; {}", world.gate());
        let (trial, job) = if is_in_trial { (&*wait, "true") } else { ("true", &*wait) };
        let job = format!("{job}; echo finished; echo done >model");
        let mut run =
            world.start_job(&job, &["--trial", trial, "--output", "model", "--linger", "30s"]);
        run.wait_for("waiting\n").signal(Signal::STOP);
        world.open_gate();
        world.wait_until_nothing_bills();
        assert_eq!(world.read("out/model"), "done\n");

        let ran = run.signal(Signal::CONT).finish().exits(0).says("took over the run");
        assert_eq!(
            ["waiting\n", "finished\n"].map(|line| ran.stderr.matches(line).count()),
            [1, 1],
            "{}",
            ran.stderr
        );
        assert_eq!((&ran.json()["state"], world.pods().len()), (&json!("succeeded"), 1));
    });
}

#[test]
fn a_client_that_comes_back_during_the_job_can_still_stop_it() {
    let world = World::new(json!({}));
    let mut run = world.start_job(
        "trap 'echo saved >model; exit' TERM; echo started; sleep 600 & wait",
        &["--output", "model"],
    );
    run.wait_for("started\n").signal(Signal::STOP);
    let ledger = rusqlite::Connection::open(world.home().join("ledger.sqlite")).unwrap();
    let term = || {
        ledger
            .query_row("SELECT record ->> '$.supervisor_term' FROM runs", [], |row| {
                row.get::<_, u32>(0)
            })
            .ok()
    };
    eventually("the takeover", || term().filter(|term| *term > 1));
    run.signal(Signal::CONT).wait_for("took over the run").signal(Signal::INT).finish().exits(130);
    assert_eq!(world.read("out/model"), "saved\n");
    world.assert_no_pod_is_left();
}

#[test]
fn a_pager_that_stops_reading_loses_neither_the_outputs_nor_a_line() {
    let world = World::new(json!({}));
    let args = [
        "--gpu-type",
        "L40S",
        "--into",
        "out",
        "--output",
        "model",
        "--linger",
        "30s",
        "--command",
        "seq 200000; echo done >model",
    ];
    let mut client =
        world.command(&args).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    world.wait_until_nothing_bills();
    let model = std::fs::read_to_string(world.path("out/model"));
    let mut printed = String::new();
    client.stdout.take().unwrap().read_to_string(&mut printed).unwrap();
    assert!(client.wait().unwrap().success());
    assert_eq!(model.unwrap(), "done\n");
    assert!(printed.lines().eq((1..=200_000).map(|number| number.to_string())));
}

#[test]
fn sigterm_reaches_each_process_of_a_job_once() {
    let train = "import signal, time
def save(*_):
    time.sleep(0.2)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    time.sleep(1)
    open('ck', 'w').write('saved')
    exit()
signal.signal(signal.SIGTERM, save)
print('started', flush=True)
time.sleep(600)";
    // Like torchrun, it starts its worker in a new session. It passes the signal on, or only exits.
    let launcher = "import os, signal, subprocess, sys, time
worker = subprocess.Popen([sys.executable, 'train.py'], start_new_session=True)
def stop(*_):
    time.sleep(0.5)
    os.killpg(worker.pid, signal.SIGTERM) if sys.argv[1] == 'relays' else os._exit(0)
signal.signal(signal.SIGTERM, stop)
print('launched', flush=True)
worker.wait()";
    let commands = [
        "echo launched; timeout 6h python3 train.py; true",
        "echo launched; setsid -w env -i PATH=$PATH python3 train.py; true",
        "python3 launch.py relays",
        "python3 launch.py exits",
    ];
    each(commands, |command| {
        // A rehearsal has a process namespace of its own, as a container does.
        let world = World::offline();
        world.write("train.py", train);
        world.write("launch.py", launcher);
        let mut run =
            world.start_job(command, &["--rehearse", "--upload", "train.py", "--output", "ck"]);
        run.wait_for("launched\n").wait_for("started\n").signal(Signal::INT).finish().exits(130);
        assert_eq!(world.read("out/ck"), "saved", "{command}");
    });
}

#[test]
fn a_daemon_ends_with_its_job_so_that_its_log_can_be_copied() {
    let mut world = World::new(json!({}));
    world.slow_down(Shape::down(100.0));
    let daemon = "for n in $(/usr/bin/seq 3000); do echo $n >>res/log; /bin/sleep 0.01; done";
    let job = format!(
        "mkdir res; (setsid env -i /bin/sh -c '{daemon}' >/dev/null 2>&1 &); until [ -s res/log ]; do sleep 0.1; done"
    );
    world.job(&job, &["--output", "res"]).exits(0);
    assert!(world.read("out/res/log").starts_with("1\n"));
    world.assert_no_pod_is_left();
}

#[test]
fn a_job_can_signal_its_own_group_and_has_the_default_for_every_signal() {
    let world = World::new(json!({}));
    let report =
        world.job("grep SigIgn /proc/self/status; trap '' TERM; kill 0; exit 7", &[]).exits(1);
    let ignored = report.stderr.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap();
    assert_eq!(u64::from_str_radix(ignored.trim(), 16).unwrap() & 0b110, 0, "SIGINT and SIGQUIT");
    assert_eq!(report.json()["exit_code"], 7);
}

#[test]
fn sigterm_to_the_pods_first_process_lets_the_job_save_and_the_next_pod_resumes_from_that() {
    let world = World::new(json!({}));
    // The first process leads the container's Unix session.
    let job = format!(
        "if [ -e ck ]; then cp ck model; exit; fi; cut -d' ' -f6 /proc/$$/stat >{}; trap 'echo saved >ck; exit' TERM; echo started; sleep 600 & wait",
        world.outside("first")
    );
    let mut run = world.start_job(&job, &["--checkpoint", "ck", "--output", "model"]);
    run.wait_for("started\n");
    signal(
        std::fs::read_to_string(world.outside("first")).unwrap().trim().parse().unwrap(),
        Signal::TERM,
    );
    run.finish().exits(0);
    assert_eq!(world.read("out/model"), "saved\n");
    world.assert_no_pod_is_left();
}
