//! What only Slurm has: several nodes, a queue, and a list of GPUs.

use serde_json::{Value, json};

use crate::everywhere::Target;
use crate::harness::*;

#[test]
#[ignore = "needs Slurm and PyTorch"]
fn torchrun_completes_an_all_reduce_over_two_nodes() {
    let target = Target::new("slurm", json!({}));
    let script = "import os, torch, torch.distributed as group
group.init_process_group('gloo')
total = torch.tensor([10.0 ** group.get_rank()])
group.all_reduce(total)
open(f'sums/{group.get_rank()}', 'w').write(f'{total.item()} {os.environ[\"SLURMD_NODENAME\"]}')
group.destroy_process_group()";
    target.world.write("reduce.py", script);
    let path = format!("PATH={}:/usr/bin:/bin", tool("torch/bin").display());
    target
        .job(
            "mkdir -p sums; torchrun reduce.py",
            &[
                "--nodes",
                "2",
                "--force-cpu",
                "--env",
                &path,
                "--env",
                "GLOO_SOCKET_IFNAME=lo",
                "--output",
                "sums",
            ],
        )
        .exits(0);
    let sums = ["out/sums/0", "out/sums/1"].map(|name| target.world.read(name));
    assert!(sums.iter().all(|sum| sum.starts_with("11.0 n")) && sums[0] != sums[1], "{sums:?}");
    target.assert_nothing_is_left();
}

#[test]
#[ignore = "needs Slurm and NVIDIA's headers"]
fn when_one_node_fails_its_smoke_stage_the_job_starts_on_neither() {
    each(["n1", "n2"], |bad| {
        let target = Target::new("slurm", json!({ "FAULT": "wrong-answer", "FAULTY_NODE": bad }));
        let log = target.world.outside("started");
        let ran = target
            .job(
                &format!("touch {log}"),
                &["--nodes", "2", "--sbatch=--nodelist=n1,n2", "--attempts", "1"],
            )
            .exits(4)
            .says(bad);
        assert!(
            stages(&ran.json()).contains("smoke=failed") && !std::fs::exists(&log).unwrap(),
            "{ran:?}"
        );
        target.assert_nothing_is_left();
    });
}

#[test]
#[ignore = "needs Slurm and NVIDIA's headers"]
fn a_job_is_submitted_again_without_the_node_that_failed() {
    let target = Target::new("slurm", json!({ "FAULT": "wrong-answer", "FAULTY_NODE": "r2" }));
    // No other test uses the A100s, so Slurm gives out the first two.
    let job = "mkdir -p seen; echo $SLURMD_NODENAME $NNODES $(squeue -h -j $SLURM_JOB_ID -o '%b %l') >seen/$NODE_RANK";
    let report = target
        .world
        .run(&[
            "--json",
            "--on",
            "slurm",
            "--into",
            "out",
            "--command",
            job,
            "--nodes",
            "2",
            "--gpu-type",
            "A100",
            "--max-time",
            "30m",
            "--output",
            "seen",
        ])
        .exits(0)
        .json();
    let seen = ["out/seen/0", "out/seen/1"].map(|name| target.world.read(name));
    assert!(
        seen[0].starts_with("r1 2 gres:gpu:a100:1 ")
            && seen[1].starts_with("r3 2 gres:gpu:a100:1 "),
        "{seen:?}"
    );
    assert!(["30:00\n", "29:00\n"].iter().any(|limit| seen[0].ends_with(limit)), "{seen:?}");
    let faults: Vec<&Value> =
        report["pods"].as_array().unwrap().iter().map(|pod| &pod["fault"]).collect();
    assert_eq!(faults, [&json!("wrong-answer"), &Value::Null]);
    target.assert_nothing_is_left();
}

#[test]
#[ignore = "needs Slurm"]
fn slurms_gpus_are_listed_and_judged_and_a_job_that_cannot_start_is_refused() {
    let (target, program) = (Target::new("slurm", json!({})), fixture("cuda12.9-sm89-sass-only"));
    let listed = target
        .world
        .run(&["gpus", "--on", "slurm", "--binary", &program, "--json"])
        .exits(0)
        .json();
    let [l40s, v100] = ["l40s", "v100"].map(|label| {
        listed["gpus"].as_array().unwrap().iter().find(|gpu| gpu["label"] == label).unwrap()
    });
    assert_eq!(
        (&l40s["total"], &l40s["verdict"], &v100["verdict"]),
        (&json!(24), &json!("runs"), &json!("fails"))
    );
    assert_eq!(v100["partitions"], json!([{ "name": "legacy", "total": 16, "free": 8 }]));
    let submit = |more: &[&str]| {
        target.world.run(&[&["--on", "slurm", "--command", "true", "--gpu-type"], more].concat())
    };
    submit(&["V100", "--binary", &program]).exits(3).says("sm_70");
    target
        .world
        .run(&["--on", "slurm", "--gpu-type", "V100", "--command", &program])
        .exits(3)
        .says("sm_70");
    submit(&["H100"]).exits(3).says("the cluster has no");
    submit(&["V100", "--nodes", "2"]).exits(3).says("2 nodes in service");
    submit(&["V100", "--max-time", "2h"]).exits(3).says("lower --max-time");
    target.assert_nothing_is_left();
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_on_two_nodes_fails_with_the_code_of_the_first_to_fail_and_both_get_to_save() {
    let target = Target::new("slurm", json!({}));
    let report = target
        .job("test $NODE_RANK = 1 && exit 9; sleep 600", &["--nodes", "2", "--force-cpu"])
        .exits(1)
        .json();
    assert_eq!(report["exit_code"], 9);
    // Slurm may signal a child before its shell, so the script must outlive its child.
    let job = "trap 'sleep 1; touch saved$NODE_RANK; exit' TERM; echo node $NODE_RANK; while :; do sleep 1; done";
    let mut run = target.start(job, &["--nodes", "2", "--force-cpu", "--output", "saved*"]);
    run.wait_for("node 0")
        .wait_for("node 1")
        .signal(rustix::process::Signal::INT)
        .finish()
        .exits(130);
    assert!(["out/saved0", "out/saved1"].iter().all(|name| target.world.path(name).exists()));
    target.assert_nothing_is_left();
}

#[test]
#[ignore = "needs Slurm"]
fn a_sweep_leaves_only_the_agent_on_the_shared_disk() {
    let target = Target::new("slurm", json!({}));
    let sweep = [
        "sweep",
        "--on",
        "slurm",
        "--force-cpu",
        "--param",
        "a=1,2,3",
        "--max-time",
        "10m",
        "--command",
        "echo loss={a}",
    ];
    target.world.run(&sweep).exits(0);
    let left: Vec<_> = std::fs::read_dir(target.world.home().join("pods"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    assert!(left.len() == 1 && left[0].to_string_lossy().starts_with("agent-"), "{left:?}");
}
