//! The user's machine in memory: a ledger, a disk, and the real client and guardian as tasks that can be killed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Layer;
use super::pods::{CHECKPOINT, OUTPUT};
use super::schedule::{KEY, Schedule};
use super::wire::{Wire, clock};
use crate::catalog::{Catalog, Cloud as Tier};
use crate::cuda::Binary;
use crate::job::Job;
use crate::ledger::{Ledger, Run};
use crate::protocol::bundle::Bundle;
use crate::protocol::log::Log;
use crate::protocol::{self, Secrets, StoreKind};
use crate::provider::simulated::Cloud;
use crate::provider::{Account, Endpoint};
use crate::resolve::PodRequirements;
use crate::run::teardown::guardian;
use crate::run::{Event, Local, Reporter, RunHandle};
use crate::transfer::Folder;
use crate::transfer::memory::Memory;
use crate::transfer::store::Store;
use crate::util::time::secs;
use crate::util::{Result, Time, lock};

pub const RUN: &str = "00ff00ff00";

/// The user's machine in the simulation.
pub struct Laptop {
    me: Weak<Self>,
    cloud: Arc<Cloud>,
    schedule: Arc<Schedule>,
    without: Option<Layer>,
    epoch: Instant,
    store: Memory,
    pub ledger: Arc<Ledger>,
    pub outputs: Memory,
    checkpoints: Memory,
    logs: Mutex<HashMap<u32, Arc<Log>>>,
    pub supervisor_lock: Arc<tokio::sync::Mutex<()>>,
    pub guardian: OnceLock<JoinHandle<()>>,
    pub down_until: Arc<Mutex<Time>>,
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
        let ledger = Arc::new(Ledger::in_memory());
        let on_pod = protocol::Job {
            command: Some("train".into()),
            outputs: vec![OUTPUT.into()],
            checkpoints: schedule.can_resume.then(|| CHECKPOINT.into()).into_iter().collect(),
            checkpoint_every: secs(11),
            store: schedule.has_store.then_some(StoreKind::Bucket),
            linger: secs(120),
            ..protocol::Job::default()
        };
        let wanted = PodRequirements {
            gpus: vec!["L40S".into()],
            count: 1,
            clouds: vec![Tier::Secure],
            ..PodRequirements::default()
        };
        let job = Job {
            wanted,
            on_pod,
            boot_timeout: schedule.boot_timeout,
            attempts: 3,
            disk_gb: 1,
            ..Job::default()
        };
        ledger
            .put(&Run {
                id: RUN.into(),
                key_fingerprint: Account { endpoint: Endpoint::default(), key: KEY.into() }
                    .fingerprint(),
                job,
                caps: schedule.caps,
                ..Run::default()
            })
            .unwrap();

        Arc::new_cyclic(|me| Self {
            me: me.clone(),
            cloud,
            schedule,
            without,
            epoch,
            store,
            ledger,
            outputs: Memory::default(),
            checkpoints: Memory::default(),
            logs: Mutex::default(),
            supervisor_lock: Arc::default(),
            guardian: OnceLock::new(),
            down_until: Arc::default(),
        })
    }

    /// The handle that a new process would have.
    pub fn handle(&self, layer: Option<Layer>) -> Arc<RunHandle> {
        static CATALOG: OnceLock<Arc<Catalog>> = OnceLock::new();
        let wire = Wire {
            cloud: self.cloud.clone(),
            schedule: self.schedule.clone(),
            random: Mutex::new(fastrand::Rng::new()),
            down_until: self.down_until.clone(),
            drops_terminations: layer.is_some() && layer == self.without,
        };
        let provider = Arc::new(wire.runpod(KEY, clock(self.epoch, self.schedule.client_skew_s)));
        let catalog = CATALOG.get_or_init(|| Arc::new(Catalog::load(None).unwrap())).clone();
        Arc::new(RunHandle::new(
            self.ledger.get(RUN).unwrap(),
            provider,
            self.ledger.clone(),
            catalog,
            self.me.upgrade().unwrap(),
            Arc::new(SilentReporter),
        ))
    }
}

impl Local for Laptop {
    fn token(&self) -> &str {
        "token"
    }

    fn secrets(&self) -> Result<Secrets> {
        Ok(Secrets::default())
    }

    fn agent(&self) -> Result<Bundle> {
        Ok(Bundle::new("agent"))
    }

    fn program(&self) -> Result<Vec<Binary>> {
        Ok(Vec::new())
    }

    fn uploads(&self) -> Arc<dyn Folder> {
        Arc::new(Memory::default())
    }

    fn outputs(&self) -> Arc<dyn Folder> {
        Arc::new(self.outputs.clone())
    }

    fn checkpoints(&self) -> Arc<dyn Store> {
        Arc::new(self.checkpoints.clone())
    }

    fn store(&self) -> Result<Option<Arc<dyn Store>>> {
        Ok(self.schedule.has_store.then(|| Arc::new(self.store.clone()) as _))
    }

    fn log(&self, attempt: u32) -> Arc<Log> {
        lock(&self.logs).entry(attempt).or_default().clone()
    }

    fn start_guardian(&self) -> Result<()> {
        self.guardian.get_or_init(|| {
            let handle = self.handle(Some(Layer::Guardian));
            let supervisor_lock = self.supervisor_lock.clone();
            tokio::spawn(async move {
                guardian::guard(&handle, supervisor_lock.lock_owned(), true, || {}).await
            })
        });
        Ok(())
    }
}
