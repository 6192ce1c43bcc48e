//! Probes: each check runs in a child process with a time limit, since a call into a faulty driver may never return.

use std::ffi::OsStr;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::environment::{Environment, LIBRARY_PATH};
use super::libraries::{self, LinkRequest};
use super::program;
use crate::catalog::Catalog;
use crate::checks::gate::{GateOrder, Level, Smoke};
use crate::checks::observed::{Host, Load, ProbeFailure, Probed, Program};
use crate::cuda::Binary;
use crate::device::{self, sampler};
use crate::monitor::Reading;
use crate::protocol::ProgramPath;
use crate::size::tune::Hardware;
use crate::util::time::{parse_duration, secs};
use crate::util::{env_var, process, text};

/// Replaces the time limit of every check that calls the driver.
const LIMIT_VARIABLE: &str = "GPUDEPLOY_CHECK_TIMEOUT";
/// The prefix of the child's answer, since the libraries that it loads may print too.
const ANSWER_PREFIX: &str = "\ngpudeploy-probe ";

/// The work that a child process is asked to do.
#[derive(Serialize, Deserialize)]
enum Probe {
    Host,
    /// `Gate` with the default order, for `validations/real-gpu.py`.
    Smoke,
    Gate(GateOrder),
    Hardware,
    /// Answers again at each interval, until it is killed.
    Samples(Duration),
    Files(Vec<ProgramPath>),
    Packaged(Vec<String>),
    Load(Vec<Load>),
    Link(LinkRequest),
}

fn driver_limit(default: Duration) -> Duration {
    env_var(LIMIT_VARIABLE).and_then(|limit| parse_duration(&limit).ok()).unwrap_or(default)
}

pub(super) async fn host(environment: &Environment) -> Probed<Host> {
    run_probe(&Probe::Host, environment, None, driver_limit(secs(60))).await
}

pub(super) async fn smoke(
    order: &GateOrder,
    environment: &Environment,
    gpus: usize,
) -> Probed<Smoke> {
    let for_level = if order.level == Level::Deep { 300 } else { 45 };
    let limit = driver_limit(secs(for_level + 15 * gpus as u64));
    run_probe(&Probe::Gate(order.clone()), environment, None, limit).await
}

/// The GPUs of this machine, as seen with this process's environment.
pub async fn hardware() -> Probed<Hardware> {
    run_probe(&Probe::Hardware, &std::env::vars_os().collect(), None, driver_limit(secs(30))).await
}

/// A stream of GPU readings, which ends after its first error. A driver that hangs causes such an error.
pub fn samples(
    environment: Environment,
    interval: Duration,
) -> BoxStream<'static, Probed<Vec<Reading>>> {
    let limit = interval + driver_limit(secs(30));
    let opened = async move {
        let mut child = spawn(&Probe::Samples(interval), &environment, None).await.ok()?;
        child.stderr.take();
        Some((BufReader::new(child.stdout.take()?).lines(), child))
    };
    let next = move |state: Option<(
        tokio::io::Lines<BufReader<tokio::process::ChildStdout>>,
        tokio::process::Child,
    )>| async move {
        let (mut lines, child) = state?;
        let answer = async {
            while let Ok(Some(line)) = lines.next_line().await {
                if let Some(answer) = line
                    .strip_prefix(ANSWER_PREFIX.trim_start())
                    .and_then(|json| serde_json::from_str(json).ok())
                {
                    return answer;
                }
            }
            Err(ProbeFailure::Crashed { detail: "the sampler exited".into() })
        };
        let answer: Probed<Vec<Reading>> = tokio::time::timeout(limit, answer)
            .await
            .unwrap_or(Err(ProbeFailure::Hung { seconds: limit.as_secs() }));
        let next_state = answer.is_ok().then_some((lines, child));
        Some((answer, next_state))
    };
    stream::once(opened).flat_map(move |state| stream::unfold(state, next)).boxed()
}

pub(super) async fn program(
    paths: &[ProgramPath],
    environment: &Environment,
    folder: &Path,
) -> Probed<Program> {
    let mut program: Program =
        run_probe(&Probe::Files(paths.to_vec()), environment, Some(folder), secs(300)).await?;
    if !program.loads.is_empty() {
        // Loading is lazy by default, and would prove little.
        let mut eager = environment.clone();
        eager.insert("CUDA_MODULE_LOADING".into(), "EAGER".into());
        let limit = driver_limit(program::LOAD_BUDGET + secs(5));
        match run_probe(&Probe::Load(program.loads.clone()), &eager, Some(folder), limit).await {
            Ok(loads) => program.loads = loads,
            // A slow compilation says nothing against the program or the host.
            Err(ProbeFailure::Hung { .. }) => {}
            Err(failure) => program.loads[0].result = Some(Err(failure)),
        }
    }
    Ok(program)
}

