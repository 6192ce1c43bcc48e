//! `gc`: terminates overdue pods. It needs no local state, asks nothing, and prints nothing when there is nothing to do.

use futures_util::future::join_all;
use serde_json::json;

use crate::cli::Context;
use crate::cli::launch::parse_cloud;
use crate::cli::ui::output::Output;
use crate::provider::Site;
use crate::run::CloudAccount;
use crate::run::teardown::gc;
use crate::util::{Failure, Result, text};

/// The arguments of `gc`.
#[derive(clap::Args)]
pub struct Args {
    /// Only list the pods that would be terminated
    #[arg(long)]
    dry_run: bool,
    /// Look only at these clouds [default: each that has a key]
    #[arg(long, value_name = "CLOUD", value_delimiter = ',', value_parser = parse_cloud)]
    on: Vec<Site>,
}

/// What was done on one account.
#[derive(Default)]
struct Collected {
    terminated: Vec<String>,
    lines: Vec<String>,
    failure: Option<Failure>,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let clouds = context.require_clouds(&args.on)?;
    let all = join_all(clouds.iter().map(|cloud| collect(context, cloud, args.dry_run))).await;
    let terminated: Vec<&String> = all.iter().flat_map(|one| &one.terminated).collect();
    let lines = text::join(all.iter().flat_map(|one| &one.lines), "\n");
    let json = json!({ "terminated": terminated, "dry_run": args.dry_run, "unchecked_clouds": context.unchecked_clouds().0 });
    Ok(Output::new(json, lines).failing(all.into_iter().find_map(|one| one.failure)))
}

async fn collect(context: &Context, cloud: &CloudAccount, is_dry_run: bool) -> Collected {
    let provider = &*cloud.provider;
    let mut collected = Collected::default();
    let pods = match cloud.ask(context, async { Ok(provider.list().await?) }).await {
        Ok(pods) => pods.unwrap_or_default(),
        Err(failure) => return Collected { failure: Some(failure), ..collected },
    };
    let overdue_pods = gc::overdue_pods(provider, &pods).await;
    let terminations = overdue_pods.iter().map(async |(pod, _)| match is_dry_run {
        true => Ok(true),
        false => gc::terminate_if_overdue(provider, &pod.id).await,
    });
    let verb = if is_dry_run { "Would terminate" } else { "Terminated" };
    for ((pod, overdue), result) in overdue_pods.iter().zip(join_all(terminations).await) {
        match result {
            Ok(true) => {
                collected.terminated.push(pod.id.clone());
                collected.lines.push(format!(
                    "{verb} pod {} ({}): {}",
                    pod.id,
                    pod.name,
                    overdue.words()
                ));
            }
            Ok(false) => {}
            Err(error) => {
                let message = format!("pod {} could not be terminated: {error}", pod.id);
                collected.failure = Some(Failure { message, ..error.failure });
            }
        }
    }
    collected
}
