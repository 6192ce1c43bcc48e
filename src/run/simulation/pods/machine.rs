//! A simulated container as the agent inside it sees it.

use std::io;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;

use super::{CHECKPOINT, Container, Execution};
use crate::agent::{Machine, Process, Signal, State};
use crate::checks::observed::{Exercise, Probed, Smoke};
use crate::monitor::Reading;
use crate::protocol::log::Log;
use crate::protocol::{Check, Job, Secrets, Tuning};
use crate::run::simulation::schedule::GPU;
use crate::transfer::store::Store;
use crate::transfer::{Folder, TransferResult};
use crate::util::lock;
use crate::util::time::secs;

/// The agent's view of one simulated container.
pub struct SimulatedMachine(pub(super) Weak<Container>);

impl SimulatedMachine {
    fn container(&self) -> Arc<Container> {
        self.0.upgrade().unwrap()
    }
}

#[async_trait]
impl Machine for SimulatedMachine {
    fn is_simulated(&self) -> bool {
        true
    }

    fn recall(&self) -> Option<State> {
        lock(&self.container().disk.state).clone()
    }

    fn remember(&self, state: &State) -> io::Result<()> {
        *lock(&self.container().disk.state) = Some(state.clone());
        Ok(())
    }

    fn log(&self, _: &str) -> Arc<Log> {
        self.container().disk.log.clone()
    }

    fn files(&self, _: &Job) -> Arc<dyn Folder> {
        Arc::new(self.container().disk.files.clone())
    }

    fn prune(&self, _: &[String]) -> io::Result<()> {
        Err(io::Error::other("no series is simulated"))
    }

    fn store(&self, _: &Job, _: &Secrets) -> TransferResult<Arc<dyn Store>> {
        Ok(Arc::new(self.container().world.store.clone()))
    }

    async fn observe(&self, check: Check, job: &Job) -> Value {
        let container = self.container();
        sleep(secs(1)).await;
        if check == Check::Host {
            return json!(crate::device::observe_model(GPU, 1, None, &container.pod.id));
        }
        let wrong_answers = u64::from(job.attempt as usize <= container.world.schedule.bad_hosts);
        json!(Probed::Ok(Smoke {
            gpus: vec![Exercise { wrong_answers, ..Exercise::default() }],
            peers: Vec::new()
        }))
    }

    fn samples(&self, _: &Job) -> BoxStream<'static, Vec<Reading>> {
        Box::pin(futures_util::stream::empty())
    }

    fn tune(&self, _: &Job, _: Tuning) -> io::Result<()> {
        Ok(())
    }

    fn start(
        &self,
        _: &[String],
        _: &Job,
        _: &Secrets,
        _: Arc<Log>,
    ) -> io::Result<Box<dyn Process>> {
        let container = self.container();
        let mut executions = lock(&container.world.executions);
        let execution = Execution {
            pod: container.pod.id.clone(),
            first_step: container
                .disk
                .files
                .content(CHECKPOINT)
                .map_or(0, |step| str::from_utf8(&step).unwrap().parse().unwrap()),
            is_running: true,
            exited_at: None,
            followed_a_saved_end: container
                .world
                .store
                .content("outputs/model")
                .is_some_and(|model| model == "final"),
            overlapped: executions.iter().any(|other| other.is_running),
        };
        executions.push(execution);
        let (signals, heard) = watch::channel(None);
        let (exit, exited) = watch::channel(None);
        container.spawn(container.clone().job(executions.len() - 1, heard, exit));
        Ok(Box::new(SimulatedProcess { signals, exited }))
    }
}

struct SimulatedProcess {
    signals: watch::Sender<Option<Signal>>,
    exited: watch::Receiver<Option<i32>>,
}

#[async_trait]
impl Process for SimulatedProcess {
    async fn exited(&self) -> i32 {
        self.exited.clone().wait_for(Option::is_some).await.map_or(-1, |code| code.unwrap())
    }

    async fn emptied(&self) {
        self.exited().await;
    }

    fn signal(&self, signal: Signal) {
        self.signals.send_replace(Some(signal));
    }
}
