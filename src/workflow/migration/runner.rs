//! Runs the phases of a plan on one GPU. Each phase is a run of its own, on the same pod.

use std::path::PathBuf;

use tokio::sync::watch;

use super::plan::{Check, PhaseCommand, PhaseSpec, Plan, RESOLVER};
use super::{evidence, measure};
use crate::catalog::FaultOf;
use crate::checks::{StageName, Status};
use crate::compare::{self, Comparison, Metric, Sample, Verdict};
use crate::job::prepare::Prepared;
use crate::ledger::validation::{Phase, Validation};
use crate::ledger::{Caps, Run, Series, State};
use crate::protocol::ProgramPath;
use crate::resolve::{Compatibility, Device};
use crate::run::launch::{LaunchOptions, Launched, PreviousRun};
use crate::run::outputs::leave_report;
use crate::run::{Client, Event, Interrupts, RunHandle, reuse};
use crate::util::time::secs;
use crate::util::{Cause, Clock, Exit, Failure, Result, Time, Usd};

const JUDGED_ON_POD: &str = "judged on the pod";

/// Runs the phases of one validation, and builds its record.
pub struct MigrationRunner<'a> {
    pub client: &'a Client,
    pub launch: &'a LaunchOptions,
    pub plan: &'a Plan,
    pub metrics: &'a [Metric],
    /// How often each side runs the phase that checks metrics.
    pub repeats: u32,
    /// The caps for all sides and phases together.
    pub caps: Caps,
    /// Where the outputs and the report go.
    pub folder: PathBuf,
    pub interrupts: watch::Sender<Interrupts>,
    /// The runs so far, oldest first.
    pub runs: Vec<Run>,
    pub record: Validation,
}

/// One GPU of a validation, which is a candidate or the baseline, and its results so far.
pub struct Side {
    pub gpu: String,
    pub job: Prepared,
    /// The listed price per hour of the first pod that would be tried.
    pub price: Option<Usd>,
    /// The price per hour of the most expensive pod that could be tried, with its disk.
    highest_rate: Usd,
    pub failure: Option<Failure>,
    /// True if the job itself reached its phase's cap. A slow boot, or the cap of the whole validation, does not count.
    pub is_too_slow: bool,
    /// The job's log shows a fault of the host, which says nothing about the type of GPU.
    pub has_bad_host: bool,
    /// What the `smoke` stage found slow on one of its pods.
    pub slow_host: Option<String>,
    pub compatibility: Compatibility,
    /// The place of a candidate's `resolver` phase in the record.
    resolver_phase: Option<usize>,
    pub samples: Vec<Sample>,
    /// The runs that gave the samples.
    pub measured_by: Vec<Run>,
}

impl Side {
    pub fn has_passed_so_far(&self) -> bool {
        self.failure.is_none()
    }
}

