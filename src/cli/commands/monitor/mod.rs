//! `monitor`: shows the GPUs of this machine, of a run, or of a saved log.

mod feed;
mod text;
mod view;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use futures_util::StreamExt;
use serde_json::json;

use self::feed::{Frame, Frames};
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::run::Interrupts;
use crate::util::time::secs;
use crate::util::typed::{Money, Span};
use crate::util::{Failure, Result};

/// The arguments of `monitor`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last` [default: this machine]
    #[arg(conflicts_with = "from")]
    run: Option<String>,
    /// Print one reading and exit, as --json does too
    #[arg(long)]
    once: bool,
    /// Print CSV, with a row for each GPU at each reading
    #[arg(long)]
    csv: bool,
    /// Read saved output of nvidia-smi: its table, `dmon`, or `--query-gpu … --format=csv`; - for standard input
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// The fields of a log that has no header, as they were given to --query-gpu
    #[arg(long, value_name = "FIELDS", requires = "from")]
    query_gpu: Option<String>,
    /// The time between readings. It is also assumed for a log with no timestamps [default: 1s]
    #[arg(long, value_name = "DURATION")]
    interval: Option<Span>,
    /// The price per hour of all the GPUs together, for calculating the money wasted [default: the run's price]
    #[arg(long, value_name = "USD")]
    price: Option<Money>,
}

pub async fn run(context: &Context, args: Args, wants_json: bool) -> Result<Output> {
    let interval = args.interval.map_or(secs(1), |interval| interval.0);
    let price = args.price.map(|price| price.0);
    let streams_csv = args.csv && !wants_json;
    let mut csv = CsvPrinter::default();
    let report = |frame: Frame| report(context, &frame, streams_csv);
    if let Some(path) = &args.from {
        let mut print_csv = |frame: &Frame| csv.print(frame);
        let each = streams_csv.then_some(&mut print_csv as &mut dyn FnMut(&Frame) -> bool);
        return feed::from_log(context, path, args.query_gpu.as_deref(), interval, price, each)
            .map(report);
    }

    let is_once = args.once || wants_json;
    let mut frames = match &args.run {
        Some(run) => feed::of_run(context.find_and_check_account(run).await?.handle, interval),
        None => feed::of_this_machine(context, interval, price, is_once),
    };
    let first = frames
        .next()
        .await
        .unwrap_or_else(|| Err(Failure::input("the sampler could not be started", "try again")))?;
    if is_once || first.is_over {
        if streams_csv {
            csv.print(&first);
        }
        Ok(report(first))
    } else if !args.csv && std::io::stdout().is_terminal() {
        view::show(first, frames).await.map(report)
    } else {
        print_each(context, first, frames, args.csv).await?;
        Ok(Output::new(json!({}), ""))
    }
}

/// Prints frames as CSV, with a header before the first.
#[derive(Default)]
struct CsvPrinter {
    has_printed_header: bool,
}

impl CsvPrinter {
    /// Returns false if stdout is closed.
    fn print(&mut self, frame: &Frame) -> bool {
        let rows = text::csv(frame, !self.has_printed_header);
        self.has_printed_header = true;
        std::io::stdout().write_all(rows.as_bytes()).is_ok()
    }
}

/// Prints each frame as it arrives, until the run is over, the user interrupts, or stdout is closed.
async fn print_each(
    context: &Context,
    mut frame: Frame,
    mut frames: Frames<'_>,
    as_csv: bool,
) -> Result<()> {
    let mut interrupts = signals::listen().subscribe();
    let mut csv = CsvPrinter::default();
    let mut findings_shown = 0;
    loop {
        let is_printed = if as_csv {
            csv.print(&frame)
        } else {
            writeln!(std::io::stdout(), "{}\n", text::describe(&frame)).is_ok()
        };
        if !is_printed {
            return Ok(());
        }
        if as_csv {
            for finding in frame.findings.iter().skip(findings_shown) {
                context.terminal.warn(&finding.message);
            }
        }
        findings_shown = frame.findings.len();
        let next = tokio::select! {
            _ = interrupts.wait_for(Interrupts::any) => None,
            next = frames.next() => next.transpose()?,
        };
        let Some(next) = next.filter(|next| !next.is_over) else { return Ok(()) };
        frame = next;
    }
}

/// The result for the last frame. If CSV was printed, only its findings are left to show.
fn report(context: &Context, frame: &Frame, has_printed_csv: bool) -> Output {
    let money = frame.money.as_ref();
    let json = json!({
        "gpus": text::gpus(frame), "findings": frame.findings, "usage": frame.usage,
        "simulated": frame.simulated, "cost_usd": money.map(|money| money.spent),
        "left_usd": money.map(|money| money.left),
    });
    if !has_printed_csv {
        return Output::new(json, text::describe(frame));
    }
    for finding in &frame.findings {
        context.terminal.warn(&finding.message);
    }
    Output::new(json, "")
}
