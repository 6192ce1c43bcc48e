//! `sweep`.

use std::fs::File;
use std::path::Path;

use serde_json::{Value, json};

use super::plan::JobArgs;
use crate::cli::Context;
use crate::cli::launch::LaunchArgs;
use crate::cli::ui::output::{Output, table};
use crate::cli::ui::signals;
use crate::compare::{Better, Metric, MetricArgs, Reader, choose_metrics};
use crate::ledger::{Run, State};
use crate::provider::PodName;
use crate::run::outputs::RUNS_FOLDER;
use crate::util::Cause;
use crate::util::os::create_private_dir;
use crate::util::text::simulated_mark;
use crate::util::time::show_duration;
use crate::util::typed::Count;
use crate::util::{Clock, Exit, Failure, OrFail, Result, Usd, sha256_hex, text};
use crate::workflow::migration::evidence::consult_ledger;
use crate::workflow::migration::measure;
use crate::workflow::migration::report::figure;
use crate::workflow::sweep::grid::{Params, grid};
use crate::workflow::sweep::scheduler::SweepOptions;
use crate::workflow::sweep::scheduler::SweepScheduler;

/// In a sweep's folder once its last trial has been reported. Until then, the same command resumes it.
const DONE: &str = "done";

#[derive(clap::Args)]
pub struct Args {
    /// How many pods work at once, after the first trial
    #[arg(long, value_name = "N", default_value = "1")]
    pub parallel: Count,
    /// Fail if there is no unfinished sweep of this job and grid. Without it, one is resumed all the same
    #[arg(long)]
    resume: bool,
    /// Start over, though an unfinished one exists
    #[arg(long, conflicts_with = "resume")]
    fresh: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    #[command(flatten)]
    pub job: JobArgs,
    #[command(flatten)]
    metrics: MetricArgs,
    #[command(flatten)]
    pub launch: LaunchArgs,
}

