//! The baseline of a validation. The user gives it, or an earlier validation measured it, or it is measured now.

use super::plan::BASELINE;
use super::runner::{MigrationRunner, Side};
use super::validate::ValidationOptions;
use super::{evidence, measure};
use crate::checks::Status;
use crate::compare::{self, Metric, Sample};
use crate::job::prepare::Prepared;
use crate::ledger::Run;
use crate::ledger::validation::Phase;
use crate::run::Client;
use crate::util::{Exit, Failure, Result, text};

/// Where the baseline of a validation comes from.
pub struct BaselineSource {
    /// The baseline's GPU. An empty name means whichever GPU the user's own machine has.
    pub gpu: Option<String>,
    /// The samples from `--baseline`. If there are any, the baseline is not measured.
    pub given: Vec<Sample>,
}

/// Chooses the baseline, and fails if the candidates could not be compared with it.
pub fn choose(
    client: &Client,
    options: &ValidationOptions,
    base: &Prepared,
    metrics: &[Metric],
) -> Result<BaselineSource> {
    let baseline_site = options.from_on.as_ref().map(|on| &on.0.first);
    let mut is_real = false;
    for site in base.job.target.sites().chain(options.from_on.iter().flat_map(|on| on.0.iter())) {
        if site.capabilities().is_rented && !options.launch.rehearse {
            is_real |= site.is_real(&site.require_account()?.endpoint);
        }
    }
    let given = measure::samples(client, &options.baseline, metrics)?;
    if let Some(sample) = given.iter().find(|sample| sample.simulated && is_real) {
        return Err(Failure::input(
            format!("{} is simulated, and cannot be the baseline of real hardware", sample.source),
            "use --from, or name a real run",
        ));
    }
    if !given.is_empty()
        && let Some(why) =
            compare::unusable(&given, metrics).or_else(|| compare::unclear(&given, metrics))
    {
        return Err(Failure::input(
            format!("the baseline cannot be compared: {why}"),
            "check the metric's name, or give it a --pattern",
        ));
    }
    let is_own_machine = baseline_site.is_some_and(|site| !site.capabilities().is_rented);
    let gpu = match (&options.from, base.job.wanted.gpus.as_slice()) {
        (Some(from), _) => Some(from.clone()),
        _ if !given.is_empty() => None,
        _ if is_own_machine => Some(String::new()),
        (None, [only]) => Some(only.clone()),
        _ => {
            return Err(Failure::input(
                "there is nothing to compare with",
                "add --from GPU, or --baseline RUN",
            ));
        }
    };
    Ok(BaselineSource { gpu, given })
}

