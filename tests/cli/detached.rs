//! Leaving a run, coming back to it, and picking up after a failure.

use rustix::process::Signal;
use serde_json::json;

use crate::checkpoints::wait_for_a_checkpoint;
use crate::harness::*;

#[test]
fn a_detached_run_can_be_looked_into_and_attached_to() {
    let world = World::new(json!({}));
    let job = format!(
        "echo early >model; echo one; {}; echo two; echo late >model; exit 4",
        world.gate()
    );
    let started = world
        .job(&job, &["--detach", "--name", "dqn", "--output", "model"])
        .exits(0)
        .says("not yet tested on this account")
        .json();
    assert_eq!(
        (&started["state"], &started["pods"][0]["terminated"]),
        (&json!("running"), &json!(false))
    );
    let (id, listed) =
        (started["run"].as_str().unwrap(), world.run(&["ps", "--json"]).exits(0).json());
    assert!(listed["runs"][0]["run"] == id && listed["usd_per_hour"].as_f64() > Some(1.09));

    let (mut follower, mut attached) =
        (world.start(&["logs", "-f", &id[..4]]), world.start(&["attach", "dqn", "--json"]));
    follower.wait_for("one\n");
    attached.wait_for("one\n");
    assert_eq!(world.run(&["logs", "last"]).exits(0).stdout, "one\n");
    assert_eq!(world.run(&["exec", id, "--", "cat", "model"]).exits(0).stdout, "early\n");
    assert_eq!(
        world.run(&["exec", id, "--json", "--", "sh", "-c", "exit 9"]).exits(1).json()["exit_code"],
        9
    );
    assert_eq!(world.run(&["pull", id, "--into", "peek", "--json"]).exits(0).json()["from"], "pod");
    assert_eq!(world.read("peek/model"), "early\n");

    world.open_gate();
    let report = attached.finish().exits(1).says("one\ntwo\n").json();
    assert_eq!((&report["exit_code"], &report["pods"][0]["terminated"]), (&json!(4), &json!(true)));
    assert_eq!(
        (follower.finish().exits(0).stdout.as_str(), world.read("out/model").as_str()),
        ("one\ntwo\n", "late\n")
    );
    world.run(&["pull", id, "--into", "again"]).exits(0);
    assert_eq!(world.read("again/model"), "late\n");
    world.job("true", &["--detach"]).exits(0).says("That has worked on this account");
}

#[test]
fn under_nohup_a_hang_up_changes_nothing() {
    let world = World::new(json!({}));
    let job = format!("echo started; {}; echo done", world.gate());
    let args = [BINARY, "--json", "--gpu-type", "L40S", "--command", &job];
    let mut run = Started::new(&mut world.program("nohup", &args));
    run.wait_for("started\n").signal(Signal::HUP);
    world.open_gate();
    assert_eq!(run.finish().exits(0).says("done\n").json()["state"], "succeeded");
    world.assert_no_pod_is_left();
}

#[test]
fn a_hang_up_during_the_job_detaches_and_the_guardian_brings_the_outputs_home() {
    let world = World::new(json!({}));
    let mut run = world.start_job(
        &format!("echo started; {}; echo done >model", world.gate()),
        &["--output", "model"],
    );
    assert_eq!(
        run.wait_for("started\n").signal(Signal::HUP).finish().exits(0).json()["state"],
        "running"
    );
    world.open_gate();
    world.wait_until_nothing_bills();
    assert_eq!(world.read("out/model"), "done\n");
}

#[test]
fn a_job_that_ended_with_everything_local_dead_waits_to_be_collected() {
    let world = World::new(json!({}));
    world
        .job(
            &format!(
                "{}; echo bye; echo done >model; touch {}",
                world.gate(),
                world.outside("ended")
            ),
            &["--detach", "--output", "model"],
        )
        .exits(0);
    world.kill_guardian();
    world.open_gate();
    eventually("the job's end", || std::fs::exists(world.outside("ended")).unwrap().then_some(()));
    assert_eq!(world.run(&["attach", "last"]).exits(0).stdout, "bye\n");
    assert_eq!(world.read("out/model"), "done\n");
    world.assert_no_pod_is_left();
}

