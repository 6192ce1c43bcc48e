//! The user's machine in memory: a ledger, a disk, and the real guardian as a task that can be killed.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};

use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Layer;
use super::pods::job::{CHECKPOINT, LARGE_OUTPUT, SMALL_OUTPUT, UPLOAD, content};
use super::schedule::{KEY, Kind, Schedule, run_id};
use super::wire::{Cloud, Wire, clock};
use crate::catalog::{Catalog, Cloud as Tier};
use crate::cuda::Binary;
use crate::job::Job;
use crate::ledger::{Ledger, Run, State};
use crate::protocol::bundle::{Archive, Bundle};
use crate::protocol::log::Log;
use crate::protocol::{self, Secrets, StoreKind};
use crate::provider::{Account, Endpoint, Target};
use crate::resolve::PodRequirements;
use crate::run::collector::Manifest;
use crate::run::teardown::guardian;
use crate::run::{Event, Local, Reporter, Role, RunHandle, supervise};
use crate::transfer::memory::{Memory, Quirks};
use crate::transfer::store::Store;
use crate::transfer::{Folder, Tree};
use crate::util::redact::Redactor;
use crate::util::time::secs;
use crate::util::{Result, Time, lock};

/// The user's machine in the simulation.
pub struct Laptop {
    cloud: Arc<Cloud>,
    pub schedule: Arc<Schedule>,
    without: Option<Layer>,
    epoch: Instant,
    store: Memory,
    pub ledger: Arc<Ledger>,
    pub runs: Mutex<Vec<Arc<RunFolder>>>,
    pub down_until: Arc<Mutex<Time>>,
    line: Arc<Mutex<Instant>>,
    /// No guardian is started any more.
    pub is_off: AtomicBool,
    /// Logs are real files, since two processes may write to one.
    logs: tempfile::TempDir,
}

/// What one run has on that machine.
pub struct RunFolder {
    me: Weak<Self>,
    laptop: Arc<Laptop>,
    pub id: String,
    pub outputs: Memory,
    pub own_store: Memory,
    uploads: Memory,
    beats: AtomicU64,
    pub supervisor_lock: Arc<tokio::sync::Mutex<()>>,
    pub guardian: OnceLock<JoinHandle<()>>,
}

struct SilentReporter;

impl Reporter for SilentReporter {
    fn report(&self, _: Event) {}
}

impl Laptop {
    pub fn new(
        cloud: Arc<Cloud>,
        schedule: Arc<Schedule>,
        without: Option<Layer>,
        epoch: Instant,
        store: Memory,
    ) -> Arc<Self> {
        Arc::new(Self {
            cloud,
            schedule,
            without,
            epoch,
            store,
            ledger: Arc::new(Ledger::in_memory()),
            runs: Mutex::default(),
            down_until: Arc::default(),
            line: Arc::new(Mutex::new(epoch)),
            is_off: AtomicBool::new(false),
            logs: tempfile::tempdir().unwrap(),
        })
    }

    pub fn now(&self) -> Time {
        self.cloud.clock.now()
    }

    /// The next run of the schedule, with the schedule's caps. It is not recorded yet.
    pub fn draft(&self) -> Run {
        let schedule = &self.schedule;
        let on_pod = protocol::Job {
            command: Some("train".into()),
            outputs: vec![SMALL_OUTPUT.into(), LARGE_OUTPUT.into()],
            checkpoints: schedule.can_resume.then(|| CHECKPOINT.into()).into_iter().collect(),
            checkpoint_every: secs(11),
            store: schedule.has_store.then_some(StoreKind::Bucket),
            linger: secs(120),
            is_dev: schedule.dev_work.is_some(),
            idle_limit: schedule.dev_work.map(|_| super::schedule::IDLE_LIMIT),
            keep_on_failure: (schedule.kind == Kind::Reuse).then_some(secs(60)),
            ..protocol::Job::default()
        };
        let wanted = PodRequirements {
            gpus: vec!["L40S".into()],
            count: 1,
            clouds: vec![Tier::Secure],
            max_price: schedule.max_price,
            spot: schedule.market.as_ref().is_some_and(|market| market.bids),
            ..PodRequirements::default()
        };
        let uploads = vec![(UPLOAD.into(), UPLOAD.into())];
        Run {
            id: run_id(lock(&self.runs).len()),
            created_at: self.now(),
            key_fingerprint: Account { endpoint: Endpoint::default(), key: KEY.into() }
                .fingerprint(),
            job: Job {
                wanted,
                on_pod,
                uploads,
                boot_timeout: schedule.boot_timeout,
                attempts: 3,
                target: Target::new(schedule.site()),
                disk_gb: 1,
                // With a bucket, the pod ends before the download. With a volume, it does not.
                bucket: (schedule.has_store && !schedule.seed.is_multiple_of(3))
                    .then(|| "s3://store".into()),
                ..Job::default()
            },
            caps: schedule.caps,
            ..Run::default()
        }
    }

