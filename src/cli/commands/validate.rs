//! `validate`.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::compare::{Criteria, USUAL_LIMITS, describe, exit_of, samples};
use super::plan::JobArgs;
use crate::checks::Status;
use crate::cli::Context;
use crate::cli::ui::output::{Output, table};
use crate::cli::ui::signals;
use crate::cli::ui::terminal::Shown;
use crate::compare::{self, Comparison, Limits, Metric, Sample, Verdict, choose_metrics};
use crate::job::identity::Identity;
use crate::job::prepare::Prepared;
use crate::job::settings::Where;
use crate::ledger::validation::{Phase, RankedGpu, Validation};
use crate::provider::PodName;
use crate::run::outputs::RUNS_FOLDER;

use crate::cli::launch::LaunchArgs;
use crate::util::Cause;
use crate::util::typed::Count;
use crate::util::{Clock, Exit, Failure, OrFail, Result, Usd, text};
use crate::workflow::migration::plan::{BASELINE, Plan};
use crate::workflow::migration::report;
use crate::workflow::migration::runner::{MigrationRunner, Side};

#[derive(clap::Args)]
pub struct Args {
    /// The GPU to move to; repeat it, or give a comma list, to rank several
    #[arg(long, value_name = "GPU", value_delimiter = ',', required = true)]
    to: Vec<String>,
    /// The GPU that the job runs on now [default: the job file's]
    #[arg(long, value_name = "GPU")]
    from: Option<String>,
    /// Where the baseline runs, as for --on; --price or --baseline-price says what it costs there [default: where the candidate does]
    #[arg(long, value_name = "WHERE", conflicts_with = "baseline")]
    from_on: Option<Where>,
    /// A past run, log or metrics file, so that only the candidate is rented; repeat it for repeats
    #[arg(long, value_name = "RUN|FILE")]
    baseline: Vec<String>,
    /// Measure the baseline again, though nothing has changed
    #[arg(long, conflicts_with = "baseline")]
    remeasure: bool,
    /// The phases and limits [default: those of validations/migration.toml]
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
    /// How often each side runs the job [default: 1]
    #[arg(long, value_name = "N")]
    repeats: Option<Count>,
    /// For the payback [default: 100]
    #[arg(long, value_name = "N")]
    runs_per_year: Option<u32>,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    criteria: Criteria,
    #[command(flatten)]
    launch: LaunchArgs,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let (context, plan) = (&context.showing(Shown::All), Plan::load(args.plan.as_deref())?);
    let request = args.job.request(context)?;
    let launch = args.launch.options();
    let base = request.prepare(context, false).await?;
    let metrics = choose_metrics(&args.criteria.metrics, &base.metrics)?;
    compare::Reader::new(&metrics)?;
    let (from, given) = choose_baseline(context, &args, &base, &metrics)?;
    let id = PodName::new_run_id();
    let mut runner = MigrationRunner {
        client: context,
        launch: &launch,
        plan: &plan,
        metrics: &metrics,
        repeats: args.repeats.as_ref().or(plan.repeats.as_ref()).map_or(1, |repeats| repeats.0),
        caps: base.caps,
        folder: std::path::absolute(
            base.into
                .clone()
                .unwrap_or_else(|| Path::new(RUNS_FOLDER).join(format!("validation-{id}"))),
        )
        .or_fail("--into", "name a folder")?,
        interrupts: Default::default(),
        runs: Vec::new(),
        record: Validation {
            name: base.name.clone(),
            created_at: Clock::system().now(),
            simulated: args.launch.rehearse,
            job_file: base.job.file.clone(),
            identity: Identity::of(&base.job)?,
            command: base.job.on_pod.command.clone().unwrap_or_default(),
            gpu_count: base.job.wanted.count,
            runs_per_year: args.runs_per_year.or(plan.runs_per_year).unwrap_or(100),
            id,
            ..Validation::default()
        },
    };

