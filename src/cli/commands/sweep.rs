//! `sweep`: runs a job for every combination of parameter values, and ranks the results.

use serde_json::{Value, json};

use crate::cli::Context;
use crate::cli::job_args::JobArgs;
use crate::cli::launch::LaunchArgs;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::compare::MetricArgs;
use crate::ledger::Run;
use crate::util::text::simulated_mark;
use crate::util::time::show_duration;
use crate::util::typed::Count;
use crate::util::{Clock, Result, Time, text};
use crate::workflow::migration::report::figure;
use crate::workflow::sweep::grid::grid;
use crate::workflow::sweep::ranking::{RankedCombination, Ranking, rank};
use crate::workflow::sweep::{Resume, Sweep, SweepOptions, SweepOutcome};

/// The arguments of `sweep`.
#[derive(clap::Args)]
pub struct Args {
    /// How many pods work at once. The first combination always runs alone
    #[arg(long, value_name = "N", default_value = "1")]
    parallel: Count,
    /// Resume the last sweep of this job and grid, and fail if there is none. An unfinished sweep is resumed even without this flag
    #[arg(long)]
    resume: bool,
    /// Start a new sweep, even if an unfinished one exists
    #[arg(long, conflicts_with = "resume")]
    fresh: bool,
    /// Print the table as CSV
    #[arg(long)]
    csv: bool,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    metrics: MetricArgs,
    #[command(flatten)]
    launch: LaunchArgs,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let options = SweepOptions {
        combinations: grid(&args.job.settings.params)?,
        job: args.job.request(context)?,
        metrics: args.metrics,
        launch: args.launch.options(),
        parallel: args.parallel.0 as usize,
        resume: if args.fresh {
            Resume::Never
        } else if args.resume {
            Resume::Always
        } else {
            Resume::IfUnfinished
        },
    };
    let sweep = Sweep::open(context, options).await?;
    let outcome = sweep.run(&context.within_sweep(&sweep.id), &args.launch.user_controls()).await?;

    if sweep.folder.exists() {
        context.terminal.line(&format!(
            "Outputs{}: {}, in a folder for each combination",
            simulated_mark(outcome.simulated),
            sweep.folder.display()
        ));
    }
    let ranking = rank(context, &outcome.results, &sweep.metrics);
    let now = Clock::system().now();
    let json = as_json(&sweep.id, &outcome, &ranking, now);
    let text = as_text(&ranking, args.csv, now);
    let output = Output {
        wraps: !args.csv,
        closing: Some(summary(&sweep.id, &outcome)),
        ..Output::new(json, text)
    };
    Ok(output.failing(outcome.failure))
}

fn summary(id: &str, outcome: &SweepOutcome) -> String {
    let title = if outcome.simulated { "SIMULATED sweep" } else { "Sweep" };
    let verb = if outcome.simulated { "would have cost" } else { "cost" };
    let pods = if outcome.has_live_pod {
        "a pod is still up: see `gpudeploy ps`"
    } else {
        "every pod is confirmed gone"
    };
    format!(
        "{title} {id}: {} of {} combinations finished, and it {verb} {}; {pods}.",
        outcome.finished,
        outcome.results.len(),
        outcome.cost
    )
}

fn as_json(id: &str, outcome: &SweepOutcome, ranking: &Ranking, now: Time) -> Value {
    let mut runs = Vec::new();
    let mut not_started = Vec::new();
    for row in &ranking.rows {
        let Some(run) = &row.result.run else {
            not_started.push(&row.result.params);
            continue;
        };
        let mut report = json!(run.report(now));
        report["params"] = json!(row.result.params);
        report["rank"] = json!(row.rank);
        let names = ranking.metrics.iter().map(|metric| metric.name.clone());
        report["metrics"] = names.zip(row.values.iter().copied()).collect();
        runs.push(report);
    }
    let forecast =
        outcome.forecast.map(|(cost, time)| json!({ "cost_usd": cost, "seconds": time.as_secs() }));
    json!({
        "runs": runs, "not_started": not_started, "sweep": id, "cost_usd": outcome.cost,
        "simulated": outcome.simulated, "forecast": forecast,
    })
}

fn as_text(ranking: &Ranking, as_csv: bool, now: Time) -> String {
    let mut header = vec!["rank", "run"];
    header.extend(ranking.rows[0].result.params.keys().map(String::as_str));
    header.extend(ranking.metrics.iter().map(|metric| metric.name.as_str()));
    header.extend(if as_csv {
        ["state", "seconds", "cost_usd"]
    } else {
        ["state", "time", "cost"]
    });
    let rows = ranking
        .rows
        .iter()
        .filter_map(|row| Some(cells(row, row.result.run.as_ref()?, as_csv, now)));
    if as_csv {
        text::csv([header.into_iter().map(String::from).collect()].into_iter().chain(rows))
    } else {
        table(header, rows)
    }
}

/// CSV gets exact numbers, and the table rounded ones with their units.
fn cells(row: &RankedCombination, run: &Run, as_csv: bool, now: Time) -> Vec<String> {
    let state = format!("{}{}", run.state.word(), simulated_mark(run.simulated));
    let took =
        run.finished().and_then(|attempt| attempt.end).map(|end| end.took).unwrap_or_default();
    let cost = run.cost(now);
    let mut cells = vec![row.rank.map(|rank| rank.to_string()).unwrap_or_default(), run.id.clone()];
    cells.extend(row.result.params.values().cloned());
    if as_csv {
        let exact = |value: &Option<f64>| value.map(|value| value.to_string()).unwrap_or_default();
        cells.extend(row.values.iter().map(exact));
        cells.extend([state, took.as_secs_f64().to_string(), cost.dollars().to_string()]);
    } else {
        cells.extend(row.values.iter().copied().map(figure));
        cells.extend([state, show_duration(took), cost.to_string()]);
    }
    cells
}