#[test]
fn results_that_nobody_came_for_are_said_to_be_lost_and_the_job_is_not_run_again() {
    let world = World::new(json!({}));
    world
        .job(
            &format!("{}; echo done >model", world.gate()),
            &["--detach", "--checkpoint", "model", "--linger", "2s"],
        )
        .exits(0)
        .says("for 2.0s after the job");
    world.kill_guardian();
    world.open_gate();
    assert_eq!(world.wait_until_nothing_bills()[0]["ended_by"], "pod");
    assert_eq!(
        world.run(&["attach", "--json"]).exits(4).says("not saved: model").json()["cause"],
        "results-expired"
    );
    assert_eq!(world.pods().len(), 1);
}

#[test]
fn down_saves_the_outputs_whether_or_not_anything_supervises_the_run() {
    each([false, true], |is_unwatched| {
        let world = World::new(json!({}));
        world
            .job(
                "trap 'echo saved >model; exit' TERM; echo started; sleep 600 & wait",
                &["--detach", "--output", "model"],
            )
            .exits(0);
        world.start(&["logs", "-f"]).wait_for("started\n");
        if is_unwatched {
            world.kill_guardian();
        }
        let folder = format!("Outputs (simulated): {}", world.path("out").display());
        let said = world.run(&["down", "last", "--json"]).exits(0).says(&folder).json();
        assert_eq!(
            (&said["terminated"][0], &said["runs"][0]["state"]),
            (&world.pods()[0]["id"], &json!("stopped"))
        );
        assert_eq!(world.read("out/model"), "saved\n");
        world.assert_no_pod_is_left();
        world.run(&["down", "last"]).exits(0);
    });
}

#[test]
fn a_rehearsal_can_be_detached_too_and_needs_no_key() {
    let world = World::offline();
    world.job("echo started; sleep 600", &["--detach", "--rehearse"]).exits(0);
    world.start(&["logs", "-f"]).wait_for("started\n");
    assert!(world.run(&["ps"]).exits(0).stdout.contains("running (simulated)"));
    assert!(world.run(&["down", "--all"]).exits(0).stdout.contains("confirmed gone"));
}

#[test]
fn a_restarted_container_never_runs_the_job_twice() {
    each([false, true], |wipe| {
        let world = World::new(json!({}));
        let mut run = world.start_job(
            &format!(
                "echo x >>{}; echo half >model; echo started; sleep 600",
                world.outside("starts")
            ),
            &["--output", "model"],
        );
        run.wait_for("started\n");
        world.control(json!({ "restart": { "pod": world.pods()[0]["id"], "wipe": wipe } }));
        let report = run.finish().exits(4).json();
        assert_eq!(
            (&report["cause"], std::fs::read_to_string(world.outside("starts")).unwrap().as_str()),
            (&json!("container-restarted"), "x\n")
        );
        assert_eq!(
            (world.path("out/model").exists(), report["unsaved"][0]["path"] == "model"),
            (!wipe, wipe)
        );
        world.assert_no_pod_is_left();
    });
}

#[test]
fn after_a_lost_host_a_new_pod_resumes_from_the_last_checkpoint() {
    each([false, true], |has_volume| {
        let world = World::offline();
        let (volume, mount) = (world.outside(""), format!("v1:{}", world.outside("")));
        let world = world.with_runpod(
            json!({ "volumes": [{ "id": "v1", "data_center": "EU-RO-1", "folder": volume }] }),
        );
        let job = "if [ -e ckpt/step ]; then echo \"resumed from $(cat ckpt/step)\" >model; else mkdir ckpt; echo 41 >ckpt/step; sleep 600; fi";
        let flags = [
            "--checkpoint",
            "ckpt",
            "--checkpoint-every",
            "1s",
            "--output",
            "model",
            "--volume",
            &mount,
        ];
        let mut run = world.start_job(job, &flags[..if has_volume { 8 } else { 6 }]);
        let indexes = || {
            files_under(&if has_volume { volume.clone().into() } else { world.home() })
                .into_iter()
                .filter(|path| path.ends_with("checkpoint.json"))
        };
        eventually("a saved checkpoint", || {
            indexes().find(|path| std::fs::read_to_string(path).unwrap().contains("\"current\":0"))
        });
        world.control(json!({ "remove": world.pods()[0]["id"] }));
        let report = run.finish().exits(0).json();
        assert_eq!(
            (world.read("out/model").as_str(), &report["pods"][0]["fault"]),
            ("resumed from 41\n", &json!("host-lost"))
        );
        world.assert_no_pod_is_left();
    });
}

