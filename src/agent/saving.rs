//! The agent's part in saving results: checkpoints, the plan for the outputs, and the save to the store.

use std::collections::HashSet;
use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use indicatif::HumanBytes;
use tokio::time::{Instant, sleep};

use super::life::{Agent, Memory};
use super::save_plan::{self, Estimate};
use super::state::State;
use crate::protocol::outputs::JobOutputs;
use crate::protocol::results::Save;
use crate::protocol::{End, Ending, Job, Limits, Pace, Progress, Saving};
use crate::transfer::checkpoint::{Saver, Wholeness};
use crate::transfer::{TransferResult, files, rate, store, versions};
use crate::util::time::{secs, show_duration};
use crate::util::{Time, lock, text};

/// A file's time can lag the clock by one tick of the kernel.
const CLOCK_SLACK_NS: i64 = 10_000_000;
/// The save to the store gives up this long before the deadline, to write its index and free its unfinished uploads.
const LAST_MOMENT: Duration = secs(3);

/// What is known of the time that saving will take.
#[derive(Default)]
pub struct SavePlan {
    pub wants_pace: bool,
    pub pace: Pace,
    pub reserved: Duration,
    /// The size of the outputs that are not saved yet.
    pub bytes: u64,
}

impl Memory {
    pub(super) fn stop_at(&self) -> Time {
        let by_time = save_plan::stop_at(self.state.limits.unwrap_or_default(), self.plan.reserved);
        by_time.min(self.meter.cuts.stop_at)
    }
}

impl Agent {
    pub(super) async fn keep_checkpoints(&self, job: &Job) -> Infallible {
        if job.checkpoints.is_empty() {
            return pending().await;
        }
        let from = self.machine.files(job);
        let patterns = job.checkpoint_names();
        let save = async {
            let Some(store) = job.store.as_ref().and_then(|_| self.store().ok()) else {
                return pending().await;
            };
            let warn = |problem: String| self.note(&problem);
            Saver {
                from: &*from,
                patterns: &patterns,
                store: &*store,
                every: job.checkpoint_every,
                warn: &warn,
            }
            .keep_saving()
            .await
        };
        // Regular looks show which files the job keeps open all the time.
        let look = async {
            loop {
                sleep(secs(20)).await;
                from.being_written(&patterns).await;
            }
        };
        tokio::select! { biased; never = save => never, never = look => never }
    }

    /// Watches the outputs grow, moves the job's stop earlier when they need it, and says so.
    pub(super) async fn plan_saving(&self, job: &Job) -> Infallible {
        if job.output_names().is_empty() {
            return pending().await;
        }
        let started_at = self.clock.now();
        let mut measured_at: Option<Instant> = None;
        let mut warned: Option<(Limits, Duration)> = None;
        loop {
            let left = lock(&self.memory).stop_at().since(self.clock.now());
            sleep((left / 30).clamp(Duration::from_millis(500), secs(60))).await;
            let limits = self.state().limits.unwrap_or_default();
            let sizes = self.sizes_to_save(job).await;
            lock(&self.memory).plan.bytes = sizes.iter().sum();
            if !save_plan::needs_rate(&sizes, limits) {
                self.withdraw_warning(&mut warned);
                lock(&self.memory).plan.reserved = Duration::ZERO;
                continue;
            }
            if job.store.is_none() && !lock(&self.memory).plan.wants_pace {
                let _ = self.change(|memory| memory.plan.wants_pace = true);
            } else if job.store.is_some()
                && measured_at.is_none_or(|at| at.elapsed() > rate::REMEASURE_EVERY)
                && let Ok(store) = self.store()
            {
                measured_at = Some(Instant::now());
                let measured = store::measure_rate(&*store).await;
                let pace = &mut lock(&self.memory).plan.pace;
                pace.bytes_per_second = measured.or(pace.bytes_per_second);
            }
            let Some(rate) = lock(&self.memory).plan.pace.bytes_per_second else { continue };
            let longest = match job.has_fixed_save_time {
                true => save_plan::window(limits),
                false => save_plan::longest(
                    limits,
                    lock(&self.memory).plan.reserved,
                    started_at,
                    self.clock.now(),
                ),
            };
            let estimate = save_plan::estimate(&sizes, rate, longest);
            if lock(&self.memory).plan.reserved != estimate.reserved {
                let _ = self.change(|memory| memory.plan.reserved = estimate.reserved);
            }
            let is_news =
                warned.is_none_or(|(old, time)| old != limits || estimate.for_all > time * 2);
            if estimate.for_all <= save_plan::window(limits) {
                self.withdraw_warning(&mut warned);
            } else if is_news {
                warned = Some((limits, estimate.for_all));
                self.note(&describe(job, &sizes, &estimate, limits, self.clock.now()));
            }
        }
    }

