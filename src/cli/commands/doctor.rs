//! `doctor`.

use std::path::PathBuf;
use std::time::Instant;

use serde::de::DeserializeOwned;
use serde_json::json;

use crate::agent::{Machine, System};
use crate::checks::StageName;
use crate::checks::observed::{Host, ProbeFailure, Probed, Program};
use crate::checks::{Judgement, Stage, judge_host, judge_program, judge_smoke};
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::terminal::stage_line;
use crate::protocol::{Check, Job, ProgramPath};
use crate::util::{Exit, Failure, OrFail, Result, text};

#[derive(clap::Args)]
pub struct Args {
    /// Programs to take through the program stage
    paths: Vec<PathBuf>,
    /// The same as naming it
    #[arg(long, value_name = "PATH")]
    binary: Vec<PathBuf>,
    /// Also take the packages of the python3 on the PATH through the program stage
    #[arg(long)]
    packages: bool,
}

async fn observe<T: DeserializeOwned>(system: &System, check: Check, job: &Job) -> Probed<T> {
    serde_json::from_value(system.observe(check, job).await)
        .unwrap_or_else(|error| Err(ProbeFailure::Crashed { detail: error.to_string() }))
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let program = |path: &PathBuf| {
        let path = path.canonicalize().or_fail(path.display(), "check the path")?;
        Ok(ProgramPath { path: path.to_string_lossy().into_owned(), required: true })
    };
    let job = Job {
        programs: args.paths.iter().chain(&args.binary).map(program).collect::<Result<_>>()?,
        uses_python: args.packages,
        ..Job::default()
    };
    let scratch = tempfile::tempdir()
        .or_fail("could not make a scratch folder", "set TMPDIR to one that you can write")?;
    let system = System::new(scratch.path())
        .or_fail("could not prepare the scratch folder", "set TMPDIR to one that you can write")?;

    let mut started = Instant::now();
    let seen: Probed<Host> = observe(&system, Check::Host, &job).await;
    let (host, catalog) = (seen.clone().unwrap_or_default(), &context.catalog);
    let (mut stages, mut fault) = (Vec::new(), None);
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
            Check::Smoke => judge_smoke(&observe(&system, check, &job).await, &host, catalog),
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
        judgement.warnings.iter().for_each(|warning| context.terminal.warn(warning));
        fault = judgement.fault;
    }
    let json = json!({ "stages": stages, "simulated": host.simulated, "driver": host.driver, "gpus": host.gpus });
    let failure =
        fault.map(|fault| Failure::new(Exit::Failed, fault.cause, fault.message, fault.fix));
    Ok(Output::new(
        json,
        text::join(stages.iter().map(|stage| stage_line(stage, None, false)), "\n"),
    )
    .failing(failure))
}
