//! `adopt` and `rollback`.

use std::path::PathBuf;

use serde_json::json;

use super::plan::find_job_file;
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::job::identity::Identity;
use crate::job::prepare::prepare;
use crate::ledger::validation::{Adoption, Validation};
use crate::util::Cause;
use crate::util::{Clock, Exit, Failure, OrFail, Result, text};
use crate::workflow::migration::adopt::Change;

#[derive(clap::Args)]
pub struct RollbackArgs {
    /// [default: gpudeploy.toml]
    job_file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: RollbackArgs,
    /// One of the GPUs that passed [default: the cheapest per run]
    #[arg(long, value_name = "GPU")]
    to: Option<String>,
    /// Accept a pass that was simulated, or is of an older program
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
    let refuse = |message: String, next: &str| {
        Failure::new(Exit::Failed, Cause::NotValidated, message, next)
    };
    let named = args.to.as_deref().map(|name| context.catalog.choose_gpus(name)).transpose()?;
    let is_named = |gpu: &String| {
        named.as_ref().is_none_or(|found| found.gpus.iter().any(|named| named.name == *gpu))
    };
    let about = || {
        validations.iter().filter(|validation| {
            validation.ranking.iter().any(|contender| is_named(&contender.gpu))
        })
    };
    let newest = about().find(|validation| !validation.simulated).or(about().next());
    let mut validation = newest.cloned().ok_or_else(|| {
        refuse(
            format!(
                "{} has not been validated on {}",
                file.display(),
                args.to.as_deref().unwrap_or("any GPU")
            ),
            "run `gpudeploy validate --to GPU` first",
        )
    })?;
    let gpu =
        validation.passing().map(|contender| contender.gpu.clone()).find(is_named).ok_or_else(
            || {
                refuse(
                    format!(
                        "validation {} did not pass: {}",
                        validation.id,
                        text::join(
                            validation
                                .ranking
                                .iter()
                                .filter(|contender| is_named(&contender.gpu))
                                .map(|contender| &contender.comparison.reason),
                            "; "
                        )
                    ),
                    "mend that, and validate again",
                )
            },
        )?;
    if !args.force {
        let job = prepare(Default::default(), Some(&file), false, &context.catalog)?.job;
        if validation.simulated {
            return Err(refuse(
                format!(
                    "validation {} was simulated, and says nothing about a real {gpu}",
                    validation.id
                ),
                "validate without --rehearse, or pass --force",
            ));
        } else if job.wanted.count != validation.gpu_count {
            return Err(refuse(
                format!(
                    "validation {} was of {} GPUs, and the job file has {}",
                    validation.id, validation.gpu_count, job.wanted.count
                ),
                "set its gpu.count to match, or pass --force",
            ));
        } else if job.on_pod.command.is_some()
            && Identity::of(&job)?.program != validation.identity.program
        {
            return Err(refuse(
                format!("the program has changed since validation {}", validation.id),
                "validate again, or pass --force",
            ));
        }
    }

    let change = Change::of(&file, Some(&toml::Value::from(gpu.as_str()).to_string()))?;
    // Adopting twice must not lose the way back.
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
