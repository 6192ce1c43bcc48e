//! `doctor`: runs the host, smoke and program stages on this machine's GPUs.

use std::path::PathBuf;
use std::time::Instant;

use serde::de::DeserializeOwned;
use serde_json::json;

use crate::agent::{Machine, System};
use crate::catalog::Catalog;
use crate::checks::gate::{GateOrder, Smoke};
use crate::checks::observed::{Host, ProbeFailure, Probed, Program};
use crate::checks::{
    Judgement, Measurements, Owner, Stage, StageName, judge_host, judge_program, judge_smoke,
};
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::cli::ui::terminal::stage_line;
use crate::job::settings::HealthLevel;
use crate::ledger::Ledger;
use crate::protocol::{Check, Job, ProgramPath};
use crate::util::{Exit, Failure, OrFail, Result, text};

/// The arguments of `doctor`.
#[derive(clap::Args)]
pub struct Args {
    /// Programs whose GPU code is checked on this machine's GPUs
    paths: Vec<PathBuf>,
    /// A program to check, the same as giving it in PATHS
    #[arg(long, value_name = "PATH")]
    binary: Vec<PathBuf>,
    /// Also check the packages of the python3 on the PATH
    #[arg(long)]
    packages: bool,
    /// How thoroughly the GPUs are tested: quick takes about 10s, and deep about 3m [default: quick]
    #[arg(long, value_name = "LEVEL")]
    health: Option<HealthLevel>,
}

async fn observe<T: DeserializeOwned>(system: &System, check: Check, job: &Job) -> Probed<T> {
    serde_json::from_value(system.observe(check, job).await)
        .unwrap_or_else(|error| Err(ProbeFailure::Crashed { detail: error.to_string() }))
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let job = job_to_check(&args, &context.catalog)?;
    let scratch = tempfile::tempdir()
        .or_fail("could not make a scratch folder", "set TMPDIR to one that you can write")?;
    let system = System::new(scratch.path())
        .or_fail("could not prepare the scratch folder", "set TMPDIR to one that you can write")?;

    let mut started = Instant::now();
    let seen: Probed<Host> = observe(&system, Check::Host, &job).await;
    let host = seen.clone().unwrap_or_default();
    let catalog = &context.catalog;
    let mut stages = Vec::new();
    let mut fault = None;
    for (name, check) in [
        (StageName::Host, Check::Host),
        (StageName::Smoke, Check::Smoke),
        (StageName::Program, Check::Program),
    ] {
        let judgement: Judgement = match check {
            _ if fault.is_some() => {
                stages.push(Stage::skipped(name, "an earlier stage failed"));
                continue;
            }
            Check::Host => judge_host(&seen, None, catalog),
            Check::Smoke => judge_speed(context, &observe(&system, check, &job).await, &host),
            _ if job.programs.is_empty() && !job.uses_python => {
                stages.push(Stage::skipped(name, "no program was named"));
                continue;
            }
            _ => match observe::<Program>(&system, check, &job).await {
                Ok(seen) if seen == Program::default() => {
                    stages.push(Stage::skipped(name, "there is no compiled GPU code to check"));
                    continue;
                }
                seen => judge_program(&seen, &host, catalog),
            },
        };
        let seconds = std::mem::replace(&mut started, Instant::now()).elapsed().as_secs_f64();
        stages.push(judgement.stage(name, seconds, host.simulated));
        for warning in &judgement.warnings {
            context.terminal.warn(warning);
        }
        fault = judgement.fault;
    }
    let json = json!({ "stages": stages, "simulated": host.simulated, "driver": host.driver, "gpus": host.gpus });
    let failure =
        fault.map(|fault| Failure::new(Exit::Failed, fault.cause, fault.message, fault.fix));
    Ok(Output::new(json, describe(&stages)).failing(failure))
}

fn judge_speed(context: &Context, seen: &Probed<Smoke>, host: &Host) -> Judgement {
    let mut judgement = judge_smoke(seen, host, Owner::User { gpus_needed: 1 }, &context.catalog);
    if let Some(measured) = &judgement.measurements
        && Ledger::exists(&context.home)
        && let Ok(ledger) = Ledger::open(&context.home)
    {
        judgement.warnings.extend(ledger.compare_speeds(measured, &context.catalog.gate));
    }
    judgement
}

fn describe(stages: &[Stage]) -> String {
    let mut parts =
        vec![text::join(stages.iter().map(|stage| stage_line(stage, None, false)), "\n")];
    for measured in stages.iter().filter_map(|stage| stage.measurements.as_ref()) {
        parts.extend(measured.rows().next().map(|_| table(Measurements::HEADER, measured.rows())));
        parts.push(measured.machine_line());
    }
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n")
}

fn job_to_check(args: &Args, catalog: &Catalog) -> Result<Job> {
    let program = |path: &PathBuf| {
        let path = path.canonicalize().or_fail(path.display(), "check the path")?;
        Ok(ProgramPath { path: path.to_string_lossy().into_owned(), required: true })
    };
    Ok(Job {
        programs: args.paths.iter().chain(&args.binary).map(program).collect::<Result<_>>()?,
        uses_python: args.packages,
        gate: GateOrder::new(
            args.health.as_ref().map(|level| level.0).unwrap_or_default(),
            true,
            catalog,
        ),
        ..Job::default()
    })
}
