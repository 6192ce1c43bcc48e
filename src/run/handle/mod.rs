//! One process's handle on a run: its record, its provider, and this machine.

mod changes;
mod events;
mod limits;

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

use self::changes::log_changes;
pub use self::events::{Event, Reporter, Step};
use super::collector::{Collector, Manifest};
use super::storage::record;
use super::supervisor::Supervisor;
use super::teardown::Teardown;
use super::viewer::Viewer;
use crate::catalog::Catalog;
use crate::checks::StageName;
use crate::cuda::Binary;
use crate::diagnose::{Diagnosis, Reader};
use crate::job::Job;
use crate::ledger::{Attempt, Ledger, PodEvent, Run};
use crate::protocol::bundle::Bundle;
use crate::protocol::log::{Decoder, Log};
use crate::protocol::{Link, Secrets};
use crate::provider::{Pod, Provider, Providers};
use crate::transfer::packed::Unpacked;
use crate::transfer::store::Store;
use crate::transfer::{Folder, S3, Tree};
use crate::util::redact::Redactor;
use crate::util::time::secs;
use crate::util::{Cause, Exit, Failure, Result, Time, lock, process};

/// How often the ledger is read for what other processes did.
pub const TICK: Duration = secs(5);

/// The files and processes that a run needs on the machine that supervises it.
pub trait Local: Send + Sync {
    /// The secret that the run's agents require with each request.
    fn token(&self) -> &str;
    fn secrets(&self) -> Result<Secrets>;
    fn agent(&self) -> Result<Bundle>;
    fn program(&self) -> Result<Vec<Binary>>;
    /// The uploads as they were at launch, or at the last `sync`. Fails if they can no longer be had.
    fn uploads(&self, job: &Job) -> Result<Arc<dyn Folder>>;
    /// The files that the job's pod last got, with their digests. Empty if that was not recorded.
    fn sent_files(&self, _job: &Job) -> Vec<crate::transfer::Entry> {
        Vec::new()
    }
    /// For a run whose uploads wait in its store: those files, and the place for them.
    fn uploads_for_store(&self, _job: &Job) -> Result<Option<(Unpacked, S3)>> {
        Ok(None)
    }
    /// The address that `--notify` named, if this process knows it.
    fn notify_url(&self) -> Option<String> {
        None
    }
    fn outputs(&self) -> Arc<dyn Folder>;
    /// The files of a manifest, from wherever they now are on this machine.
    fn downloaded(&self, manifest: &Manifest) -> Arc<dyn Tree>;
    /// The run's own folder. It holds the manifest, and the checkpoints of a run that has no store.
    fn own_store(&self) -> Arc<dyn Store>;
    /// Shows other processes that the run's supervisor is at work.
    fn beat(&self);
    /// A value that changes with each beat. `None` if no supervisor has beaten.
    fn last_beat(&self) -> Option<u64>;
    /// Masks the account's key and the job's secrets.
    fn redactor(&self) -> &Redactor;
    /// The run's store as this machine reaches it; `None` if the run has none.
    fn store(&self) -> Result<Option<Arc<dyn Store>>>;
    fn log(&self, attempt: u32) -> Arc<Log>;
    fn start_guardian(&self) -> Result<()>;
    /// The path of the job's folder, for a pod on one of the user's own machines.
    fn folder_of(&self, pod: &str) -> std::path::PathBuf {
        pod.into()
    }
}

/// The signals that this process has received.
#[derive(Clone, Copy, Debug, Default)]
pub struct Interrupts {
    /// The number of Ctrl-Cs. The first stops the job and saves its outputs; the second terminates the pod at once.
    pub stops: u32,
    /// The terminal was closed.
    pub hung_up: bool,
}

impl Interrupts {
    pub fn any(&self) -> bool {
        self.stops > 0 || self.hung_up
    }
}

/// One process's access to a run. Every change to the run's record goes through it.
pub struct RunHandle {
    pub providers: Arc<Providers>,
    pub ledger: Arc<Ledger>,
    pub catalog: Arc<Catalog>,
    pub local: Arc<dyn Local>,
    pub reporter: Arc<dyn Reporter>,
    pub interrupts: watch::Sender<Interrupts>,
    record: watch::Sender<Arc<Run>>,
    /// A write to the ledger failed, so the record in memory is newer than the stored one.
    has_unsaved_changes: Mutex<bool>,
    /// The run's `supervisor_term` while this process supervises it, and zero otherwise.
    term: AtomicU32,
    /// How far this process has shown the log while it supervised: the attempt, and the offset.
    pub(super) shown: Mutex<(u32, u64)>,
}