pub(super) async fn link_libraries(
    request: LinkRequest,
    environment: &Environment,
    folder: &Path,
) -> Probed<()> {
    run_probe(&Probe::Link(request), environment, Some(folder), secs(300)).await
}

/// A shell command that does what [`link_libraries`] does. It needs gpudeploy on its `PATH`.
pub(super) fn link_command(request: LinkRequest) -> String {
    let probe = serde_json::json!(Probe::Link(request)).to_string();
    format!("printf %s {} | gpudeploy internal probe >/dev/null", text::quote(&probe))
}

/// The GPU code among the files of installed packages.
pub(super) async fn packaged(files: Vec<String>, environment: &Environment) -> Probed<Vec<Binary>> {
    run_probe(&Probe::Packaged(files), environment, None, secs(300)).await
}

async fn spawn(
    probe: &Probe,
    environment: &Environment,
    folder: Option<&Path>,
) -> std::io::Result<tokio::process::Child> {
    let library_path = environment.get(OsStr::new(LIBRARY_PATH)).map(|path| path.as_os_str());
    let mut command = tokio::process::Command::from(process::internal("probe", library_path)?);
    command
        .env_clear()
        .envs(environment)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut child = command.current_dir(folder.unwrap_or(Path::new("/"))).spawn()?;
    if let Some(mut input) = child.stdin.take() {
        let _ = input.write_all(&serde_json::to_vec(probe)?).await;
    }
    Ok(child)
}

/// Returns the child's last answer. A child may answer early, in case it then hangs or crashes.
async fn run_probe<T: DeserializeOwned>(
    probe: &Probe,
    environment: &Environment,
    folder: Option<&Path>,
    limit: Duration,
) -> Probed<T> {
    let mut printed = Vec::new();
    let run = async {
        let mut child = spawn(probe, environment, folder).await?;
        let mut stdout = child.stdout.take().expect("it is piped");
        let (_, output) = tokio::join!(stdout.read_to_end(&mut printed), child.wait_with_output());
        output
    };
    let failure = match tokio::time::timeout(limit, run).await {
        Err(_) => ProbeFailure::Hung { seconds: limit.as_secs() },
        Ok(Err(error)) => ProbeFailure::Crashed { detail: error.to_string() },
        Ok(Ok(output)) => {
            let detail = format!("{} {}", output.status, String::from_utf8_lossy(&output.stderr));
            ProbeFailure::Crashed { detail: text::excerpt(&detail) }
        }
    };
    let printed = String::from_utf8_lossy(&printed);
    let answer = printed
        .rsplit_once(ANSWER_PREFIX)
        .and_then(|(_, rest)| serde_json::from_str(rest.lines().next()?).ok());
    answer.unwrap_or(Err(failure))
}

fn observe_host() -> Probed<Host> {
    let host = device::open()?.observe()?;
    Ok(Host { cudnn: sampler::cudnn_version(), is_arm: cfg!(target_arch = "aarch64"), ..host })
}

fn observe_smoke(order: &GateOrder) -> Probed<Smoke> {
    device::smoke(&*device::open()?, order, |so_far| {
        let _ =
            writeln!(std::io::stdout(), "{ANSWER_PREFIX}{}", serde_json::json!(Probed::Ok(so_far)));
    })
}

/// The child's side: reads a probe from stdin and prints what it observed.
pub fn perform() -> std::io::Result<()> {
    let answer = match serde_json::from_reader(std::io::stdin().lock())? {
        Probe::Host => serde_json::to_string(&observe_host()),
        Probe::Smoke => {
            let order = GateOrder::new(Level::Quick, true, Catalog::built_in());
            serde_json::to_string(&observe_smoke(&order))
        }
        Probe::Gate(order) => serde_json::to_string(&observe_smoke(&order)),
        Probe::Hardware => serde_json::to_string(&observe_host().map(|host| host.hardware())),
        Probe::Samples(interval) => {
            let mut next = Instant::now();
            let ended = sampler::sample(|readings| {
                let line = serde_json::to_string(&Probed::Ok(readings)).unwrap_or_default();
                let is_written = writeln!(std::io::stdout(), "{ANSWER_PREFIX}{line}").is_ok();
                next = (next + interval).max(Instant::now());
                std::thread::sleep(next.saturating_duration_since(Instant::now()));
                is_written
            });
            serde_json::to_string(&ended)
        }
        Probe::Files(paths) => serde_json::to_string(&Probed::Ok(program::survey(&paths))),
        Probe::Packaged(files) => serde_json::to_string(&Probed::Ok(program::packaged(&files))),
        Probe::Link(request) => serde_json::to_string(&Probed::Ok(libraries::link(&request)?)),
        Probe::Load(loads) => {
            serde_json::to_string(&device::open().map(|gpus| program::load(loads, &*gpus)))
        }
    };
    writeln!(std::io::stdout(), "{ANSWER_PREFIX}{}", answer?)
}
