//! The workers of a sweep. Each worker keeps one pod, and runs one combination after another on it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use super::grid::{Pace, share};
use super::{Sweep, control};
use crate::job::prepare::Prepared;
use crate::ledger::{Caps, Run, Series, State};
use crate::run::launch::{Launched, PreviousRun};
use crate::run::outputs::leave_report;
use crate::run::{Client, Interrupts, reuse};
use crate::util::text::simulated_mark;
use crate::util::time::show_duration;
use crate::util::{Cause, Clock, Exit, Failure, Result, Time, Usd, text};
use crate::workflow::migration::measure::report_with_metrics;

/// How often a combination is retried when its job never started.
const MAX_FAILED_STARTS: u32 = 2;

/// Hands the combinations of a sweep to its workers, and divides the sweep's cap among their pods.
pub struct SweepScheduler<'a> {
    client: &'a Client,
    sweep: &'a Sweep,
    pub interrupts: watch::Sender<Interrupts>,
    /// The total cost and the remaining time, as estimated after the first combination.
    pub forecast: Cell<Option<(Usd, Duration)>>,
    /// The index of each combination that is still to start, and how often it has failed to start.
    queue: RefCell<VecDeque<(usize, u32)>>,
    /// The runs that were running when the queue was made. Each must be recorded, even if it has ended since.
    resumed: RefCell<Vec<Run>>,
    pace: Cell<Pace>,
    /// The number of combinations that are over.
    finished: Cell<usize>,
    /// Why no more combinations are started.
    stop_reason: RefCell<Option<Failure>>,
    /// Held while a pod's share of the cap is calculated and recorded.
    renting: Mutex<()>,
    /// True once this process has drafted a run, and so has checked the account and shown the notes.
    has_drafted: Cell<bool>,
    started: Instant,
}

fn combination_of(run: &Run) -> usize {
    run.series.as_ref().map_or(0, |series| series.trial)
}

/// The provider's time, as this run knew it.
fn now_for(run: Option<&Run>) -> Time {
    Time(Clock::system().now().0 + run.and_then(|run| run.clock_offset_ms).unwrap_or_default())
}

impl<'a> SweepScheduler<'a> {
    /// Queues each combination that is neither finished nor running.
    pub fn new(client: &'a Client, sweep: &'a Sweep) -> Result<Self> {
        let scheduler = Self {
            client,
            sweep,
            interrupts: watch::Sender::default(),
            forecast: Cell::default(),
            queue: RefCell::default(),
            resumed: RefCell::default(),
            pace: Cell::default(),
            finished: Cell::default(),
            stop_reason: RefCell::default(),
            renting: Mutex::default(),
            has_drafted: Cell::default(),
            started: Instant::now(),
        };
        let runs = scheduler.runs()?;
        let total = sweep.options.combinations.len();
        let mut is_taken = vec![false; total];
        for run in runs.iter().filter(|run| run.state == State::Running || run.finished().is_some())
        {
            is_taken[combination_of(run)] = true;
            scheduler.finished.update(|count| count + usize::from(run.state != State::Running));
            scheduler.learn(run);
        }
        let waiting = (0..total).filter(|index| !is_taken[*index]);
        scheduler.queue.replace(waiting.map(|index| (index, 0)).collect());
        scheduler
            .resumed
            .replace(runs.iter().filter(|run| run.state == State::Running).cloned().collect());
        if !runs.is_empty() {
            client.say(&format!(
                "Resuming sweep {}: {} of {total} combinations have finished.",
                sweep.id,
                scheduler.finished.get(),
            ));
        }
        Ok(scheduler)
    }

    /// The sweep's runs, newest first.
    pub fn runs(&self) -> Result<Vec<Run>> {
        self.client.ledger()?.runs_where("$.series.id", &self.sweep.id)
    }

    fn worker_count(&self) -> usize {
        self.sweep.options.combinations.len().min(self.sweep.options.parallel)
    }

    fn learn(&self, run: &Run) {
        self.pace.update(|mut pace| {
            pace.learn(run);
            pace
        });
    }