impl MigrationRunner<'_> {
    /// Plans the baseline. If it can be neither rented nor reused, this fails before a candidate is paid for.
    pub async fn resolve_baseline(
        &self,
        gpu: &str,
        job: Prepared,
        is_needed: bool,
    ) -> Result<Side> {
        let (side, _) = self.plan_side(gpu, job).await?;
        let is_known = |run: &Run| {
            run.job.identity == side.job.job.identity && evidence::is_on(run, &side.job.job)
        };
        match side.failure.clone().filter(|_| is_needed) {
            Some(failure) if !self.earlier_runs(&side).iter().any(is_known) => Err(Failure {
                message: format!("for the baseline, there is {}", failure.message),
                ..failure
            }),
            _ => Ok(side),
        }
    }

    /// Returns the samples to compare the candidates with. It is empty if no candidate passed its phases.
    pub async fn baseline_samples(
        &mut self,
        baseline: Option<Side>,
        given: &[Sample],
        candidates: &[Side],
        remeasure: bool,
    ) -> Result<Vec<Sample>> {
        if !given.is_empty() {
            let labelled = |sample: &Sample| Sample {
                gpu: sample.gpu.clone().or(baseline.as_ref().map(|side| side.gpu.clone())),
                usd_per_hour: sample.usd_per_hour.or(baseline.as_ref().and_then(|side| side.price)),
                ..sample.clone()
            };
            return Ok(given.iter().map(labelled).collect());
        }
        let candidate = candidates.iter().find(|side| side.has_passed_so_far());
        let Some((baseline, candidate)) = baseline.zip(candidate) else {
            let skipped = Phase::free(BASELINE, "-", Status::Skipped, "no candidate got this far");
            self.record.phases.push(skipped);
            return Ok(Vec::new());
        };
        if !remeasure && let Some(samples) = self.reuse_baseline(&baseline, candidate) {
            return Ok(samples);
        }
        self.measure_baseline(baseline).await
    }

    /// The runs of other series that had the same inputs, newest first.
    fn earlier_runs(&self, side: &Side) -> Vec<Run> {
        let found = self.client.ledger().and_then(|ledger| {
            ledger.runs_where("$.job.identity.inputs", &side.job.job.identity.inputs)
        });
        found
            .unwrap_or_default()
            .into_iter()
            .filter(|run| run.series.as_ref().is_some_and(|series| series.id != self.record.id))
            .collect()
    }

    /// Returns the samples of earlier validations, if they measured the same work as `candidate` often enough.
    fn reuse_baseline(&mut self, side: &Side, candidate: &Side) -> Option<Vec<Sample>> {
        let gpu_of = |run: &Run| run.finished().map(|attempt| attempt.candidate.gpu.clone());
        let mut earlier = self.earlier_runs(side);
        earlier
            .retain(|run| evidence::is_baseline_for(run, &candidate.measured_by[0], &side.job.job));
        // Only the first run on a pod has its speed.
        let on_slow_pods: Vec<_> =
            self.earlier_runs(side).into_iter().filter(|run| run.slow_host().is_some()).collect();
        let is_slow = |run: &Run| {
            on_slow_pods.iter().any(|slow| {
                slow.last_pod().map(|pod| &pod.pod) == run.last_pod().map(|pod| &pod.pod)
            })
        };
        earlier.retain(|run| !is_slow(run));
        let newest_gpu = earlier.first().and_then(gpu_of);
        earlier.retain(|run| gpu_of(run) == newest_gpu);
        // The saving of a move depends on the price now, and not on the price then.
        let at_current_price = |sample: Sample| {
            let is_same_gpu =
                sample.gpu.as_ref() == Some(&side.gpu) || !side.job.job.capabilities().is_rented;
            Sample {
                usd_per_hour: side.price.filter(|_| is_same_gpu).or(sample.usd_per_hour),
                ..sample
            }
        };
        let samples: Vec<Sample> = earlier
            .iter()
            .filter_map(|run| measure::run(run, self.client, self.metrics).ok())
            .map(at_current_price)
            .take(self.repeats as usize)
            .collect();
        if samples.len() != self.repeats as usize
            || compare::unusable(&samples, self.metrics).is_some()
        {
            return None;
        }
        let detail = format!(
            "reused from {}, of {}",
            text::join(samples.iter().map(|sample| &sample.source), ", "),
            earlier[0].created_at.day()
        );
        let gpu = newest_gpu.unwrap_or_default();
        self.record.phases.push(Phase::free(BASELINE, &gpu, Status::Skipped, detail));
        Some(samples)
    }

    /// Runs the same phases as the candidates did, so that both sides are equally warmed up. They are recorded as one phase.
    async fn measure_baseline(&mut self, mut side: Side) -> Result<Vec<Sample>> {
        let first = self.record.phases.len();
        self.run_phases(&mut side).await;
        let runs = self.record.phases.drain(first..).flat_map(|phase| phase.runs).collect();
        let failure = side.failure.map(|failure| {
            let exit = if failure.exit == Exit::Failed { Exit::Unsure } else { failure.exit };
            Failure { exit, message: format!("on the baseline, {}", failure.message), ..failure }
        });
        let (status, detail) = match &failure {
            Some(failure) => (Status::Failed, failure.message.as_str()),
            None => (Status::Passed, "measured, through the same phases"),
        };
        self.record.phases.push(Phase { runs, ..Phase::free(BASELINE, &side.gpu, status, detail) });
        failure.map_or(Ok(side.samples), Err)
    }
}