/// A pod that exists, and the link to its agent.
#[derive(Clone)]
pub struct ConnectedPod {
    /// The number of its attempt.
    pub number: u32,
    pub id: String,
    pub link: Arc<Link>,
}

impl RunHandle {
    /// The part that takes the run to its end. Only the process that holds the run's lock may use it.
    pub fn supervisor(&self) -> Supervisor<'_> {
        Supervisor { handle: self }
    }

    pub fn teardown(&self) -> Teardown<'_> {
        Teardown { handle: self }
    }

    pub fn collector(&self) -> Collector<'_> {
        Collector { handle: self }
    }

    pub fn viewer(&self) -> Viewer<'_> {
        Viewer { handle: self }
    }

    pub fn new(
        run: Run,
        providers: Arc<Providers>,
        ledger: Arc<Ledger>,
        catalog: Arc<Catalog>,
        local: Arc<dyn Local>,
        reporter: Arc<dyn Reporter>,
    ) -> Self {
        Self {
            providers,
            ledger,
            catalog,
            local,
            reporter,
            interrupts: watch::Sender::default(),
            record: watch::Sender::new(Arc::new(run)),
            has_unsaved_changes: Mutex::default(),
            term: AtomicU32::new(0),
            shown: Mutex::new((1, 0)),
        }
    }

    /// The provider of an attempt's pod.
    pub fn provider(&self, number: u32) -> &dyn Provider {
        &*self.providers.of(&self.run().attempt(number).candidate).provider
    }

    pub fn now(&self) -> Time {
        self.providers.clock().now()
    }

    /// Corrects the clock from the provider's. Call it before terminating a pod only because of the time.
    /// False if this process has never heard from the provider, and so cannot know the time.
    pub async fn check_clock(&self) -> bool {
        let _ = tokio::time::timeout(secs(1), self.providers.ask_the_time()).await;
        if !self.providers.clock().is_checked() {
            self.providers.ask_the_time().await;
        }
        self.providers.clock().is_checked()
    }

    pub fn run(&self) -> Arc<Run> {
        self.record.borrow().clone()
    }

    pub fn uploads(&self) -> Result<Arc<dyn Folder>> {
        self.local.uploads(&self.run().job)
    }

    pub fn attempt(&self, number: u32) -> Attempt {
        self.run().attempt(number).clone()
    }

    /// Reloads the record, to see what other processes have written.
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
        let mut has_unsaved_changes = lock(&self.has_unsaved_changes);
        let mut run = Run::clone(&self.run());
        if !*has_unsaved_changes {
            let change_unless_replaced = |runs: &mut [Run]| {
                if !self.is_replaced_in(&runs[0]) {
                    change(&mut runs[0]);
                }
            };
            run = self.ledger.update([&run.id], change_unless_replaced)?.remove(0);
        } else if let Some(stored) =
            self.ledger.get(&run.id).ok().filter(|stored| self.is_replaced_in(stored))
        {
            run = stored;
        } else {
            change(&mut run);
            self.ledger.put(&run)?;
        }
        *has_unsaved_changes = false;
        log_changes(&self.run(), &run);
        self.record.send_replace(Arc::new(run));
        if self.is_replaced_in(&self.run()) {
            return Err(Failure::new(
                Exit::Interrupted,
                Cause::Interrupted,
                "another process now supervises the run",
                "`gpudeploy attach` follows it",
            ));
        }
        Ok(())
    }

    /// Makes this process the run's supervisor. From now on, the changes of the one before it are refused.
    pub(super) fn begin_term(&self) {
        self.update(|run| run.supervisor_term += 1);
        self.term.store(self.run().supervisor_term, Ordering::Relaxed);
    }

    pub(super) fn end_term(&self) {
        if self.ledger.get(&self.run().id).is_ok_and(|stored| self.is_replaced_in(&stored)) {
            *lock(&self.has_unsaved_changes) = false;
        }
        self.term.store(0, Ordering::Relaxed);
    }

    /// Whether this record shows that another process has taken the supervision over from this one.
    pub(super) fn is_replaced_in(&self, run: &Run) -> bool {
        (1..run.supervisor_term).contains(&self.term.load(Ordering::Relaxed))
    }

    /// For all other changes. A full disk must never keep a pod from being terminated.
    pub fn update(&self, change: impl Fn(&mut Run)) {
        if let Err(failure) = self.commit(&change)
            && !self.is_replaced_in(&self.run())
        {
            if !std::mem::replace(&mut *lock(&self.has_unsaved_changes), true) {
                self.warn(&failure.message);
            }
            let before = self.run();
            self.record.send_modify(|run| change(Arc::make_mut(run)));
            log_changes(&before, &self.run());
        }
    }

    /// False while the ledger refuses this process's changes.
    pub fn is_recorded(&self) -> bool {
        !*lock(&self.has_unsaved_changes)
    }

    /// Does nothing if another process has dropped the attempt.
    pub fn update_attempt(&self, number: u32, change: impl Fn(&mut Attempt)) {
        self.update(|run| run.attempts.get_mut(number as usize - 1).into_iter().for_each(&change));
    }

    /// False once the supervisor has dropped this attempt for a refused create. The next one then has its number.
    pub fn still_has(&self, attempt: &Attempt) -> bool {
        let identity = |attempt: &Attempt| (attempt.number, attempt.started_at, attempt.port);
        attempt.pod.is_some()
            || self.refresh().attempts.iter().any(|other| identity(other) == identity(attempt))
    }

    /// Waits until `test` returns a value. It tests again at each change, and at the time that `next_check` returns.
    pub async fn until<T>(
        &self,
        next_check: impl Fn(&Run) -> Time,
        test: impl Fn(&Run) -> Option<T>,
    ) -> T {
        let mut changes = self.record.subscribe();
        loop {
            let run = changes.borrow_and_update().clone();
            if let Some(found) = test(&run) {
                return found;
            }
            let _ = tokio::time::timeout(
                next_check(&run).since(self.now()).clamp(Duration::from_millis(1), TICK),
                changes.changed(),
            )
            .await;
        }
    }

    pub async fn interrupted(&self, test: impl FnMut(&Interrupts) -> bool) {
        let _ = self.interrupts.subscribe().wait_for(test).await;
    }

    /// `None` for an attempt that has no pod.
    pub fn connect(&self, attempt: &Attempt) -> Option<ConnectedPod> {
        let id = attempt.pod.clone()?;
        let provider = &self.providers.of(&attempt.candidate).provider;
        if let Some(at) = attempt.pod_known_at.filter(|_| !attempt.has_booted()) {
            provider.note_created(&id, at);
        }
        let link = provider.link(&id, attempt.port, self.local.token(), attempt.address.as_ref());
        Some(ConnectedPod { number: attempt.number, id, link })
    }

    /// Records what the provider reports of an attempt's pod.
    pub fn observe(&self, number: u32, pod: &Pod) {
        let run = self.run();
        let disk_rate = run.job.disk_rate(&run.attempt(number).candidate);
        let now = self.now();
        self.update_attempt(number, |attempt| attempt.observe(pod, disk_rate, now));
    }

    /// Looks for a known failure in this machine's copy of a pod's log.
    pub fn diagnose(&self, number: u32) -> Option<Diagnosis> {
        let mut reader = Reader::new(&self.catalog.failures).ok()?;
        Decoder::default().catch_up(&self.local.log(number), |_, data| reader.feed(data));
        let attempt = self.attempt(number);
        let has_succeeded = attempt.end.as_ref().is_some_and(|end| end.exit_code == Some(0));
        let found = if has_succeeded { reader.finish_after_success() } else { reader.finish() };
        Some(found?.with_specific_fix(Some(attempt.candidate.vram_gb), &self.catalog))
    }

    /// Records a step in the replacement of a pod, so that `attach`, `logs` and `ps` can show it.
    pub fn record_event(&self, before_attempt: u32, message: &str) {
        let event = PodEvent {
            at: self.now(),
            before_attempt,
            message: message.into(),
            recorded_by: process::unique_id().into(),
        };
        self.update(|run| run.events.push(event.clone()));
    }

    /// Lets another machine collect the run from its bucket. The run does not depend on it.
    pub async fn write_record_to_store(&self) {
        let run = self.run();
        let Some(Ok(Some(store))) = run.job.bucket.as_ref().map(|_| self.local.store()) else {
            return;
        };
        let written =
            tokio::time::timeout(secs(10), record::write(&*store, &run, self.now())).await;
        if !matches!(written, Ok(Ok(()))) {
            tracing::warn!("the run's record could not be written to the store: {written:?}");
        }
    }

    pub fn note(&self, message: &str) {
        tracing::info!("{message}");
        self.reporter.report(Event::Note(message));
    }

    pub fn warn(&self, message: &str) {
        self.reporter.log_and_warn(&self.local.redactor().mask_text(message));
    }

    pub fn begin(&self, step: StageName) -> Step<'_> {
        let run = self.run();
        self.reporter.report(Event::Begin {
            step: &step,
            spent: run.cost(self.now()),
            rate: run.usd_per_hour(),
        });
        Step::start(self, step)
    }
}