pub async fn run(context: &Context, mut args: Args) -> Result<Output> {
    let trials = grid(&args.job.settings.params)?;
    args.job.settings.params = trials[0].clone().into_iter().collect();
    let request = args.job.request(context)?;
    let mut base = request.prepare(context, false).await?;
    consult_ledger(context, &mut base, args.launch.rehearse)?;
    if base.job.on_pod.command.is_none() {
        return Err(Failure::input(
            "there is no command to sweep",
            "name a job file, or give --command",
        ));
    }
    let metrics = choose_metrics(&args.metrics, &base.metrics)?;
    Reader::new(&metrics)?;
    let job = &base.job;
    // Trials of another kind of rehearsal, or in another image, do not count as done.
    let image = args.launch.image.rehearse_image.as_ref();
    let rehearsal = image.map_or(json!(args.launch.rehearse), |image| json!([image]));
    // Not the uploads, since results that land among them would make every resume a new sweep.
    let key = sha256_hex(
        json!([
            job.identity.program,
            job.on_pod.command,
            job.on_pod.env,
            job.uploads,
            (!job.target.is_default()).then_some((&job.target.site, job.target.force_cpu)),
            job.identity.image.split('@').next(),
            trials,
            rehearsal
        ])
        .to_string(),
    );
    let (id, _lock) = open(context, &args, &key)?;

    let folder =
        base.into.clone().unwrap_or_else(|| Path::new(RUNS_FOLDER).join(format!("sweep-{id}")));
    let quiet = context.within_sweep(&id);
    let options = SweepOptions {
        job: &request,
        launch: args.launch.options(),
        parallel: args.parallel.0 as usize,
    };
    let mut scheduler = SweepScheduler::new(
        &quiet,
        &options,
        &base,
        &metrics,
        (&id, &key),
        &trials,
        folder.clone(),
    )?;
    scheduler.announce().await?;
    args.launch.confirm()?;
    scheduler.interrupts = signals::listen();
    let halt = scheduler.work().await;

    let runs = scheduler.runs()?;
    let newest = |trial: usize| {
        let of_trial = || {
            runs.iter()
                .filter(move |run| run.series.as_ref().is_some_and(|series| series.trial == trial))
        };
        of_trial().find(|run| run.finished().is_some()).or(of_trial().next())
    };
    let results: Vec<(&Params, Option<&Run>)> =
        trials.iter().enumerate().map(|(trial, params)| (params, newest(trial))).collect();
    let finished =
        results.iter().filter(|(_, run)| run.is_some_and(|run| run.finished().is_some())).count();
    let failed = results.iter().filter_map(|(_, run)| {
        run.filter(|run| run.state != State::Succeeded || !run.is_settled())
    });
    let failure = match (halt, failed.clone().next().and_then(Run::outcome)) {
        (Some(halt), _) => Some(halt),
        (None, Some(first)) => Some(Failure {
            message: format!(
                "{} did not succeed; in the first, {}",
                text::plural(failed.count(), "trial"),
                first.message
            ),
            ..first
        }),
        (None, None) => None,
    };
    // A first trial that failed is to be mended, and then the sweep starts over.
    let has_no_success = finished > 0 && !runs.iter().any(|run| run.state == State::Succeeded);
    if finished == trials.len() || has_no_success {
        let _ = File::create(context.home.sweep_dir(&id).join(DONE));
    }
    let (now, simulated) =
        (Clock::system().now(), args.launch.rehearse || runs.iter().any(|run| run.simulated));
    let cost: Usd = runs.iter().map(|run| run.cost(now)).sum();
    let fate = if runs.iter().flat_map(|run| &run.attempts).any(|attempt| attempt.is_live()) {
        "a pod is still up: see `gpudeploy ps`"
    } else {
        "every pod is confirmed gone"
    };
    let (mark, verb) =
        if simulated { ("SIMULATED sweep", "would have cost") } else { ("Sweep", "cost") };
    let closing = format!(
        "{mark} {id}: {finished} of {} trials finished, and it {verb} {cost}; {fate}.",
        trials.len()
    );
    if folder.exists() {
        context.terminal.line(&format!(
            "Outputs{}: {}, in a folder for each trial",
            simulated_mark(simulated),
            folder.display()
        ));
    }
    let (mut json, text) = rank(context, &results, &metrics, args.csv);
    (json["sweep"], json["cost_usd"], json["simulated"]) =
        (json!(id), json!(cost), json!(simulated));
    json["forecast"] = scheduler
        .forecast
        .get()
        .map_or(Value::Null, |(cost, time)| json!({ "cost_usd": cost, "seconds": time.as_secs() }));
    Ok(Output { closing: Some(closing), ..Output::new(json, text).failing(failure) })
}

/// The sweep to resume, or a new one, and the lock that keeps a second process out of it.
fn open(context: &Context, args: &Args, key: &str) -> Result<(String, File)> {
    let last = context
        .ledger()?
        .runs_where("$.series.sweep", key)?
        .into_iter()
        .find_map(|run| Some(run.series?.id));
    let id = match last.filter(|id| {
        !args.fresh && (args.resume || !context.home.sweep_dir(id).join(DONE).exists())
    }) {
        Some(id) => id,
        None if args.resume => {
            return Err(Failure::input(
                "there is no sweep of this job and grid to resume",
                "give the same arguments as before, or leave out --resume",
            ));
        }
        None => PodName::new_run_id(),
    };
    let folder = context.home.sweep_dir(&id);
    let lock = create_private_dir(&folder)
        .and_then(|()| File::create(folder.join("lock")))
        .or_fail(folder.display(), "free some disk space, or set GPUDEPLOY_HOME")?;
    lock.try_lock().map_err(|_| {
        Failure::new(
            Exit::BadInput,
            Cause::SweepRunning,
            format!("sweep {id} is running in another process"),
            "wait for it, or stop it",
        )
    })?;
    Ok((id, lock))
}