    /// Tells the user what a new sweep will rent, and the most that it can cost.
    pub async fn announce(&self) -> Result<()> {
        // A resumed sweep must supervise its running pods, even if nothing is in stock.
        if !self.runs()?.is_empty() {
            return Ok(());
        }
        let (plan, _) = self
            .client
            .plan(&mut self.sweep.base.clone(), self.sweep.options.launch.rehearse)
            .await?;
        let will_wait = self.sweep.base.job.wait_for_stock.is_some() && plan.is_out_of_stock();
        let first = plan.candidates.first();
        if first.is_none() && !will_wait {
            return Err(plan.refusal());
        }
        let caps = self.sweep.base.caps;
        let max_cost = |price: Usd| {
            let rate = price + self.sweep.base.job.disk_usd_per_hour;
            let by_time = caps.max_time.map(|time| rate.over(time) * self.worker_count() as u32);
            by_time.into_iter().chain(caps.max_cost).min().unwrap_or_default()
        };
        let combinations = text::plural(self.sweep.options.combinations.len(), "combination");
        let pods = text::plural(self.worker_count(), "pod");
        let what = first.map_or(", as soon as there is stock".into(), |first| {
            format!(
                " of {} x {} at {}/h, for at most {}",
                first.count,
                first.gpu,
                first.usd_per_hour,
                max_cost(first.usd_per_hour)
            )
        });
        self.client.say(&format!("Sweep {}: {combinations} on {pods}{what}.", self.sweep.id));
        if let Some(highest) = plan
            .highest_price()
            .filter(|price| Some(*price) > first.map(|first| first.usd_per_hour))
        {
            self.client.say(&format!("A pod may cost up to {highest}/h ({} at most in all). --max-price limits the hourly price.", max_cost(highest)));
        }
        self.client.announce_transfer(&self.sweep.base.job, &caps, first).await
    }

    /// Runs the queued combinations. Returns why it stopped early, if it did.
    pub async fn work(&self) -> Option<Failure> {
        let runs = match self.runs() {
            Ok(runs) => runs,
            Err(failure) => return Some(failure),
        };
        let resumed = self.resumed.take();
        let with_spare_pods = runs
            .iter()
            .filter(|run| run.is_open() && resumed.iter().all(|other| other.id != run.id));
        let mut workers: Vec<Option<Run>> =
            with_spare_pods.chain(&resumed).cloned().map(Some).collect();
        // One combination, the canary, runs alone first. A broken job then costs only one pod.
        if !runs.iter().any(|run| run.state == State::Succeeded) {
            let mut canary = workers.pop().flatten();
            self.worker(&mut canary, true).await;
            workers.push(canary);
        }
        self.report_forecast();
        // A worker gives up when the others hold the whole cap. They may not spend it all, so try again.
        loop {
            let waiting = self.queue.borrow().len();
            workers.resize(workers.len().max(self.worker_count()), None);
            join_all(workers.drain(..).map(async |mut last| {
                self.worker(&mut last, false).await;
                self.terminate_spare_pod(&mut last).await;
            }))
            .await;
            if self.is_stopped() || [0, waiting].contains(&self.queue.borrow().len()) {
                break;
            }
        }
        let left = self.queue.borrow().len();
        let next = "run the same command with a higher cap to resume the sweep";
        let out_of_money = || {
            Failure::new(
                Exit::Capped,
                Cause::MaxCost,
                format!(
                    "the sweep's cap leaves no room for {} more",
                    text::plural(left, "combination")
                ),
                next,
            )
        };
        self.stop_reason.take().or_else(|| (left > 0).then(out_of_money))
    }

    fn is_stopped(&self) -> bool {
        if self.interrupts.borrow().any()
            || control::is_stop_requested(&self.client.home, &self.sweep.id)
        {
            self.stop(Failure::new(
                Exit::Interrupted,
                Cause::Interrupted,
                "the sweep was stopped",
                "the same command resumes it",
            ));
        }
        self.stop_reason.borrow().is_some()
    }

    fn stop(&self, failure: Failure) {
        self.stop_reason.borrow_mut().get_or_insert(failure);
    }

    fn report_forecast(&self) {
        let left = self.queue.borrow().len();
        if left == 0 || self.is_stopped() {
            return;
        }
        let spent: Usd =
            self.runs().unwrap_or_default().iter().map(|run| run.cost(now_for(Some(run)))).sum();
        let (more, time) = self.pace.get().forecast(left, self.worker_count().min(left));
        self.forecast.set(Some((spent + more, time)));
        self.client.say(&format!(
            "Forecast: {} in all, and {} more, for the other {}.",
            spent + more,
            show_duration(time),
            text::plural(left, "combination")
        ));
        if let Some(cap) = self.sweep.base.caps.max_cost.filter(|cap| spent + more > *cap) {
            self.client.warn(&format!("that is over the cap of {cap}, so the sweep will stop early; to resume it, run it again with a higher cap"));
        }
    }

