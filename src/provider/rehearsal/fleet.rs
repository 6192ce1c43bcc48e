//! The pods of a simulated account: their states, and what they are billed.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use serde::Serialize;
use serde_json::Value;
use tokio::time::sleep;

use super::HostPlan;
use crate::catalog::{Traffic, TrafficPrice};
use crate::cuda::Version;
use crate::util::http::{Request, Response};
use crate::util::{Clock, Time, Usd, lock};

/// What a host needs to start a pod's container.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    pub image: String,
    pub argv: Vec<String>,
    /// The variables of the create request.
    pub env: BTreeMap<String, String>,
    /// The variables that the cloud adds.
    pub injected: BTreeMap<String, String>,
    pub gpu: String,
    /// The volume's folder on this machine, and its path in the pod.
    pub volume: Option<(PathBuf, String)>,
}

/// What a market bills besides the time from create to delete. By default that is nothing.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Metering {
    pub price: TrafficPrice,
    /// What the container has sent and received.
    pub traffic: Traffic,
    pub pull_usd: Usd,
    /// The part of the hourly price that is billed only while the container runs.
    pub gpu_usd_per_hour: Usd,
    pub idle: Duration,
    pub idle_since: Option<Time>,
    pub billed_after_end: Duration,
}

/// One pod of the simulated account.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SimPod {
    pub id: String,
    pub name: String,
    /// The API key that the pod itself gets.
    #[serde(skip)]
    pub key: String,
    /// The create request.
    pub order: Arc<Value>,
    #[serde(skip)]
    pub launch: Arc<Launch>,
    #[serde(skip)]
    pub host: HostPlan,
    pub data_center: String,
    pub cuda: Version,
    pub usd_per_hour: Usd,
    pub created_at: Time,
    pub started_at: Option<Time>,
    /// When billing stopped, by a delete or by a stop that wipes the disk.
    pub ended_at: Option<Time>,
    /// Who stopped or deleted it: `account`, `pod`, `stop-time` or `elsewhere`.
    pub ended_by: Option<&'static str>,
    pub is_deleted: bool,
    /// It is stopped, and its disk is kept and billed.
    pub is_parked: bool,
    pub stop_at: Option<Time>,
    /// When its price last changed, and what it had cost by then.
    pub repriced: Option<(Time, Usd)>,
    pub metering: Metering,
}

impl SimPod {
    pub fn is_running(&self) -> bool {
        self.started_at.is_some() && self.ended_at.is_none() && !self.is_parked
    }

    fn rent(&self, now: Time) -> Usd {
        let (since, before) = self.repriced.unwrap_or((self.created_at, Usd::ZERO));
        before + self.usd_per_hour.over(self.ended_at.unwrap_or(now).since(since))
    }

    pub fn cost(&self, now: Time) -> Usd {
        let metering = &self.metering;
        let end = self.ended_at.unwrap_or(now);
        let idle = metering.idle + end.since(metering.idle_since.unwrap_or(end));
        let after_end = self.ended_at.map_or(Duration::ZERO, |_| metering.billed_after_end);
        self.rent(now) - metering.gpu_usd_per_hour.over(idle)
            + self.usd_per_hour.over(after_end)
            + metering.price.of(metering.traffic)
            + metering.pull_usd
    }
}

/// The simulated machines that run the pods' containers.
#[async_trait]
pub trait Hosts: Send + Sync {
    fn start(&self, pod: &SimPod);
    fn kill(&self, pod: &str, wipe_disk: bool);
    fn container_log(&self, pod: &str) -> Vec<String>;
    /// Runs a command. The request and the reply are those of Runpod's exec call.
    async fn exec(&self, pod: &SimPod, request: &Value) -> Value;
    /// Passes a request to the pod. `None` when nothing in the pod answers.
    async fn forward(&self, pod: &str, request: Request) -> Option<Response>;
}

/// Every pod that a simulated account has ever had, and the hosts that run them.
pub struct Fleet {
    pub clock: Clock,
    pub pods: Mutex<Vec<SimPod>>,
    /// Every API call and its reply, if the scenario asks for them.
    pub journal: Mutex<Vec<Value>>,
    pub hosts: Arc<dyn Hosts>,
}

impl Fleet {
    pub fn new(clock: Clock, hosts: Arc<dyn Hosts>) -> Arc<Self> {
        Arc::new(Self { clock, pods: Mutex::default(), journal: Mutex::default(), hosts })
    }

    pub fn find(&self, id: &str) -> Option<SimPod> {
        lock(&self.pods).iter().find(|pod| pod.id == id && !pod.is_deleted).cloned()
    }

    /// Changes a pod that is still billed.
    pub fn change<T>(&self, id: &str, change: impl FnOnce(&mut SimPod) -> T) -> Option<T> {
        lock(&self.pods).iter_mut().find(|pod| pod.id == id && pod.ended_at.is_none()).map(change)
    }

    /// Adds a pod, whose container starts once its image is pulled.
    pub fn add(self: &Arc<Self>, pod: SimPod) {
        let (fleet, id, pull) = (self.clone(), pod.id.clone(), pod.host.pull_ms);
        let is_stuck = pod.host.is_stuck;
        lock(&self.pods).push(pod);
        if !is_stuck {
            tokio::spawn(async move {
                sleep(Duration::from_millis(pull)).await;
                fleet.start_container(&id);
            });
        }
    }

    fn start_container(&self, id: &str) {
        let now = self.clock.now();
        let start = |pod: &mut SimPod| {
            (!pod.is_parked).then(|| {
                pod.started_at = Some(now);
                pod.metering.idle += now.since(pod.metering.idle_since.take().unwrap_or(now));
                pod.clone()
            })
        };
        if let Some(pod) = self.change(id, start).flatten() {
            self.hosts.start(&pod);
        }
    }

    /// Restarts the container. Runpod does not document whether that keeps the disk, so both cases are simulated.
    pub fn restart(&self, id: &str, wipe_disk: bool) {
        if self.find(id).is_some_and(|pod| pod.is_running()) {
            self.hosts.kill(id, wipe_disk);
            self.start_container(id);
        }
    }

    /// Kills the container with no notice, and keeps its disk.
    pub fn park(&self, id: &str) {
        let now = self.clock.now();
        self.change(id, |pod| {
            pod.is_parked = true;
            pod.metering.idle_since.get_or_insert(now);
        });
        self.hosts.kill(id, false);
    }

    /// Starts a parked pod's container again, if it ever had one.
    pub fn unpark(&self, id: &str) {
        let had_container =
            |pod: &mut SimPod| std::mem::take(&mut pod.is_parked) && pod.started_at.is_some();
        if self.change(id, had_container) == Some(true) {
            self.start_container(id);
        }
    }

    /// Returns all the pod's traffic so far.
    pub fn add_traffic(&self, id: &str, more: Traffic) -> Option<Traffic> {
        self.change(id, |pod| {
            pod.metering.traffic = pod.metering.traffic + more;
            pod.metering.traffic
        })
    }

    pub fn change_price(&self, id: &str, usd_per_hour: Usd) {
        let now = self.clock.now();
        self.change(id, |pod| {
            pod.repriced = Some((now, pod.rent(now)));
            pod.usd_per_hour = usd_per_hour;
        });
    }

    pub fn end(&self, id: &str, by: &'static str, deletes: bool) {
        if let Some(pod) = lock(&self.pods).iter_mut().find(|pod| pod.id == id) {
            pod.ended_at.get_or_insert(self.clock.now());
            pod.ended_by.get_or_insert(by);
            pod.is_deleted |= deletes;
        }
        self.hosts.kill(id, true);
    }
}
