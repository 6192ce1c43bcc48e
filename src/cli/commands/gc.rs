//! `gc`. It needs no local state, asks nothing, and prints nothing when there is nothing to do.

use futures_util::future::join_all;
use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::run::teardown::gc;
use crate::util::{Failure, Result};

#[derive(clap::Args)]
pub struct Args {
    /// Only show what would be ended
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let mut terminated = Vec::new();
    let mut lines = Vec::new();
    let mut failure = None;
    let verb = if args.dry_run { "Would end" } else { "Ended" };
    for (_, provider) in context.require_clouds()? {
        let pods = provider.list().await.unwrap_or_else(|error| {
            failure = Some(error.into());
            Vec::new()
        });
        let strays = gc::overdue_pods(&*provider, &pods).await;
        let endings = strays.iter().map(async |(pod, _)| {
            if args.dry_run {
                Ok(true)
            } else {
                gc::terminate_if_overdue(&*provider, &pod.id).await
            }
        });
        for ((pod, overdue), ended) in strays.iter().zip(join_all(endings).await) {
            match ended {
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
                    let message = format!("pod {} could not be ended: {error}", pod.id);
                    failure = Some(Failure { message, ..error.failure });
                }
            }
        }
    }
    let json = json!({ "terminated": terminated, "dry_run": args.dry_run });
    Ok(Output::new(json, lines.join("\n")).failing(failure))
}