    /// Runs combinations until none is left. `last` is the worker's newest run, whose pod the next run takes over.
    ///
    /// The canary's worker returns as soon as one combination is over.
    async fn worker(&self, last: &mut Option<Run>, is_canary: bool) {
        if let Some(run) = last.as_mut().filter(|run| run.state == State::Running) {
            let Ok(opened) =
                self.client.find(&run.id).inspect_err(|failure| self.stop(failure.clone()))
            else {
                return;
            };
            tokio::select! {
                () = opened.wait_until_over() => *run = Run::clone(&opened.handle.refresh()),
                () = self.interrupted() => return,
            }
            if self.record(run, 0, is_canary) && is_canary {
                return;
            }
        }
        while !self.is_stopped() {
            let Some((index, failed_starts)) = self.queue.borrow_mut().pop_front() else { return };
            let launched = match self.launch(index, last).await {
                Ok(Some(launched)) => launched,
                other => {
                    self.queue.borrow_mut().push_front((index, failed_starts));
                    // While other workers have pods, finding no stock only means one worker less.
                    if let Err(failure) = other
                        && (failure.exit != Exit::NothingToRent || self.has_no_open_run())
                    {
                        self.stop(failure);
                    }
                    return;
                }
            };
            launched.supervise(false).await;
            let run = last.insert(Run::clone(&launched.handle.refresh()));
            if let Some(failure) = &run.failure
                && failure.cause == Cause::OutOfStock
                && !is_canary
            {
                self.queue.borrow_mut().push_front((index, failed_starts));
                if self.has_no_open_run() {
                    self.stop(failure.clone());
                }
                return;
            } else if self.record(run, failed_starts, is_canary) && is_canary {
                return;
            }
        }
    }

    /// Records the end of a run, and returns whether its combination is over.
    ///
    /// A combination is queued again only if its job never started.
    fn record(&self, run: &Run, failed_starts: u32, is_canary: bool) -> bool {
        let index = combination_of(run);
        let now = now_for(Some(run));
        let has_started = run.has_started_job();
        leave_report(run, &report_with_metrics(self.client, run, now));
        self.learn(run);
        match run.outcome() {
            Some(failure) if !has_started && failure.exit != Exit::Failed => {
                self.queue.borrow_mut().push_front((index, failed_starts + 1));
                if failed_starts >= MAX_FAILED_STARTS && !self.is_stopped() {
                    self.stop(failure);
                }
                return false;
            }
            // The outputs of the next combinations could not be downloaded either, and each would keep a pod.
            Some(failure) if run.kept_for_outputs().is_some() => self.stop(failure),
            Some(failure) if is_canary && !self.is_stopped() => self.stop(Failure {
                message: format!(
                    "the first combination failed, so no other was started: {}",
                    failure.message
                ),
                ..failure
            }),
            _ => {}
        }
        self.finished.update(|count| count + 1);
        let values = text::excerpt(&text::join(
            self.sweep.options.combinations[index]
                .iter()
                .map(|(name, value)| format!("{name}={value}")),
            " ",
        ));
        let state = format!("{}{}", run.state.word(), simulated_mark(run.simulated));
        self.client.say(&format!(
            "[{}/{}] run {} {state}: {values}",
            self.finished.get(),
            self.sweep.options.combinations.len(),
            run.id
        ));
        true
    }

    async fn terminate_spare_pod(&self, last: &mut Option<Run>) {
        if let Some(run) = last.take() {
            self.client.terminate_spare_pod(&run.id).await;
        }
    }

