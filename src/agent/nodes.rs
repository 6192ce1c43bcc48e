//! Jobs on several Slurm nodes. One agent runs on the first node, and reaches the others with `srun`. All share its
//! folder.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::environment::Environment;
use super::{Machine, System};
use crate::checks::StageName;
use crate::checks::observed::{Node, ProbeFailure, Probed};
use crate::protocol::{Check, Job};
use crate::util::time::secs;
use crate::util::{env_var, os, process, random_hex, text};

const STEP: &str = "gpudeploy-job";
/// The variable that names a file for the exit code of the first node to fail. `srun` returns the highest code, which
/// may be that of a node that it stopped afterwards.
const FIRST_FAILURE: &str = "GPUDEPLOY_FIRST_FAILURE";
const LINE_PREFIX: &str = "gpudeploy-node ";
/// The most characters of a result on one line. `srun` keeps a line whole only up to a kilobyte.
const MAX_LINE: usize = 600;

pub fn name_of_this_node() -> Option<String> {
    env_var("SLURMD_NODENAME")
}

fn words(command: &Command) -> impl Iterator<Item = &OsStr> {
    [command.get_program()].into_iter().chain(command.get_args())
}

/// An `srun` command that runs one of our internal commands once on every node.
fn on_every_node(step: &str, part: &str) -> io::Result<Command> {
    let mut srun = Command::new("srun");
    srun.args([
        "--quiet",
        "--overlap",
        "--whole",
        "--ntasks-per-node=1",
        "--kill-on-bad-exit=1",
        "--job-name",
        step,
    ]);
    srun.args(words(process::internal("pod", None)?.arg(part)));
    Ok(srun)
}

/// The arguments that start a job's command, wherever it is to run.
pub(super) fn argv(job: &Job, command: &str) -> io::Result<Vec<String>> {
    if job.nodes == 0 {
        return Ok(["/bin/sh", "-c", command].map(String::from).into());
    }
    let mut ours = process::internal("pod", None)?;
    ours.args([if job.nodes > 1 { "spread" } else { "task" }, "--", command]);
    Ok(words(&ours).map(|word| word.to_string_lossy().into_owned()).collect())
}

/// Runs the command on every node. SIGTERM is sent to the tasks and never to `srun`, which would answer it with
/// SIGKILL.
pub async fn spread(command: &str) -> io::Result<i32> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut srun = tokio::process::Command::from(on_every_node(STEP, "task")?);
    let first_failure = std::path::absolute(format!("../first-failure-{}", random_hex(8)))?;
    let first_code = || std::fs::read_to_string(&first_failure).ok()?.parse().ok();
    let mut srun = srun
        .args(["--", command])
        .env(FIRST_FAILURE, &first_failure)
        .process_group(0)
        .stdin(Stdio::null())
        .spawn()?;
    let forward_sigterm = format!(
        r#"scancel --signal=TERM $(squeue -h --steps --jobs="$SLURM_JOB_ID" -o '%i %j' | sed -n 's/ {STEP}$//p')"#
    );
    loop {
        tokio::select! {
            status = srun.wait() => return status.map(|status| first_code().unwrap_or(os::exit_code(status))),
            _ = terminate.recv() => drop(tokio::process::Command::new("/bin/sh").args(["-c", &forward_sigterm]).status().await),
        }
    }
}

