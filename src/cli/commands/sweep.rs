//! `sweep`: runs a job for every combination of parameter values, and ranks the results.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::cli::Context;
use crate::cli::job_args::JobArgs;
use crate::cli::launch::LaunchArgs;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::compare::MetricArgs;
use crate::ledger::Run;
use crate::run::outputs::{RUNS_FOLDER, hide_from_git};
use crate::util::home::write_private;
use crate::util::text::simulated_mark;
use crate::util::time::show_duration;
use crate::util::typed::Count;
use crate::util::{Clock, Failure, OrFail, Result, Time, os, text};
use crate::workflow::migration::report::figure;
use crate::workflow::sweep::grid::grid;
use crate::workflow::sweep::ranking::{RankedCombination, Ranking, rank};
use crate::workflow::sweep::{Resume, Sweep, SweepOptions, SweepOutcome, control};

const RESULTS_FILE: &str = "results.csv";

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
    /// Return once the sweep has started, and let it go on in the background. This machine must stay on
    #[arg(long, short)]
    detach: bool,
    #[arg(long, hide = true)]
    background: Option<String>,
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
        resume: if let Some(id) = args.background.clone() {
            Resume::InBackground(id)
        } else if args.fresh {
            Resume::Never
        } else if args.resume {
            Resume::Always
        } else {
            Resume::IfUnfinished
        },
    };
    let sweep = Sweep::open(context, options).await?;
    if args.detach && args.background.is_none() {
        sweep.announce(context).await?;
        args.launch.confirm()?;
        return detach(context, sweep, args.launch.rehearse).await;
    }
    let outcome = sweep.run(&context.within_sweep(&sweep.id), &args.launch.user_controls()).await?;

    let ranking = rank(context, &outcome.results, &sweep.metrics);
    let now = Clock::system().now();
    if let gpus @ [_, _, ..] = &gpus_of(&ranking)[..] {
        context.warn(&format!("the combinations ran on different GPUs ({}), so their times and costs cannot be compared", gpus.join(", ")));
    }
    if outcome.results.iter().any(|result| result.run.is_some()) {
        write_results(context, &sweep.folder, &as_text(&ranking, true, now));
        let mark = simulated_mark(outcome.simulated);
        context.terminal.line(&format!(
            "Outputs{mark}: {}, in {RESULTS_FILE} and a folder for each combination",
            sweep.folder.display()
        ));
    }
    let mut json = as_json(&sweep.id, &outcome, &ranking, now);
    json["outputs_dir"] =
        json!(std::path::absolute(&sweep.folder).unwrap_or_default().to_string_lossy());
    let text = as_text(&ranking, args.csv, now);
    let output = Output {
        wraps: !args.csv,
        closing: Some(summary(&sweep.id, &outcome)),
        ..Output::new(json, text)
    };
    Ok(output.failing(outcome.failure))
}

fn write_results(context: &Context, folder: &Path, csv: &str) {
    match write_private(&folder.join(RESULTS_FILE), format!("{}\n", csv.trim_end()).as_bytes()) {
        Ok(()) => folder
            .ancestors()
            .filter(|folder| folder.ends_with(RUNS_FOLDER))
            .for_each(hide_from_git),
        Err(error) => context
            .warn(&format!("{RESULTS_FILE} could not be written in {}: {error}", folder.display())),
    }
}

/// Starts this command again in the background, and returns once that process has fixed the sweep's files.
async fn detach(context: &Context, sweep: Sweep, simulated: bool) -> Result<Output> {
    let (id, folder) = (sweep.id.clone(), std::path::absolute(&sweep.folder).unwrap_or_default());
    drop(sweep);
    let log = context.home.sweep_dir(&id).join("sweep.log");
    let mut args: Vec<OsString> = std::env::args_os().skip(1).collect();
    let after_name = args.iter().position(|arg| arg == "sweep").map_or(0, |name| name + 1);
    args.insert(after_name, format!("--background={id}").into());
    let spawn = || {
        let file = File::create(&log)?;
        let mut command = Command::new(std::env::current_exe()?);
        os::spawn_detached(
            command.args(args).stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file),
        )
    };
    control::forget_opened(&context.home, &id);
    let mut child = spawn()
        .or_fail("the sweep could not be started in the background", "run it without --detach")?;
    while !control::has_opened(&context.home, &id) {
        if child.try_wait().is_ok_and(|exit| exit.is_some())
            && !control::has_opened(&context.home, &id)
        {
            return Err(Failure::input(
                format!("sweep {id} did not start"),
                format!("{} says why", log.display()),
            ));
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    context.terminal.line(&format!(
        "Detached. Its progress goes to {}, and its ranking to {}. `gpudeploy down {id}` stops it. If this machine goes off, the same command resumes it.",
        log.display(),
        folder.join(RESULTS_FILE).display()
    ));
    let json = json!({
        "sweep": id, "state": "running", "simulated": simulated, "runs": [], "cost_usd": 0.0,
        "log": log.to_string_lossy(), "outputs_dir": folder.to_string_lossy(),
    });
    Ok(Output::verbatim(json, id))
}

fn gpu_of(run: &Run) -> Option<String> {
    let pod = &run.last_pod()?.candidate;
    Some(if pod.count > 1 { format!("{} x {}", pod.count, pod.gpu) } else { pod.gpu.clone() })
}

fn gpus_of(ranking: &Ranking) -> Vec<String> {
    let gpus: BTreeSet<String> =
        ranking.rows.iter().filter_map(|row| gpu_of(row.result.run.as_ref()?)).collect();
    gpus.into_iter().collect()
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
    let shows_gpu = as_csv || gpus_of(ranking).len() > 1;
    header.extend(shows_gpu.then_some("gpu"));
    let rows = ranking.rows.iter().filter_map(|row| {
        let run = row.result.run.as_ref()?;
        let mut cells = cells(row, run, as_csv, now);
        cells.extend(shows_gpu.then(|| gpu_of(run).unwrap_or_default()));
        Some(cells)
    });
    if as_csv {
        let params = 2..2 + ranking.rows[0].result.params.len();
        let unique = |(column, name): (usize, &&str)| {
            let is_taken = params.contains(&column)
                && header.iter().filter(|other| *other == name).count() > 1;
            format!("{}{name}", if is_taken { "param_" } else { "" })
        };
        text::csv([header.iter().enumerate().map(unique).collect()].into_iter().chain(rows))
    } else {
        table(header, rows)
    }
}

/// CSV gets exact numbers, and the table rounded ones with their units.
fn cells(row: &RankedCombination, run: &Run, as_csv: bool, now: Time) -> Vec<String> {
    let state = format!("{}{}", run.state.word(), simulated_mark(run.simulated));
    let took = run.last_pod().and_then(|attempt| attempt.end).map(|end| end.took);
    let cost = run.cost(now);
    let mut cells = vec![row.rank.map(|rank| rank.to_string()).unwrap_or_default(), run.id.clone()];
    cells.extend(row.result.params.values().cloned());
    if as_csv {
        let exact = |value: &Option<f64>| value.map(|value| value.to_string()).unwrap_or_default();
        cells.extend(row.values.iter().map(exact));
        cells.extend([
            state,
            exact(&took.map(|took| took.as_secs_f64())),
            cost.dollars().to_string(),
        ]);
    } else {
        cells.extend(row.values.iter().copied().map(figure));
        cells.extend([state, text::or_dash(took.map(show_duration)), cost.to_string()]);
    }
    cells
}
