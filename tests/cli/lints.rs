//! The slips of a first day, each of which should cost a message and not a pod.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_wrong_word_is_answered_with_the_right_one() {
    let world = World::offline();
    world.write("train.py", "import torch\n");
    world.write("k", std::fs::read(fixture("no-cuda")).unwrap());
    world.write("cap.toml", "command = 'true'\nmax_cost = 5\n");
    world.write("in.toml", "command = 'true'\ninputs = ['a']\n");
    let cases: [(&[&str], &str); 7] = [
        (&["stop"], "did you mean `gpudeploy down`"),
        (&["status"], "did you mean `gpudeploy ps`"),
        (&["train.py"], "write --command 'python3 train.py'"),
        (&["./k"], "write --command ./k"),
        (&["cap.toml"], "budget = { max_cost = 5 }"),
        (&["in.toml"], "did you mean `upload`"),
        (&["--command", "echo {fault}", "--param", "faults=drift"], "never uses {faults}"),
    ];
    cases.into_iter().for_each(|(args, words)| drop(world.run(args).exits(2).says(words)));
}

#[test]
fn what_is_left_behind_or_sent_by_mistake_is_named_before_renting() {
    let world = World::offline();
    for name in ["model.py", "in.txt", "old.pt", "tool", "sub/x", "kit/.env", "kit/venv/pyvenv.cfg"]
    {
        world.write(name, "");
    }
    world.write("train.py", "import os\nfrom model import Net\n");
    let plan = |more: &[&str]| {
        world
            .run(
                &[
                    &[
                        "plan",
                        "--command",
                        "python3 train.py --data=in.txt old.pt",
                        "--output",
                        "old.pt",
                    ],
                    more,
                ]
                .concat(),
            )
            .exits(0)
    };
    plan(&[]).says("the command uses in.txt, which will not be uploaded");
    assert!(!plan(&["--upload", "in.txt", "--upload", "*.py"]).stderr.contains("warning"));
    plan(&["--upload", "kit"]).says("kit/.env is uploaded").says("virtual environment kit/venv");
    world.run(&["plan", "--command", "tool"]).says("the file here is ./tool");
    world.write("gpudeploy.toml", "command = 'true'");
    Started::new(world.command(&["plan"]).current_dir(world.path("sub")))
        .finish()
        .says("only checks a pod; to run ");
}

#[test]
fn a_forgotten_or_misspelled_output_is_named() {
    let world = World::new(json!({}));
    world.write("in.txt", "1");
    let job = |more: &[&str]| {
        world
            .job("cp in.txt out.txt; touch log", &[&["--upload", "in.txt"], more].concat())
            .exits(0)
    };
    job(&[]).says("only the log is downloaded").says("names these 2: log, out.txt\n");
    job(&["--output", "log"]).says("names it: out.txt\n");
    job(&["--output", "log", "--output", "output.txt"]).says("names it: out.txt\n");
}

#[test]
fn a_stopped_run_goes_on_from_its_checkpoint() {
    let world = World::new(json!({}));
    world.write(".gitignore", "*.pt\n");
    world.write("ckpt/step.pt", "an older one");
    let job = [
        "--command",
        "mkdir -p ckpt; echo x >>ckpt/step.pt; touch ckpt/args; exit 1",
        "--checkpoint",
        "ckpt",
        "--json",
    ];
    world.run(&job).exits(1).says("run it again with --resume");
    let report = world
        .run(
            &[
                &job[..],
                &["--resume", "last", "--upload", ".", "--smoke", "echo trial >ckpt/step.pt"],
            ]
            .concat(),
        )
        .exits(1)
        .json();
    assert_eq!(
        world.read(&format!("{}/ckpt/step.pt", report["outputs_dir"].as_str().unwrap())),
        "x\nx\n"
    );
    assert_eq!(world.read("gpudeploy-runs/.gitignore"), "*\n");
    world
        .run(&["--command", "true", "--resume", "last"])
        .exits(2)
        .says("has no complete checkpoint");

    world.write("half/ckpt/step.pt/in-the-way", "");
    let ran = world.run(&[&job[..], &["--into", "half"]].concat()).exits(1);
    assert!(!ran.stderr.contains("--resume"));
    let resume = || {
        world.run(
            &[&job[..], &["--resume", ran.json()["run"].as_str().unwrap(), "--into", "on"]]
                .concat(),
        )
    };
    resume().exits(2).says("has no complete checkpoint");
    world.run(&["pull", "--into", "whole"]).exits(0);
    resume().exits(1);
    assert_eq!(world.read("on/ckpt/step.pt"), "x\nx\n");
}
