//! Runs the trial and the job within their limits, and saves their results.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::{sleep, timeout};

use super::life::{Agent, Task};
use super::machine::{Process, Signal};
use super::nodes;
use crate::monitor::Watch;
use crate::protocol::log::Stream;
use crate::protocol::{End, Ending, Job, Progress, Saving, results};
use crate::transfer::store;
use crate::util::lock;
use crate::util::time::secs;

/// A GPU that merely holds a context reads 0 or 1.
const IDLE_PCT: f64 = 1.0;
/// The time between SIGTERM and SIGKILL for processes that a finished command left in the background.
const BACKGROUND_GRACE: Duration = Duration::from_secs(10);
const COULD_NOT_START: i32 = 126;

impl Agent {
    pub(super) async fn run_trial(&self) {
        let job =
            Job { idle_limit: None, health: None, checkpoints: Vec::new(), ..self.state().spec };
        let end = self.run(job.trial.as_deref(), &job).await;
        let _ = self.change(|memory| memory.state.trial = Progress::Ended(end));
    }

    pub(super) async fn run_job(&self) {
        let job = self.state().spec;
        let end = self.run(job.command.as_deref(), &job).await;
        let _ = self.change(|memory| memory.state.job = Progress::Ended(end));
        let _ = self.tasks.send(Task::Save);
    }

    async fn run(&self, command: Option<&str>, job: &Job) -> End {
        let (log, secrets) = {
            let memory = lock(&self.memory);
            (memory.log.clone(), memory.secrets.clone().unwrap_or_default())
        };
        let argv = nodes::argv(job, command.unwrap_or("true"));
        let process = match argv
            .and_then(|argv| self.machine.start(&argv, job, &secrets, log.clone()))
        {
            Ok(process) => process,
            Err(error) => {
                log.write(
                    Stream::Err,
                    format!("gpudeploy: the command could not be started: {error}\n").as_bytes(),
                );
                return End {
                    why: Ending::Exited,
                    exit_code: Some(COULD_NOT_START),
                    at: self.clock.now(),
                    took: Duration::ZERO,
                };
            }
        };
        let started = tokio::time::Instant::now();
        let why = tokio::select! {
            biased;
            _ = process.exited() => Ending::Exited,
            () = self.until(|memory| memory.state.stop_requested.then_some(())) => Ending::Stopped,
            () = self.until_time(|memory| memory.state.limits.unwrap_or_default().stop_at) => Ending::Capped,
            () = self.idle_too_long(job) => Ending::Idle,
            never = self.keep_checkpoints(job) => match never {},
            never = self.watch_gpus(job) => match never {},
        };
        let took = started.elapsed();
        let limits = self.state().limits.unwrap_or_default();
        let grace = limits.grace.min((limits.stop_at + limits.grace).since(self.clock.now()));
        let exit_code = stop_process(
            &*process,
            if why == Ending::Exited { grace.min(BACKGROUND_GRACE) } else { grace },
        )
        .await;
        End { why, exit_code, at: self.clock.now(), took }
    }

    /// Samples the GPUs, to notice problems and to record when they were last busy.
    async fn watch_gpus(&self, job: &Job) -> Infallible {
        let Some(health) = job.health.clone() else { return pending().await };
        let started = tokio::time::Instant::now();
        let mut samples = self.machine.samples(job);
        lock(&self.memory).watch = Watch::new(health);
        while let Some(gpus) = samples.next().await {
            let mut memory = lock(&self.memory);
            if gpus.iter().any(|gpu| gpu.utilization_pct > Some(IDLE_PCT)) {
                memory.busy_at = self.clock.now();
            }
            if memory.watch.add(started.elapsed(), gpus) {
                self.revision.send_modify(|revision| *revision += 1);
            }
        }
        lock(&self.memory).watch.latest.clear();
        pending().await
    }

    /// Returns once the job has been idle for its limit. A GPU that cannot be read never counts as idle, unless the job
    /// has a port: then only its traffic counts.
    async fn idle_too_long(&self, job: &Job) {
        let Some(limit) = job.idle_limit else { return pending().await };
        lock(&self.memory).busy_at = self.clock.now();
        loop {
            sleep((limit / 8).min(secs(10))).await;
            let mut memory = lock(&self.memory);
            let gpus = &memory.watch.latest;
            if job.port.is_none()
                && (gpus.is_empty() || gpus.iter().any(|gpu| gpu.utilization_pct.is_none()))
            {
                memory.busy_at = self.clock.now();
            }
            // Samples come a second apart, so a shorter gap shows nothing.
            if self.clock.now().since(memory.busy_at) >= limit.max(secs(2)) {
                return;
            }
        }
    }

    async fn keep_checkpoints(&self, job: &Job) -> Infallible {
        let store = Some(job)
            .filter(|job| !job.checkpoints.is_empty() && job.store.is_some())
            .and_then(|_| self.store().ok());
        let Some(store) = store else { return pending().await };
        let warn = |problem| {
            lock(&self.memory).log.write(Stream::Err, format!("gpudeploy: {problem}\n").as_bytes())
        };
        store::keep_checkpoints(
            &*self.machine.files(job),
            &job.checkpoint_names(),
            &*store,
            job.checkpoint_every,
            warn,
        )
        .await
    }

    /// Saves the results to the store. It retries until that works, or until the pod is given to another run.
    pub(super) async fn save_results(&self) {
        let state = self.state();
        let (Progress::Ended(end), Saving::Pending | Saving::Failed(_)) =
            (state.job, &state.saving)
        else {
            return;
        };
        let save = async {
            loop {
                let files = self.machine.files(&state.spec);
                let log = lock(&self.memory).log.clone();
                let saved =
                    async { results::save(&state.spec, end, &*files, &log, &*self.store()?).await }
                        .await;
                let _ = self.change(|memory| {
                    memory.state.saving = saved
                        .clone()
                        .map_or_else(|error| Saving::Failed(error.to_string()), |()| Saving::Done);
                    memory.state.saved_at = self.clock.now();
                });
                if saved.is_ok() {
                    return;
                }
                sleep(secs(10)).await;
            }
        };
        tokio::select! {
            biased;
            () = self.until(|memory| (memory.state.spec.run != state.spec.run).then_some(())) => {}
            () = save => {}
        }
    }
}

/// Stops a command and returns its exit code, or `None` if it survived SIGKILL. The whole group is signalled, since a
/// shell does not pass SIGTERM on.
pub(super) async fn stop_process(process: &dyn Process, grace: Duration) -> Option<i32> {
    process.signal(Signal::Terminate);
    if timeout(grace, process.emptied()).await.is_err() {
        process.signal(Signal::Kill);
        // A process stuck in the driver cannot be killed, and must not hold up the results.
        let _ = timeout(secs(2), process.emptied()).await;
    }
    timeout(Duration::from_millis(100), process.exited()).await.ok()
}
