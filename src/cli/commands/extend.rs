//! `extend`: raises the caps of a running job.

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::run::extend::extend;
use crate::util::Result;
use crate::util::typed::{Money, Span};

/// The arguments of `extend`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    run: String,
    /// The new cost cap, for the whole run
    #[arg(long, value_name = "USD", required_unless_present = "max_time")]
    max_cost: Option<Money>,
    /// The new time cap, counted from when the run's first pod was created
    #[arg(long, value_name = "DURATION")]
    max_time: Option<Span>,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let opened = context.find_and_check_account(&args.run).await?;
    opened.require_key()?;
    let handle = &opened.handle;
    let deadline = || handle.run().report(handle.now()).deadline;
    let before = deadline();
    extend(handle, args.max_cost.map(|cap| cap.0), args.max_time.map(|cap| cap.0)).await?;
    opened.restart_guardian();
    if before.is_some() && deadline() == before {
        context.terminal.warn(
            "the deadline has not moved; if the run has another cap, that one is reached first",
        );
    }
    let run = handle.run();
    Ok(Output::new(json!(run.report(handle.now())), run.summary(handle.now())))
}