/// Runs the command on this node, with what `torchrun` needs. After SIGTERM, it waits for all that the command started.
pub async fn task(command: &str) -> io::Result<i32> {
    let slurm = |name: &str| env_var(&format!("SLURM_{name}"));
    let port = 20_000
        + slurm("JOB_ID").and_then(|number| number.parse::<u64>().ok()).unwrap_or(0) % 10_000;
    let gpus = env_var("CUDA_VISIBLE_DEVICES").map_or(1, |devices| devices.split(',').count());
    let variables = [
        ("NNODES", slurm("JOB_NUM_NODES").unwrap_or_else(|| "1".into())),
        ("NODE_RANK", slurm("NODEID").unwrap_or_else(|| "0".into())),
        ("NPROC_PER_NODE", gpus.to_string()),
        ("MASTER_ADDR", slurm("LAUNCH_NODE_IPADDR").unwrap_or_else(|| "127.0.0.1".into())),
        ("MASTER_PORT", port.to_string()),
    ];
    let mut terminate = signal(SignalKind::terminate())?;
    let mut shell = Command::new("/bin/sh");
    for (name, value) in variables {
        // torchrun takes each of its options from a variable with this prefix.
        let value = env_var(name).unwrap_or(value);
        shell
            .env(
                format!("PET_{name}"),
                env_var(&format!("PET_{name}")).unwrap_or_else(|| value.clone()),
            )
            .env(name, value);
    }
    shell.args(["-c", command]);
    let mut child = tokio::process::Command::from(shell).spawn()?;
    let mut is_stopping = false;
    let status = loop {
        tokio::select! {
            biased;
            _ = terminate.recv() => is_stopping = true,
            status = child.wait() => break status?,
        }
    };
    let group = rustix::process::getpgrp().as_raw_pid();
    let own = rustix::process::getpid();
    is_stopping |= std::os::unix::process::ExitStatusExt::signal(&status)
        == Some(SignalKind::terminate().as_raw_value());
    while is_stopping && os::living().any(|living| living.group == group && living.pid != own) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let code = os::exit_code(status);
    if let Some(path) = std::env::var_os(FIRST_FAILURE).filter(|_| code != 0) {
        let _ = std::fs::File::create_new(path).and_then(|mut file| write!(file, "{code}"));
    }
    Ok(code)
}

/// Runs the checks on all other nodes at the same time.
pub(super) async fn observe_others(
    job: &Job,
    environment: &Environment,
    root: &Path,
) -> Probed<Vec<Node>> {
    let crashed = |detail: String| ProbeFailure::Crashed { detail: text::excerpt(&detail) };
    let run = async {
        let mut srun = tokio::process::Command::from(on_every_node("gpudeploy-stages", "observe")?);
        let request = json!([job, name_of_this_node()]).to_string();
        srun.arg(request)
            .env_clear()
            .envs(environment)
            .current_dir(root)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await
    };
    let output = tokio::time::timeout(secs(1800), run)
        .await
        .map_err(|_| ProbeFailure::Hung { seconds: 1800 })?
        .map_err(|error| crashed(error.to_string()))?;
    let mut encoded: BTreeMap<&str, String> = BTreeMap::new();
    let printed = String::from_utf8_lossy(&output.stdout);
    for (node, part) in
        printed.lines().filter_map(|line| line.strip_prefix(LINE_PREFIX)?.split_once(' '))
    {
        *encoded.entry(node).or_default() += part;
    }
    let nodes: Vec<Node> = encoded
        .values()
        .filter_map(|encoded| serde_json::from_slice(&STANDARD.decode(encoded).ok()?).ok())
        .collect();
    if nodes.len() + 1 == job.nodes as usize {
        Ok(nodes)
    } else {
        Err(crashed(format!(
            "{} of the other nodes answered: {}",
            nodes.len(),
            String::from_utf8_lossy(&output.stderr)
        )))
    }
}

/// The part of [`observe_others`] that runs on each node. `request` is the JSON of the job and of the node that is
/// already checked.
pub async fn observe(request: &str) -> io::Result<()> {
    let (job, first): (Job, Option<String>) = serde_json::from_str(request)?;
    let Some(name) = name_of_this_node().filter(|name| Some(name) != first.as_ref()) else {
        return Ok(());
    };
    let system = System::new(&std::env::current_dir()?)?;
    let mut node = json!({ "name": name });
    for (key, check) in [
        (StageName::Host, Check::Host),
        (StageName::Smoke, Check::Smoke),
        (StageName::Program, Check::Program),
    ] {
        node[key.as_str()] = system.observe(check, &job).await;
    }
    for part in STANDARD.encode(node.to_string()).as_bytes().chunks(MAX_LINE) {
        println!("{LINE_PREFIX}{name} {}", String::from_utf8_lossy(part));
    }
    Ok(())
}