    pub fn record(self: &Arc<Self>, run: &Run) -> Arc<RunFolder> {
        self.ledger.put(run).unwrap();
        // Each run's upload has the same size and time, and other content.
        let uploads = Memory::default();
        uploads.set_at(UPLOAD, content(&run.id, self.schedule.sizes.upload), 1);
        let quirks = Quirks {
            is_full: self.schedule.has_full_disk && run.id == run_id(0),
            loses_a_piece: self.schedule.has_bad_disk,
            ..Layer::quirks(self.without)
        };
        let folder = Arc::new_cyclic(|me| RunFolder {
            me: me.clone(),
            laptop: self.clone(),
            id: run.id.clone(),
            outputs: Memory::with(quirks),
            own_store: Memory::default(),
            uploads,
            beats: AtomicU64::new(0),
            supervisor_lock: Arc::default(),
            guardian: OnceLock::new(),
        });
        lock(&self.runs).push(folder.clone());
        folder
    }

    pub fn folders(&self) -> Vec<Arc<RunFolder>> {
        lock(&self.runs).clone()
    }
}

impl RunFolder {
    pub fn run(&self) -> Run {
        self.laptop.ledger.get(&self.id).unwrap()
    }

    /// The handle that a new process would have.
    pub fn handle(&self, layer: Option<Layer>) -> RunHandle {
        static CATALOG: OnceLock<Arc<Catalog>> = OnceLock::new();
        let laptop = &self.laptop;
        let wire = Wire {
            cloud: laptop.cloud.clone(),
            schedule: laptop.schedule.clone(),
            random: Mutex::new(fastrand::Rng::new()),
            down_until: laptop.down_until.clone(),
            line: Some(laptop.line.clone()),
            drops_terminations: layer.is_some() && layer == laptop.without,
        };
        let providers = wire.providers(KEY, clock(laptop.epoch, laptop.schedule.client_skew_s));
        let catalog = CATALOG.get_or_init(|| Arc::new(Catalog::load(None).unwrap())).clone();
        RunHandle::new(
            self.run(),
            providers,
            laptop.ledger.clone(),
            catalog,
            self.me.upgrade().unwrap(),
            Arc::new(SilentReporter),
        )
    }

    /// The handle of another command. Each command begins by listing the pods, which also sets its clock.
    pub async fn connected(&self, layer: Option<Layer>) -> RunHandle {
        let handle = self.handle(layer);
        while handle.providers.first().list().await.is_err() {}
        handle.refresh();
        handle
    }

    /// Follows `Opened::wait_until_over`, which needs a real folder.
    pub async fn wait_until_over(&self, handle: &RunHandle, may_rent: bool) {
        let _held = tokio::select! {
            biased;
            () = handle.viewer().settled() => return,
            held = self.supervisor_lock.lock() => held,
        };
        if handle.refresh().state == State::Running {
            supervise(handle, Role::TakeOver { may_rent }).await;
        }
    }
}

impl Local for RunFolder {
    fn token(&self) -> &str {
        "token"
    }

    fn secrets(&self) -> Result<Secrets> {
        Ok(Secrets::default())
    }

    fn agent(&self) -> Result<Bundle> {
        Ok(Bundle { program: Archive::new("agent"), libraries: None })
    }

    fn program(&self) -> Result<Vec<Binary>> {
        Ok(Vec::new())
    }

    fn uploads(&self, _: &Job) -> Result<Arc<dyn Folder>> {
        Ok(Arc::new(self.uploads.clone()))
    }

    fn outputs(&self) -> Arc<dyn Folder> {
        Arc::new(self.outputs.for_new_writer())
    }

    fn downloaded(&self, _: &Manifest) -> Arc<dyn Tree> {
        Arc::new(self.outputs.clone())
    }

    fn own_store(&self) -> Arc<dyn Store> {
        Arc::new(self.own_store.clone())
    }

    fn beat(&self) {
        self.beats.fetch_add(1, Ordering::Relaxed);
    }

    fn last_beat(&self) -> Option<u64> {
        Some(self.beats.load(Ordering::Relaxed))
            .filter(|_| self.laptop.without != Some(Layer::Handover))
    }

    fn redactor(&self) -> &Redactor {
        static NO_SECRETS: LazyLock<Redactor> = LazyLock::new(|| Redactor::new([]));
        &NO_SECRETS
    }

    fn store(&self) -> Result<Option<Arc<dyn Store>>> {
        Ok(self
            .laptop
            .schedule
            .has_store
            .then(|| Arc::new(self.laptop.store.within(&self.id)) as _))
    }

    fn log(&self, attempt: u32) -> Arc<Log> {
        Arc::new(Log::open(&self.laptop.logs.path().join(format!("{}-{attempt}", self.id))))
    }

    fn start_guardian(&self) -> Result<()> {
        if !self.laptop.is_off.load(Ordering::Relaxed) {
            self.guardian.get_or_init(|| {
                let handle = self.handle(Some(Layer::Guardian));
                let supervisor_lock = self.supervisor_lock.clone();
                tokio::spawn(async move {
                    guardian::guard(&handle, supervisor_lock.lock_owned(), true, || {}).await
                })
            });
        }
        Ok(())
    }
}
