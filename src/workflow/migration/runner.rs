//! Takes one GPU through the phases of a plan, each a run of its own on the same pod.

use std::path::PathBuf;

use tokio::sync::watch;

use super::plan::{BASELINE, Line, Plan, RESOLVER, Step};
use super::{evidence, measure};
use crate::checks::StageName;
use crate::checks::Status;
use crate::compare::{self, Comparison, Metric, Sample, Verdict};
use crate::job::prepare::Prepared;
use crate::ledger::validation::{Phase, Validation};
use crate::ledger::{Caps, Run, Series, State};
use crate::run::Client;
use crate::run::launch::{LaunchOptions, PreviousRun};
use crate::run::outputs::leave_report;
use crate::run::{Interrupts, reuse};
use crate::util::Cause;
use crate::util::time::secs;
use crate::util::{Clock, Exit, Failure, Result, Usd, text};

pub struct MigrationRunner<'a> {
    pub client: &'a Client,
    pub launch: &'a LaunchOptions,
    pub plan: &'a Plan,
    pub metrics: &'a [Metric],
    pub repeats: u32,
    /// Over all phases.
    pub caps: Caps,
    pub folder: PathBuf,
    pub interrupts: watch::Sender<Interrupts>,
    pub runs: Vec<Run>,
    pub record: Validation,
}

pub struct Side {
    pub gpu: String,
    job: Prepared,
    /// Listed, of the first pod that would be tried.
    pub price: Option<Usd>,
    dearest: Usd,
    pub failure: Option<Failure>,
    /// The job itself ran into its phase's cap, as against a slow boot or the cap on the whole validation.
    pub is_too_slow: bool,
    pub samples: Vec<Sample>,
    measured_by: Vec<Run>,
}

