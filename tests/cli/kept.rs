//! What a user writes on a kept pod or a dev pod is saved, or named, before the pod ends.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;
use crate::http::{relay, reply};
use crate::line::Shape;

const KEEP: [&str; 4] = ["--keep", "10m", "--output", "res"];

/// Decides by its checksum whether a call to the pod is lost.
type Loses = Box<dyn FnMut(&str) -> bool + Send>;

/// Puts a proxy before the pods. It loses no call until it is given another rule.
fn lossy_proxy(world: &mut World) -> Arc<Mutex<Loses>> {
    let rule: Arc<Mutex<Loses>> = Arc::new(Mutex::new(Box::new(|_| false)));
    let (api, loses) = (world.get("GPUDEPLOY_RUNPOD_URL").to_owned(), rule.clone());
    let lossy = relay(&api, move |head, pass_on| {
        let checksum = head.lines().find(|line| line.starts_with("x-gpudeploy-blake3"));
        let is_lost = checksum.is_some_and(|call| loses.lock().unwrap()(call));
        if is_lost { reply("502 Bad Gateway", b"") } else { pass_on() }
    });
    let proxy = world.get("GPUDEPLOY_RUNPOD_PROXY").replace(&api, &lossy);
    world.set("GPUDEPLOY_RUNPOD_PROXY", proxy);
    rule
}

fn down(world: &World, code: i32) -> Value {
    world.run(&["down", "last", "--json"]).exits(code).json()["runs"][0].take()
}

fn edits_of(report: &Value) -> String {
    format!("edited-on-pod-{}", report["run"].as_str().unwrap())
}

#[test]
fn down_saves_outputs_whatever_their_times_and_pull_finds_them_afterwards() {
    let world = World::new(json!({}));
    let job = "mkdir res; echo one >res/a; echo same >res/b; echo model >model.bin";
    world.job(job, &[&KEEP[..], &["--output", "late"]].concat()).exits(0);
    world.on_pod("mv model.bin res/; echo two >res/a; echo here >late; touch -d 2020-01-01 late");
    world.write("out/res/b", "edited here");
    assert_eq!(unsaved(&down(&world, 0)), [""; 0]);
    let read = |folder| {
        ["res/a", "res/model.bin", "late"].map(|name| world.read(&format!("{folder}/{name}")))
    };
    assert_eq!(read("out"), ["two\n", "model\n", "here\n"]);
    assert_eq!(world.read("out/res/b"), "edited here");
    world.assert_no_pod_is_left();

    let pulled = world.run(&["pull", "last", "--into", "again", "--json"]).exits(4).json();
    assert_eq!((read("again"), unsaved(&pulled)), (read("out"), vec!["res/b"]));
}

#[test]
fn a_later_output_that_did_not_arrive_keeps_its_pod_from_down_and_reuse() {
    each(["last", "--all"], |which| {
        let world = World::new(json!({}));
        world.job("mkdir res", &KEEP).exits(0);
        world.on_pod("echo better >res/model");
        world.write("out/res/model/in-the-way", "");
        world.run(&["down", which]).exits(4).says("not saved: res/model").says("its pod is kept");
        world.job("rm -r res", &["--reuse"]).exits(2).says("outputs that did not arrive");
        world.run(&["pull", "last", "--into", "rescued"]).exits(0);
        assert_eq!(world.read("rescued/res/model"), "better\n");
        world.assert_no_pod_is_left();
    });
}

#[test]
fn reuse_first_saves_the_outputs_that_were_written_after_the_job() {
    let world = World::new(json!({}));
    world.job("mkdir res", &KEEP).exits(0);
    world.on_pod("echo mine >res/model; echo also >notes");
    let edits = edits_of(&world.run(&["show", "--json"]).json());
    world.job("rm -r res notes", &["--reuse"]).exits(0).says(&edits);
    assert_eq!(world.read(&format!("out/{edits}/notes")), "also\n");
    assert_eq!((world.read("out/res/model").as_str(), world.creates().len()), ("mine\n", 1));
}

