//! `down`: stops runs, saves their outputs and terminates their pods.

use futures_util::future::join_all;
use serde_json::json;

use super::ps::warn_of_damaged_runs;
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::ledger::Run;
use crate::run::outputs::leave_report;
use crate::run::teardown::stop::{stop_run, terminate_all};
use crate::run::{CloudAccount, Opened, edits};
use crate::util::text::simulated_mark;
use crate::util::{Failure, Result, Time};
use crate::workflow::sweep::control;

/// The arguments of `down`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`. Or the id of a sweep
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    run: Option<String>,
    /// Stop every run, and terminate every gpudeploy pod on the account, including those started from other machines
    #[arg(long)]
    all: bool,
    /// Terminate the pod at once, without saving its outputs
    #[arg(long)]
    now: bool,
}

/// What `down` has done so far.
#[derive(Default)]
struct Progress {
    /// The ids of the pods that are confirmed gone.
    terminated: Vec<String>,
    lines: Vec<String>,
    failures: Vec<Failure>,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let context = &context.without_job_output();
    let mut progress = Progress::default();
    let mut sweeps = control::running(&context.home);
    sweeps.retain(|id| args.run.as_ref().is_none_or(|wanted| wanted == id));
    for id in &sweeps {
        match control::request_stop(&context.home, id) {
            Ok(()) => progress.lines.push(format!("Sweep {id} starts no other combination.")),
            Err(failure) => progress.failures.push(failure),
        }
    }
    let opened = match &args.run {
        Some(id) if !sweeps.is_empty() => {
            let is_in_sweep = |opened: &Opened| {
                opened.handle.run().series.as_ref().is_some_and(|series| series.id == *id)
            };
            open_runs(context)?.into_iter().filter(is_in_sweep).collect()
        }
        Some(wanted) => vec![context.find_and_check_account(wanted).await?],
        // Even if the ledger is broken, listing the account below finds every pod.
        None => open_runs(context).unwrap_or_else(|failure| {
            context.terminal.warn(&failure.message);
            Vec::new()
        }),
    };
    for opened in opened.iter().filter(|opened| opened.handle.run().is_open()) {
        signals::forward_to(&opened.handle);
    }
    let outcomes = join_all(opened.iter().map(|opened| stop_run(opened, args.now))).await;
    for (opened, outcome) in opened.iter().zip(outcomes) {
        let run = opened.handle.refresh();
        let now = opened.handle.now();
        match outcome {
            Ok(pods) => progress.terminated.extend(pods),
            Err(failure) => progress.failures.push(failure),
        }
        show_files(context, &run, now);
        progress.lines.push(run.summary(now));
    }
    if args.all {
        terminate_remaining_pods(context, &opened, &mut progress).await?;
    }
    let Progress { terminated, mut lines, failures } = progress;
    // Only the first is shown as the command's error.
    for failure in failures.iter().skip(1) {
        context.warn(&format!("{}; {}", failure.message, failure.next));
    }
    let (unchecked, caveat) = context.unchecked_clouds();
    lines.extend(caveat);
    let runs: Vec<_> =
        opened.iter().map(|opened| opened.handle.run().report(opened.handle.now())).collect();
    let text = if lines.is_empty() && failures.is_empty() {
        "No gpudeploy pod is running.".into()
    } else {
        lines.join("\n")
    };
    Ok(Output::new(
        json!({ "terminated": terminated, "runs": runs, "unchecked_clouds": unchecked }),
        text,
    )
    .failing(failures.into_iter().next()))
}

/// Says where the files of a stopped run are, and which were not saved.
fn show_files(context: &Context, run: &Run, now: Time) {
    context.warn_of_unsaved(&run.unsaved_files());
    context.tell_of_replaced_files(run, &run.outputs_dir);
    if let Some(folder) = Some(edits::folder_of(run)).filter(|folder| folder.is_dir()) {
        context.note(&format!("Files that were edited on the pod: {}", folder.display()));
    }
    if leave_report(run, &run.report(now)) {
        let mark = simulated_mark(run.simulated);
        context.say(&format!("Outputs{mark}: {}", run.outputs_dir.display()));
    }
}

/// Terminates every gpudeploy pod on the user's accounts, except those that hold unsaved outputs.
async fn terminate_remaining_pods(
    context: &Context,
    opened: &[Opened],
    progress: &mut Progress,
) -> Result<()> {
    let rents_nothing = |opened: &Opened| {
        opened.handle.run().is_rehearsal || !opened.handle.run().job.capabilities().is_rented
    };
    let kept: Vec<String> = opened
        .iter()
        .filter_map(|opened| opened.handle.run().kept_for_outputs()?.pod.clone())
        .collect();
    let needs_no_key = !opened.is_empty() && opened.iter().all(rents_nothing);
    let clouds = if needs_no_key { context.clouds()? } else { context.require_clouds(&[])? };
    let clear = async |cloud: &CloudAccount| {
        let pods = cloud.ask(context, async { Ok(cloud.provider.list().await?) }).await?;
        Ok(terminate_all(&*cloud.provider, pods.unwrap_or_default(), &kept).await)
    };
    for results in join_all(clouds.iter().map(clear)).await {
        // One cloud that cannot be listed must not leave the pods of another running.
        let results = results.unwrap_or_else(|failure| {
            progress.failures.push(failure);
            Vec::new()
        });
        for (pod, result) in results {
            match result {
                Ok(()) => {
                    progress.lines.push(format!("Pod {pod} confirmed gone."));
                    progress.terminated.push(pod);
                }
                Err(error) => progress.failures.push(error.into()),
            }
        }
    }
    Ok(())
}

fn open_runs(context: &Context) -> Result<Vec<Opened>> {
    let ledger = context.ledger()?;
    for damaged in warn_of_damaged_runs(context, &ledger, true)? {
        // A full disk must not keep the other runs from being stopped.
        ledger.stop_if_damaged(&damaged).unwrap_or_else(|failure| context.warn(&failure.message));
    }
    ledger.runs(true)?.into_iter().map(|run| context.open(run, ledger.clone())).collect()
}
