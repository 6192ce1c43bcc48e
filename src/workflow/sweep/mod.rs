//! A sweep: one run of a job for each combination of parameter values, all under one cap.

pub mod control;
pub mod grid;
pub mod ranking;
mod scheduler;
mod versions;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;

use self::grid::Params;
use self::scheduler::SweepScheduler;
use self::versions::FixedJobs;
use super::UserControls;
use super::migration::evidence::consult_ledger;
use crate::compare::{Metric, MetricArgs, Reader, choose_metrics};
use crate::job::Job;
use crate::job::prepare::Prepared;
use crate::ledger::{Run, State};
use crate::provider::PodName;
use crate::run::launch::LaunchOptions;
use crate::run::outputs::RUNS_FOLDER;
use crate::run::{Client, JobRequest, SeriesEnd};
use crate::util::{Clock, Failure, Result, Usd, sha256_hex, text};

/// The file that marks a sweep's folder as finished. Until it exists, the same command resumes the sweep.
const DONE_FILE: &str = "done";

/// What to do about an earlier sweep of the same job and grid.
#[derive(Clone, PartialEq)]
pub enum Resume {
    /// Resume it if it is unfinished, and otherwise start a new sweep.
    IfUnfinished,
    /// Resume it even if it is finished, and fail if there is none.
    Always,
    Never,
    /// Go on with the sweep that another process has opened and announced, under this id.
    InBackground(String),
}

/// What the user asked of a sweep.
pub struct SweepOptions {
    pub job: JobRequest,
    /// Every point of the grid. There is at least one.
    pub combinations: Vec<Params>,
    pub metrics: MetricArgs,
    pub launch: LaunchOptions,
    /// How many pods work at once.
    pub parallel: usize,
    pub resume: Resume,
}

/// A new or resumed sweep, which this process has locked.
pub struct Sweep {
    pub id: String,
    /// Where the outputs go, with a folder in it for each combination.
    pub folder: PathBuf,
    pub metrics: Vec<Metric>,
    options: SweepOptions,
    /// The job, prepared with the first combination.
    base: Prepared,
    jobs: FixedJobs,
    /// See [`resume_key`].
    key: String,
    _lock: File,
}

/// One combination, and the run that counts for it.
pub struct CombinationResult {
    pub params: Params,
    /// The newest run that finished, or else the newest run. `None` if it was never started.
    pub run: Option<Run>,
}

/// The result of a sweep, whether it finished or not.
pub struct SweepOutcome {
    /// In the order of the grid.
    pub results: Vec<CombinationResult>,
    /// The number of combinations whose job ran to its end.
    pub finished: usize,
    pub cost: Usd,
    pub simulated: bool,
    pub has_live_pod: bool,
    /// The total cost and the remaining time, as estimated after the first combination.
    pub forecast: Option<(Usd, Duration)>,
    pub failure: Option<Failure>,
}

impl Sweep {
    /// Prepares the job, and finds the sweep to resume or starts a new one. Nothing is rented.
    pub async fn open(client: &Client, mut options: SweepOptions) -> Result<Self> {
        options.job.settings.params = options.combinations[0].clone().into_iter().collect();
        let mut base = options.job.prepare(client, false).await?;
        consult_ledger(client, &mut base, options.launch.rehearse)?;
        if base.job.on_pod.command.is_none() {
            return Err(Failure::input(
                "there is no command to sweep",
                "name a job file, or give --command",
            ));
        }
        let metrics = choose_metrics(&options.metrics, &base.metrics)?;
        // A bad pattern must be found before anything is rented.
        Reader::new(&metrics)?;
        ranking::check_can_rank(&metrics)?;
        let key = resume_key(&base.job, &options.combinations, &options.launch);
        let id = choose_id(client, &key, &options.resume)?;
        let lock = control::lock(&client.home, &id)?;
        let earlier = client.ledger()?.runs_where("$.series.id", &id)?;
        let jobs =
            FixedJobs::new(client, &options.job, &base, &options.combinations, &earlier).await?;
        control::mark_opened(&client.home, &id);
        let default_folder = || Path::new(RUNS_FOLDER).join(format!("sweep-{id}"));
        let folder = base.into.clone().unwrap_or_else(default_folder);
        Ok(Self { id, folder, metrics, options, base, jobs, key, _lock: lock })
    }

    /// Says what the sweep will rent, and the most that it can cost.
    pub async fn announce(&self, client: &Client) -> Result<()> {
        SweepScheduler::new(client, self)?.announce().await
    }

