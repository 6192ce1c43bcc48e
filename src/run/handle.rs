//! One process's handle on a run: its record, its provider, and this machine.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

use crate::catalog::Catalog;
use crate::checks::Stage;
use crate::checks::StageName;
use crate::cuda::Binary;
use crate::ledger::{Attempt, Ledger, Run, budget};
use crate::protocol::bundle::Bundle;
use crate::protocol::log::{Log, Stream};
use crate::protocol::{Link, Secrets};
use crate::provider::{ApiError, Provider};
use crate::transfer::Folder;
use crate::transfer::store::Store;
use crate::util::time::secs;
use crate::util::{Result, Time, Usd, lock};

/// How often the ledger is read for what other processes did.
pub const TICK: Duration = secs(5);

pub enum Event<'a> {
    Note(&'a str),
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

/// What a run needs of the machine that supervises it.
pub trait Local: Send + Sync {
    fn token(&self) -> &str;
    fn secrets(&self) -> Result<Secrets>;
    fn agent(&self) -> Result<Bundle>;
    fn program(&self) -> Result<Vec<Binary>>;
    fn uploads(&self) -> Arc<dyn Folder>;
    fn outputs(&self) -> Arc<dyn Folder>;
    /// Holds the checkpoints of a run that has no store.
    fn checkpoints(&self) -> Arc<dyn Store>;
    /// The run's store as this machine reaches it; `None` if the run has none.
    fn store(&self) -> Result<Option<Arc<dyn Store>>>;
    fn log(&self, attempt: u32) -> Arc<Log>;
    fn start_guardian(&self) -> Result<()>;
    /// Where a pod on one of the user's own machines has its job's folder.
    fn folder_of(&self, pod: &str) -> std::path::PathBuf {
        pod.into()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Interrupts {
    /// The first asks to stop and save; a second to end the pod now.
    pub stops: u32,
    pub hung_up: bool,
}

impl Interrupts {
    pub fn any(&self) -> bool {
        self.stops > 0 || self.hung_up
    }
}

pub struct RunHandle {
    pub provider: Arc<dyn Provider>,
    pub ledger: Arc<Ledger>,
    pub catalog: Arc<Catalog>,
    pub local: Arc<dyn Local>,
    pub reporter: Arc<dyn Reporter>,
    pub interrupts: watch::Sender<Interrupts>,
    record: watch::Sender<Arc<Run>>,
    /// The ledger refused a write, so what is in memory is the newer.
    is_ahead: Mutex<bool>,
}

impl RunHandle {
    pub fn new(
        run: Run,
        provider: Arc<dyn Provider>,
        ledger: Arc<Ledger>,
        catalog: Arc<Catalog>,
        local: Arc<dyn Local>,
        reporter: Arc<dyn Reporter>,
    ) -> Self {
        let (interrupts, record) = (watch::Sender::default(), watch::Sender::new(Arc::new(run)));
        Self {
            provider,
            ledger,
            catalog,
            local,
            reporter,
            interrupts,
            record,
            is_ahead: Mutex::default(),
        }
    }

    pub fn now(&self) -> Time {
        self.provider.clock().now()
    }

    /// Sets the clock by the provider's, before time alone is taken as the reason to end a pod.
    /// False if this process has never heard from the provider, and so cannot know the time.
    pub async fn check_clock(&self) -> bool {
        let _ = tokio::time::timeout(secs(1), self.provider.pods()).await;
        if !self.provider.clock().is_checked() {
            let _ = self.provider.pods().await;
        }
        self.provider.clock().is_checked()
    }

    pub fn run(&self) -> Arc<Run> {
        self.record.borrow().clone()
    }

    pub fn attempt(&self, number: u32) -> Attempt {
        self.run().attempt(number).clone()
    }

    /// Takes in what other processes have written.
    pub fn refresh(&self) -> Arc<Run> {
        if self.is_recorded()
            && let Ok(run) = self.ledger.get(&self.run().id)
        {
            self.record.send_replace(Arc::new(run));
        }
        self.run()
    }

    /// For a change that must be on disk before its effect: on an error, nothing has changed.
    pub fn commit(&self, change: impl Fn(&mut Run)) -> Result<()> {
        let mut is_ahead = lock(&self.is_ahead);
        let mut run = Run::clone(&self.run());
        if *is_ahead {
            change(&mut run);
            self.ledger.put(&run)?;
        } else {
            run = self.ledger.update([&run.id], |runs| change(&mut runs[0]))?.remove(0);
        }
        *is_ahead = false;
        self.record.send_replace(Arc::new(run));
        Ok(())
    }

    /// For all other changes. A full disk must never keep a pod from being ended.
    pub fn update(&self, change: impl Fn(&mut Run)) {
        if let Err(failure) = self.commit(&change) {
            if !std::mem::replace(&mut *lock(&self.is_ahead), true) {
                self.warn(&failure.message);
            }
            self.record.send_modify(|run| change(Arc::make_mut(run)));
        }
    }

    /// False while the ledger refuses this process's changes.
    pub fn is_recorded(&self) -> bool {
        !*lock(&self.is_ahead)
    }

    pub fn update_attempt(&self, number: u32, change: impl Fn(&mut Attempt)) {
        self.update(|run| change(run.attempt_mut(number)));
    }

    /// Waits until `test` gives something, looking again at each change and at the moment that `next_look` names.
    pub async fn until<T>(
        &self,
        next_look: impl Fn(&Run) -> Time,
        test: impl Fn(&Run) -> Option<T>,
    ) -> T {
        let mut changes = self.record.subscribe();
        loop {
            let run = changes.borrow_and_update().clone();
            if let Some(found) = test(&run) {
                return found;
            }
            let _ = tokio::time::timeout(
                next_look(&run).since(self.now()).clamp(Duration::from_millis(1), TICK),
                changes.changed(),
            )
            .await;
        }
    }

    pub async fn interrupted(&self, test: impl FnMut(&Interrupts) -> bool) {
        let _ = self.interrupts.subscribe().wait_for(test).await;
    }

    pub fn link(&self, attempt: &Attempt) -> Arc<Link> {
        self.provider.link(
            attempt.pod.as_deref().unwrap_or_default(),
            attempt.port,
            self.local.token(),
        )
    }

    /// Brings a pod's limits in line with the budget. The agent hears of it from whoever talks to it.
    ///
    /// An earlier deadline holds at once. A later one holds only when the name shows it, or `gc` would end the pod too soon.
    pub async fn sync_deadline(&self, number: u32) -> Result<(), ApiError> {
        let run = self.run();
        let attempt = run.attempt(number);
        let limits = budget::limits(&run, attempt, self.now());
        let is_later = limits.deadline > attempt.limits.deadline;
        if !is_later && limits != attempt.limits {
            // Worked out again on the stored record, which an `extend` may just have changed.
            self.update(|run| {
                let fresh = budget::limits(run, run.attempt(number), self.now());
                let attempt = run.attempt_mut(number);
                if fresh.deadline <= attempt.limits.deadline {
                    attempt.limits = fresh;
                }
            });
        }
        let limits = if is_later { limits } else { self.attempt(number).limits };
        let name = run.pod_name(number, limits.deadline);
        if name.deadline != self.attempt(number).named_deadline {
            self.provider.rename(attempt.pod.as_deref().unwrap_or_default(), &name).await?;
        } else if !is_later {
            return Ok(());
        }
        self.update(|stored| {
            let is_current =
                stored.caps == run.caps && stored.attempt(number).kept_until == attempt.kept_until;
            let attempt = stored.attempt_mut(number);
            attempt.named_deadline = name.deadline;
            if is_later && is_current {
                attempt.limits = limits;
            }
        });
        Ok(())
    }

    pub fn note(&self, message: &str) {
        self.reporter.report(Event::Note(message));
    }

    pub fn warn(&self, message: &str) {
        self.reporter.report(Event::Warning(message));
    }

    pub fn begin(&self, step: StageName) -> Step<'_> {
        let run = self.run();
        self.reporter.report(Event::Begin {
            step: &step,
            spent: run.cost(self.now()),
            rate: run.usd_per_hour(),
        });
        Step { handle: self, name: step, started: tokio::time::Instant::now() }
    }
}

/// A step that the user is watching.
pub struct Step<'a> {
    handle: &'a RunHandle,
    pub name: StageName,
    started: tokio::time::Instant,
}

impl Step<'_> {
    pub fn seconds(&self) -> f64 {
        self.started.elapsed().as_millis() as f64 / 1000.0
    }

    pub fn show(&self, stage: &Stage) {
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
