//! The provider, the pods and the user's machine of one schedule, and what the incidents do to them.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::laptop::{Laptop, RunFolder};
use super::pods::Pods;
use super::schedule::{Incident, Schedule};
use super::wire::Cloud;
use super::{Layer, client, verdict, wire};
use crate::provider::rehearsal::{Fleet, SimPod};
use crate::provider::simulated::StopTime;
use crate::run::extend::{Raise, extend};
use crate::run::teardown::{gc, stop};
use crate::run::{Interrupts, Local};
use crate::util::time::secs;
use crate::util::{Time, lock};

/// Everything that exists during one schedule, and what has happened so far.
pub struct World {
    pub schedule: Arc<Schedule>,
    pub cloud: Arc<Cloud>,
    pub pods: Arc<Pods>,
    pub laptop: Arc<Laptop>,
    pub interrupts: watch::Sender<Interrupts>,
    client: JoinHandle<()>,
    client_stopped_until: Arc<Mutex<Instant>>,
    /// `pull` and `down`.
    commands: Vec<JoinHandle<()>>,
    /// When each was killed, if it was still running.
    pub client_killed: Option<Time>,
    pub guardian_killed: Option<Time>,
    pub outages: Vec<(Time, Time)>,
    pub client_stops: Vec<(Time, Time)>,
    pub was_pod_disturbed: bool,
    pub outbid: Vec<String>,
    pub faults: Vec<String>,
}

impl World {
    pub async fn start(schedule: Schedule, without: Option<Layer>) -> Self {
        fastrand::seed(schedule.seed);
        let schedule = Arc::new(schedule);
        let epoch = Instant::now();
        let pods = Pods::new(schedule.clone(), without, epoch);
        let mut scenario = schedule.scenario.clone();
        if without == Some(Layer::StopTime) {
            scenario.stop_time = StopTime::Ignored;
        }
        let cloud =
            Cloud::new(&schedule, scenario, Fleet::new(wire::clock(epoch, 0), pods.clone()));
        pods.cloud.set(Arc::downgrade(&cloud)).unwrap();
        let laptop =
            Laptop::new(cloud.clone(), schedule.clone(), without, epoch, pods.store.clone());
        let interrupts = watch::Sender::default();
        let client_stopped_until = Arc::new(Mutex::new(epoch));
        let command = client::run_all(laptop.clone(), interrupts.clone());
        let client = tokio::spawn(client::stoppable(command, client_stopped_until.clone()));
        // The first run is recorded before any incident.
        tokio::task::yield_now().await;
        Self {
            schedule,
            cloud,
            pods,
            laptop,
            interrupts,
            client,
            client_stopped_until,
            commands: Vec::new(),
            client_killed: None,
            guardian_killed: None,
            outages: Vec::new(),
            client_stops: Vec::new(),
            was_pod_disturbed: false,
            outbid: Vec::new(),
            faults: Vec::new(),
        }
    }

    pub fn all_pods(&self) -> Vec<SimPod> {
        lock(&self.cloud.pods).clone()
    }

    fn newest_run(&self) -> Arc<RunFolder> {
        self.laptop.folders().pop().unwrap()
    }

    pub fn describe(&self) {
        println!("{:?}\n{:?}", self.schedule, lock(&self.pods.executions));
        for pod in self.all_pods() {
            println!(
                "{} {} created {:?}, started {:?}, ended {:?} by {:?}, stop time {:?}, repriced {:?}",
                pod.id,
                pod.name,
                pod.created_at,
                pod.started_at,
                pod.ended_at,
                pod.ended_by,
                pod.stop_at,
                pod.repriced
            );
        }
        for run in self.laptop.folders().iter().map(|folder| folder.run()) {
            println!(
                "{} {:?} {:?} {:?} {:?}",
                run.id, run.caps, run.state, run.failure, run.unsaved
            );
            for mut attempt in run.attempts {
                attempt.stages.clear();
                println!("{attempt:?}");
            }
        }
    }

    pub fn is_billing(&self) -> bool {
        lock(&self.cloud.pods).iter().any(|pod| pod.ended_at.is_none())
    }

    /// Breaks the cycles, so that a long test does not keep every world.
    pub fn clear(&self) {
        self.pods.clear();
        lock(&self.laptop.runs).clear();
    }

