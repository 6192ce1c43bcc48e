//! A simulated container as the agent inside it sees it.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;

use super::job::{SMALL_OUTPUT, STEP, UPLOAD, WEIGHTS, content};
use super::{Container, Execution};
use crate::agent::{Machine, Process, Reach, Signal, State};
use crate::catalog::Traffic;
use crate::checks::gate::{Exercise, Smoke};
use crate::checks::observed::Probed;
use crate::monitor::Reading;
use crate::protocol::log::Log;
use crate::protocol::{Check, Job, Secrets, Tuning};
use crate::run::simulation::Layer;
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

    fn file_time_ns(&self) -> i64 {
        self.container().world.epoch.elapsed().as_nanos() as i64
    }

    fn log(&self, run: &str) -> Arc<Log> {
        lock(&self.container().disk.logs).entry(run.into()).or_default().clone()
    }

    fn files(&self, _: &Job) -> Arc<dyn Folder> {
        Arc::new(self.container().disk.files.clone())
    }

    fn prune(&self, kept: &[String]) -> io::Result<()> {
        self.container().disk.files.retain(|name| kept.iter().any(|kept| kept == name));
        Ok(())
    }

    fn store(&self, job: &Job, _: &Secrets) -> TransferResult<Arc<dyn Store>> {
        Ok(Arc::new(self.container().world.store.within(&job.run)))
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
            ..Smoke::default()
        }))
    }

    fn samples(&self, _: &Job) -> BoxStream<'static, Vec<Reading>> {
        Box::pin(futures_util::stream::empty())
    }

    fn traffic(&self) -> Option<Traffic> {
        let container = self.0.upgrade()?;
        container
            .world
            .schedule
            .market
            .as_ref()
            .filter(|_| container.world.without != Some(Layer::Meter))?;
        Some(
            container
                .world
                .cloud()
                .add_traffic(&container.pod.id, Traffic::default())
                .unwrap_or_default(),
        )
    }

    fn cpu_time(&self, job: &Job) -> Duration {
        let world = &self.container().world;
        let started_at = lock(&world.executions)
            .iter()
            .rfind(|execution| execution.run == job.run)
            .map(|execution| execution.started_at);
        let busy_until = started_at.zip(world.schedule.dev_work).map(|(start, work)| start + work);
        secs(if Some(world.cloud().clock.now()) < busy_until { 5 } else { 0 })
    }

    fn tune(&self, _: &Job, _: Tuning) -> io::Result<()> {
        Ok(())
    }

    fn start(
        &self,
        _: &[String],
        job: &Job,
        _: &Secrets,
        log: Arc<Log>,
        _: Reach,
    ) -> io::Result<Box<dyn Process>> {
        let container = self.container();
        let files = &container.disk.files;
        let sizes = container.world.schedule.sizes;
        let mut executions = lock(&container.world.executions);
        let step: Option<u32> =
            files.content(STEP).map(|step| str::from_utf8(&step).unwrap().parse().unwrap());
        let stored = container.world.store.within(&job.run).within("outputs").content(SMALL_OUTPUT);
        let execution = Execution {
            run: job.run.clone(),
            pod: container.pod.id.clone(),
            first_step: step.unwrap_or(0),
            has_right_upload: files.content(UPLOAD) == Some(content(&job.run, sizes.upload)),
            // A reused pod has whatever the run before it left.
            has_whole_checkpoint: job.attempt == 1
                || files.content(WEIGHTS) == step.map(|step| content(step, sizes.weights)),
            is_running: true,
            started_at: container.world.cloud().clock.now(),
            signalled_at: None,
            exited_at: None,
            followed_a_saved_end: stored.is_some_and(|model| model == format!("final {}", job.run)),
            overlapped: executions.iter().any(|other| other.is_running && other.run == job.run),
        };
        executions.push(execution);
        let (signals, heard) = watch::channel(None);
        let (exit, exited) = watch::channel(None);
        container.spawn(container.clone().job(executions.len() - 1, log, heard, exit));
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
