//! Exports a job as a Slurm batch script, which needs only gpudeploy and the job's files on the nodes.

use super::Exported;
use crate::util::text::{join, quote};

/// `options` are those of `sbatch`.
pub fn script(exported: &Exported, options: &[String]) -> String {
    let job = exported.job;
    let mut lines = vec!["#!/bin/sh".to_owned(), format!("#SBATCH --job-name={}", exported.name)];
    lines.extend(
        options
            .iter()
            .map(|option| format!("#SBATCH {}", quote(&option.replace(char::is_control, " ")))),
    );
    if !options.iter().any(|option| option.starts_with("--cpus-per")) {
        lines.push(
            "# Most sites give one CPU by default. Ask for more with --cpus-per-task and --mem."
                .into(),
        );
    }
    lines.extend(
        [
            "# Submit this from the folder that holds the job's files, with gpudeploy on the PATH.",
            "set -e",
        ]
        .map(String::from),
    );
    lines.extend(
        exported.secrets.iter().map(|name| format!(r#": "${{{name}:?export it before sbatch}}""#)),
    );
    let port = "$((20000 + SLURM_JOB_ID % 10000))";
    let torchrun = [
        ("NNODES", "$SLURM_JOB_NUM_NODES"),
        ("NPROC_PER_NODE", &exported.gpu_count.to_string()),
        ("MASTER_PORT", port),
    ];
    lines.extend(torchrun.map(|(name, value)| format!("export {name}={value} PET_{name}={value}")));
    lines.extend(job.env.iter().map(|(name, value)| format!("export {name}={}", quote(value))));
    // One step for each part, so that no node starts the job until every node has passed.
    lines.extend(exported.doctor().map(|doctor| format!("srun --kill-on-bad-exit=1 {doctor}")));
    let per_node = r#"export NODE_RANK=$SLURM_NODEID MASTER_ADDR=$SLURM_LAUNCH_NODE_IPADDR; export PET_NODE_RANK=$NODE_RANK PET_MASTER_ADDR=$MASTER_ADDR; exec sh -c "$1""#;
    lines.extend(job.trial.iter().chain(&job.command).map(|command| {
        format!(
            "srun --whole --kill-on-bad-exit=1 /bin/sh -c {} sh {}",
            quote(per_node),
            quote(command)
        )
    }));
    join(lines, "\n") + "\n"
}
