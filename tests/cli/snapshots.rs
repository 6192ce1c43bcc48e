//! The whole output of the real binary, as a user sees it. After a deliberate change, run with `INSTA_UPDATE=always`.

use std::io::Read;
use std::os::fd::{FromRawFd, OwnedFd};
use std::process::Stdio;

use serde_json::json;

use crate::harness::*;

/// Masks what differs between two runs.
fn masked<T>(world: &World, test: impl FnOnce() -> T) -> T {
    let mut settings = insta::Settings::clone_current();

    settings.set_omit_expression(true);
    settings.add_filter(&regex::escape(world.path("").to_str().unwrap()), "PROJECT/");
    settings.add_filter(r"\b[0-9a-f]{10}\b", "RUN");
    settings.add_filter(r"([Pp]od) [0-9a-z]{12,}", "$1 POD");
    settings.add_filter(r" +[0-9.]+s +\$[0-9.]+  ", " TIME COST  ");
    settings.add_filter(r"cost \$[0-9.]+ for [0-9.ms]+", "cost COST for TIME");
    settings.bind(test)
}

/// What a terminal of 80 columns and 24 rows shows of both streams, without colours.
fn on_terminal(world: &World, args: &[&str]) -> String {
    let size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: the pointers are valid for the call, and both descriptors are new and are owned from here on.
    let (ours, theirs) = unsafe {
        assert_eq!(
            libc::openpty(&mut ours, &mut theirs, std::ptr::null_mut(), std::ptr::null(), &size),
            0
        );
        libc::fcntl(ours, libc::F_SETFD, libc::FD_CLOEXEC);
        libc::fcntl(theirs, libc::F_SETFD, libc::FD_CLOEXEC);
        (OwnedFd::from_raw_fd(ours), OwnedFd::from_raw_fd(theirs))
    };
    let mut child = world
        .command(args)
        .env("TERM", "xterm")
        .stdin(Stdio::null())
        .stdout(theirs.try_clone().unwrap())
        .stderr(theirs)
        .spawn()
        .unwrap();
    let mut shown = Vec::new();
    // Reading ends with an error when the other side is closed.
    let _ = std::fs::File::from(ours).read_to_end(&mut shown);
    child.wait().unwrap();
    console::strip_ansi_codes(&String::from_utf8_lossy(&shown)).replace("\r\n", "\n")
}

#[track_caller]
fn assert_fits_80_columns(screen: &str) {
    for line in screen.lines() {
        assert!(line.chars().count() <= 80, "too wide: {line}");
    }
}

fn with_program() -> World {
    let world = World::offline();
    std::fs::copy(fixture("cuda12.9-sm80-sass-and-ptx"), world.path("train")).unwrap();
    world
}

#[test]
fn plan_fits_one_screen_and_all_shows_every_candidate() {
    let world = with_program();
    let plan = ["plan", "--command", "./train"];
    let screen = on_terminal(&world, &plan);
    assert_fits_80_columns(&screen);
    // One row is left for the prompt.
    assert!(screen.lines().count() < 24, "{screen}");
    insta::assert_snapshot!(screen);

    let all = on_terminal(&world, &[&plan[..], &["--all"]].concat());
    assert_fits_80_columns(&all);
    let json = world.run(&[&plan[..], &["--json"]].concat()).exits(0).json();
    let words = all.split_whitespace().collect::<Vec<_>>().join(" ");
    let candidates = json["candidates"].as_array().unwrap();
    assert!(candidates.len() > 15);
    for gpu in candidates.iter().chain(json["rejected"].as_array().unwrap()) {
        assert!(words.contains(gpu["gpu"].as_str().unwrap()), "{gpu} is not in:\n{all}");
    }
    assert_eq!(screen.matches(candidates[0]["image"].as_str().unwrap()).count(), 1);
}

#[test]
fn help_and_verdicts_wrap_between_words() {
    let world = with_program();
    for (name, args) in [
        ("help", &["--help"][..]),
        ("run-help", &["run", "--help"]),
        ("gpus", &["gpus", "H100"]),
        ("check", &["check", "train", "--gpu-type", "T4"]),
        ("nothing-to-rent", &["plan", "--command", "./train", "--gpu-type", "V100"]),
    ] {
        let screen = on_terminal(&world, args);
        assert_fits_80_columns(&screen);
        insta::assert_snapshot!(name, screen);
    }
}

/// The exit code and both streams.
fn transcript(ran: &Ran) -> String {
    format!(
        "exit code: {}\n----- stdout -----\n{}\n----- stderr -----\n{}",
        ran.code, ran.stdout, ran.stderr
    )
}

#[test]
fn common_mistakes_get_the_cause_and_the_next_step() {
    let world = World::offline();
    world.write("sky.yaml", "resources:\n  accelerators: A100:1\nrun: python train.py\n");
    world.write(
        "train.log",
        "Traceback (most recent call last):\nModuleNotFoundError: No module named 'cv2'\n",
    );
    for (name, args) in [
        ("yaml", &["sky.yaml"][..]),
        ("ssh", &["ssh", "last"]),
        ("cancel", &["cancel", "last"]),
        ("wait", &["wait", "last"]),
        ("store", &["plan", "--command", "true", "--store", "gs://b/x"]),
        ("no-key", &["--command", "true"]),
        ("missing-module", &["diagnose", "train.log"]),
    ] {
        masked(&world, || insta::assert_snapshot!(name, transcript(&world.run(args))));
    }
}

#[test]
fn a_run_shows_each_stage_and_ends_with_its_cost() {
    let world = World::new(json!({}));
    for (name, command) in [("succeeded", "echo hello; echo 1 >model"), ("failed", "exit 3")] {
        let ran = world.run(&[
            "--gpu-type",
            "L40S",
            "--command",
            command,
            "--trial",
            "true",
            "--output",
            "model",
        ]);
        masked(&world, || insta::assert_snapshot!(name, transcript(&ran)));
    }
}
