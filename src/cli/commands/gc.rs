//! `gc`: terminates overdue pods. It needs no local state, asks nothing, and prints nothing when there is nothing to do.

use futures_util::future::join_all;
use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::run::teardown::gc;
use crate::util::{Failure, Result};

/// The arguments of `gc`.
#[derive(clap::Args)]
pub struct Args {
    /// Only list the pods that would be terminated
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let mut terminated = Vec::new();
    let mut lines = Vec::new();
    let mut failure = None;
    let verb = if args.dry_run { "Would terminate" } else { "Terminated" };
    for (_, provider) in context.require_clouds()? {
        let pods = provider.list().await.unwrap_or_else(|error| {
            failure = Some(error.into());
            Vec::new()
        });
        let overdue_pods = gc::overdue_pods(&*provider, &pods).await;
        let terminations = overdue_pods.iter().map(async |(pod, _)| {
            if args.dry_run {
                Ok(true)
            } else {
                gc::terminate_if_overdue(&*provider, &pod.id).await
            }
        });
        for ((pod, overdue), result) in overdue_pods.iter().zip(join_all(terminations).await) {
            match result {
                Ok(true) => {
                    terminated.push(pod.id.clone());
                    lines.push(format!(
                        "{verb} pod {} ({}): {}",
                        pod.id,
                        pod.name,
                        overdue.words()
                    ));
                }
                Ok(false) => {}
                Err(error) => {
                    let message = format!("pod {} could not be terminated: {error}", pod.id);
                    failure = Some(Failure { message, ..error.failure });
                }
            }
        }
    }
    let json = json!({ "terminated": terminated, "dry_run": args.dry_run });
    Ok(Output::new(json, lines.join("\n")).failing(failure))
}