impl MigrationRunner<'_> {
    /// Plans the job on one GPU. Also returns why the job can or cannot run there.
    pub async fn plan_side(
        &self,
        requested_gpu: &str,
        mut job: Prepared,
    ) -> Result<(Side, String)> {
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
        let catalog = &self.client.catalog;
        let name =
            first.map(|first| &first.gpu).or(plan.rejected.first().map(|rejected| &rejected.gpu));
        let device = name
            .and_then(|name| catalog.gpu_of_offer(name))
            .map(|gpu| Device::of(&gpu, &catalog.toolkits));
        let compatibility =
            device.map(|device| Compatibility::of(&job.binaries, &device, &catalog.toolkits));
        let side = Side {
            compatibility: compatibility.unwrap_or_default(),
            resolver_phase: None,
            has_bad_host: false,
            slow_host: None,
            gpu: name.map_or(requested_gpu, String::as_str).into(),
            price: first.map(|first| first.usd_per_hour).filter(|price| *price > Usd::ZERO),
            // Even without --wait, a later pod is chosen from the stock of that moment.
            highest_rate: plan.highest_rate(job.job.disk_usd_per_hour),
            job,
            failure,
            is_too_slow: false,
            samples: Vec::new(),
            measured_by: Vec::new(),
        };
        Ok((side, detail))
    }

    /// Runs the `resolver` phase, which costs nothing.
    pub async fn resolve_candidate(&mut self, requested_gpu: &str, job: Prepared) -> Result<Side> {
        let (mut side, detail) = self.plan_side(requested_gpu, job).await?;
        side.resolver_phase = Some(self.record.phases.len());
        let job = &side.job.job;
        let is_on_pod = |program: &ProgramPath| {
            job.mount.as_ref().is_some_and(|mount| program.path.starts_with(&mount.path))
        };
        let is_only_on_pod = !side.compatibility.has_code()
            && (job.on_pod.install.setup.is_some() || job.on_pod.programs.iter().any(is_on_pod));
        let (status, detail) = match &side.failure {
            Some(_) => (Status::Failed, detail),
            None if is_only_on_pod => {
                (Status::Skipped, format!("{JUDGED_ON_POD}, which did not get that far"))
            }
            None => (Status::Passed, detail),
        };
        self.record.phases.push(Phase::free(RESOLVER, &side.gpu, status, detail));
        Ok(side)
    }

    fn repeats_of(&self, spec: &PhaseSpec) -> u32 {
        if spec.measures() { self.repeats } else { 1 }
    }

    /// The most that all phases together can cost on this side.
    pub fn max_cost(&self, side: &Side) -> Usd {
        let most = |spec: &PhaseSpec| {
            spec.max_cost
                .iter()
                .map(|cap| cap.0)
                .fold(side.highest_rate.over(spec.max_time.0), Usd::min)
                * self.repeats_of(spec)
        };
        self.plan.phases.iter().map(most).sum()
    }

    /// Runs every phase until one fails, and then terminates the pod.
    pub async fn run_phases(&mut self, side: &mut Side) {
        let mut last: Option<Run> = None;
        for spec in &self.plan.phases {
            let mut phase =
                Phase::free(&spec.name, &side.gpu, Status::Skipped, "an earlier phase failed");
            if side.failure.is_none()
                && spec.run == Some(PhaseCommand::Trial)
                && side.job.job.on_pod.trial.is_none()
            {
                phase.detail = "the job has no trial command".into();
            } else if side.failure.is_none() {
                if let Err(failure) = self.run_phase(side, spec, &mut last, &mut phase).await {
                    phase.status = Status::Failed;
                    phase.detail.clone_from(&failure.message);
                    let message = format!("{} failed: {}", spec.name, failure.message);
                    side.failure = Some(Failure { message, ..failure });
                }
                phase.gpu.clone_from(&side.gpu);
            }
            self.record.phases.push(phase);
        }
        if let Some(last) = last {
            self.client.terminate_spare_pod(&last.id).await;
            self.refresh();
        }
    }

    /// Reloads the runs that were still open, since their pods may have been taken over or terminated.
    fn refresh(&mut self) {
        for run in self.runs.iter_mut().filter(|run| run.is_open()) {
            *run = self
                .client
                .ledger()
                .and_then(|ledger| ledger.get(&run.id))
                .unwrap_or_else(|_| run.clone());
        }
    }

    /// Runs one phase, as often as it is to be repeated. `last` is the newest run, whose pod the next run takes over.
    async fn run_phase(
        &mut self,
        side: &mut Side,
        spec: &PhaseSpec,
        last: &mut Option<Run>,
        phase: &mut Phase,
    ) -> Result<()> {
        for repeat in 1..=self.repeats_of(spec) {
            self.client.say(&format!("\n== {} on {}", spec.name, side.gpu));
            let launched = self.launch_phase(side, spec, repeat, last.as_ref()).await?;
            launched.supervise(false).await;

            let handle = &launched.handle;
            let run = Run::clone(&handle.refresh());
            self.client.reporter.report(Event::Idle);
            leave_report(&run, &run.report(handle.now()));
            phase.runs.push(run.id.clone());
            self.record.simulated |= run.simulated;
            self.refresh();
            self.runs.push(run.clone());
            *last = Some(run.clone());
            if let Some(pod) = run.last_pod() {
                // If the user named a family, the member that was rented is the one that is validated.
                side.gpu.clone_from(&pod.candidate.gpu);
                if run.job.capabilities().is_rented {
                    side.job.job.wanted.gpus = vec![side.gpu.clone()];
                }
            }
            self.learn_from_pod(side, &run);
            check_run(handle, &run, spec, side)?;
            let smoke = run
                .last_pod()
                .and_then(|pod| pod.stages.iter().find(|stage| stage.name == StageName::Smoke));
            (phase.status, phase.detail) = match smoke {
                Some(smoke) if spec.run.is_none() => (smoke.status, smoke.detail.clone()),
                _ if run.job.on_pod.outputs.is_empty() && spec.checks.contains(&Check::Outputs) => {
                    (Status::Passed, "it completed; no output is named, so none was checked".into())
                }
                _ => (Status::Passed, "it completed, and passed its checks".into()),
            };
            if spec.measures() {
                self.add_sample(side, run)?;
            }
        }
        Ok(())
    }

    /// Takes over what the stages of a run found. A program on a volume, or one that is built there, is first seen now.
    fn learn_from_pod(&mut self, side: &mut Side, run: &Run) {
        let Some(pod) = run.last_pod() else { return };
        side.slow_host = side.slow_host.take().or(run.slow_host().cloned());
        let is_news = pod.compatibility.has_code() && !side.compatibility.has_code();
        if pod.compatibility.has_code() {
            side.compatibility = pod.compatibility.clone();
        }
        side.compatibility.driver = pod.compatibility.driver.or(side.compatibility.driver);
        let stage = pod.stages.iter().find(|stage| stage.name == StageName::Program);
        let resolver = side.resolver_phase.and_then(|index| self.record.phases.get_mut(index));
        if let Some((stage, phase)) = stage.zip(resolver)
            && (is_news || phase.status == Status::Skipped && run.job.on_pod.command.is_some())
        {
            phase.status = stage.status;
            phase.detail = format!("{JUDGED_ON_POD}: {}", stage.detail);
        }
    }

    async fn launch_phase(
        &self,
        side: &Side,
        spec: &PhaseSpec,
        repeat: u32,
        last: Option<&Run>,
    ) -> Result<Launched> {
        let job = self.job_for(side, spec, &self.output_folder(side, spec, repeat))?;
        let has_next_run = !spec.measures() || repeat < self.repeats;
        let series = Series {
            id: self.record.id.clone(),
            phase: Some(spec.name.clone()),
            caps_left: Some(self.caps_left()),
            ends_at: self.ends_at(),
            // A Slurm job's time limit cannot be raised, so there each phase is a job of its own.
            hands_over: has_next_run && job.job.on_pod.nodes == 0,
            ..Series::default()
        };
        let kept =
            last.and_then(|run| Some((run.clone(), reuse::kept_pod(run, self.now())?.clone())));
        let previous = PreviousRun { kept, series: Some(series), is_later: !self.runs.is_empty() };
        let draft = self.launch.draft(self.client, job, previous).await?;
        draft.launch(self.client, &self.interrupts).await
    }

    /// Where one run's outputs go, within the validation's folder: `[SITE-]GPU/PHASE[-REPEAT]`.
    fn output_folder(&self, side: &Side, spec: &PhaseSpec, repeat: u32) -> String {
        let target = &side.job.job.target;
        let site = (!target.is_default()).then(|| {
            format!("{}-", target.site.to_string().replace(|c: char| !c.is_alphanumeric(), ""))
        });
        format!(
            "{}{}/{}{}",
            site.unwrap_or_default(),
            side.gpu.replace([' ', '/'], "-"),
            spec.name,
            if self.repeats_of(spec) > 1 { format!("-{repeat}") } else { String::new() }
        )
    }

    /// Reads a run's metrics, and fails if they cannot be compared.
    fn add_sample(&self, side: &mut Side, run: Run) -> Result<()> {
        side.samples.push(measure::run(&run, self.client, self.metrics)?);
        side.measured_by.push(run);
        match compare::unusable(&side.samples, self.metrics) {
            Some(why) => Err(Failure::new(
                Exit::Failed,
                Cause::BadMetric,
                why,
                "check the job's output, or give the metric a --pattern",
            )),
            None => Ok(()),
        }
    }

    /// `--max-time` counts from the first request for a pod.
    fn ends_at(&self) -> Option<Time> {
        let first = self.runs.iter().find_map(|run| run.attempts.first())?;
        Some(first.started_at + self.caps.max_time?)
    }

    fn caps_left(&self) -> Caps {
        let now = self.now();
        let spent: Usd = self.runs.iter().map(|run| run.most_spent(now)).sum();
        Caps {
            max_cost: self.caps.max_cost.map(|cap| cap - spent),
            max_time: self.ends_at().map(|end| end.since(now)).or(self.caps.max_time),
            ..self.caps
        }
    }

    /// The job of one phase. Its caps are the phase's, limited to what is left of the validation's.
    fn job_for(&self, side: &Side, spec: &PhaseSpec, subfolder: &str) -> Result<Prepared> {
        if self.interrupts.borrow().any() {
            return Err(Failure::new(
                Exit::Interrupted,
                Cause::Interrupted,
                "the validation was stopped",
                "start it again when you are ready",
            ));
        }
        let mut prepared = side.job.clone();
        let Caps { max_cost: cost_left, max_time: time_left, .. } = self.caps_left();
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
            cost_left.into_iter().chain(spec.max_cost.as_ref().map(|cap| cap.0)).min();
        prepared.caps.max_time = time_left.into_iter().chain([spec.max_time.0]).min();
        prepared.into = Some(self.folder.join(subfolder));
        prepared.name =
            Some(format!("{}-{}", prepared.name.as_deref().unwrap_or("validation"), spec.name));
        let job = &mut prepared.job;
        let trial = job.on_pod.trial.take();
        job.on_pod.keep_on_failure = None;
        match spec.run {
            Some(PhaseCommand::Command) => job
                .on_pod
                .outputs
                .extend(self.metrics.iter().filter_map(|metric| metric.file.clone())),
            Some(PhaseCommand::Trial) => job.on_pod.command = trial,
            None => {
                // Only the pod is checked, so it need not wait for files or packages.
                job.on_pod.command = None;
                job.on_pod.inputs.clear();
                job.on_pod.requirements = None;
                job.on_pod.uses_python = false;
                job.on_pod.programs = Default::default();
                job.on_pod.install = Default::default();
                job.uploads = Default::default();
            }
        }
        Ok(prepared)
    }

    /// The provider's time, as the last run knew it.
    fn now(&self) -> Time {
        let clock = Clock::system();
        clock.set_offset_ms(
            self.runs.last().and_then(|run| run.clock_offset_ms).unwrap_or_default(),
        );
        clock.now()
    }

    /// Sets the result of the phase that checks metrics, which is known only after the comparison.
    pub fn record_comparison(&mut self, side: &Side, comparison: &Comparison) {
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

    /// Adds up time and cost, and ranks the candidates. Call it after the last phase.
    pub fn finish_record(&mut self) {
        self.refresh();
        let now = self.now();
        for run in self.runs.iter().filter(|run| !run.is_settled()) {
            self.client.warn(&run.summary(now));
        }
        for phase in &mut self.record.phases {
            let attempts = || {
                self.runs
                    .iter()
                    .filter(|run| phase.runs.contains(&run.id))
                    .flat_map(|run| &run.attempts)
            };
            // The sum of no numbers is -0.0, and adding zero removes the sign.
            phase.seconds =
                attempts().map(|attempt| attempt.billed_for(now).as_secs_f64()).sum::<f64>() + 0.0;
            phase.cost_usd = attempts().map(|attempt| attempt.cost(now)).sum();
        }
        self.record.cost_usd = self.record.phases.iter().map(|phase| phase.cost_usd).sum();
        self.record.rank();
    }
}

/// Fails unless the run is over, has succeeded, and passes its phase's checks.
fn check_run(handle: &RunHandle, run: &Run, spec: &PhaseSpec, side: &mut Side) -> Result<()> {
    if run.state == State::Running {
        return Err(Failure::new(
            Exit::Interrupted,
            Cause::Interrupted,
            "the terminal was closed",
            format!(
                "`gpudeploy attach {}` follows that phase; validate again for a verdict",
                run.id
            ),
        ));
    }
    let diagnosis = run.finished().and_then(|attempt| handle.diagnose(attempt.number));
    side.is_too_slow = evidence::exceeded_phase_limit(run, spec);
    side.has_bad_host = run.fault_of == Some(FaultOf::Host)
        || diagnosis.as_ref().is_some_and(|found| found.fault_of == FaultOf::Host);
    if let Some(failure) = run.outcome() {
        return Err(failure);
    }
    if let Some(failure) = evidence::check(run, &spec.checks, diagnosis) {
        handle.update(|run| {
            if let Some(series) = &mut run.series {
                series.failed_checks = true;
            }
        });
        return Err(failure);
    }
    Ok(())
}
