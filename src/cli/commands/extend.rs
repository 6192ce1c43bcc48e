//! `extend`: raises the caps of a running job.

use std::time::Duration;

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::run::extend::{Raise, extend};
use crate::util::time::parse_duration;
use crate::util::{Result, Usd};

/// The arguments of `extend`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    run: String,
    /// The new cost cap for the whole run, or an amount to add, such as +2
    #[arg(long, value_name = "USD", required_unless_present = "max_time", value_parser = |text: &str| raise(text, str::parse::<Usd>))]
    max_cost: Option<Raise<Usd>>,
    /// The new time cap, counted from when the run's first pod was created, or a time to add, such as +1h
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| raise(text, parse_duration))]
    max_time: Option<Raise<Duration>>,
}

fn raise<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<Raise<T>, String> {
    match text.trim().strip_prefix('+') {
        Some(more) => parse(more).map(Raise::By),
        None => parse(text).map(Raise::To),
    }
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let opened = context.find_and_check_account(&args.run).await?;
    opened.require_key()?;
    let handle = &opened.handle;
    let deadline = || handle.run().report(handle.now()).deadline;
    let before = deadline();
    extend(handle, args.max_cost, args.max_time).await?;
    opened.restart_guardian();
    if before.is_some() && deadline() == before {
        context.terminal.warn(
            "the deadline has not moved; if the run has another cap, that one is reached first",
        );
    }
    let run = handle.run();
    Ok(Output::new(json!(run.report(handle.now())), run.summary(handle.now())))
}
