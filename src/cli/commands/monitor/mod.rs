//! `monitor`.

mod feed;
mod text;
mod view;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use futures_util::StreamExt;
use serde_json::json;

use self::feed::Frame;
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::run::Interrupts;
use crate::util::time::secs;
use crate::util::typed::{Money, Span};
use crate::util::{Failure, Result};

#[derive(clap::Args)]
pub struct Args {
    /// An id, a unique prefix, a name, or `last` [default: this machine]
    #[arg(conflicts_with = "from")]
    run: Option<String>,
    /// Print one reading and exit, as --json does too
    #[arg(long)]
    once: bool,
    /// Print a row for each GPU at each reading
    #[arg(long)]
    csv: bool,
    /// Read a saved `nvidia-smi --query-gpu … --format=csv` log; - for standard input
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// The fields of a log that has no header, as they were given to --query-gpu
    #[arg(long, value_name = "FIELDS", requires = "from")]
    query_gpu: Option<String>,
    /// Between readings, also those of a log with no timestamps [default: 1s]
    #[arg(long, value_name = "DURATION")]
    interval: Option<Span>,
    /// Of all the GPUs for an hour, for the dollars wasted [default: a run's own]
    #[arg(long, value_name = "USD")]
    price: Option<Money>,
}

pub async fn run(context: &Context, args: Args, wants_json: bool) -> Result<Output> {
    let (interval, price) =
        (args.interval.map_or(secs(1), |interval| interval.0), args.price.map(|price| price.0));
    let streams_csv = args.csv && !wants_json;
    let mut is_first = true;
    // A closed pipe ends the command.
    let mut print_csv = |frame: &Frame| {
        std::io::stdout()
            .write_all(text::csv(frame, std::mem::take(&mut is_first)).as_bytes())
            .is_ok()
    };
    let report = |frame: Frame| {
        let json = json!({ "gpus": text::gpus(&frame), "findings": frame.findings, "usage": frame.usage, "simulated": frame.simulated, "cost_usd": frame.money.as_ref().map(|money| money.spent), "left_usd": frame.money.as_ref().map(|money| money.left) });
        if streams_csv {
            frame.findings.iter().for_each(|finding| context.terminal.warn(&finding.message));
        }
        Output::new(json, if streams_csv { String::new() } else { text::describe(&frame) })
    };
    if let Some(path) = &args.from {
        let each = streams_csv.then_some(&mut print_csv as &mut dyn FnMut(&Frame) -> bool);
        return feed::from_log(context, path, args.query_gpu.as_deref(), interval, price, each)
            .map(report);
    }

    let is_once = args.once || wants_json;
    let mut frames = match &args.run {
        Some(run) => feed::of_run(context.find_and_check_account(run).await?.handle, interval),
        None => feed::of_this_machine(context, interval, price, is_once),
    };
    let mut frame = frames
        .next()
        .await
        .unwrap_or_else(|| Err(Failure::input("the sampler could not be started", "try again")))?;
    if is_once || frame.is_over {
        let _ = streams_csv && print_csv(&frame);
        return Ok(report(frame));
    } else if !args.csv && std::io::stdout().is_terminal() {
        return view::show(frame, frames).await.map(report);
    }
    let (mut interrupts, mut told) = (signals::listen().subscribe(), 0);
    while if args.csv {
        print_csv(&frame)
    } else {
        writeln!(std::io::stdout(), "{}\n", text::describe(&frame)).is_ok()
    } {
        frame
            .findings
            .iter()
            .skip(told)
            .filter(|_| args.csv)
            .for_each(|finding| context.terminal.warn(&finding.message));
        told = frame.findings.len();
        let next = tokio::select! {
            _ = interrupts.wait_for(Interrupts::any) => None,
            next = frames.next() => next.transpose()?,
        };
        let Some(next) = next.filter(|next| !next.is_over) else { break };
        frame = next;
    }
    Ok(Output::new(json!({}), ""))
}
