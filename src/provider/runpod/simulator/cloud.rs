//! The simulated account: its pods, their states, and the faults that are injected into calls.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::documents::{NO_STOCK, html_page, problem};
use super::scenario::{Effect, Scenario};
use crate::cuda::Version;
use crate::provider::rehearsal::HostPlan;
use crate::util::http::{Request, Response, header};
use crate::util::{Clock, Time, Usd, lock};

/// One pod of the simulated account.
#[derive(Clone, Debug, Serialize)]
pub struct SimPod {
    pub id: String,
    pub name: String,
    /// The API key that the pod itself gets.
    #[serde(skip)]
    pub key: String,
    /// The create request.
    pub order: Value,
    #[serde(skip)]
    pub host: HostPlan,
    pub data_center: String,
    pub cuda: Version,
    pub usd_per_hour: Usd,
    pub created_at: Time,
    pub started_at: Option<Time>,
    /// When billing stopped, by a stop or a delete.
    pub ended_at: Option<Time>,
    /// Who stopped or deleted it: `account`, `pod`, `stop-time` or `elsewhere`.
    pub ended_by: Option<&'static str>,
    pub is_deleted: bool,
    pub stop_at: Option<Time>,
    /// When its price last changed, and what it had cost by then.
    pub repriced: Option<(Time, Usd)>,
}

impl SimPod {
    pub fn is_running(&self) -> bool {
        self.started_at.is_some() && self.ended_at.is_none()
    }

    pub fn env(&self) -> impl Iterator<Item = (&str, &str)> {
        self.order["env"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, value)| (name.as_str(), value.as_str().unwrap_or_default()))
    }

    pub fn cost(&self, now: Time) -> Usd {
        let (since, before) = self.repriced.unwrap_or((self.created_at, Usd::ZERO));
        before + self.usd_per_hour.over(self.ended_at.unwrap_or(now).since(since))
    }
}

/// The simulated machines that run the pods' containers.
#[async_trait]
pub trait Hosts: Send + Sync {
    fn start(&self, pod: &SimPod);
    fn kill(&self, pod: &str, wipe_disk: bool);
    fn container_log(&self, pod: &str) -> Vec<String>;
    /// Takes the JSON of Runpod's exec request, and returns that of its reply.
    async fn exec(&self, pod: &SimPod, request: &Value) -> Value;
    /// Passes a request from the proxy to the pod. `None` when nothing in the pod answers.
    async fn forward(&self, pod: &str, request: Request) -> Option<Response>;
}

/// The state of the simulated account.
#[derive(Default)]
pub struct Account {
    pub scenario: Scenario,
    pub pods: Vec<SimPod>,
    /// Every API call and its reply, if the scenario asks for them.
    pub journal: Vec<Value>,
    /// When the rate limit's window opened, and the calls made in it.
    pub(super) window: (Time, u32),
}

/// The simulated Runpod: its API, its proxy and its hosts.
pub struct Cloud {
    pub clock: Clock,
    pub account: Mutex<Account>,
    pub(super) hosts: Arc<dyn Hosts>,
}

impl Cloud {
    pub fn new(scenario: Scenario, clock: Clock, hosts: Arc<dyn Hosts>) -> Arc<Self> {
        Arc::new(Self {
            clock,
            account: Mutex::new(Account { scenario, ..Account::default() }),
            hosts,
        })
    }

    pub fn find(&self, id: &str) -> Option<SimPod> {
        lock(&self.account).pods.iter().find(|pod| pod.id == id && !pod.is_deleted).cloned()
    }

    /// Answers a call to the API or the proxy. `None` means that the connection is dropped.
    pub async fn handle(self: &Arc<Self>, request: Request) -> Option<Response> {
        let effect = lock(&self.account).scenario.effect_on(&format!(
            "{} {}",
            request.method(),
            request.uri().path()
        ));
        self.handle_under(effect, request).await
    }

