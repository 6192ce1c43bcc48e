//! The workers of a sweep. Each keeps one pod, and takes trial after trial to it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use super::grid::{Pace, Params, share};
use crate::compare::Metric;
use crate::job::prepare::Prepared;
use crate::ledger::{Run, Series, State};
use crate::run::Client;
use crate::run::JobRequest;
use crate::run::launch::LaunchOptions;
use crate::run::launch::{Launched, PreviousRun};
use crate::run::outputs::leave_report;
use crate::run::{Interrupts, reuse};
use crate::util::Cause;
use crate::util::text::simulated_mark;
use crate::util::time::show_duration;
use crate::util::{Clock, Exit, Failure, Result, Time, Usd, text};

/// How often a trial whose job never began is put back.
const FALSE_STARTS: u32 = 2;

/// What the user asked of a sweep.
pub struct SweepOptions<'a> {
    pub job: &'a JobRequest,
    pub launch: LaunchOptions,
    /// How many pods work at once.
    pub parallel: usize,
}

pub struct SweepScheduler<'a> {
    client: &'a Client,
    options: &'a SweepOptions<'a>,
    base: &'a Prepared,
    metrics: &'a [Metric],
    series: Series,
    trials: &'a [Params],
    folder: PathBuf,
    pub interrupts: watch::Sender<Interrupts>,
    pub forecast: Cell<Option<(Usd, Duration)>>,
    /// Each trial that is still to start, and its false starts.
    queue: RefCell<VecDeque<(usize, u32)>>,
    pace: Cell<Pace>,
    finished: Cell<usize>,
    halt: RefCell<Option<Failure>>,
    /// Held while a pod's share is worked out and recorded.
    renting: Mutex<()>,
    is_later: Cell<bool>,
    started: Instant,
}

fn trial_of(run: &Run) -> usize {
    run.series.as_ref().map_or(0, |series| series.trial)
}

fn now_for(run: Option<&Run>) -> Time {
    Time(Clock::system().now().0 + run.and_then(|run| run.clock_offset_ms).unwrap_or_default())
}

impl<'a> SweepScheduler<'a> {
    pub fn new(
        client: &'a Client,
        options: &'a SweepOptions<'a>,
        base: &'a Prepared,
        metrics: &'a [Metric],
        (id, key): (&str, &str),
        trials: &'a [Params],
        folder: PathBuf,
    ) -> Result<Self> {
        let series = Series {
            id: id.into(),
            sweep: Some(key.into()),
            hands_over: true,
            ..Series::default()
        };
        let (interrupts, forecast, queue, pace, finished, halt, renting, is_later) =
            Default::default();
        let scheduler = Self {
            client,
            options,
            base,
            metrics,
            series,
            trials,
            folder,
            interrupts,
            forecast,
            queue,
            pace,
            finished,
            halt,
            renting,
            is_later,
            started: Instant::now(),
        };
        let (runs, mut is_taken) = (scheduler.runs()?, vec![false; trials.len()]);
        for run in runs.iter().filter(|run| run.state == State::Running || run.finished().is_some())
        {
            is_taken[trial_of(run)] = true;
            scheduler.finished.update(|count| count + usize::from(run.state != State::Running));
            scheduler.learn(run);
        }
        scheduler.queue.replace(
            (0..trials.len()).filter(|trial| !is_taken[*trial]).map(|trial| (trial, 0)).collect(),
        );
        if !runs.is_empty() {
            client.say(&format!(
                "Resuming sweep {id}: {} of {} trials have finished.",
                scheduler.finished.get(),
                trials.len()
            ));
        }
        Ok(scheduler)
    }

    /// Newest first.
    pub fn runs(&self) -> Result<Vec<Run>> {
        self.client.ledger()?.runs_where("$.series.id", &self.series.id)
    }

    fn width(&self) -> usize {
        self.trials.len().min(self.options.parallel)
    }

    fn learn(&self, run: &Run) {
        self.pace.update(|mut pace| {
            pace.learn(run);
            pace
        });
    }

    pub async fn announce(&self) -> Result<()> {
        // Pods that are already up are to be seen through, whatever is in stock.
        if !self.runs()?.is_empty() {
            return Ok(());
        }
        let (plan, _) =
            self.client.plan(&mut self.base.clone(), self.options.launch.rehearse).await?;
        let will_wait = self.base.job.wait_for_stock.is_some() && plan.is_out_of_stock();
        let Some(first) = plan.candidates.first() else {
            return if will_wait { Ok(()) } else { Err(plan.refusal()) };
        };
        let (caps, rate) = (self.base.caps, first.usd_per_hour + self.base.job.disk_usd_per_hour);
        let most = caps
            .max_time
            .map(|time| rate.over(time) * self.width() as u32)
            .into_iter()
            .chain(caps.max_cost)
            .min()
            .unwrap_or_default();
        let (trials, pods) =
            (text::plural(self.trials.len(), "trial"), text::plural(self.width(), "pod"));
        self.client.say(&format!(
            "Sweep {}: {trials} on {pods} of {} x {} at {}/h, for at most {most}.",
            self.series.id, first.count, first.gpu, first.usd_per_hour
        ));
        Ok(())
    }

