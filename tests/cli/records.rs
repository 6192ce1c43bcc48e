//! A run as a record: `show`, `rerun`, and sweeps that run one version of their job.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_run_is_shown_and_repeated_after_its_files_are_edited_and_deleted() {
    let world = World::new(json!({}));
    world.write("t.py", "import sys\nprint('loss', open('data/n').read(), 'x', sys.argv[1], len(open('big', 'rb').read()))");
    world.write("data/n", "0.25");
    world.write("big", noise(300_000));
    world.write("gpudeploy.toml", "command = 'python3 t.py {x}'\nupload = ['t.py', 'data', 'big']\nparams = { x = 1 }\ngpu = { type = 'L40S' }");
    let git = "git init -q && git add . && git -c user.name=n -c user.email=n@example.com commit -qm m && git rev-parse HEAD";
    let commit = Started::new(&mut world.program("sh", &["-c", git])).finish().exits(0).stdout;
    let first = world.run(&["--name", "first"]).exits(0).stdout;
    assert_eq!(first, "loss 0.25 x 1 300000\n");

    let shown = world.run(&["show", "first", "--json"]).exits(0).json();
    assert_eq!(
        json!([
            shown["command"],
            shown["params"],
            shown["commit"],
            shown["has_uncommitted_changes"],
            shown["metrics"]["loss"],
            shown["state"]
        ]),
        json!(["python3 t.py 1", { "x": "1" }, commit.trim(), false, 0.25, "succeeded"])
    );
    assert_eq!(shown["image"], shown["pods"][0]["image"]);
    assert!(shown["packages"]["python"].as_str().unwrap().starts_with("3."));
    assert!(world.run(&["show"]).exits(0).stdout.contains("Uploads:  3 files"));

    world.write("t.py", "raise SystemExit(9)");
    assert_eq!(world.run(&["rerun", "first"]).exits(0).stdout, first);
    std::fs::remove_dir_all(world.path("")).unwrap();
    world.write("unrelated", "");
    assert_eq!(
        world.run(&["rerun", "last", "--param", "x=7"]).exits(0).stdout,
        "loss 0.25 x 7 300000\n"
    );
    let again = world.run(&["show", "--json"]).json();
    assert_eq!((&again["commit"], &again["uploads"]), (&shown["commit"], &shown["uploads"]));
    world
        .run(&["rerun", "last", "--upload", "unrelated"])
        .exits(2)
        .says("would change the job's files");
    world.assert_no_pod_is_left();
}

#[test]
fn a_rehearsal_is_repeated_as_a_rehearsal() {
    let world = World::new(json!({}));
    world.job("echo hello", &["--rehearse"]).exits(0);
    world.run(&["rerun", "last"]).exits(0).says("was a rehearsal, and so is this");
    assert!(world.creates().is_empty());
    world.run(&["rerun", "last", "--for-real"]).exits(0);
    assert_eq!(world.creates().len(), 1);
}

#[test]
fn the_oldest_copies_are_cleared_and_a_changed_file_with_no_copy_rents_nothing() {
    let mut world = World::new(json!({}));
    world.set("GPUDEPLOY_UPLOAD_COPIES_GB", "0.0005");
    for (name, size) in [("old", 300_000), ("new", 300_001), ("huge", 600_000)] {
        world.write(name, noise(size));
        world
            .job(
                &format!("wc -c <{name} | tee size"),
                &["--upload", name, "--name", name, "--output", "size"],
            )
            .exits(0);
    }
    let kept: u64 = files_under(&world.home().join("uploads/blobs"))
        .iter()
        .map(|file| file.metadata().unwrap().len())
        .sum();
    assert_eq!(kept, 300_001);
    // The same content with a new time is still the same file.
    world.write("huge", noise(600_000));
    assert_eq!(world.run(&["rerun", "huge"]).exits(0).stdout, "600000\n");
    for name in ["old", "new", "huge"] {
        world.write(name, "changed");
    }
    assert_eq!(world.run(&["rerun", "new"]).exits(0).stdout, "300001\n");
    for name in ["old", "huge"] {
        assert_eq!(
            world.run(&["rerun", name, "--json"]).exits(2).json()["cause"],
            "uploads-changed"
        );
    }
    assert_eq!(world.creates().len(), 5);
    assert_eq!(world.run(&["logs", "old"]).exits(0).stdout, "300000\n");
}