#[test]
fn a_pod_deleted_elsewhere_ends_a_run_that_has_no_checkpoint() {
    let world = World::new(json!({}));
    let mut run = world.start_job("echo started; sleep 600", &[]);
    run.wait_for("started\n");
    world.control(json!({ "remove": world.pods()[0]["id"] }));
    assert_eq!(run.finish().exits(4).json()["cause"], "host-lost");
    assert_eq!(world.pods().len(), 1);
}

#[test]
fn a_typo_is_mended_on_the_kept_pod_and_only_the_changed_file_is_sent() {
    let world = World::new(json!({}));
    world.job("true", &["--reuse"]).exits(2).says("no kept pod");
    world.write("data", "rows");
    world.write("job.sh", "ecoh oops");
    let flags = ["--upload", "data", "--output", "model", "--keep-on-failure", "15m"];
    let failed = world.job("sh job.sh", &flags).exits(1).says("The pod is kept").json();
    assert_eq!(failed["pods"][0]["terminated"], false);
    world
        .run(&["--gpu-type", "L4", "--reuse"])
        .exits(2)
        .says("differs from this job in its GPU type");

    world.write("job.sh", "cat data >model");
    let mended = world
        .job("sh job.sh", &[&flags[..], &["--reuse"]].concat())
        .exits(0)
        .says("1 file uploaded, 1 unchanged");
    assert!(!mended.stderr.contains("ecoh") && world.read("out/model") == "rows");
    let pods = world.pods();
    assert!(
        pods.len() == 1
            && pods[0]["name"].as_str().unwrap().contains(mended.json()["run"].as_str().unwrap())
    );
    world.assert_no_pod_is_left();
}

#[test]
fn a_kept_pod_ends_when_its_time_is_up_with_everything_local_dead() {
    let world = World::new(json!({}));
    world.job("exit 1", &["--keep-on-failure", "4s"]).exits(1);
    world.kill_guardian();
    assert_eq!(world.wait_until_nothing_bills()[0]["ended_by"], "pod");
}

#[test]
fn outputs_that_cannot_land_are_named_and_their_pod_is_kept_for_a_pull() {
    let world = World::new(json!({}));
    world.write("out/res", "a file where the folder should go");
    let report = world
        .job("mkdir res; echo a >res/a; echo b >b", &["--output", "res", "--output", "b"])
        .exits(4)
        .says("not saved: res/a")
        .json();
    assert_eq!(
        (&report["cause"], &report["exit_code"], world.read("out/b").as_str()),
        (&json!("outputs-not-saved"), &json!(0), "b\n")
    );
    world.run(&["pull", "--into", "elsewhere"]).exits(0);
    assert_eq!(world.read("elsewhere/res/a"), "a\n");
    world.run(&["down", "last"]).exits(0);
    world.assert_no_pod_is_left();
}

#[test]
fn a_checkpoint_outside_the_jobs_folder_is_put_back_where_the_job_looks() {
    let world = World::new(json!({}));
    let checkpoint = world.outside("ckpt");
    let job = format!(
        "if [ $GPUDEPLOY_ATTEMPT = 2 ]; then cp {checkpoint}/step model; else mkdir {checkpoint}; echo 41 >{checkpoint}/step; sleep 600; fi"
    );
    let mut run = world.start_job(
        &job,
        &["--checkpoint", &checkpoint, "--checkpoint-every", "1s", "--output", "model"],
    );
    wait_for_a_checkpoint(&world);
    std::fs::remove_dir_all(&checkpoint).unwrap();
    world.control(json!({ "remove": world.pods()[0]["id"] }));
    run.finish().exits(0);
    assert_eq!(world.read("out/model"), "41\n");
}