    /// Only after the limits have changed, since the outputs' size goes up and down while a job rewrites them.
    fn withdraw_warning(&self, warned: &mut Option<(Limits, Duration)>) {
        if warned.take_if(|(limits, _)| Some(*limits) != self.state().limits).is_some() {
            self.note("the cap now leaves enough time to save the outputs");
        }
    }

    /// In rising order.
    async fn sizes_to_save(&self, job: &Job) -> Vec<u64> {
        let listing = self.machine.files(job).list(&job.output_names()).await.unwrap_or_default();
        let memory = lock(&self.memory);
        let downloaded: HashSet<_> = versions(&memory.plan.pace.downloaded);
        let to_save =
            files(&listing.entries).filter(|entry| !downloaded.contains(&entry.version()));
        let mut sizes: Vec<u64> = to_save.map(|entry| entry.size).collect();
        sizes.sort_unstable();
        sizes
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
                let saved = self.save_once(&state, end).await;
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

    async fn save_once(&self, state: &State, end: End) -> TransferResult<()> {
        let job = &state.spec;
        let from = self.machine.files(job);
        let store = self.store()?;
        // The next pod resumes from it.
        if end.why == Ending::Restarted && end.checkpoint == Wholeness::Whole {
            let patterns = job.checkpoint_names();
            let _ = Saver {
                from: &*from,
                patterns: &patterns,
                store: &*store,
                every: job.checkpoint_every,
                warn: &drop,
            }
            .save_final()
            .await;
        }
        let mut outputs = JobOutputs::list(&*from, &job.output_names()).await?;
        outputs
            .add_misplaced(&*from, |entry| {
                entry.modified_ns >= state.job_started_ns - CLOCK_SLACK_NS
            })
            .await;
        let time_is_up = self.until_time(|memory| {
            let limits = memory.state.limits.unwrap_or_default();
            limits.deadline.min(memory.meter.cuts.deadline) - LAST_MOMENT.min(limits.grace / 4)
        });
        let log = lock(&self.memory).log.clone();
        Save { attempt: job.attempt, end, outputs, from: &*from, log: &log, store: &*store }
            .run(time_is_up)
            .await
    }
}

/// The warning for outputs that take longer to save than the limits allow for.
fn describe(job: &Job, sizes: &[u64], estimate: &Estimate, limits: Limits, now: Time) -> String {
    let stop_at = save_plan::stop_at(limits, estimate.reserved);
    let mut message = format!(
        "saving the outputs ({}) will take about {}, and {} are reserved for it",
        HumanBytes(sizes.iter().sum()),
        show_duration(estimate.for_all),
        show_duration(save_plan::window(limits)),
    );
    if stop_at < limits.stop_at {
        message += &format!(
            ". The job is stopped {} earlier for that, in {}",
            show_duration(limits.stop_at.since(stop_at)),
            show_duration(stop_at.since(now))
        );
    }
    if estimate.left_out > 0 {
        message += &format!(
            ". If the job runs until its cap, the largest {} will not be saved",
            text::plural(estimate.left_out, "file")
        );
    }
    message + &format!(". `gpudeploy extend {}` raises the cap", job.run)
}