impl MigrationRunner<'_> {
    async fn side(&self, typed: &str, mut job: Prepared) -> Result<(Side, String)> {
        let (plan, _) = self.client.plan(&mut job, self.launch.rehearse).await?;
        let first = plan.candidates.first();
        let will_wait = job.job.wait_for_stock.is_some() && plan.is_out_of_stock();
        let failure = (first.is_none() && !will_wait).then(|| plan.refusal());
        let detail = failure
            .as_ref()
            .map(|failure| &failure.message)
            .or(first.map(|first| &first.reason))
            .cloned()
            .unwrap_or_default();
        let side = Side {
            gpu: first
                .map(|first| &first.gpu)
                .or(plan.rejected.first().map(|rejected| &rejected.gpu))
                .map_or(typed, String::as_str)
                .into(),
            price: first.map(|first| first.usd_per_hour).filter(|price| *price > Usd::ZERO),
            dearest: plan
                .candidates
                .iter()
                .map(|candidate| candidate.usd_per_hour)
                .max()
                .unwrap_or_default()
                + job.job.disk_usd_per_hour,
            job,
            failure,
            is_too_slow: false,
            samples: Vec::new(),
            measured_by: Vec::new(),
        };
        Ok((side, detail))
    }

    /// The phase that costs nothing.
    pub async fn resolve(&mut self, typed: &str, job: Prepared) -> Result<Side> {
        let (side, detail) = self.side(typed, job).await?;
        let status = if side.failure.is_some() { Status::Failed } else { Status::Passed };
        self.record.phases.push(Phase::free(RESOLVER, &side.gpu, status, detail));
        Ok(side)
    }

    /// A baseline that can be neither rented nor recalled is found out before the candidate is paid for.
    pub async fn resolve_baseline(
        &self,
        typed: &str,
        job: Prepared,
        is_needed: bool,
    ) -> Result<Side> {
        let (side, _) = self.side(typed, job).await?;
        let is_known = |run: &Run| {
            run.job.identity == side.job.job.identity && evidence::is_on(run, &side.job.job)
        };
        match side.failure.clone().filter(|_| is_needed) {
            Some(failure) if !self.earlier(&side).iter().any(is_known) => Err(Failure {
                message: format!("for the baseline, there is {}", failure.message),
                ..failure
            }),
            _ => Ok(side),
        }
    }

    fn earlier(&self, side: &Side) -> Vec<Run> {
        let found = self.client.ledger().and_then(|ledger| {
            ledger.runs_where("$.job.identity.inputs", &side.job.job.identity.inputs)
        });
        found
            .unwrap_or_default()
            .into_iter()
            .filter(|run| run.series.as_ref().is_some_and(|series| series.id != self.record.id))
            .collect()
    }

    fn times(&self, step: &Step) -> u32 {
        if step.measures() { self.repeats } else { 1 }
    }

    pub fn most_cost(&self, side: &Side) -> Usd {
        let most = |step: &Step| {
            step.max_cost.iter().map(|cap| cap.0).fold(side.dearest.over(step.max_time.0), Usd::min)
                * self.times(step)
        };
        self.plan.phases.iter().map(most).sum()
    }

    pub async fn run_phases(&mut self, side: &mut Side) {
        let mut last: Option<Run> = None;
        for step in &self.plan.phases {
            let mut phase =
                Phase::free(&step.name, &side.gpu, Status::Skipped, "an earlier phase failed");
            if side.failure.is_none()
                && step.run == Some(Line::Smoke)
                && side.job.job.on_pod.trial.is_none()
            {
                phase.detail = "the job has no smoke command".into();
            } else if side.failure.is_none() {
                side.failure =
                    self.take_step(side, step, &mut last, &mut phase).await.err().map(|failure| {
                        (phase.status, phase.detail) = (Status::Failed, failure.message.clone());
                        Failure {
                            message: format!("{} failed: {}", step.name, failure.message),
                            ..failure
                        }
                    });
                phase.gpu.clone_from(&side.gpu);
            }
            self.record.phases.push(phase);
        }
        if let Some(last) = last {
            self.client.terminate_spare_pod(&last.id).await;
            self.refresh();
        }
    }

    fn refresh(&mut self) {
        for run in self.runs.iter_mut().filter(|run| run.is_open()) {
            *run = self
                .client
                .ledger()
                .and_then(|ledger| ledger.get(&run.id))
                .unwrap_or_else(|_| run.clone());
        }
    }

    async fn take_step(
        &mut self,
        side: &mut Side,
        step: &Step,
        last: &mut Option<Run>,
        phase: &mut Phase,
    ) -> Result<()> {
        for repeat in 1..=self.times(step) {
            let target = &side.job.job.target;
            let site = (!target.is_default()).then(|| {
                format!("{}-", target.site.to_string().replace(|c: char| !c.is_alphanumeric(), ""))
            });
            let place = format!(
                "{}{}/{}{}",
                site.unwrap_or_default(),
                side.gpu.replace([' ', '/'], "-"),
                step.name,
                if self.times(step) > 1 { format!("-{repeat}") } else { String::new() }
            );
            self.client.say(&format!("\n== {} on {}", step.name, side.gpu));
            let (job, hands_over) =
                (self.job_for(side, step, &place)?, !step.measures() || repeat < self.repeats);
            // A Slurm job's time limit cannot be raised, so there each phase is a job of its own.
            let series = Series {
                id: self.record.id.clone(),
                phase: Some(step.name.clone()),
                hands_over: hands_over && job.job.on_pod.nodes == 0,
                ..Series::default()
            };
            let kept = last
                .as_ref()
                .and_then(|run| Some((run.clone(), reuse::kept_pod(run, self.now())?.clone())));
            let previous =
                PreviousRun { kept, series: Some(series), is_later: !self.runs.is_empty() };
            let launched = self
                .launch
                .draft(self.client, job, previous)
                .await?
                .launch(self.client, &self.interrupts)
                .await?;
            launched.supervise(false).await;

            let (handle, run) = (&launched.handle, Run::clone(&launched.handle.refresh()));
            self.client.reporter.report(crate::run::Event::Idle);
            leave_report(&run, &run.report(handle.now()));
            phase.runs.push(run.id.clone());
            self.record.simulated |= run.simulated;
            self.refresh();
            self.runs.push(last.insert(run.clone()).clone());
            if let Some(pod) = run.last_pod() {
                // Of a family, the member that was rented is the one that is validated.
                side.gpu.clone_from(&pod.candidate.gpu);
                if run.job.capabilities().is_rented {
                    side.job.job.wanted.gpus = vec![side.gpu.clone()];
                }
            }
            if run.state == State::Running {
                let next = format!(
                    "`gpudeploy attach {}` follows that phase; validate again for a verdict",
                    run.id
                );
                return Err(Failure::new(
                    Exit::Interrupted,
                    Cause::Interrupted,
                    "the terminal was closed",
                    next,
                ));
            }
            let diagnosis = run.finished().and_then(|attempt| handle.diagnose(attempt.number));
            side.is_too_slow = evidence::outlasted(&run, step);
            run.outcome().map_or(Ok(()), Err)?;
            if let Some(failure) = evidence::check(&run, &step.checks, diagnosis) {
                handle.update(|run| {
                    run.series.iter_mut().for_each(|series| series.failed_checks = true)
                });
                return Err(failure);
            }
            (phase.status, phase.detail) = match run
                .last_pod()
                .and_then(|pod| pod.stages.iter().find(|stage| stage.name == StageName::Smoke))
            {
                Some(smoke) if step.run.is_none() => (smoke.status, smoke.detail.clone()),
                _ => (Status::Passed, "it completed, and passed its checks".into()),
            };
            if step.measures() {
                side.samples.push(measure::run(&run, &self.client.home, self.metrics)?);
                side.measured_by.push(run);
                let unusable = compare::unusable(&side.samples, self.metrics);
                unusable.map_or(Ok(()), |why| {
                    Err(Failure::new(
                        Exit::Failed,
                        Cause::BadMetric,
                        why,
                        "check the job's output, or give the metric a --pattern",
                    ))
                })?;
            }
        }
        Ok(())
    }

    fn job_for(&self, side: &Side, step: &Step, place: &str) -> Result<Prepared> {
        if self.interrupts.borrow().any() {
            return Err(Failure::new(
                Exit::Interrupted,
                Cause::Interrupted,
                "the validation was stopped",
                "start it again when you are ready",
            ));
        }
        let (mut prepared, now) = (side.job.clone(), self.now());
        let cost_left = self
            .caps
            .max_cost
            .map(|cap| cap - self.runs.iter().map(|run| run.most_spent(now)).sum());
        let begun = self
            .runs
            .iter()
            .find_map(|run| run.attempts.first())
            .map_or(now, |first| first.started_at);
        let time_left = self.caps.max_time.map(|cap| (begun + cap).since(now));
        let spent = [
            (Cause::MaxCost, cost_left.is_some_and(|left| left <= Usd::ZERO)),
            (Cause::MaxTime, time_left.is_some_and(|left| left < secs(1))),
        ];
        if let Some((cap, _)) = spent.into_iter().find(|(_, is_spent)| *is_spent) {
            return Err(Failure::new(
                Exit::Capped,
                cap.clone(),
                "the validation as a whole reached its cap",
                format!("raise --{cap}"),
            ));
        }
        prepared.caps.max_cost =
            cost_left.into_iter().chain(step.max_cost.as_ref().map(|cap| cap.0)).min();
        prepared.caps.max_time = time_left.into_iter().chain([step.max_time.0]).min();
        prepared.into = Some(self.folder.join(place));
        prepared.name =
            Some(format!("{}-{}", prepared.name.as_deref().unwrap_or("validation"), step.name));
        let job = &mut prepared.job;
        let trial = job.on_pod.trial.take();
        job.on_pod.keep_on_failure = None;
        match step.run {
            Some(Line::Command) => job
                .on_pod
                .outputs
                .extend(self.metrics.iter().filter_map(|metric| metric.file.clone())),
            Some(Line::Smoke) => job.on_pod.command = trial,
            None => {
                // Only the pod is proven, so it need not wait for files or packages.
                (job.on_pod.command, job.on_pod.requirements, job.on_pod.uses_python) =
                    (None, None, false);
                (job.uploads, job.on_pod.programs, job.on_pod.install) = Default::default();
            }
        }
        Ok(prepared)
    }

    /// The provider's time, as the last run knew it.
    fn now(&self) -> crate::util::Time {
        let clock = Clock::system();
        clock.set_offset_ms(
            self.runs.last().and_then(|run| run.clock_offset_ms).unwrap_or_default(),
        );
        clock.now()
    }

    /// Takes the baseline through the same phases as the candidate, so that both are as warm, unless that was done before.
    pub async fn measure_baseline(
        &mut self,
        mut side: Side,
        like: &Side,
        anew: bool,
    ) -> Result<Vec<Sample>> {
        let is_alike = |run: &Run| {
            !anew && evidence::is_baseline_for(run, &like.measured_by[0], &side.job.job)
        };
        let mut earlier: Vec<Run> = self.earlier(&side).into_iter().filter(is_alike).collect();
        let newest_gpu = earlier
            .first()
            .and_then(|run| run.finished())
            .map(|attempt| attempt.candidate.gpu.clone());
        earlier.retain(|run| {
            run.finished().map(|attempt| &attempt.candidate.gpu) == newest_gpu.as_ref()
        });
        let recalled = earlier
            .iter()
            .filter_map(|run| measure::run(run, &self.client.home, self.metrics).ok());
        // What it costs now is what a move would save.
        let recalled: Vec<Sample> = recalled
            .map(|sample| Sample {
                usd_per_hour: side
                    .price
                    .filter(|_| {
                        sample.gpu.as_ref() == Some(&side.gpu)
                            || !side.job.job.capabilities().is_rented
                    })
                    .or(sample.usd_per_hour),
                ..sample
            })
            .take(self.repeats as usize)
            .collect();
        if recalled.len() == self.repeats as usize
            && compare::unusable(&recalled, self.metrics).is_none()
        {
            let detail = format!(
                "reused from {}, of {}",
                text::join(recalled.iter().map(|sample| &sample.source), ", "),
                earlier[0].created_at.day()
            );
            self.record.phases.push(Phase::free(
                BASELINE,
                &newest_gpu.unwrap_or_default(),
                Status::Skipped,
                detail,
            ));
            return Ok(recalled);
        }

        let first = self.record.phases.len();
        self.run_phases(&mut side).await;
        let runs = self.record.phases.drain(first..).flat_map(|phase| phase.runs).collect();
        let failure = side.failure.map(|failure| {
            let exit = if failure.exit == Exit::Failed { Exit::Unsure } else { failure.exit };
            Failure { exit, message: format!("on the baseline, {}", failure.message), ..failure }
        });
        let (status, detail) = failure
            .as_ref()
            .map_or((Status::Passed, "measured, through the same phases"), |failure| {
                (Status::Failed, &failure.message)
            });
        self.record.phases.push(Phase { runs, ..Phase::free(BASELINE, &side.gpu, status, detail) });
        failure.map_or(Ok(side.samples), Err)
    }

    /// The phase that checks metrics has passed only once they are compared.
    pub fn conclude(&mut self, side: &Side, comparison: &Comparison) {
        self.record.baseline = Some(comparison.baseline.clone());
        if let Some(phase) =
            self.record.phases.iter_mut().find(|phase| phase.runs.contains(&side.measured_by[0].id))
        {
            phase.status =
                if comparison.verdict == Verdict::Pass { Status::Passed } else { Status::Failed };
            phase.detail = format!(
                "{}{}",
                if comparison.verdict == Verdict::Inconclusive { "inconclusive: " } else { "" },
                comparison.reason
            );
        }
    }

    /// Adds up time and cost, now that every pod has been handed on or ended.
    pub fn settle(&mut self) {
        self.refresh();
        let now = self.now();
        self.runs
            .iter()
            .filter(|run| !run.is_settled())
            .for_each(|run| self.client.warn(&run.summary(now)));
        for phase in &mut self.record.phases {
            let attempts = || {
                self.runs
                    .iter()
                    .filter(|run| phase.runs.contains(&run.id))
                    .flat_map(|run| &run.attempts)
            };
            (phase.seconds, phase.cost_usd) = (
                attempts().map(|attempt| attempt.billed_for(now).as_secs_f64()).sum::<f64>() + 0.0,
                attempts().map(|attempt| attempt.cost(now)).sum(),
            );
        }
        self.record.cost_usd = self.record.phases.iter().map(|phase| phase.cost_usd).sum();
        self.record.rank();
    }
}
