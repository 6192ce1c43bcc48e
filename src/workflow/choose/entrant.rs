//! One GPU of a choice: its run, and the progress that is read from its output as that arrives.

use std::sync::{Arc, Mutex, OnceLock};

use tokio::time::Instant;

use super::race::{Progress, Stop};
use super::steps::Steps;
use crate::checks::StageName;
use crate::ledger::Run;
use crate::protocol::Ending;
use crate::protocol::log::Stream;
use crate::run::launch::Launched;
use crate::run::{Client, Event, Reporter};
use crate::util::lines::Lines;
use crate::util::lock;
use crate::workflow::migration::measure::last_error;

/// Reads a run's events, and passes them on.
pub struct Observer {
    gpu: String,
    next: Arc<dyn Reporter>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    job_started: Option<Instant>,
    /// Of stdout and of stderr.
    lines: [Lines; 2],
    steps: Steps,
}

impl Observer {
    pub fn new(gpu: &str, next: Arc<dyn Reporter>) -> Arc<Self> {
        Arc::new(Self { gpu: gpu.into(), next, seen: Mutex::default() })
    }
}

impl Reporter for Observer {
    fn report(&self, event: Event) {
        match event {
            Event::Begin { step: StageName::Job, .. } => {
                *lock(&self.seen) = Seen { job_started: Some(Instant::now()), ..Seen::default() };
                self.next.report(Event::Message(&format!("{}: the job has started", self.gpu)));
            }
            Event::Output(stream, data) => {
                let Seen { job_started: Some(started), lines, steps } = &mut *lock(&self.seen)
                else {
                    return;
                };
                let at = started.elapsed().as_secs_f64();
                let lines = &mut lines[usize::from(stream == Stream::Err)];
                lines.feed(data, |line| steps.read(line, at));
            }
            Event::Warning(text) => {
                self.next.report(Event::Warning(&format!("{}: {text}", self.gpu)))
            }
            other => self.next.report(other),
        }
    }
}

/// A GPU that is being measured.
pub struct Entrant {
    pub gpu: String,
    pub launched: Launched,
    pub observer: Arc<Observer>,
    /// Why it was told to stop.
    pub stop: Mutex<Option<Stop>>,
    client: Client,
    hidden_error: OnceLock<Option<String>>,
}

impl Entrant {
    pub fn new(gpu: String, launched: Launched, observer: Arc<Observer>, client: Client) -> Self {
        Self {
            gpu,
            launched,
            observer,
            client,
            stop: Mutex::default(),
            hidden_error: OnceLock::new(),
        }
    }

    /// The error that cut short a job which still exited with code 0, as through `| tee`.
    pub fn hidden_error(&self) -> Option<&String> {
        let run = self.run();
        let pod = run.last_pod().filter(|pod| pod.end.is_some_and(|end| end.has_succeeded()))?;
        let pace = lock(&self.observer.seen).steps.pace();
        let did_every_step =
            pace.is_some_and(|pace| pace.total.is_some_and(|total| pace.done + 1.0 >= total));
        let read = || last_error(&self.client, &run, pod).map(|found| found.line);
        self.hidden_error.get_or_init(read).as_ref().filter(|_| !did_every_step)
    }

    pub fn run(&self) -> Arc<Run> {
        self.launched.handle.run()
    }

    pub fn is_job_running(&self) -> bool {
        lock(&self.observer.seen).job_started.is_some()
            && self.run().last_pod().is_some_and(|pod| pod.end.is_none() && pod.is_live())
    }

    /// A job that failed has made no progress, so that no other is stopped for its sake.
    pub fn progress(&self) -> Progress {
        let run = self.run();
        let Some(pod) = run.last_pod() else { return Progress::default() };
        let usd_per_hour = run.gpu_rate(pod);
        if self.hidden_error().is_some() {
            return Progress { usd_per_hour, ..Progress::default() };
        }
        let seen = lock(&self.observer.seen);
        let seconds = match pod.end {
            Some(end)
                if end.has_succeeded() || matches!(end.why, Ending::Stopped | Ending::Capped) =>
            {
                end.took
            }
            None if pod.is_live()
                && let Some(started) = seen.job_started =>
            {
                started.elapsed()
            }
            _ => return Progress { usd_per_hour, ..Progress::default() },
        };
        Progress {
            usd_per_hour,
            seconds: seconds.as_secs_f64(),
            is_finished: pod.end.is_some_and(|end| end.has_succeeded()),
            pace: seen.steps.pace(),
        }
    }
}