#[test]
fn a_replaced_pod_runs_the_files_as_they_were_at_launch() {
    let world = World::new(json!({}));
    let mark = world.outside("started");
    world.write(
        "job.sh",
        format!("[ -e {mark} ] || {{ touch {mark}; sleep 600; }}; echo as launched"),
    );
    let mut run = world.start_job("sh job.sh", &["--checkpoint", "step"]);
    world.wait_for_mark("started");
    world.write("job.sh", "echo as edited");
    world.control(json!({ "remove": world.pods()[0]["id"] }));
    run.finish().exits(0).says("as launched");
}

const SWEEP: [&str; 11] = [
    "sweep",
    "--command",
    "sh t.sh {x}",
    "--param",
    "x=1,2,3",
    "--metric",
    "loss:lower",
    "--max-cost",
    "1",
    "--into",
    "out",
];

#[test]
fn a_detached_sweep_whose_script_is_edited_runs_one_version_and_writes_its_results() {
    let world = World::new(json!({}));
    world.write("t.sh", format!("{}; echo loss $1", world.gate()));
    let started = world
        .run(&[&SWEEP[..], &["--gpu-type", "L40S", "--detach", "--json"]].concat())
        .exits(0)
        .json();
    world.write("t.sh", "echo loss 0.0$1");
    world.open_gate();
    let log = || std::fs::read_to_string(started["log"].as_str().unwrap()).unwrap();
    eventually("the sweep's end", || log().contains("3 of 3 combinations finished").then_some(()));
    let results = world.read("out/results.csv");
    let columns = |line: &str| {
        [0, 2, 3, 7].map(|index| line.split(',').nth(index).unwrap().to_owned()).join(" ")
    };
    assert_eq!(
        results.lines().map(columns).collect::<Vec<_>>(),
        ["rank x loss gpu", "1 1 1 L40S", "2 2 2 L40S", "3 3 3 L40S"]
    );
    world.assert_no_pod_is_left();
}

#[test]
fn down_stops_a_detached_sweep_and_resuming_it_on_another_gpu_says_so() {
    let world = World::new(json!({}));
    let wait = format!("touch {}; {}", world.outside("second"), world.gate());
    world.write("t.sh", format!("[ $1 = 1 ] || {{ {wait}; }}; echo loss $1 $(cat note)"));
    world.write("note", "first");
    let sweep = |more: &[&str]| world.run(&[&SWEEP[..], &["--upload", "note"], more].concat());
    let started = sweep(&["--gpu-type", "L4", "--detach", "--json"]).exits(0).json();
    world.wait_for_mark("second");
    world.run(&["down", started["sweep"].as_str().unwrap()]).exits(0);
    let log = || std::fs::read_to_string(started["log"].as_str().unwrap()).unwrap();
    eventually("the sweep's end", || log().contains("1 of 3 combinations finished").then_some(()));
    world.assert_no_pod_is_left();
    assert_eq!(world.creates().len(), 1);

    world.open_gate();
    world.write("note", "second");
    let resumed = sweep(&["--gpu-type", "L40S"])
        .exits(0)
        .says("different GPUs (L4, L40S)")
        .says("goes on with them as they were");
    assert!(
        resumed.stdout.lines().next().unwrap().trim_end().ends_with("GPU"),
        "{}",
        resumed.stdout
    );
    assert_eq!(world.run(&["logs"]).stdout, "loss 3 first\n");
}
