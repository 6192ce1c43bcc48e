//! `gc`. It needs no local state, asks nothing, and prints nothing when there is nothing to do.

use futures_util::future::join_all;
use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::provider::Provider;
use crate::provider::runpod::Account;
use crate::run::teardown::gc;
use crate::util::{Failure, Result};

#[derive(clap::Args)]
pub struct Args {
    /// Only show what would be ended
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let runpod = context.runpod(Account::require()?, false)?;
    let strays = gc::strays(&*runpod, &runpod.pods().await?).await;
    let endings = strays.iter().map(async |(pod, _)| {
        if args.dry_run { Ok(true) } else { gc::end_stray(&*runpod, &pod.id).await }
    });
    let (mut terminated, mut lines, mut failure) = (Vec::new(), Vec::new(), None);
    for ((pod, overdue), ended) in strays.iter().zip(join_all(endings).await) {
        match ended {
            Ok(true) => {
                terminated.push(&pod.id);
                lines.push(format!(
                    "{} pod {} ({}): {}",
                    if args.dry_run { "Would end" } else { "Ended" },
                    pod.id,
                    pod.name,
                    overdue.words()
                ));
            }
            Ok(false) => {}
            Err(error) => {
                failure = Some(Failure {
                    message: format!("pod {} could not be ended: {error}", pod.id),
                    ..error.into()
                })
            }
        }
    }
    Ok(Output::new(json!({ "terminated": terminated, "dry_run": args.dry_run }), lines.join("\n"))
        .failing(failure))
}