    pub async fn apply(&mut self, incident: Incident) {
        let now = self.cloud.clock.now();
        let pod = self.all_pods().into_iter().rfind(|pod| pod.ended_at.is_none());
        let folder = self.newest_run();
        match (incident, pod) {
            (Incident::Restart { wipes }, Some(pod)) => self.cloud.restart(&pod.id, wipes),
            (Incident::DeletedElsewhere, Some(pod)) => self.cloud.end(&pod.id, "elsewhere", true),
            (Incident::PriceTriples, Some(pod)) if pod.repriced.is_none() => {
                self.cloud.change_price(&pod.id, pod.usd_per_hour * 3)
            }
            (Incident::CtrlC, _) => self.interrupts.send_modify(|seen| seen.stops += 1),
            (Incident::HangUp, _) => self.interrupts.send_modify(|seen| seen.hung_up = true),
            (Incident::NetworkDown(span), _) => {
                *lock(&self.laptop.down_until) = now + span;
                self.outages.push((now, now + span));
            }
            (Incident::ClientStopped(span), _) => {
                *lock(&self.client_stopped_until) = Instant::now() + span;
                self.client_stops.push((now, now + span));
            }
            (Incident::Extend, _) if !self.schedule.kind.is_series() => {
                let caps = folder.run().caps;
                let _ = extend(
                    &folder.connected(None).await,
                    caps.max_cost.map(Raise::By),
                    caps.max_time.map(Raise::By),
                )
                .await;
            }
            (Incident::Pull, _) => self.commands.push(tokio::spawn(async move {
                let _ = folder
                    .connected(None)
                    .await
                    .viewer()
                    .pull(&*folder.outputs(), Path::new(""))
                    .await;
            })),
            (Incident::Down, _) => self.commands.push(tokio::spawn(async move {
                let handle = folder.connected(None).await;
                let _ =
                    stop::stop_open_run(&handle, || folder.wait_until_over(&handle, true), false)
                        .await;
            })),
            (Incident::Gc, _) => self.gc().await,
            (_, pod) => self.apply_on_market(incident, pod),
        }
        self.was_pod_disturbed |=
            matches!(incident, Incident::Restart { .. } | Incident::DeletedElsewhere);
        if matches!(incident, Incident::ClientKilled | Incident::LaptopOff) {
            self.client.abort();
            self.client_killed.get_or_insert(now);
        }
        if incident == Incident::LaptopOff {
            self.commands.iter().for_each(JoinHandle::abort);
            self.laptop.is_off.store(true, Ordering::Relaxed);
        }
        if matches!(incident, Incident::GuardianKilled | Incident::LaptopOff) {
            for guardian in self.laptop.folders().iter().filter_map(|folder| folder.guardian.get())
            {
                guardian.abort();
                self.guardian_killed.get_or_insert(now);
            }
        }
    }

    fn apply_on_market(&mut self, incident: Incident, pod: Option<SimPod>) {
        let Some(vast) = self.cloud.vast.clone() else { return };
        let now = self.cloud.clock.now();
        match (incident, pod) {
            (Incident::Outbid(back_after), Some(pod)) => {
                vast.fleet.park(&pod.id);
                self.was_pod_disturbed = true;
                self.outbid.push(pod.id.clone());
                tokio::spawn(async move {
                    sleep(back_after?).await;
                    vast.fleet.unpark(&pod.id);
                    Some(())
                });
            }
            (Incident::AddressChanges, Some(pod)) => vast.change_address(&pod.id),
            (Incident::KeyRefused(span), _) => {
                lock(&vast.account).scenario.refuses_key = true;
                self.outages.push((now, now + span));
                tokio::spawn(async move {
                    sleep(span).await;
                    lock(&vast.account).scenario.refuses_key = false;
                });
            }
            (Incident::QuotaSpent, _) => lock(&vast.account).scenario.search_quota = 0,
            _ => {}
        }
    }

    pub async fn gc(&mut self) {
        let providers = self.newest_run().connected(None).await.providers;
        let provider = providers.first();
        for (overdue, _) in
            gc::overdue_pods(provider, &provider.list().await.unwrap_or_default()).await
        {
            let before = self.cloud.find(&overdue.id);
            if gc::terminate_if_overdue(provider, &overdue.id).await == Ok(true) {
                self.faults.extend(
                    before
                        .and_then(|pod| verdict::wrongly_terminated(&pod, self.cloud.clock.now())),
                );
            }
        }
    }

    /// Runs the schedule until nothing more will happen by itself, or well past every cap.
    pub async fn play(&mut self, horizon: Duration) {
        for (pause, incident) in self.schedule.incidents.clone() {
            sleep(pause).await;
            self.apply(incident).await;
        }
        let rest = async {
            let may_land_late = self.schedule.create_fault_rate + self.schedule.fault_rate > 0.0;
            let is_at_work = || {
                self.laptop
                    .folders()
                    .iter()
                    .any(|folder| folder.supervisor_lock.try_lock().is_err())
                    || !self.commands.iter().chain([&self.client]).all(JoinHandle::is_finished)
            };
            let mut quiet_for = Duration::ZERO;
            while quiet_for <= secs(if may_land_late { 160 } else { 0 }) {
                sleep(secs(5)).await;
                quiet_for = if self.is_billing() || is_at_work() {
                    Duration::ZERO
                } else {
                    quiet_for + secs(5)
                };
            }
        };
        let _ = timeout(horizon, rest).await;
    }
}