#[test]
fn down_saves_though_the_first_try_of_each_call_is_lost() {
    let mut world = World::new(json!({}));
    let rule = lossy_proxy(&mut world);
    world.job("echo one >res", &KEEP).exits(0);
    world.on_pod("echo better >res; echo mine >notes");
    let mut tried = HashSet::new();
    *rule.lock().unwrap() = Box::new(move |call| tried.insert(call.to_owned()));
    let edits = edits_of(&down(&world, 0));
    assert_eq!(world.read("out/res"), "better\n");
    assert_eq!(world.read(&format!("out/{edits}/notes")), "mine\n");
    world.assert_no_pod_is_left();
}

#[test]
fn a_silent_kept_pod_is_spared_once_and_only_if_it_was_worked_on() {
    each([true, false], |is_worked_on| {
        let mut world = World::new(json!({}));
        let rule = lossy_proxy(&mut world);
        world.job("mkdir res", &KEEP).exits(0);
        if is_worked_on {
            world.on_pod("echo mine >res/model");
        }
        *rule.lock().unwrap() = Box::new(|_| true);
        if is_worked_on {
            world.run(&["down", "last"]).exits(4).says("the pod does not answer");
            *rule.lock().unwrap() = Box::new(|_| false);
        }
        down(&world, 0);
        assert_eq!(world.path("out/res/model").exists(), is_worked_on);
        world.assert_no_pod_is_left();
    });
}

#[test]
fn down_waits_out_a_proxy_that_fails_for_most_of_a_minute_during_the_job() {
    let mut world = World::new(json!({}));
    let rule = lossy_proxy(&mut world);
    world.job("echo model >res; sleep 600", &["--detach", "--output", "res"]).exits(0);
    world.on_pod("until [ -s res ]; do sleep 0.1; done");
    let cut_at = std::time::Instant::now();
    *rule.lock().unwrap() = Box::new(move |_| cut_at.elapsed().as_secs() < 50);
    world.run(&["down", "last"]).exits(0).says("waiting for the pod to answer");
    assert_eq!(world.read("out/res"), "model\n");
    world.assert_no_pod_is_left();
}

#[test]
fn an_interrupt_during_down_names_the_output_and_leaves_its_pod() {
    let mut world = World::new(json!({}));
    world.slow_down(Shape::down(8.0));
    world.job("mkdir res", &KEEP).exits(0);
    world.on_pod("head -c 100M /dev/urandom >res/big");
    for _ in 0..2 {
        let mut stopping = world.start(&["down", "last"]);
        stopping.wait_for("written after the job").signal(Signal::INT);
        stopping.finish().exits(4).says("not saved: res/big");
    }
    assert_eq!(world.on_pod("wc -c <res/big").trim(), (100 << 20).to_string());
    world.run(&["down", "last", "--now"]).exits(0);
    world.assert_no_pod_is_left();
}

#[test]
fn edits_that_this_machine_cannot_take_keep_their_pod_until_they_are_pulled() {
    each([true, false], |is_dev| {
        let world = World::new(json!({}));
        let run = match is_dev {
            true => world.dev(&[]),
            false => world.job("true", &["--keep", "10m"]).exits(0).json(),
        };
        world.on_pod("echo mine >notes");
        let edits = edits_of(&run);
        world.write(&format!("out/{edits}"), "in the way");
        assert!(unsaved(&down(&world, 4)).contains(&"notes"));
        world.run(&["pull", "last", "--into", "rescued"]).exits(0);
        assert_eq!(world.read(&format!("rescued/{edits}/notes")), "mine\n");
        world.assert_no_pod_is_left();
        assert_eq!(unsaved(&down(&world, 0)), [""; 0]);
    });
}

#[test]
fn a_dev_pod_saves_old_files_too_and_names_what_it_leaves() {
    let world = World::new(json!({}));
    world.write("same", "uploaded");
    world.dev(&["--upload", "same"]);
    world.on_pod("head -c 3M /dev/zero >big.ipynb; echo old >copied; touch -d 2020-01-01 copied");
    let stopped = world.run(&["down", "last", "--json"]).exits(0).says("not saved: big.ipynb");
    let report = &stopped.json()["runs"][0];
    assert_eq!(unsaved(report), ["big.ipynb"]);
    assert_eq!(names_under(&world.path("out").join(edits_of(report))), ["copied"]);
}

