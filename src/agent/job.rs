//! Runs the trial and the job within their limits.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::{sleep, timeout};

use super::activity::BUSY_CPU_SHARE;
use super::life::{Agent, Memory, Task};
use super::machine::{Process, Reach, Signal};
use super::nodes;
use crate::monitor::Watch;
use crate::protocol::notice::{Notice, NoticeFacts};
use crate::protocol::{End, Ending, Job, Progress};
use crate::transfer::checkpoint::{self, Wholeness};
use crate::transfer::files;
use crate::util::lock;
use crate::util::time::secs;

/// A GPU that merely holds a context reads 0 or 1.
const IDLE_PCT: f64 = 1.0;
/// The time between SIGTERM and SIGKILL for processes that a finished command left in the background.
const BACKGROUND_GRACE: Duration = Duration::from_secs(10);
const NOTIFY_LIMIT: Duration = Duration::from_secs(8);
const COULD_NOT_START: i32 = 126;

impl Agent {
    pub(super) async fn run_trial(&self) {
        let job = Job {
            idle_limit: None,
            health: None,
            outputs: Vec::new(),
            checkpoints: Vec::new(),
            ..self.state().spec
        };
        let end = self.run(job.trial.as_deref(), &job).await;
        let _ = self.change(|memory| memory.state.trial = Progress::Ended(end));
    }

    pub(super) async fn run_job(&self) {
        let job = self.state().spec;
        let _ = self.change(|memory| memory.state.job_started_ns = self.machine.file_time_ns());
        let end = self.run(job.command.as_deref(), &job).await;
        let end = End { notified: self.notify(&job, end).await, ..end };
        let outputs = if job.is_dev {
            self.machine.files(&job).list(&job.output_names()).await.ok()
        } else {
            None
        };
        let _ = self.change(|memory| {
            memory.state.has_nothing_to_save =
                outputs.is_some_and(|outputs| files(&outputs.entries).next().is_none());
            memory.state.job = Progress::Ended(end);
        });
        let _ = self.tasks.send(Task::Save);
    }

    /// Returns whether the notice was sent. The results wait meanwhile, so it gets little of the time that is left.
    async fn notify(&self, job: &Job, end: End) -> bool {
        let url = lock(&self.memory).secrets.as_ref().and_then(|secrets| secrets.notify.clone());
        let facts = job.notice.clone().map(|facts| NoticeFacts {
            simulated: facts.simulated || self.machine.is_simulated(),
            ..facts
        });
        let notice = facts.and_then(|facts| Notice::of_job(&job.run, &facts, end));
        let Some((notice, url)) = notice.zip(url) else { return false };
        let left = self.state().limits.unwrap_or_default().deadline.since(self.clock.now());
        let sent = notice.send(&url, NOTIFY_LIMIT.min(left / 4)).await;
        sent.inspect_err(|why| tracing::warn!("the notice was not sent: {why}")).is_ok()
    }

    async fn run(&self, command: Option<&str>, job: &Job) -> End {
        let (log, secrets) = {
            let memory = lock(&self.memory);
            (memory.log.clone(), memory.secrets.clone().unwrap_or_default())
        };
        let argv = nodes::argv(job, command.unwrap_or("true"));
        let start = |argv: Vec<String>| {
            self.machine.start(&argv, job, &secrets, log.clone(), Reach::Descendants)
        };
        let process = match argv.and_then(start) {
            Ok(process) => process,
            Err(error) => {
                log.note(&format!("the command could not be started: {error}"));
                return End::new(Ending::Exited, Some(COULD_NOT_START), self.clock.now());
            }
        };
        let started = tokio::time::Instant::now();
        let why = tokio::select! {
            biased;
            _ = process.exited() => Ending::Exited,
            () = self.until(|memory| memory.state.stop_requested.then_some(())) => Ending::Stopped,
            () = self.until(|memory| memory.is_shutting_down.then_some(())) => Ending::Restarted,
            () = self.until_time(Memory::stop_at) => Ending::Capped,
            () = self.idle_too_long(job) => Ending::Idle,
            never = self.keep_checkpoints(job) => match never {},
            never = self.plan_saving(job) => match never {},
            never = self.watch_gpus(job) => match never {},
        };
        let took = started.elapsed();
        let (exit_code, checkpoint) = self.stop(&*process, job, why).await;
        log.flush();
        End { why, exit_code, at: self.clock.now(), took, checkpoint, notified: false }
    }