#[test]
fn an_old_checkpoint_never_replaces_a_newer_file() {
    let world = World::new(json!({}));
    let mut run = world.start_job(
        "echo old >ckpt; sleep 600",
        &["--checkpoint", "ckpt", "--checkpoint-every", "1s", "--attempts", "1"],
    );
    wait_for_a_checkpoint(&world);
    world.write("out/ckpt", "final");
    world.control(json!({ "remove": world.pods()[0]["id"] }));
    run.finish().exits(4).says("newer files are in its place");
    world.run(&["pull", "--into", "other"]).exits(0);
    assert_eq!(
        (world.read("out/ckpt"), world.read("other/ckpt")),
        ("final".into(), "old\n".into())
    );
}

#[test]
fn a_second_interrupt_during_the_download_is_no_success() {
    let world = World::new(json!({}));
    // Its download fails and is tried again, which leaves time for the interrupts.
    world.write("out/res", "a file where the folder should go");
    let mut run = world.start_job("mkdir res; echo a >res/a", &["--output", "res"]);
    let report = run
        .wait_for("it exited with code 0")
        .signal(Signal::INT)
        .signal(Signal::TERM)
        .finish()
        .exits(4)
        .json();
    assert!(report["unsaved"][0]["path"].as_str().unwrap().starts_with("res"), "{report}");
}

#[test]
fn down_keeps_a_pod_whose_outputs_did_not_arrive_and_a_pull_ends_it() {
    let world = World::new(json!({}));
    world.write("out/res", "a file where the folder should go");
    world
        .job(
            &format!("mkdir res; echo a >res/a; touch {}; sleep 600", world.outside("written")),
            &["--output", "res", "--detach", "--keep-on-failure", "1m"],
        )
        .exits(0);
    eventually("the output", || std::fs::metadata(world.outside("written")).ok());
    world.run(&["down", "--all"]).exits(4).says("its pod is kept");
    world.run(&["pull", "--into", "elsewhere"]).exits(0).says("confirmed gone");
    assert_eq!(world.read("elsewhere/res/a"), "a\n");
    world.assert_no_pod_is_left();
}

#[test]
fn a_job_whose_end_is_on_a_volume_that_cannot_be_read_is_not_called_lost() {
    let world = World::offline();
    let (volume, mount) = (world.outside(""), format!("v1:{}", world.outside("")));
    let world = world.with_runpod(
        json!({ "volumes": [{ "id": "v1", "data_center": "EU-RO-1", "folder": volume }] }),
    );
    world.job(&world.gate(), &["--volume", &mount, "--detach"]).exits(0);
    world.kill_guardian();
    world.control(json!({ "remove": world.pods()[0]["id"] }));
    assert_eq!(
        world.run(&["attach", "--json"]).exits(4).says("RUNPOD_S3_ACCESS_KEY_ID").json()["cause"],
        "end-unknown"
    );
}

#[test]
fn a_file_that_the_store_refused_is_pulled_from_this_machine_or_else_named() {
    let world = World::offline();
    let (volume, mount) = (world.outside(""), format!("v1:{}", world.outside("")));
    let job = format!(
        "mkdir -p {volume}/gpudeploy/$GPUDEPLOY_RUN/outputs/model/in-the-way; echo 1 >model"
    );
    world
        .job(
            &job,
            &["--rehearse", "--volume", &mount, "--rehearse-volume", &volume, "--output", "model"],
        )
        .exits(0)
        .says("not all in the store");
    assert_eq!(
        world.run(&["pull", "--into", "copy", "--json"]).exits(0).json()["from"],
        "this machine"
    );
    for folder in ["out", "copy"] {
        std::fs::remove_dir_all(world.path(folder)).unwrap();
    }
    assert_eq!(
        world.run(&["pull", "--into", "again", "--json"]).exits(4).json()["unsaved"][0]["path"],
        "model"
    );
}