    pub async fn handle_under(
        self: &Arc<Self>,
        effect: Option<Effect>,
        request: Request,
    ) -> Option<Response> {
        let is_journaled =
            lock(&self.account).scenario.journal && request.uri().path().starts_with("/v2/");
        let sent = is_journaled.then(|| request.clone());
        let mut reply = match effect {
            None => Some(self.route(request).await),
            Some(Effect::Status(status)) => Some(problem(status, "a simulated fault")),
            Some(Effect::Html(status)) => Some(html_page(status)),
            Some(effect @ (Effect::LandsLate(millis) | Effect::SaysNoStockButLands(millis))) => {
                let cloud = self.clone();
                tokio::spawn(async move {
                    sleep(Duration::from_millis(millis)).await;
                    cloud.route(request).await
                });
                matches!(effect, Effect::SaysNoStockButLands(_)).then(|| problem(500, NO_STOCK))
            }
            Some(effect) => {
                let reply = self.route(request).await;
                match effect {
                    Effect::WorksButSays(status) => Some(problem(status, "a simulated fault")),
                    Effect::Slow(millis) => {
                        sleep(Duration::from_millis(millis)).await;
                        Some(reply)
                    }
                    _ => None,
                }
            }
        };
        let date = httpdate::fmt_http_date(std::time::UNIX_EPOCH + self.clock.now().since(Time(0)));
        if let (Some(reply), Ok(date)) = (&mut reply, date.parse()) {
            reply.headers_mut().insert("date", date);
        }
        if let Some(request) = sent {
            let parsed = |body: &[u8]| serde_json::from_slice::<Value>(body).unwrap_or_default();
            lock(&self.account).journal.push(json!({
                "at": self.clock.now(),
                "method": request.method().as_str(),
                "path": request.uri().path(),
                "query": request.uri().query(),
                "request": parsed(request.body()),
                "status": reply.as_ref().map(|reply| reply.status().as_u16()),
                "content_type": reply.as_ref().and_then(|reply| header(reply.headers(), "content-type")),
                "response": reply.as_ref().map(|reply| parsed(reply.body())),
            }));
        }
        reply
    }

    pub(super) fn add_pod(self: &Arc<Self>, pod: SimPod) {
        let cloud = self.clone();
        let id = pod.id.clone();
        let host = pod.host.clone();
        lock(&self.account).pods.push(pod);
        if !host.is_stuck {
            tokio::spawn(async move {
                sleep(Duration::from_millis(host.pull_ms)).await;
                cloud.start_container(&id);
            });
        }
    }

    fn start_container(&self, id: &str) {
        let mut account = lock(&self.account);
        let Some(pod) = account.pods.iter_mut().find(|pod| pod.id == id && pod.ended_at.is_none())
        else {
            return;
        };
        pod.started_at = Some(self.clock.now());
        let pod = pod.clone();
        drop(account);
        self.hosts.start(&pod);
    }

    /// Restarts the container. Runpod does not document whether that keeps the disk, so both cases are simulated.
    pub fn restart(&self, id: &str, wipe_disk: bool) {
        if self.find(id).is_some_and(|pod| pod.is_running()) {
            self.hosts.kill(id, wipe_disk);
            self.start_container(id);
        }
    }

    pub fn change_price(&self, id: &str, usd_per_hour: Usd) {
        let now = self.clock.now();
        for pod in
            lock(&self.account).pods.iter_mut().filter(|pod| pod.id == id && pod.ended_at.is_none())
        {
            pod.repriced = Some((now, pod.cost(now)));
            pod.usd_per_hour = usd_per_hour;
        }
    }

    pub fn end(&self, id: &str, by: &'static str, deletes: bool) {
        if let Some(pod) = lock(&self.account).pods.iter_mut().find(|pod| pod.id == id) {
            pod.ended_at.get_or_insert(self.clock.now());
            pod.ended_by.get_or_insert(by);
            pod.is_deleted |= deletes;
        }
        self.hosts.kill(id, true);
    }

    /// The pod's log as server-sent events.
    pub(super) fn log_events(&self, pod: &SimPod, source: Option<&str>) -> Vec<String> {
        let pulling = format!("pulling {}", pod.order["image"].as_str().unwrap_or_default());
        let system =
            [pulling].into_iter().chain(pod.host.system_log.clone()).map(|line| ("system", line));
        let container =
            self.hosts.container_log(&pod.id).into_iter().map(|line| ("container", line));
        let at = pod.created_at.to_string();
        let lines = system.chain(container);
        let event = |(source, line)| {
            format!("id: {at}\ndata: {}\n\n", json!({ "source": source, "line": line, "ts": at }))
        };
        lines.filter(|(from, _)| source.is_none_or(|wanted| wanted == *from)).map(event).collect()
    }
}