    /// Ends all of the command's processes. Returns its exit code, and the state in which it left its checkpoint.
    async fn stop(
        &self,
        process: &dyn Process,
        job: &Job,
        why: Ending,
    ) -> (Option<i32>, Wholeness) {
        let limits = self.state().limits.unwrap_or_default();
        let kill_at = self.clock.now().min(limits.stop_at) + limits.grace;
        let grace = || kill_at.since(self.clock.now());
        let now_ns = || self.machine.file_time_ns();
        let folder = self.machine.files(job);
        let names = job.checkpoint_names();
        // The job may need the room for its last checkpoint.
        folder.snapshot(&[]).await;
        if why == Ending::Exited {
            let wholeness =
                checkpoint::judge_after_exit(&*folder, &names, now_ns(), process.exited().await)
                    .await;
            return (stop_process(process, grace().min(BACKGROUND_GRACE)).await.0, wholeness);
        }
        let before = checkpoint::look_before_stop(&*folder, &names, now_ns(), grace() / 3).await;
        let stop_programs = async {
            if job.is_dev {
                self.machine.stop_programs(job, grace()).await;
            }
        };
        let stopped = tokio::select! {
            biased;
            stopped = async { tokio::join!(stop_process(process, grace()), stop_programs).0 } => stopped,
            () = self.until_time(|memory| memory.meter.cuts.kill_at) => stop_process(process, Duration::ZERO).await,
        };
        (
            stopped.0,
            checkpoint::judge_after_stop(&*folder, &names, now_ns(), &before, stopped).await,
        )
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

    /// Returns once the job has been idle for its limit. A GPU that cannot be read never counts as idle, unless there
    /// are other signs of work: the traffic of the job's port, or the CPU and the streams of a dev pod.
    async fn idle_too_long(&self, job: &Job) {
        let Some(limit) = job.idle_limit else { return pending().await };
        self.mark_busy();
        let pause = (limit / 8).clamp(secs(1) / 4, secs(10));
        loop {
            sleep(pause).await;
            let is_computing =
                job.is_dev && self.machine.cpu_time(job) > pause.mul_f64(BUSY_CPU_SHARE);
            let mut memory = lock(&self.memory);
            let gpus = &memory.watch.latest;
            let is_unknown = job.port.is_none()
                && !job.is_dev
                && (gpus.is_empty() || gpus.iter().any(|gpu| gpu.utilization_pct.is_none()));
            if is_computing || is_unknown {
                memory.busy_at = self.clock.now();
            }
            // Samples come a second apart, so a shorter gap shows nothing.
            if self.clock.now().since(memory.busy_at) >= limit.max(secs(2)) {
                return;
            }
        }
    }
}

/// Stops a command. Returns its exit code, or `None` if it survived SIGKILL, and whether SIGKILL was needed.
pub(super) async fn stop_process(process: &dyn Process, grace: Duration) -> (Option<i32>, bool) {
    process.signal(Signal::Terminate);
    let terminate_rest = async {
        sleep(grace / 2).await;
        process.signal(Signal::TerminateRest);
        sleep(grace - grace / 2).await;
    };
    let needs_kill =
        tokio::select! { biased; () = process.emptied() => false, () = terminate_rest => true };
    if needs_kill {
        process.signal(Signal::Kill);
        // A process stuck in the driver cannot be killed, and must not hold up the results.
        let _ = timeout(secs(2), process.emptied()).await;
    }
    (timeout(Duration::from_millis(100), process.exited()).await.ok(), needs_kill)
}