    /// Runs the combinations that have not run yet. `client` should use this sweep's shared rate limit.
    pub async fn run(&self, client: &Client, user: &UserControls<'_>) -> Result<SweepOutcome> {
        let mut scheduler = SweepScheduler::new(client, self)?;
        scheduler.announce().await?;
        (user.confirm)()?;
        scheduler.interrupts = (user.listen_for_interrupts)();
        let stop_reason = scheduler.work().await;

        let runs = scheduler.runs()?;
        let results = self.results(&runs);
        let counted_runs = results.iter().filter_map(|result| result.run.as_ref());
        let finished = counted_runs.filter(|run| run.finished().is_some()).count();
        // If the first combination failed, the user fixes the job and the sweep starts over.
        let has_no_success = finished > 0 && !runs.iter().any(|run| run.state == State::Succeeded);
        if finished == results.len() || has_no_success {
            let _ = File::create(client.home.sweep_dir(&self.id).join(DONE_FILE));
        }
        let now = Clock::system().now();
        let outcome = SweepOutcome {
            finished,
            cost: runs.iter().map(|run| run.cost(now)).sum(),
            simulated: self.options.launch.rehearse || runs.iter().any(|run| run.simulated),
            has_live_pod: runs.iter().flat_map(|run| &run.attempts).any(|pod| pod.is_live()),
            forecast: scheduler.forecast.get(),
            failure: stop_reason.or_else(|| first_failure(&results)),
            results,
        };
        let SweepOutcome { simulated, cost, failure, .. } = &outcome;
        let end = SeriesEnd {
            kind: "sweep",
            id: &self.id,
            simulated: *simulated,
            cost: *cost,
            failure: failure.as_ref(),
        };
        client.notify_of_series(&self.base, end).await;
        Ok(outcome)
    }

    /// `runs` come newest first.
    fn results(&self, runs: &[Run]) -> Vec<CombinationResult> {
        let result = |(index, params): (usize, &Params)| {
            let is_for_it =
                |run: &&Run| run.series.as_ref().is_some_and(|series| series.trial == index);
            let finished = runs.iter().filter(is_for_it).find(|run| run.finished().is_some());
            let run = finished.or_else(|| runs.iter().find(is_for_it)).cloned();
            CombinationResult { params: params.clone(), run }
        };
        self.options.combinations.iter().enumerate().map(result).collect()
    }
}

/// The digest by which the same command finds its earlier sweep.
///
/// It is stored in the ledger, so any change to it stops existing sweeps from being resumed.
fn resume_key(job: &Job, combinations: &[Params], launch: &LaunchOptions) -> String {
    // Runs of another kind of rehearsal, or in another image, do not count as done.
    let image = launch.image.0.as_ref();
    let rehearsal = image.map_or(json!(launch.rehearse), |image| json!([image]));
    // The content of the uploads is left out. Results saved among them would make every resume a new sweep.
    sha256_hex(
        json!([
            job.identity.program,
            job.on_pod.command,
            job.on_pod.env,
            job.uploads,
            (!job.target.is_default()).then_some((&job.target.site, job.target.force_cpu)),
            job.identity.image.split('@').next(),
            combinations,
            rehearsal
        ])
        .to_string(),
    )
}

/// The id of the sweep to resume, or a new id.
fn choose_id(client: &Client, key: &str, resume: &Resume) -> Result<String> {
    let ledger = client.ledger()?;
    // Such a run may be all that is left of this sweep.
    for run in ledger.damaged_runs(false)? {
        client.warn(&run.warning());
    }
    let earlier_runs = ledger.runs_where("$.series.sweep", key)?;
    let newest = earlier_runs.into_iter().find_map(|run| Some(run.series?.id));
    let is_done = |id: &str| client.home.sweep_dir(id).join(DONE_FILE).exists();
    match (newest, resume) {
        (_, Resume::InBackground(id)) => Ok(id.clone()),
        (Some(id), Resume::Always) => Ok(id),
        (Some(id), Resume::IfUnfinished) if !is_done(&id) => Ok(id),
        (None, Resume::Always) => Err(Failure::input(
            "there is no sweep of this job and grid to resume",
            "give the same arguments as before, or leave out --resume",
        )),
        _ => Ok(PodName::new_run_id()),
    }
}

/// The failure of the first combination that did not succeed, with the number of such combinations.
fn first_failure(results: &[CombinationResult]) -> Option<Failure> {
    let runs = results.iter().filter_map(|result| result.run.as_ref());
    let failed: Vec<&Run> =
        runs.filter(|run| run.state != State::Succeeded || !run.is_settled()).collect();
    let first = failed.first()?.outcome()?;
    let count = text::plural(failed.len(), "combination");
    Some(Failure {
        message: format!("{count} did not succeed; in the first, {}", first.message),
        ..first
    })
}