    let on = |gpu: &String, site: &Option<Where>| {
        request.variant(context, &base, |settings| {
            settings.gpu.types =
                Some(gpu.clone()).filter(|gpu| !gpu.is_empty()).into_iter().collect();
            settings.on = site.clone().or(settings.on.take());
        })
    };
    let (jobs, baseline_job) = (
        args.to.iter().map(|gpu| on(gpu, &None)).collect::<Result<Vec<_>>>()?,
        from.as_ref().map(|gpu| on(gpu, &args.from_on)).transpose()?,
    );
    // The record, and `adopt`, have one count for all candidates.
    if let Some(other) =
        jobs.iter().map(|job| job.job.wanted.count).find(|count| *count != base.job.wanted.count)
    {
        return Err(Failure::input(
            format!("--to names {other} GPUs, and the job has {}", base.job.wanted.count),
            format!(
                "set the job's gpu.count to {other}, and give the old count in --from, as in 1xA6000"
            ),
        ));
    }
    runner.record.baseline_gpu_count = baseline_job.as_ref().map(|job| job.job.wanted.count);
    let mut sides = Vec::new();
    for (gpu, job) in args.to.iter().zip(jobs) {
        sides.push(runner.resolve(gpu, job).await?);
    }
    let will_rent = sides.iter().any(|side| side.failure.is_none());
    let baseline = match from.zip(baseline_job) {
        Some((gpu, job)) => {
            Some(runner.resolve_baseline(&gpu, job, given.is_empty() && will_rent).await?)
        }
        None => None,
    };
    let rented = sides
        .iter()
        .filter(|side| side.failure.is_none())
        .chain(baseline.iter().filter(|_| given.is_empty()));
    if will_rent {
        let most: Usd = rented.map(|side| runner.most_cost(side)).sum();
        context.terminal.line(&format!(
            "Validation {}: at most {}, and less if a phase fails.",
            runner.record.id,
            base.caps.max_cost.map_or(most, |cap| cap.min(most))
        ));
        args.launch.confirm()?;
    }
    runner.interrupts = signals::listen();

    // The candidates go first, so that no baseline is rented for a move that fails by itself.
    for side in &mut sides {
        runner.run_phases(side).await;
    }
    let like = sides.iter().find(|side| side.failure.is_none());
    let measured = match (baseline, like) {
        (baseline, _) if !given.is_empty() => {
            let label = |sample: &Sample| Sample {
                gpu: sample.gpu.clone().or(baseline.as_ref().map(|side| side.gpu.clone())),
                usd_per_hour: sample.usd_per_hour.or(baseline.as_ref().and_then(|side| side.price)),
                ..sample.clone()
            };
            Ok(given.iter().map(label).collect())
        }
        (Some(baseline), Some(like)) => {
            runner.measure_baseline(baseline, like, args.remeasure).await
        }
        _ => {
            runner.record.phases.push(Phase::free(
                BASELINE,
                "-",
                Status::Skipped,
                "no candidate got this far",
            ));
            Ok(Vec::new())
        }
    };

    let or = |limit: &Option<crate::util::typed::Percent>| limit.as_ref().map(|limit| limit.0);
    let limits = Limits {
        quality_pct: or(&plan.within).unwrap_or(USUAL_LIMITS.quality_pct),
        speed_pct: or(&plan.speed_within).unwrap_or(USUAL_LIMITS.speed_pct),
        min_saving_pct: or(&plan.min_saving),
    };
    let mut failures = Vec::new();
    for side in &sides {
        let contender = match (&side.failure, &measured) {
            (None, Ok(baseline)) => {
                let comparison = args.criteria.judge(baseline, &side.samples, &metrics, limits);
                runner.conclude(side, &comparison);
                RankedGpu { gpu: side.gpu.clone(), has_broken: false, comparison }
            }
            (Some(failure), _) | (None, Err(failure)) => {
                failures.push((side.gpu.clone(), failure.clone()));
                stopped_short(side, failure, runner.record.simulated)
            }
        };
        runner.record.ranking.push(contender);
    }
    runner.settle();
    let saved = context.ledger().and_then(|ledger| ledger.put_validation(&runner.record));
    let reports = write_reports(&runner);
    [saved.err(), reports.clone().err()]
        .into_iter()
        .flatten()
        .for_each(|failure| context.terminal.warn(&failure.message));
    let failure = failures
        .into_iter()
        .find(|(gpu, _)| *gpu == runner.record.ranking[0].gpu)
        .map(|(_, failure)| failure);
    Ok(present(context, &runner.record, reports.ok()).failing(failure))
}

