//! Outputs over a link with delay, a rate limit and resets.

use std::fs;
use std::sync::atomic::Ordering;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;
use crate::line::Shape;

/// A shell command that writes `noise(size)` to this file on the pod.
pub fn writes(world: &World, name: &str, size: usize) -> String {
    let source = world.outside(&format!("noise-{size}"));
    fs::write(&source, noise(size)).unwrap();
    format!("cp {source} {name}")
}

#[track_caller]
fn assert_is_noise(world: &World, name: &str, size: usize) {
    assert!(fs::read(world.path(name)).unwrap() == noise(size), "{name} is not what the job wrote");
}

#[test]
fn files_go_up_and_come_back_whole_over_a_link_that_resets() {
    let mut world = World::new(json!({}));
    let line = world.slow_down(Shape { reset_every_mb: 3.0, ..Shape::with_resets() });
    world.write("in/large", noise(12 << 20));
    for number in 0..300 {
        world.write(&format!("in/small/{number}"), noise(number * 7));
    }
    world.job("cp -r in res", &["--upload", "in", "--output", "res"]).exits(0);
    assert_eq!(names_under(&world.path("out/res")), names_under(&world.path("in")));
    assert_is_noise(&world, "out/res/large", 12 << 20);
    (0..300)
        .for_each(|number| assert_is_noise(&world, &format!("out/res/small/{number}"), number * 7));
    assert!(line.resets.load(Ordering::Relaxed) > 3);
}

#[test]
fn a_pull_beside_the_runs_own_download_gives_the_jobs_bytes() {
    const SIZE: usize = 24 << 20;
    let mut world = World::new(json!({}));
    let line = world.slow_down(Shape::down(40.0));
    let job = format!(
        "{}; touch {}; {}",
        writes(&world, "model", SIZE),
        world.outside("written"),
        world.gate()
    );
    world.job(&job, &["--detach", "--output", "model"]).exits(0);
    world.wait_for_mark("written");
    let mut pull = world.start(&["pull", "last"]);
    eventually("a third of the pull", || (line.downloaded() > SIZE as u64 / 3).then_some(()));
    world.open_gate();
    pull.finish().exits(0);
    assert_is_noise(&world, "out/model", SIZE);
    world.run(&["attach", "last"]).exits(0);
    assert_is_noise(&world, "out/model", SIZE);
    assert_eq!(names_under(&world.path("out")), ["model"]);
    assert!(line.downloaded() < SIZE as u64 * 19 / 10, "the pull leaves the link to the run");
}

#[test]
fn a_cap_during_the_download_keeps_what_arrived_and_names_the_rest() {
    let mut world = World::new(json!({}));
    world.slow_down(Shape::down(20.0));
    let job = format!(
        "mkdir res; {}; head -c 200M /dev/urandom >res/optimizer.pt; echo 1 >res/results.json",
        writes(&world, "res/best.pt", 5 << 20)
    );
    let report = world
        .job(&job, &["--output", "res", "--max-time", "50s"])
        .exits(4)
        .says("the download needs about")
        .json();
    assert_eq!(unsaved(&report), ["res/optimizer.pt"]);
    assert_eq!(names_under(&world.path("out")), ["res/best.pt", "res/results.json"]);
    assert_is_noise(&world, "out/res/best.pt", 5 << 20);

    let pulled = world.run(&["pull", "--into", "again", "--json"]).exits(4).json();
    assert_eq!((unsaved(&pulled), &pulled["files"]), (vec!["res/optimizer.pt"], &json!(2)));
    world.assert_no_pod_is_left();
}

#[test]
fn extend_still_helps_once_the_download_has_begun() {
    let mut world = World::new(json!({}));
    world.slow_down(Shape::down(8.0));
    let job = format!("{}; sleep 600", writes(&world, "model", 14 << 20));
    let mut run =
        world.start_job(&job, &["--output", "model", "--max-time", "48s", "--save-time", "11s"]);
    run.wait_for("the download needs about");
    world.run(&["extend", "last", "--max-time", "+10m"]).exits(0).says("only for saving");
    let report = run.finish().exits(5).says("the largest 1 file will not be saved").json();
    assert_eq!(unsaved(&report), [""; 0]);
    assert_is_noise(&world, "out/model", 14 << 20);
}

#[test]
fn a_job_with_large_outputs_is_stopped_early_enough_to_save_them() {
    let mut world = World::new(json!({}));
    world.slow_down(Shape::down(8.0));
    // The default window is 8 s of this cap, and the file takes 15.
    let job = format!("{}; sleep 600", writes(&world, "model", 14 << 20));
    let ran = world
        .job(&job, &["--output", "model", "--max-time", "90s"])
        .exits(5)
        .says("earlier for that")
        .says("`gpudeploy extend");
    assert_eq!(unsaved(&ran.json()), [""; 0]);
    assert_is_noise(&world, "out/model", 14 << 20);
}

