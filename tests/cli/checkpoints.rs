//! Checkpoints over a slow link, and which one a job resumes from.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;
use crate::line::Shape;
use crate::saving::writes;

pub fn wait_for_a_checkpoint(world: &World) {
    let is_whole = |file: &std::path::PathBuf| {
        file.ends_with("checkpoint.json")
            && fs::read_to_string(file).is_ok_and(|index| {
                index.contains(r#""state":"current""#) || index.contains(r#""current":0"#)
            })
    };
    eventually("a checkpoint", || {
        files_under(&world.home().join("runs")).into_iter().find(is_whole)
    });
}

#[test]
fn a_job_that_writes_checkpoints_faster_than_the_link_still_resumes_from_one() {
    // New files are added, or one is overwritten.
    each(["ck/step-$n.pt", "ck/step.pt"], |name| {
        let mut world = World::new(json!({}));
        world.slow_down(Shape::down(8.0));
        let job = format!(
            "if [ -d ck ]; then cksum ck/*.pt >found; exit; fi; mkdir ck; for n in $(seq 99); do {}; sleep 5; done",
            writes(&world, name, 4 << 20)
        );
        let mut run = world.start_job(
            &job,
            &["--checkpoint", "ck", "--checkpoint-every", "2s", "--output", "found"],
        );
        run.wait_for("the link cannot keep up");
        wait_for_a_checkpoint(&world);
        world.control(json!({ "remove": world.pods()[0]["id"] }));
        run.finish().exits(0).says("restored the last checkpoint");
        let expected =
            Started::new(&mut world.program("cksum", &[&world.outside("noise-4194304")]))
                .finish()
                .stdout;
        assert!(world.read("out/found").lines().all(|line| line[..18] == expected[..18]));
        let left = names_under(&world.home().join("runs"));
        assert!(!left.iter().any(|name| name.contains("checkpoint")), "{left:?}");
    });
}

#[test]
fn a_checkpoint_that_was_cut_short_is_never_resumed_from_or_pulled() {
    // It is held open, or grows step by step.
    let rewrites = [
        "{ printf ha; echo cut >&2; sleep 600; } >ck",
        ": >ck; while :; do printf h >>ck; echo cut; sleep 0.3; done",
    ];
    each(rewrites, |rewrite| {
        let world = World::new(json!({}));
        let flags = ["--checkpoint", "ck", "--checkpoint-every", "1s"];
        let mut run =
            world.start_job(&format!("echo whole >ck; {}; {rewrite}", world.gate()), &flags);
        wait_for_a_checkpoint(&world);
        world.open_gate();
        let report = run
            .wait_for("cut\n")
            .signal(Signal::INT)
            .finish()
            .exits(130)
            .says("the unfinished files are in")
            .json();
        let id = report["run"].as_str().unwrap();
        world.run(&["pull", id, "--into", "again"]).exits(0);
        assert_eq!([world.read("out/ck"), world.read("again/ck")], ["whole\n"; 2]);
        assert!(world.read(&format!("out/gpudeploy-runs/unfinished-{id}/ck")).starts_with('h'));
        world
            .job("echo resumed from $(cat ck)", &[&flags[..], &["--resume", id]].concat())
            .exits(0)
            .says("resumed from whole");
    });
}

#[test]
fn with_no_whole_checkpoint_resume_is_refused() {
    let world = World::new(json!({}));
    let mut run =
        world.start_job("{ printf half; echo cut >&2; sleep 600; } >ck", &["--checkpoint", "ck"]);
    let ran =
        run.wait_for("cut\n").signal(Signal::INT).finish().exits(130).says("cannot be resumed");
    assert!(!ran.stderr.contains("--resume"));
    world
        .job("true", &["--checkpoint", "ck", "--resume", "last"])
        .exits(2)
        .says("no complete checkpoint");
}

#[test]
fn a_checkpoint_that_the_job_writes_on_sigterm_is_the_one_to_resume_from() {
    let world = World::new(json!({}));
    let flags = ["--checkpoint", "ck", "--checkpoint-every", "1s"];
    let mut run = world.start_job(
        "echo periodic >ck; (trap 'echo final >ck; exit' TERM; sleep 600 & wait); true",
        &flags,
    );
    wait_for_a_checkpoint(&world);
    run.signal(Signal::INT).finish().exits(130);
    world
        .job("echo resumed from $(cat ck)", &[&flags[..], &["--resume", "last"]].concat())
        .exits(0)
        .says("resumed from final");
}

#[test]
fn a_checkpoint_that_cannot_be_written_here_is_not_called_lost() {
    let world = World::new(json!({}));
    let mut run = world.start_job(
        "mkdir ck; echo 1 >ck/step; sleep 600",
        &["--checkpoint", "ck", "--checkpoint-every", "1s", "--attempts", "1"],
    );
    wait_for_a_checkpoint(&world);
    world.control(json!({ "remove": world.pods()[0]["id"] }));
    run.finish().exits(4);
    world.write("blocked", "a file where the folder should go");
    let pulled = world
        .run(&["pull", "--into", "blocked/here", "--json"])
        .exits(4)
        .says("Not a directory")
        .json();
    assert_eq!(pulled["cause"], "outputs-not-saved");
}

#[test]
fn a_crash_in_the_middle_of_a_write_keeps_the_saved_checkpoint_even_if_the_job_lingers() {
    let world = World::new(json!({}));
    let job = format!(
        "head -c 100000 /dev/zero >ck; {}; head -c 40000 /dev/zero >ck; sleep 5; exit 1",
        world.gate()
    );
    let mut run = world.start_job(&job, &["--checkpoint", "ck", "--checkpoint-every", "1s"]);
    wait_for_a_checkpoint(&world);
    world.open_gate();
    run.finish().exits(1).says("the unfinished files are in");
    assert_eq!(world.read("out/ck").len(), 100_000);
}

#[test]
fn a_checkpoint_is_whole_while_the_next_one_is_written_under_a_temporary_name() {
    let world = World::new(json!({}));
    let job = "mkdir ck; echo whole >ck/model.pt; sleep 3; { printf ha; echo cut >&2; sleep 600; } >ck/model.pt.tmp";
    world
        .start_job(job, &["--checkpoint", "ck"])
        .wait_for("cut\n")
        .signal(Signal::INT)
        .finish()
        .exits(130);
    world
        .job("echo resumed from $(cat ck/*)", &["--checkpoint", "ck", "--resume", "last"])
        .exits(0)
        .says("resumed from whole\n");
}