    /// Returns why it stopped short, if it did.
    pub async fn work(&self) -> Option<Failure> {
        let runs = match self.runs() {
            Ok(runs) => runs,
            Err(failure) => return Some(failure),
        };
        let mut workers: Vec<Option<Run>> =
            runs.iter().filter(|run| run.is_open()).cloned().map(Some).collect();
        if !runs.iter().any(|run| run.state == State::Succeeded) {
            let mut canary = workers.pop().flatten();
            self.worker(&mut canary, true).await;
            workers.push(canary);
        }
        self.tell_forecast();
        // A worker gives up when the others hold all the money, and they may hand some back.
        loop {
            let waiting = self.queue.borrow().len();
            workers.resize(workers.len().max(self.width()), None);
            join_all(workers.drain(..).map(async |mut last| {
                self.worker(&mut last, false).await;
                self.retire(&mut last).await;
            }))
            .await;
            if self.is_halted() || [0, waiting].contains(&self.queue.borrow().len()) {
                break;
            }
        }
        let left = self.queue.borrow().len();
        let next = "run the same command with a higher cap; it resumes";
        let out_of_money = || {
            Failure::new(
                Exit::Capped,
                Cause::MaxCost,
                format!("the sweep's cap leaves no room for {} more", text::plural(left, "trial")),
                next,
            )
        };
        self.halt.take().or_else(|| (left > 0).then(out_of_money))
    }

    fn is_halted(&self) -> bool {
        if self.interrupts.borrow().any() {
            self.stop(Failure::new(
                Exit::Interrupted,
                Cause::Interrupted,
                "the sweep was stopped",
                "the same command resumes it",
            ));
        }
        self.halt.borrow().is_some()
    }

    fn stop(&self, failure: Failure) {
        self.halt.borrow_mut().get_or_insert(failure);
    }

    fn tell_forecast(&self) {
        let left = self.queue.borrow().len();
        if left == 0 || self.is_halted() {
            return;
        }
        let spent: Usd =
            self.runs().unwrap_or_default().iter().map(|run| run.cost(now_for(Some(run)))).sum();
        let (more, time) = self.pace.get().forecast(left, self.width().min(left));
        self.forecast.set(Some((spent + more, time)));
        self.client.say(&format!(
            "Forecast: {} in all, and {} more, for the other {}.",
            spent + more,
            show_duration(time),
            text::plural(left, "trial")
        ));
        if let Some(cap) = self.base.caps.max_cost.filter(|cap| spent + more > *cap) {
            self.client.warn(&format!("that is over the cap of {cap}, so the sweep will stop short; a higher cap resumes it"));
        }
    }

    /// A canary's worker stops at the first trial that finishes.
    async fn worker(&self, last: &mut Option<Run>, is_canary: bool) {
        if let Some(run) = last.as_mut().filter(|run| run.state == State::Running) {
            let Ok(opened) =
                self.client.find(&run.id).inspect_err(|failure| self.stop(failure.clone()))
            else {
                return;
            };
            tokio::select! {
                () = opened.wait_until_over() => *run = Run::clone(&opened.handle.refresh()),
                _ = async { self.interrupts.subscribe().wait_for(Interrupts::any).await.is_ok() } => return,
            }
            if self.record(run, 0, is_canary) && is_canary {
                return;
            }
        }
        while !self.is_halted() {
            let Some((trial, false_starts)) = self.queue.borrow_mut().pop_front() else { return };
            let launched = match self.launch(trial, last).await {
                Ok(Some(launched)) => launched,
                other => {
                    self.queue.borrow_mut().push_front((trial, false_starts));
                    // With others at work, a worker that finds no stock only makes the sweep narrower.
                    let is_alone = || self.runs().is_ok_and(|runs| !runs.iter().any(Run::is_open));
                    other
                        .err()
                        .filter(|failure| failure.exit != Exit::NothingToRent || is_alone())
                        .into_iter()
                        .for_each(|failure| self.stop(failure));
                    return;
                }
            };
            launched.supervise(false).await;
            let run = last.insert(Run::clone(&launched.handle.refresh()));
            if run.failure.as_ref().is_some_and(|failure| failure.cause == Cause::OutOfStock)
                && !is_canary
            {
                self.queue.borrow_mut().push_front((trial, false_starts));
                return self
                    .runs()
                    .into_iter()
                    .filter(|runs| !runs.iter().any(Run::is_open))
                    .flat_map(|_| run.failure.clone())
                    .for_each(|failure| self.stop(failure));
            } else if self.record(run, false_starts, is_canary) && is_canary {
                return;
            }
        }
    }

