//! `adopt`: switches a job file to a GPU that passed validation. `rollback` switches it back.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::cli::Context;
use crate::cli::job_args::find_job_file;
use crate::cli::ui::output::Output;
use crate::job::identity::Identity;
use crate::job::prepare::prepare;
use crate::ledger::validation::{Adoption, Validation};
use crate::util::{Cause, Clock, Exit, Failure, OrFail, Result, text};
use crate::workflow::migration::adopt::Change;

/// The arguments of `rollback`, which `adopt` shares.
#[derive(clap::Args)]
pub struct RollbackArgs {
    /// The job file to change [default: gpudeploy.toml]
    job_file: Option<PathBuf>,
}

/// The arguments of `adopt`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: RollbackArgs,
    /// The GPU to switch to, out of those that passed [default: the cheapest per run]
    #[arg(long, value_name = "GPU")]
    to: Option<String>,
    /// Accept a validation that was simulated, or was of an older version of the job
    #[arg(long)]
    force: bool,
}

/// The job file's real path, and its validations, newest first.
fn history(context: &Context, args: &RollbackArgs) -> Result<(PathBuf, Vec<Validation>)> {
    let file = find_job_file(args.job_file.as_deref())?
        .ok_or_else(|| Failure::input("there is no job file here", "name one"))?;
    let file = file.canonicalize().or_fail(file.display(), "check the path")?;
    let mut validations = context.ledger()?.validations()?;
    validations.retain(|validation| validation.job_file.as_ref() == Some(&file));
    Ok((file, validations))
}

pub async fn adopt(context: &Context, args: Args) -> Result<Output> {
    let (file, validations) = history(context, &args.file)?;
    let (mut validation, gpu) = find_passing(context, &file, &validations, args.to.as_deref())?;
    if !args.force {
        check_still_applies(context, &file, &validation, &gpu)?;
    }

    let change = Change::of(&file, Some(&toml::Value::from(gpu.as_str()).to_string()))?;
    // After adopting twice, `rollback` must still restore the original GPU.
    let before = validation.adopted.take().map_or(change.before.clone(), |first| first.before);
    validation.adopted =
        Some(Adoption { gpu: gpu.clone(), before: before.clone(), at: Clock::system().now() });
    context.ledger()?.put_validation(&validation)?;
    change.apply(&file)?;
    let evidence = if validation.simulated { ", on SIMULATED evidence" } else { "" };
    let json = json!({ "job_file": file.to_string_lossy(), "gpu": gpu, "before": before, "validation": validation.id, "simulated": validation.simulated });
    Ok(Output::new(
        json,
        format!(
            "{} now runs on {gpu}{evidence}. `gpudeploy rollback` switches it back.",
            file.display()
        ),
    ))
}

fn not_validated(message: String, next: &str) -> Failure {
    Failure::new(Exit::Failed, Cause::NotValidated, message, next)
}

/// Finds the newest validation of the wanted GPU, preferring a real one, and the best GPU that passed it.
fn find_passing(
    context: &Context,
    file: &Path,
    validations: &[Validation],
    wanted: Option<&str>,
) -> Result<(Validation, String)> {
    let named = wanted.map(|name| context.catalog.choose_gpus(name)).transpose()?;
    let is_wanted = |gpu: &String| {
        named.as_ref().is_none_or(|found| found.gpus.iter().any(|named| named.name == *gpu))
    };
    let relevant = || {
        validations
            .iter()
            .filter(|validation| validation.ranking.iter().any(|ranked| is_wanted(&ranked.gpu)))
    };
    let newest = relevant().find(|validation| !validation.simulated).or(relevant().next());
    let Some(validation) = newest else {
        return Err(not_validated(
            format!("{} has not been validated on {}", file.display(), wanted.unwrap_or("any GPU")),
            "run `gpudeploy validate --to GPU` first",
        ));
    };
    let Some(gpu) = validation.passing().map(|ranked| ranked.gpu.clone()).find(is_wanted) else {
        let tried = validation.ranking.iter().filter(|ranked| is_wanted(&ranked.gpu));
        let reasons = text::join(tried.map(|ranked| &ranked.comparison.reason), "; ");
        return Err(not_validated(
            format!("validation {} did not pass: {reasons}", validation.id),
            "fix that, then validate again",
        ));
    };
    Ok((validation.clone(), gpu))
}

/// Fails if the validation was simulated, or the job has changed since.
fn check_still_applies(
    context: &Context,
    file: &Path,
    validation: &Validation,
    gpu: &str,
) -> Result<()> {
    let job = prepare(Default::default(), Some(file), false, &context.catalog)?.job;
    let id = &validation.id;
    if validation.simulated {
        return Err(not_validated(
            format!("validation {id} was simulated, and says nothing about a real {gpu}"),
            "validate without --rehearse, or pass --force",
        ));
    }
    if job.wanted.count != validation.gpu_count {
        return Err(not_validated(
            format!(
                "validation {id} was of {} GPUs, and the job file has {}",
                validation.gpu_count, job.wanted.count
            ),
            "set its gpu.count to match, or pass --force",
        ));
    }
    if job.on_pod.command.is_some() && Identity::of(&job)?.program != validation.identity.program {
        return Err(not_validated(
            format!("the program has changed since validation {id}"),
            "validate again, or pass --force",
        ));
    }
    Ok(())
}

pub async fn rollback(context: &Context, args: RollbackArgs) -> Result<Output> {
    let (file, validations) = history(context, &args)?;
    let last = validations
        .into_iter()
        .filter_map(|mut validation| Some((validation.adopted.take()?, validation)))
        .max_by_key(|(adoption, _)| adoption.at);
    let (adoption, validation) = last.ok_or_else(|| {
        Failure::input(
            format!("{} has adopted no GPU", file.display()),
            "edit its `gpu.type` by hand",
        )
    })?;
    Change::of(&file, adoption.before.as_deref())?.apply(&file)?;
    context.ledger()?.put_validation(&validation)?;
    let now = adoption.before.as_deref().map_or("the cheapest GPU".into(), text::excerpt);
    Ok(Output::new(
        json!({ "job_file": file.to_string_lossy(), "gpu": adoption.before, "left": adoption.gpu }),
        format!("{} is back on {now}.", file.display()),
    ))
}
