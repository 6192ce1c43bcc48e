//! `down`.

use futures_util::future::join_all;
use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::run::Opened;
use crate::run::outputs::leave_report;
use crate::run::teardown::stop::{stop_run, terminate_all};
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
        Some(wanted) => vec![context.find_and_check_account(wanted).await?],
        // The account's own list below finds every pod, whatever has happened to the ledger.
        None => open_runs(context).unwrap_or_else(|failure| {
            context.terminal.warn(&failure.message);
            Vec::new()
        }),
    };
    for opened in opened.iter().filter(|opened| opened.handle.run().is_open()) {
        signals::forward_to(&opened.handle);
    }
    let (mut terminated, mut lines) = (Vec::new(), Vec::new());
    for (opened, outcome) in
        opened.iter().zip(join_all(opened.iter().map(|opened| stop_run(opened, args.now))).await)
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
            opened.handle.run().is_rehearsal || !opened.handle.run().job.capabilities().is_rented
        };
        let kept: Vec<String> = opened
            .iter()
            .filter_map(|opened| opened.handle.run().kept_for_outputs()?.pod.clone())
            .collect();
        let needs_no_key = !opened.is_empty() && opened.iter().all(is_elsewhere);
        let clouds = if needs_no_key { context.clouds()? } else { context.require_clouds()? };
        for (_, provider) in clouds {
            // One cloud that cannot be listed must not leave the pods of another running.
            let results = terminate_all(&*provider, &kept).await.unwrap_or_else(|failure| {
                failures.push(failure);
                Vec::new()
            });
            for (pod, result) in results {
                match result {
                    Ok(()) => {
                        lines.push(format!("Pod {pod} confirmed gone."));
                        terminated.push(pod);
                    }
                    Err(error) => failures.push(error.into()),
                }
            }
        }
    }
    let runs: Vec<_> =
        opened.iter().map(|opened| opened.handle.run().report(opened.handle.now())).collect();
    let text = if lines.is_empty() && failures.is_empty() {
        "No pod of ours is up.".into()
    } else {
        lines.join("\n")
    };
    Ok(Output::new(json!({ "terminated": terminated, "runs": runs }), text)
        .failing(failures.into_iter().next()))
}

fn open_runs(context: &Context) -> Result<Vec<Opened>> {
    let ledger = context.ledger()?;
    ledger.runs(true)?.into_iter().map(|run| context.open(run, ledger.clone())).collect()
}
