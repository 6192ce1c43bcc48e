//! A validation from start to end: check the request, run each side, compare them and write the report.

use std::path::{Path, PathBuf};

use super::baseline::{self, BaselineSource};
use super::criteria::Criteria;
use super::judge::{judge_candidates, not_checked};
use super::plan::Plan;
use super::runner::{MigrationRunner, Side};
use super::{render, report};
use crate::compare::{self, Metric, MetricArgs, choose_metrics};
use crate::job::identity::Identity;
use crate::job::prepare::Prepared;
use crate::job::settings::Where;
use crate::ledger::validation::Validation;
use crate::provider::PodName;
use crate::run::launch::LaunchOptions;
use crate::run::outputs::RUNS_FOLDER;
use crate::run::{Client, JobRequest, SeriesEnd};
use crate::util::{Clock, Failure, OrFail, Result, Usd};
use crate::workflow::UserControls;

const DEFAULT_RUNS_PER_YEAR: u32 = 100;

/// What the user asked of a validation.
pub struct ValidationOptions {
    pub job: JobRequest,
    pub launch: LaunchOptions,
    pub plan: Plan,
    pub metrics: MetricArgs,
    pub criteria: Criteria,
    /// The GPUs to move to. There is at least one.
    pub to: Vec<String>,
    /// The GPU that the job runs on now.
    pub from: Option<String>,
    /// Where the baseline runs, if not where the candidates do.
    pub from_on: Option<Where>,
    /// Past runs, logs or metrics files to use as the baseline.
    pub baseline: Vec<String>,
    /// Measure the baseline even if an earlier validation did.
    pub remeasure: bool,
    /// Overrides the plan's number.
    pub repeats: Option<u32>,
    /// Overrides the plan's number.
    pub runs_per_year: Option<u32>,
}

/// The result of a validation.
pub struct ValidationOutcome {
    /// Its ranking has one entry for each candidate, best first.
    pub record: Validation,
    /// `None` if the report could not be written.
    pub report: Option<ReportFiles>,
    /// Why the best candidate could not be compared, if it could not.
    pub failure: Option<Failure>,
}

/// The paths of a validation's report, in its two formats.
pub struct ReportFiles {
    pub markdown: PathBuf,
    pub html: PathBuf,
}

/// Runs a validation. An error means that nothing was rented.
pub async fn validate(
    client: &Client,
    options: &ValidationOptions,
    user: &UserControls<'_>,
) -> Result<ValidationOutcome> {
    let base = options.job.prepare(client, false).await?;
    let metrics = choose_metrics(&options.metrics, &base.metrics)?;
    // A bad pattern must be found before anything is rented.
    compare::Reader::new(&metrics)?;
    check_request(options, &base)?;
    let source = baseline::choose(client, options, &base, &metrics)?;
    let mut runner = new_runner(client, options, &base, &metrics)?;
    let (mut candidates, baseline) = resolve_sides(&mut runner, options, &base, &source).await?;

    if candidates.iter().any(Side::has_passed_so_far) {
        let rented_baseline = baseline.iter().filter(|_| source.given.is_empty());
        let rented =
            candidates.iter().filter(|side| side.has_passed_so_far()).chain(rented_baseline);
        let max_cost: Usd = rented.map(|side| runner.max_cost(side)).sum();
        client.say(&format!(
            "Validation {}: at most {}, and less if a phase fails.",
            runner.record.id,
            base.caps.max_cost.map_or(max_cost, |cap| cap.min(max_cost))
        ));
        client.announce_transfer(&base.job, &base.caps, None).await?;
        (user.confirm)()?;
    }
    runner.interrupts = (user.listen_for_interrupts)();

    // The candidates go first, so that no baseline is rented for a move that fails by itself.
    for side in &mut candidates {
        runner.run_phases(side).await;
    }
    let baseline_samples =
        runner.baseline_samples(baseline, &source.given, &candidates, options.remeasure).await;
    let failures = judge_candidates(&mut runner, &options.criteria, &candidates, &baseline_samples);
    runner.record.not_checked = not_checked(&runner, &base);
    runner.finish_record();
    let report = save(&runner);
    let best = &runner.record.ranking[0].gpu;
    let failure = failures.into_iter().find(|(gpu, _)| gpu == best).map(|(_, failure)| failure);
    let record = &runner.record;
    let cost = runner.runs.iter().map(|run| run.cost(Clock::system().now())).sum();
    client
        .notify_of_series(
            &base,
            SeriesEnd {
                kind: "validation",
                id: &record.id,
                simulated: record.simulated,
                cost,
                failure: failure.as_ref(),
            },
        )
        .await;
    Ok(ValidationOutcome { record: runner.record, report, failure })
}

