//! What a run tells the user: events, and the steps that they describe.

use super::RunHandle;
use crate::checks::{Judgement, Stage, StageName};
use crate::protocol::log::Stream;
use crate::transfer::Step as CopyStep;
use crate::util::Usd;
use std::sync::atomic::{AtomicU64, Ordering};

/// Something that a run tells the user.
pub enum Event<'a> {
    /// Always shown.
    Message(&'a str),
    /// Shown unless many runs share the terminal.
    Note(&'a str),
    /// No step is running any more.
    Idle,
    Warning(&'a str),
    /// A step starts, with what the run has cost so far and costs per hour.
    Begin {
        step: &'a StageName,
        spent: Usd,
        rate: Usd,
    },
    /// What the current step is doing now.
    Detail(&'a str),
    /// The progress of a transfer.
    Bytes {
        done: u64,
        total: u64,
    },
    /// A step has finished.
    Done {
        stage: &'a Stage,
        spent: Usd,
    },
    /// Output of a command on the pod.
    Output(Stream, &'a [u8]),
}

/// Receives a run's events. The command line implements it by printing them.
pub trait Reporter: Send + Sync {
    fn report(&self, event: Event);

    /// Writes a warning to the debug log, and shows it to the user.
    fn log_and_warn(&self, message: &str) {
        tracing::warn!("{message}");
        self.report(Event::Warning(message));
    }
}

/// A step that the user is watching.
pub struct Step<'a> {
    handle: &'a RunHandle,
    pub name: StageName,
    started: tokio::time::Instant,
}

impl<'a> Step<'a> {
    pub(super) fn start(handle: &'a RunHandle, name: StageName) -> Self {
        Self { handle, name, started: tokio::time::Instant::now() }
    }

    pub fn seconds(&self) -> f64 {
        self.started.elapsed().as_millis() as f64 / 1000.0
    }

    pub fn show(&self, stage: &Stage) {
        tracing::info!(
            seconds = stage.seconds,
            "stage {} {}: {}",
            stage.name,
            stage.status.word(),
            stage.detail
        );
        self.handle
            .reporter
            .report(Event::Done { stage, spent: self.handle.run().cost(self.handle.now()) });
    }

    pub fn done(self, summary: String) {
        self.show(&Judgement { summary, ..Default::default() }.stage(
            self.name.clone(),
            self.seconds(),
            false,
        ));
    }

    /// Returns a callback that reports the progress of a transfer of `total` bytes, and returns the bytes done so far.
    pub fn counting(&self, total: u64) -> impl Fn(CopyStep) -> u64 + Sync + use<> {
        let done = AtomicU64::new(0);
        let reporter = self.handle.reporter.clone();
        move |step| {
            let bytes = match step {
                CopyStep::Bytes(bytes) => bytes,
                CopyStep::Held(entry) => entry.size,
                CopyStep::Saved(_) | CopyStep::Retrying(_) => return done.load(Ordering::Relaxed),
            };
            let done = done.fetch_add(bytes, Ordering::Relaxed) + bytes;
            reporter.report(Event::Bytes { done, total });
            done
        }
    }
}
