//! `down`.

use futures_util::future::join_all;
use serde_json::json;

use super::attach::see_through;
use crate::cli::Context;
use crate::cli::context::Opened;
use crate::cli::ui::conclusion::leave_report;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::ledger::State;
use crate::provider::runpod::Account;
use crate::provider::{PodName, Provider};
use crate::run::{Interrupts, terminate_and_confirm};
use crate::util::Cause;
use crate::util::time::{secs, show_duration};
use crate::util::{Failure, Result};

#[derive(clap::Args)]
pub struct Args {
    /// An id, a unique prefix, a name, or `last`
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    run: Option<String>,
    /// Every run, and every pod of ours on the account, also those from other machines
    #[arg(long)]
    all: bool,
    /// End the pod at once, without saving its outputs
    #[arg(long)]
    now: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let context = &context.without_job_output();
    let mut failures: Vec<Failure> = Vec::new();
    let opened = match &args.run {
        Some(wanted) => vec![context.visit(wanted).await?],
        // The account's own list below finds every pod, whatever has happened to the ledger.
        None => open_runs(context).unwrap_or_else(|failure| {
            context.terminal.warn(&failure.message);
            Vec::new()
        }),
    };
    let (mut terminated, mut lines) = (Vec::new(), Vec::new());
    for (opened, outcome) in
        opened.iter().zip(join_all(opened.iter().map(|opened| stop(opened, args.now))).await)
    {
        let (run, now) = (opened.handle.refresh(), opened.handle.now());
        match outcome {
            Ok(ended) => terminated.extend(ended),
            Err(failure) => failures.push(failure),
        }
        context.warn_of_unsaved(&run.unsaved);
        leave_report(&run, &run.report(now));
        lines.push(run.summary(now));
    }
    if args.all {
        let is_elsewhere = |opened: &Opened| {
            opened.handle.run().is_rehearsal || opened.handle.run().job.own.is_some()
        };
        let kept: Vec<String> = opened
            .iter()
            .filter_map(|opened| opened.handle.run().kept_for_outputs()?.pod.clone())
            .collect();
        let needs_no_key = !opened.is_empty() && opened.iter().all(is_elsewhere);
        let account = if needs_no_key { Account::find()? } else { Some(Account::require()?) };
        for runpod in account.map(|account| context.runpod(account, false)).transpose()?.iter() {
            let ours: Vec<_> = runpod
                .pods()
                .await?
                .into_iter()
                .filter(|pod| PodName::parse(&pod.name).is_some() && !kept.contains(&pod.id))
                .collect();
            for (pod, ended) in ours.iter().zip(
                join_all(ours.iter().map(|pod| terminate_and_confirm(&**runpod, &pod.id))).await,
            ) {
                match ended {
                    Ok(()) => {
                        terminated.push(pod.id.clone());
                        lines.push(format!("Pod {} confirmed gone.", pod.id));
                    }
                    Err(error) => failures.push(error.into()),
                }
            }
        }
    }
    let runs: Vec<_> =
        opened.iter().map(|opened| opened.handle.run().report(opened.handle.now())).collect();
    let text = if lines.is_empty() { "No pod of ours is up.".into() } else { lines.join("\n") };
    Ok(Output::new(json!({ "terminated": terminated, "runs": runs }), text)
        .failing(failures.into_iter().next()))
}

fn open_runs(context: &Context) -> Result<Vec<Opened>> {
    let ledger = context.ledger()?;
    ledger.runs(true)?.into_iter().map(|run| context.open(run, ledger.clone())).collect()
}

/// Returns the pods that were up and are now gone.
async fn stop(opened: &Opened, at_once: bool) -> Result<Vec<String>> {
    let (handle, before) = (&opened.handle, opened.handle.run());
    if !before.is_open() {
        return Ok(Vec::new());
    }
    opened.require_key()?;
    signals::forward_to(handle);
    handle.request_stop().await;
    let has_job = before.state == State::Running
        && before.reachable_pod().is_some_and(|attempt| attempt.released_at.is_some());
    // If the request could not be recorded, another supervisor would never tell us that it is done.
    if has_job && !at_once && handle.is_recorded() {
        tokio::select! {
            biased;
            () = see_through(opened) => {}
            () = handle.interrupted(Interrupts::any) => {}
        }
    }
    if let Some(kept) = handle.refresh().kept_for_outputs().filter(|_| has_job && !at_once) {
        let left = show_duration(kept.limits.deadline.since(handle.now()));
        return Err(Failure::provider(
            Cause::OutputsNotSaved,
            format!(
                "not all outputs of run {} arrived, so its pod is kept, and bills, for {left}",
                before.id
            ),
            format!(
                "run `gpudeploy pull {0} --into DIR`, or give them up with `gpudeploy down {0}`",
                before.id
            ),
        ));
    }
    handle.end_now().await;
    // The pods are gone; this only lets the record say so.
    let _ = tokio::time::timeout(secs(10), see_through(opened)).await;
    let run = handle.refresh();
    if let Some(pod) = run
        .attempts
        .iter()
        .filter(|attempt| attempt.is_live())
        .find_map(|attempt| attempt.pod.as_ref())
    {
        return Err(Failure::provider(
            Cause::PodNotConfirmedGone,
            format!("pod {pod} may still be billing"),
            "try again, or end it in Runpod's console",
        ));
    }
    Ok(before
        .attempts
        .iter()
        .filter(|attempt| attempt.is_live())
        .filter_map(|attempt| attempt.pod.clone())
        .collect())
}