#[test]
fn a_download_that_is_killed_or_interrupted_leaves_no_hidden_part() {
    const SIZE: usize = 12 << 20;
    let mut world = World::new(json!({}));
    world.slow_down(Shape::down(16.0));
    let wait_for_a_part = |folder: &str| {
        eventually("a part", || {
            names_under(&world.path(folder))
                .into_iter()
                .find(|name| name.starts_with(".gpudeploy-part-"))
        });
    };
    let job = format!(
        "{}; touch {}; {}",
        writes(&world, "model", SIZE),
        world.outside("written"),
        world.gate()
    );
    let mut run = world.start_job(&job, &["--output", "model"]);
    world.wait_for_mark("written");
    let mut pull = world.start(&["pull", "--into", "peek"]);
    wait_for_a_part("peek");
    pull.signal(Signal::INT).finish().exits(130);
    assert_eq!(names_under(&world.path("peek")), [""; 0]);

    world.open_gate();
    wait_for_a_part("out");
    run.signal(Signal::KILL).finish();
    world.wait_until_nothing_bills();
    assert_eq!(names_under(&world.path("out")), ["model"]);
    assert_is_noise(&world, "out/model", SIZE);
}

#[test]
#[ignore = "needs an S3 server"]
fn a_store_is_readable_after_a_save_that_the_cap_cut_short() {
    let mut world = World::new(json!({}));
    let origin = std::env::var("GPUDEPLOY_TEST_S3").expect("run this test through .ci/run");
    let (_line, url) =
        crate::line::Line::start(&origin, Shape { up_mbit: 40.0, ..Shape::down(400.0) });
    world
        .set("AWS_ENDPOINT_URL", url)
        .set("AWS_ACCESS_KEY_ID", "test")
        .set("AWS_SECRET_ACCESS_KEY", "test-secret-key");
    let job = format!(
        "{}; mkdir res elsewhere; {}; truncate -s 900M res/optimizer.pt; echo 1 >res/results.json; echo 2 >elsewhere/model",
        world.gate(),
        writes(&world, "res/best.pt", 5 << 20)
    );
    let flags = [
        "--detach",
        "--store",
        "s3://results/cut",
        "--output",
        "res",
        "--output",
        "model",
        "--max-time",
        "50s",
    ];
    world.job(&job, &flags).exits(0);
    world.kill_guardian();
    world.open_gate();
    world.wait_until_nothing_bills();
    let pulled = world
        .run(&["pull", "--into", "got", "--json"])
        .exits(4)
        .says("the job did not write model")
        .json();
    assert_eq!(unsaved(&pulled), ["res/optimizer.pt", "model"]);
    assert_eq!(
        names_under(&world.path("got")),
        ["elsewhere/model", "res/best.pt", "res/results.json"]
    );
    assert_is_noise(&world, "got/res/best.pt", 5 << 20);
}

#[test]
fn no_secret_reaches_the_record_through_a_files_name_or_the_log() {
    let mut world = World::new(json!({}));
    world.set("TOKEN", "hunter2-hunter2");
    world.write("out/res", "a file where the folder should go");
    fs::write(world.outside("key"), KEY).unwrap();
    let job = format!("mkdir res; echo a >res/$TOKEN; cat {}", world.outside("key"));
    let ran = world.job(&job, &["--output", "res", "--secret", "TOKEN"]).exits(4);
    assert_eq!(unsaved(&ran.json()), ["res", "res/***"]);
    let stored = files_under(&world.home())
        .into_iter()
        .chain(files_under(&world.path("out")))
        .map(|file| fs::read(file).unwrap());
    for content in stored.chain([ran.stdout.into(), ran.stderr.into()]) {
        let text = String::from_utf8_lossy(&content);
        assert!(!text.contains("hunter2") && !text.contains(KEY), "{text:.300}");
    }
}

#[test]
fn an_upload_that_holds_the_account_key_rents_nothing() {
    let world = World::new(json!({}));
    world.write("run.sh", format!("set -x\nexport RUNPOD_API_KEY={KEY}\n"));
    assert!(
        !world
            .job("sh run.sh", &[])
            .exits(2)
            .says("run.sh holds the account key")
            .stderr
            .contains(KEY)
    );
    assert!(world.creates().is_empty());
}

#[test]
fn a_key_is_found_among_many_files_and_in_a_large_one_and_is_never_copied() {
    for size in [100, 5 << 20] {
        let world = World::new(json!({}));
        for number in 0..600 {
            world.write(&format!("data/{number}"), number.to_string());
        }
        world.write("data/notes", [noise(size), KEY.into()].concat());
        world.job("true", &["--upload", "data"]).exits(2).says("data/notes holds the account key");
        assert!(world.creates().is_empty());
        world.assert_nowhere(KEY);
    }
}

#[test]
fn a_rehearsal_that_uploads_the_account_key_is_not_repeated_on_a_real_pod() {
    let world = World::new(json!({}));
    world.write("a.txt", "first in its pack");
    world.write("run.sh", format!("export RUNPOD_API_KEY={KEY}\n"));
    world.job("sh run.sh", &["--rehearse", "--upload", "a.txt"]).exits(0);
    // The copy from the rehearsal is what would be sent.
    world.write("run.sh", "true\n");
    world.run(&["rerun", "last", "--for-real"]).exits(2).says("run.sh holds the account key");
    assert!(world.creates().is_empty());
}

#[test]
fn only_files_that_no_output_covers_are_named_as_not_saved() {
    let world = World::new(json!({}));
    let elsewhere = &world.outside("model");
    let job = format!(
        "mkdir -p out/deep model logs {elsewhere} && touch out/deep/a {elsewhere}/b logs/d.csv logs/e.txt out2; echo other >model/b; echo new >up/changed"
    );
    ["up/changed", "up/same"].iter().for_each(|name| world.write(name, "old"));
    let flags =
        ["--output", "out", "--output", elsewhere, "--output", "logs/*.csv", "--upload", "up"];
    world.job(&job, &flags).exits(0).says("these 4: logs/e.txt, model/b, out2, up/changed");
}