fn check_request(options: &ValidationOptions, base: &Prepared) -> Result<()> {
    if base.job.on_pod.command.is_none() {
        return Err(Failure::input(
            "there is no command to validate",
            "name a job file, or give --command",
        ));
    }
    if options.to.len() > 1 && options.criteria.candidate_price.is_some() {
        return Err(Failure::input(
            "--candidate-price cannot be used with several GPUs",
            "leave it out, and each is priced as it is billed",
        ));
    }
    Ok(())
}

fn new_runner<'a>(
    client: &'a Client,
    options: &'a ValidationOptions,
    base: &Prepared,
    metrics: &'a [Metric],
) -> Result<MigrationRunner<'a>> {
    let id = PodName::new_run_id();
    let plan = &options.plan;
    let default_folder = || Path::new(RUNS_FOLDER).join(format!("validation-{id}"));
    let folder = std::path::absolute(base.into.clone().unwrap_or_else(default_folder))
        .or_fail("--into", "name a folder")?;
    Ok(MigrationRunner {
        client,
        launch: &options.launch,
        plan,
        metrics,
        repeats: options.repeats.or(plan.repeats.as_ref().map(|count| count.0)).unwrap_or(1),
        caps: base.caps,
        folder,
        interrupts: Default::default(),
        runs: Vec::new(),
        record: Validation {
            name: base.name.clone(),
            created_at: Clock::system().now(),
            simulated: options.launch.rehearse,
            job_file: base.job.file.clone(),
            identity: Identity::of(&base.job)?,
            command: base.job.on_pod.command.clone().unwrap_or_default(),
            gpu_count: base.job.wanted.count,
            runs_per_year: options
                .runs_per_year
                .or(plan.runs_per_year)
                .unwrap_or(DEFAULT_RUNS_PER_YEAR),
            id,
            ..Validation::default()
        },
    })
}

/// Plans the job on each GPU, which costs nothing. Returns the candidates and the baseline.
async fn resolve_sides(
    runner: &mut MigrationRunner<'_>,
    options: &ValidationOptions,
    base: &Prepared,
    source: &BaselineSource,
) -> Result<(Vec<Side>, Option<Side>)> {
    let client = runner.client;
    let job_on = async |gpu: &String, site: &Option<Where>| {
        options
            .job
            .variant(client, base, |settings| {
                settings.gpu.types = if gpu.is_empty() { Vec::new() } else { vec![gpu.clone()] };
                settings.on = site.clone().or(settings.on.take());
                // A job that was outbid and resumed would seem faster than it is.
                settings.spot = false;
            })
            .await
    };
    let mut jobs = Vec::new();
    for gpu in &options.to {
        jobs.push(job_on(gpu, &None).await?);
    }
    let baseline_job = match &source.gpu {
        Some(gpu) => Some(job_on(gpu, &options.from_on).await?),
        None => None,
    };
    // The record, and `adopt`, have one GPU count for all candidates.
    let count = base.job.wanted.count;
    if let Some(other) = jobs.iter().map(|job| job.job.wanted.count).find(|other| *other != count) {
        return Err(Failure::input(
            format!("--to names {other} GPUs, and the job has {count}"),
            format!(
                "set the job's gpu.count to {other}, and give the old count in --from, as in 1xA6000"
            ),
        ));
    }
    runner.record.baseline_gpu_count = baseline_job.as_ref().map(|job| job.job.wanted.count);
    let mut candidates = Vec::new();
    for (gpu, job) in options.to.iter().zip(jobs) {
        candidates.push(runner.resolve_candidate(gpu, job).await?);
    }
    let is_needed = source.given.is_empty() && candidates.iter().any(Side::has_passed_so_far);
    let baseline = match source.gpu.as_ref().zip(baseline_job) {
        Some((gpu, job)) => Some(runner.resolve_baseline(gpu, job, is_needed).await?),
        None => None,
    };
    Ok((candidates, baseline))
}

/// Stores the record and writes the report. A failure is only a warning, since the user has paid for the verdict.
fn save(runner: &MigrationRunner) -> Option<ReportFiles> {
    let client = runner.client;
    if let Err(failure) = client.ledger().and_then(|ledger| ledger.put_validation(&runner.record)) {
        client.warn(&failure.message);
    }
    match write_report(runner) {
        Ok(files) => Some(files),
        Err(failure) => {
            client.warn(&failure.message);
            None
        }
    }
}

fn write_report(runner: &MigrationRunner) -> Result<ReportFiles> {
    let blocks = report::blocks(&runner.record, &runner.runs);
    let folder = &runner.folder;
    let files =
        ReportFiles { markdown: folder.join("report.md"), html: folder.join("report.html") };
    std::fs::create_dir_all(folder)
        .and_then(|()| std::fs::write(&files.markdown, render::markdown(&blocks)))
        .and_then(|()| std::fs::write(&files.html, render::html(&blocks)))
        .or_fail(
            format_args!("could not write the report in {}", folder.display()),
            "choose another --into",
        )?;
    Ok(files)
}