    /// Says whether the trial is over. One whose job never began goes back, and one whose job did never does.
    fn record(&self, run: &Run, false_starts: u32, is_canary: bool) -> bool {
        let (trial, now) = (trial_of(run), now_for(Some(run)));
        let has_begun = run.has_started_job();
        leave_report(run, &run.report(now));
        self.learn(run);
        match run.outcome() {
            Some(failure) if !has_begun && failure.exit != Exit::Failed => {
                self.queue.borrow_mut().push_front((trial, false_starts + 1));
                if false_starts >= FALSE_STARTS && !self.is_halted() {
                    self.stop(failure);
                }
                return false;
            }
            // The next trials' outputs would not arrive either, and each would keep a pod.
            Some(failure) if run.kept_for_outputs().is_some() => self.stop(failure),
            Some(failure) if is_canary && !self.is_halted() => self.stop(Failure {
                message: format!(
                    "the first trial failed, so no other was started: {}",
                    failure.message
                ),
                ..failure
            }),
            _ => {}
        }
        self.finished.update(|count| count + 1);
        let values = text::excerpt(&text::join(
            self.trials[trial].iter().map(|(name, value)| format!("{name}={value}")),
            " ",
        ));
        let state = format!("{}{}", run.state.word(), simulated_mark(run.simulated));
        self.client.say(&format!(
            "[{}/{}] run {} {state}: {values}",
            self.finished.get(),
            self.trials.len(),
            run.id
        ));
        true
    }

    async fn retire(&self, last: &mut Option<Run>) {
        if let Some(run) = last.take() {
            self.client.terminate_spare_pod(&run.id).await;
        }
    }

    /// On the worker's pod if that has room for a trial, and otherwise on a new one. `None` if the cap has no room.
    async fn launch(&self, trial: usize, last: &mut Option<Run>) -> Result<Option<Launched>> {
        let params = &self.trials[trial];
        let mut job = self.options.job.variant(self.client, self.base, |settings| {
            settings.params = params.clone().into_iter().collect()
        })?;
        job.name = Some(format!("{}-{}", job.name.as_deref().unwrap_or("trial"), trial + 1));
        job.into = Some(self.folder.join((trial + 1).to_string()));
        job.job.wanted.measured = self.base.job.wanted.measured.clone();
        job.job.on_pod.outputs.extend(self.metrics.iter().filter_map(|metric| metric.file.clone()));
        job.job.on_pod.keep_on_failure = None;
        let mut series = Series { trial, params: params.clone(), ..self.series.clone() };

        let (pace, now) = (self.pace.get(), now_for(last.as_ref()));
        let spare =
            last.as_ref().and_then(|run| Some((run.clone(), reuse::kept_pod(run, now)?.clone())));
        let kept = spare.filter(|(old, pod)| {
            pace.fits_before(pod.limits.stop_at, now)
                && reuse::check_fit(old, pod, &job.job).is_ok()
        });
        let mut _turn = None;
        if let Some((old, pod)) = &kept {
            // The share passes on with the pod, less what it has cost. The trial was proven by the first on this pod.
            job.caps.max_cost = old.caps.max_cost.map(|share| share - old.cost(now));
            (job.job.attempts, job.job.on_pod.trial, series.inherited) =
                (1, None, Some(pod.limits));
        } else {
            self.retire(last).await;
            _turn = Some(self.renting.lock().await);
            if let Some(file) = &self.client.shared_rate_limit {
                tokio::select! {
                    () = job.job.target.site.backend.wait_for_rate_limit(file) => {}
                    _ = async { self.interrupts.subscribe().wait_for(Interrupts::any).await.is_ok() } => return Ok(None),
                }
            }
            let runs = self.runs()?;
            let wanted = self
                .width()
                .saturating_sub(runs.iter().filter(|run| run.is_open()).count())
                .min(1 + self.queue.borrow().len());
            job.caps.max_cost = self
                .base
                .caps
                .max_cost
                .and_then(|cap| share(cap, &runs, wanted, &pace, now_for(runs.first())));
            job.caps.max_time =
                self.base.caps.max_time.map(|cap| cap.saturating_sub(self.started.elapsed()));
            if job.caps.max_cost.is_some() != self.base.caps.max_cost.is_some()
                || job.caps.max_time.is_some_and(|left| left <= pace.least_span())
            {
                return Ok(None);
            }
        }
        let previous =
            PreviousRun { kept, series: Some(series), is_later: self.is_later.replace(true) };
        self.options
            .launch
            .draft(self.client, job, previous)
            .await?
            .launch(self.client, &self.interrupts)
            .await
            .map(Some)
    }
}
