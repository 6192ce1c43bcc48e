//! The program stage of a Python job: finds what is installed, and tests that each framework can compute.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Output, Stdio};

use serde::Deserialize;

use super::environment::Environment;
use super::probe;
use crate::checks::observed::{
    Operation, OperationResult, Probed, Program, TorchResult, TorchTest,
};
use crate::util::text;
use crate::util::time::secs;

const SCRIPT: &str = include_str!("python.py");
const HOST_TESTS: &str = include_str!("torch_tests.py");
/// The exit codes of the two scripts.
const CPU_ONLY: i32 = 3;
const WRONG: i32 = 4;
const HUNG: i32 = 5;
const ONE_GPU: i32 = 6;
const KEPT_OUTPUT: usize = 16 << 10;

/// The Python packages on the pod, as `python.py list` reports them.
#[derive(Deserialize)]
pub(super) struct Installed {
    files: Vec<String>,
    frameworks: BTreeMap<String, String>,
    /// NVIDIA's libraries are installed as wheels.
    pub has_cuda_libraries: bool,
}

/// `None` where the pod has no Python.
pub(super) async fn list(
    environment: &Environment,
    folder: &Path,
    on_gpu: bool,
) -> Option<Installed> {
    last_line(run(SCRIPT, "list", on_gpu, environment, folder).await?.ok()?)
}

/// The version of each package, by name. Empty where the pod has no Python.
pub(super) async fn versions(environment: &Environment, folder: &Path) -> BTreeMap<String, String> {
    let output = run(SCRIPT, "versions", false, environment, folder).await;
    output.and_then(|output| last_line(output.ok()?)).unwrap_or_default()
}

/// Python may print other things as it starts.
fn last_line<T: serde::de::DeserializeOwned>(output: Output) -> Option<T> {
    serde_json::from_slice(output.stdout.trim_ascii_end().rsplit(|&byte| byte == b'\n').next()?)
        .ok()
}

pub(super) async fn observe(
    Installed { files, frameworks, .. }: Installed,
    program: &mut Program,
    environment: &Environment,
    folder: &Path,
    on_gpu: bool,
) -> Probed<()> {
    if !files.is_empty() {
        program.binaries.extend(probe::packaged(files, environment).await?);
    }
    // CuPy cannot run on a CPU, so a rehearsal skips it.
    for (name, version) in frameworks.into_iter().filter(|(name, _)| on_gpu || name != "cupy") {
        let result = match run(SCRIPT, &name, on_gpu, environment, folder).await {
            None => OperationResult::Slow,
            Some(Err(error)) => OperationResult::Failed(error.to_string()),
            Some(Ok(output)) => match output.status.code() {
                Some(0) => OperationResult::Worked,
                Some(CPU_ONLY) => OperationResult::CpuOnly,
                _ => {
                    let end = &output.stderr[output.stderr.len().saturating_sub(KEPT_OUTPUT)..];
                    OperationResult::Failed(format!(
                        "{}\n{}",
                        output.status,
                        String::from_utf8_lossy(end)
                    ))
                }
            },
        };
        program.operations.push(Operation { framework: format!("{name} {version}"), result });
    }
    Ok(())
}

/// The deep level's tests through torch, if torch works on the GPU.
pub(super) async fn test_host(
    program: &mut Program,
    needs_peers: bool,
    environment: &Environment,
    folder: &Path,
) {
    let is_torch = |tried: &Operation| {
        tried.framework.starts_with("torch ") && tried.result == OperationResult::Worked
    };
    if !program.operations.iter().any(is_torch) {
        return;
    }
    let all_reduce = needs_peers.then_some((TorchTest::AllReduce, "all-reduce"));
    for (test, name) in [(TorchTest::Products, "products")].into_iter().chain(all_reduce) {
        let result = match run(HOST_TESTS, name, true, environment, folder).await {
            None => TorchResult::NotRun("time ran out".into()),
            Some(Err(error)) => TorchResult::NotRun(error.to_string()),
            Some(Ok(output)) => match output.status.code() {
                Some(0) => TorchResult::Right,
                Some(WRONG) => TorchResult::Wrong,
                Some(HUNG) => TorchResult::Hung,
                Some(ONE_GPU) => continue,
                _ => {
                    let errors = String::from_utf8_lossy(&output.stderr);
                    TorchResult::NotRun(text::excerpt(
                        errors.trim().lines().last().unwrap_or_default(),
                    ))
                }
            },
        };
        program.torch_tests.push((test, result));
    }
}

/// `None` if it took too long.
async fn run(
    script: &str,
    what: &str,
    on_gpu: bool,
    environment: &Environment,
    folder: &Path,
) -> Option<std::io::Result<Output>> {
    let mut command = tokio::process::Command::new("python3");
    command
        .args(["-c", script, what, if on_gpu { "gpu" } else { "cpu" }])
        .env_clear()
        .envs(environment);
    command.current_dir(folder).stdin(Stdio::null()).kill_on_drop(true);
    tokio::time::timeout(secs(180), command.output()).await.ok()
}