    /// Launches a combination on the worker's pod if that has enough time left, and otherwise on a new pod.
    ///
    /// Returns `None` if too little of the cap is left, or the user interrupted.
    async fn launch(&self, index: usize, last: &mut Option<Run>) -> Result<Option<Launched>> {
        let mut job = self.job_for(index)?;
        let mut series = Series {
            id: self.sweep.id.clone(),
            sweep: Some(self.sweep.key.clone()),
            hands_over: !self.queue.borrow().is_empty(),
            trial: index,
            params: self.sweep.options.combinations[index].clone(),
            ..Series::default()
        };
        let pace = self.pace.get();
        let now = now_for(last.as_ref());
        let spare =
            last.as_ref().and_then(|run| Some((run.clone(), reuse::kept_pod(run, now)?.clone())));
        let kept = spare.filter(|(old, pod)| {
            pace.fits_before(pod.limits.stop_at, now)
                && reuse::check_fit(old, pod, &job.job).is_ok()
        });
        // Held until the run is in the ledger, where the other workers can see its share.
        let mut _renting = None;
        if let Some((old, pod)) = &kept {
            // The pod keeps its share of the cap, minus what it has cost.
            job.caps.max_cost = old.caps.max_cost.map(|share| share - old.cost(now));
            job.job.attempts = 1;
            // The trial command has already passed on this pod.
            job.job.on_pod.trial = None;
            series.inherited = Some(pod.limits);
        } else {
            self.terminate_spare_pod(last).await;
            _renting = Some(self.renting.lock().await);
            if let Some(file) = &self.client.shared_rate_limit {
                tokio::select! {
                    () = job.job.target.site.backend.wait_for_rate_limit(file) => {}
                    () = self.interrupted() => return Ok(None),
                }
            }
            if !self.allot_caps(&mut job.caps, &pace)? {
                return Ok(None);
            }
            series.caps_left = Some(self.caps_left()?);
            let earlier = self.runs()?.into_iter().find(|run| !run.attempts.is_empty());
            series.ends_at =
                earlier.zip(job.caps.max_time).map(|(run, left)| now_for(Some(&run)) + left);
        }
        let previous =
            PreviousRun { kept, series: Some(series), is_later: self.has_drafted.replace(true) };
        let draft = self.sweep.options.launch.draft(self.client, job, previous).await?;
        let launched = draft.launch(self.client, &self.interrupts).await?;
        // `down` may have looked for the sweep's runs just before this one was recorded.
        if control::is_stop_requested(&self.client.home, &self.sweep.id) {
            launched.handle.viewer().request_stop(true).await;
        }
        Ok(Some(launched))
    }

    fn job_for(&self, index: usize) -> Result<Prepared> {
        let Sweep { options, base, jobs, folder, metrics, .. } = self.sweep;
        let mut job = jobs.job_for(self.client, base, &options.combinations[index])?;
        job.name = Some(format!("{}-{}", job.name.as_deref().unwrap_or("trial"), index + 1));
        job.into = Some(folder.join((index + 1).to_string()));
        job.job.wanted.measured = base.job.wanted.measured.clone();
        job.job.on_pod.outputs.extend(metrics.iter().filter_map(|metric| metric.file.clone()));
        job.job.on_pod.keep_on_failure = None;
        Ok(job)
    }

    fn caps_left(&self) -> Result<Caps> {
        let total = self.sweep.base.caps;
        let spent: Usd = self.runs()?.iter().map(|run| run.cost(now_for(Some(run)))).sum();
        Ok(Caps {
            max_cost: total.max_cost.map(|cap| cap - spent),
            max_time: total.max_time.map(|cap| cap.saturating_sub(self.started.elapsed())),
            ..total
        })
    }

    /// Sets the caps of a new pod from what is left of the sweep's. Returns false if that is too little for one combination.
    fn allot_caps(&self, caps: &mut Caps, pace: &Pace) -> Result<bool> {
        let total = &self.sweep.base.caps;
        let runs = self.runs()?;
        let pods_to_rent = self
            .worker_count()
            .saturating_sub(runs.iter().filter(|run| run.is_open()).count())
            .min(1 + self.queue.borrow().len());
        caps.max_cost = total
            .max_cost
            .and_then(|cap| share(cap, &runs, pods_to_rent, pace, now_for(runs.first())));
        caps.max_time = total.max_time.map(|cap| cap.saturating_sub(self.started.elapsed()));
        let is_out_of_money = total.max_cost.is_some() && caps.max_cost.is_none();
        let is_out_of_time = caps.max_time.is_some_and(|left| left <= pace.min_pod_time());
        Ok(!is_out_of_money && !is_out_of_time)
    }

    async fn interrupted(&self) {
        let _ = self.interrupts.subscribe().wait_for(Interrupts::any).await;
    }

    /// Whether the ledger shows that no run of this sweep is open.
    fn has_no_open_run(&self) -> bool {
        self.runs().is_ok_and(|runs| !runs.iter().any(Run::is_open))
    }
}
