//! What a run tells the user: events, and the steps that they describe.

use super::RunHandle;
use crate::catalog::Catalog;
use crate::checks::Stage;
use crate::checks::StageName;
use crate::cuda::Binary;
use crate::diagnose::{Diagnosis, Reader};
use crate::ledger::PodEvent;
use crate::ledger::{Attempt, Ledger, Run, budget};
use crate::protocol::bundle::Bundle;
use crate::protocol::log::Decoder;
use crate::protocol::log::{Log, Stream};
use crate::protocol::{Link, Secrets};
use crate::provider::{Provider, ProviderError};
use crate::run::collector::Collector;
use crate::run::supervisor::Supervisor;
use crate::run::teardown::Teardown;
use crate::run::viewer::Viewer;
use crate::transfer::Folder;
use crate::transfer::store::Store;
use crate::util::time::secs;
use crate::util::{Result, Time, Usd, lock};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::watch;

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
    Detail(&'a str),
    Bytes {
        done: u64,
        total: u64,
    },
    Done {
        stage: &'a Stage,
        spent: Usd,
    },
    Output(Stream, &'a [u8]),
}

pub trait Reporter: Send + Sync {
    fn report(&self, event: Event);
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
        self.show(&crate::checks::Judgement { summary, ..Default::default() }.stage(
            self.name.clone(),
            self.seconds(),
            false,
        ));
    }

    /// A callback for a transfer of this many bytes.
    pub fn counting(&self, total: u64) -> impl Fn(u64) + Sync {
        let (done, reporter) = (std::sync::atomic::AtomicU64::new(0), self.handle.reporter.clone());
        move |bytes| {
            reporter.report(Event::Bytes {
                done: done.fetch_add(bytes, std::sync::atomic::Ordering::Relaxed) + bytes,
                total,
            })
        }
    }
}