#[test]
fn an_edit_during_the_job_of_a_kept_pod_is_saved() {
    let world = World::new(json!({}));
    world.write("code", "first");
    world.job(&world.gate(), &["--detach", "--keep", "10m", "--upload", "code"]).exits(0);
    world.on_pod("echo second >code; sleep 0.1");
    world.open_gate();
    world.run(&["attach", "last"]).exits(0);
    let edits = edits_of(&down(&world, 0));
    assert_eq!(world.read(&format!("out/{edits}/code")), "second\n");
}

#[test]
fn the_first_down_warns_even_after_a_refused_reuse_and_the_second_terminates() {
    let world = World::new(json!({}));
    world.job("mkdir res; echo job >res/other", &KEEP).exits(0);
    world.on_pod("echo better >res/model");
    world.write("out/res/model/in-the-way", "");
    world.write("out/res/other", "edited here");
    world.job("true", &["--reuse"]).exits(2).says("such as res/model");
    assert_eq!([4, 0].map(|code| unsaved(&down(&world, code)).join(" ")), ["res/model"; 2]);
    assert_eq!(world.read("out/res/other"), "edited here");
    world.assert_no_pod_is_left();
}

#[test]
fn later_work_never_destroys_the_jobs_result_or_its_checkpoint() {
    each(["down", "pull"], |command| {
        let world = World::new(json!({}));
        let flags = ["--checkpoint", "ck", "--output", "res"];
        let job = "[ -e ck ] && cat ck || { echo whole >ck; echo model >res; }";
        let run = world.job(job, &[&flags[..], &["--keep", "10m"]].concat()).exits(0).json();
        let id = run["run"].as_str().unwrap();
        world.on_pod("printf h >ck; : >res");
        world.run(&[command, id]).exits(0).says("--resume uses the job's own").says("before-");
        assert_eq!([world.read("out/ck"), world.read("out/res")], ["h", ""]);
        assert_eq!(world.read(&format!("out/gpudeploy-runs/before-{id}/res")), "model\n");
        world.run(&["down", id]).exits(0);
        world.job(job, &[&flags[..], &["--resume", id]].concat()).exits(0).says("whole\n");
    });
}

#[test]
fn pull_from_a_kept_pod_never_brings_back_a_half_written_checkpoint() {
    let world = World::new(json!({}));
    let job = format!("echo whole >ck; {}; printf h >ck; exit 1", world.gate());
    let flags = ["--checkpoint", "ck", "--checkpoint-every", "1s", "--keep", "10m"];
    let mut run = world.start_job(&job, &flags);
    crate::checkpoints::wait_for_a_checkpoint(&world);
    world.open_gate();
    run.finish().exits(1).says("the unfinished files are in");
    for folder in ["out", "elsewhere"] {
        world.run(&["pull", "last", "--into", folder]).exits(0);
        assert_eq!(world.read(&format!("{folder}/ck")), "whole\n");
    }
    down(&world, 0);
    world.job("cat ck", &["--checkpoint", "ck", "--resume", "last"]).exits(0).says("whole\n");
}

#[test]
fn a_fix_on_a_pod_whose_setup_failed_is_saved() {
    let world = World::new(json!({}));
    world.write("build.sh", "exit 1");
    let flags = ["--setup", "sh build.sh", "--upload", "build.sh", "--keep-on-failure", "10m"];
    world.job("true", &flags).exits(1);
    world.on_pod("echo true >build.sh");
    let edits = edits_of(&down(&world, 0));
    assert_eq!(world.read(&format!("out/{edits}/build.sh")), "true\n");
    world.assert_no_pod_is_left();
}

#[test]
fn pull_from_a_kept_pod_includes_an_output_that_was_written_in_another_folder() {
    let world = World::new(json!({}));
    world.job("mkdir wrong; echo model >wrong/res", &KEEP).exits(0).says("in its place");
    world.run(&["pull", "last", "--into", "again"]).exits(0);
    assert_eq!(world.read("again/wrong/res"), "model\n");
    down(&world, 0);
}