/// Best first, by the first metric that any trial reports.
fn rank(
    context: &Context,
    results: &[(&Params, Option<&Run>)],
    metrics: &[Metric],
    as_csv: bool,
) -> (Value, String) {
    let now = Clock::system().now();
    let readings: Vec<_> = results
        .iter()
        .map(|(_, run)| Some(measure::run((*run)?, &context.home, metrics).ok()?.readings))
        .collect();
    let values = |metric: &Metric| -> Vec<Option<f64>> {
        let qualifier =
            readings.iter().flatten().find_map(|found| found.qualifier(metric)).unwrap_or_default();
        readings
            .iter()
            .map(|found| {
                if metric.name == "seconds" {
                    found.as_ref()?.seconds
                } else {
                    found.as_ref()?.find(metric, qualifier)?.value(metric)
                }
            })
            .collect()
    };
    let mut columns: Vec<(&Metric, Vec<Option<f64>>)> =
        metrics.iter().map(|metric| (metric, values(metric))).collect();
    columns.retain(|(metric, values)| !metric.is_guess || values.iter().any(Option::is_some));
    let key = |trial: usize| {
        columns.first().and_then(|(metric, values)| {
            Some(values[trial]? * if metric.better == Better::Lower { 1.0 } else { -1.0 })
        })
    };
    let mut order: Vec<usize> = (0..results.len()).collect();
    order.sort_by(|a, b| {
        key(*a).unwrap_or(f64::INFINITY).total_cmp(&key(*b).unwrap_or(f64::INFINITY))
    });
    if readings.iter().any(Option::is_some) && key(order[0]).is_none() {
        let names = readings.iter().flatten().flat_map(|found| &found.names).map(String::as_str);
        let meant = metrics
            .first()
            .filter(|metric| !metric.is_guess)
            .and_then(|metric| text::nearest(&metric.name, names, 1).pop());
        let next = meant.map_or("name it with --metric".into(), |name| {
            format!("did you mean `{name}`? --resume ranks them again for free")
        });
        context
            .terminal
            .warn(&format!("no trial reported the metric, so they are not ranked; {next}"));
    }

    let (mut runs, mut waiting, mut rows) = (Vec::new(), Vec::new(), Vec::new());
    for (place, &trial) in order.iter().enumerate() {
        let ((params, run), rank) = (results[trial], key(trial).map(|_| place + 1));
        let Some(run) = run else {
            waiting.push(params);
            continue;
        };
        let mut report = json!(run.report(now));
        (report["params"], report["rank"]) = (json!(params), json!(rank));
        report["metrics"] =
            columns.iter().map(|(metric, values)| (metric.name.clone(), values[trial])).collect();
        runs.push(report);
        let shown = |value: Option<f64>| {
            if as_csv {
                value.map(|value| value.to_string()).unwrap_or_default()
            } else {
                figure(value)
            }
        };
        let state = format!("{}{}", run.state.word(), simulated_mark(run.simulated));
        let took =
            run.finished().and_then(|attempt| attempt.end).map(|end| end.took).unwrap_or_default();
        let (time, cost) = if as_csv {
            (took.as_secs_f64().to_string(), run.cost(now).dollars().to_string())
        } else {
            (show_duration(took), run.cost(now).to_string())
        };
        let start = [rank.map(|rank| rank.to_string()).unwrap_or_default(), run.id.clone()];
        rows.push(
            start
                .into_iter()
                .chain(params.values().cloned())
                .chain(columns.iter().map(|(_, values)| shown(values[trial])))
                .chain([state, time, cost])
                .collect::<Vec<_>>(),
        );
    }
    let names = results[0]
        .0
        .keys()
        .chain(columns.iter().map(|(metric, _)| &metric.name))
        .map(String::as_str);
    let header: Vec<&str> =
        ["rank", "run"].into_iter().chain(names).chain(["state", "seconds", "cost_usd"]).collect();
    let text = if as_csv {
        text::csv([header.iter().map(|name| name.to_string()).collect()].into_iter().chain(rows))
    } else {
        table(header, rows)
    };
    (json!({ "runs": runs, "not_started": waiting }), text)
}