/// The GPU to measure the baseline on, and the samples that were given in its place.
fn choose_baseline(
    context: &Context,
    args: &Args,
    base: &Prepared,
    metrics: &[Metric],
) -> Result<(Option<String>, Vec<Sample>)> {
    if base.job.on_pod.command.is_none() {
        return Err(Failure::input(
            "there is no command to validate",
            "name a job file, or give --command",
        ));
    } else if args.to.len() > 1 && args.criteria.has_candidate_price() {
        return Err(Failure::input(
            "--candidate-price cannot stand for several GPUs",
            "leave it out, and each is priced as it is billed",
        ));
    }
    let sites = [Some(&base.job.target.site), args.from_on.as_ref().map(|on| &on.0)];
    let mut is_real = false;
    for site in sites
        .into_iter()
        .flatten()
        .filter(|site| site.capabilities().is_rented && !args.launch.rehearse)
    {
        is_real |= site.is_real(&site.require_account()?.endpoint);
    }
    let given = samples(context, &args.baseline, metrics)?;

    if let Some(sample) = given.iter().find(|sample| sample.simulated && is_real) {
        return Err(Failure::input(
            format!("{} is simulated, and cannot be the baseline of real hardware", sample.source),
            "use --from, or name a real run",
        ));
    } else if let Some(unusable) =
        (!given.is_empty()).then(|| compare::unusable(&given, metrics)).flatten()
    {
        return Err(Failure::input(
            format!("the baseline cannot be compared: {unusable}"),
            "check the metric's name, or give it a --pattern",
        ));
    }
    match (&args.from, base.job.wanted.gpus.as_slice()) {
        (Some(from), _) => Ok((Some(from.clone()), given)),
        _ if !given.is_empty() => Ok((None, given)),
        (None, _) if args.from_on.as_ref().is_some_and(|site| !site.0.capabilities().is_rented) => {
            Ok((Some(String::new()), given))
        }
        (None, [only]) => Ok((Some(only.clone()), given)),
        _ => Err(Failure::input(
            "there is nothing to compare with",
            "add --from GPU, or --baseline RUN",
        )),
    }
}

/// Only the job's own failure, or the resolver's verdict, speaks against the move.
fn stopped_short(side: &Side, failure: &Failure, simulated: bool) -> RankedGpu {
    let is_against = side.failure.is_some()
        && match failure.exit {
            Exit::Failed => true,
            Exit::Capped => side.is_too_slow,
            Exit::NothingToRent => ![Cause::OutOfStock, Cause::OverMaxPrice, Cause::NotOffered]
                .contains(&failure.cause),
            _ => false,
        };
    let verdict = if is_against { Verdict::Fail } else { Verdict::Inconclusive };
    let comparison =
        Comparison { verdict, reason: failure.message.clone(), simulated, ..Comparison::default() };
    RankedGpu {
        gpu: side.gpu.clone(),
        has_broken: is_against && failure.exit == Exit::Failed,
        comparison,
    }
}

fn write_reports(runner: &MigrationRunner) -> Result<[PathBuf; 2]> {
    let (blocks, paths) = (
        report::blocks(&runner.record, &runner.runs),
        ["report.md", "report.html"].map(|name| runner.folder.join(name)),
    );
    std::fs::create_dir_all(&runner.folder)
        .and_then(|()| std::fs::write(&paths[0], report::markdown(&blocks)))
        .and_then(|()| std::fs::write(&paths[1], report::html(&blocks)))
        .or_fail(
            format_args!("could not write the report in {}", runner.folder.display()),
            "choose another --into",
        )?;
    Ok(paths)
}

fn present(context: &Context, validation: &Validation, reports: Option<[PathBuf; 2]>) -> Output {
    let best = &validation.ranking[0];
    best.comparison.warnings.iter().for_each(|warning| context.terminal.warn(warning));
    let more = json!({
        "validation": validation.id, "simulated": validation.simulated, "phases": validation.phases, "ranking": validation.ranking,
        "cost_usd": validation.cost_usd, "payback": validation.payback(),
        "report": reports.as_ref().map(|[markdown, html]| json!({ "markdown": markdown.to_string_lossy(), "html": html.to_string_lossy() })),
    });
    let ranking = (validation.ranking.len() > 1)
        .then(|| table(report::RANKING_HEADER, report::ranking_rows(validation)));
    let parts = [
        Some(table(report::PHASE_HEADER, report::phase_rows(validation))),
        ranking,
        Some(describe(&best.comparison)),
        Some(report::payback(validation)),
    ];
    let can_adopt = best.comparison.verdict == Verdict::Pass
        && validation.job_file.is_some()
        && !validation.simulated;
    let next = if can_adopt {
        format!(" `gpudeploy adopt` switches the job file to {}.", best.gpu)
    } else {
        String::new()
    };
    let closing = reports.map(|[_, html]| format!("The report is {}.{next}", html.display()));
    Output {
        exit: exit_of(best.comparison.verdict),
        closing,
        ..Output::new(json!(best), text::join(parts.into_iter().flatten(), "\n\n")).with(more)
    }
}
