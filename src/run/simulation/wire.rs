//! An in-memory network that loses, delays and garbles calls, and has a limited rate.

use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use tokio::time::{Instant, sleep, timeout};

use super::schedule::Schedule;
use crate::agent::SelfTerminator;
use crate::provider::rehearsal::{Effect, Fleet, SimulatedApi, answer_under, html_page};
use crate::provider::simulated::{
    RunpodCloud, RunpodProvider, RunpodTerminator, Scenario, VastCloud, VastProvider,
    VastTerminator,
};
use crate::provider::{Account, Endpoint, Member, Provider, Providers};
use crate::util::http::{Http, Request, Response, TransportError};
use crate::util::{Clock, Time, lock};

const API: &str = "http://simulated";
pub const START: Time = Time(1_800_000_000_000);

pub fn clock(since: Instant, skew_s: i64) -> Clock {
    Clock::reading(move || Time(START.0 + skew_s * 1000) + since.elapsed())
}

/// The simulated provider of one schedule.
pub struct Cloud {
    fleet: Arc<Fleet>,
    api: Arc<dyn SimulatedApi>,
    pub vast: Option<Arc<VastCloud>>,
}

impl Cloud {
    pub fn new(schedule: &Schedule, of_runpod: Scenario, fleet: Arc<Fleet>) -> Arc<Self> {
        let Some(market) = &schedule.market else {
            return Arc::new(Self {
                api: RunpodCloud::new(of_runpod, fleet.clone()),
                fleet,
                vast: None,
            });
        };
        let ports = AtomicU16::new(40_000);
        let open_port = Box::new(move |_: &Arc<VastCloud>| {
            Some(([10, 0, 0, 1], ports.fetch_add(1, Ordering::Relaxed)).into())
        });
        let vast = VastCloud::new(market.scenario.clone(), fleet.clone(), API, open_port);
        Arc::new(Self { api: vast.clone(), fleet, vast: Some(vast) })
    }
}

impl std::ops::Deref for Cloud {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.fleet
    }
}

/// The public ports of Vast's pods. Where nothing answers, the reply is a 502, which the wire turns into a cut.
struct PublicPorts(Arc<VastCloud>);

#[async_trait]
impl SimulatedApi for PublicPorts {
    fn fleet(&self) -> &Arc<Fleet> {
        &self.0.fleet
    }

    async fn route(self: Arc<Self>, request: Request) -> Response {
        let socket = request.uri().authority().unwrap().as_str().parse().unwrap();
        let forward = async { self.0.fleet.hosts.forward(&self.0.pod_at(socket)?, request).await };
        forward.await.unwrap_or_else(|| html_page(502))
    }

    fn problem(&self, _: u16, _: &str) -> Response {
        html_page(502)
    }

    fn unproven_refusal(&self) -> Response {
        html_page(502)
    }

    fn is_journaled(&self, _: &Request) -> bool {
        false
    }
}

/// One process's connection to the simulated provider.
pub struct Wire {
    pub cloud: Arc<Cloud>,
    pub schedule: Arc<Schedule>,
    pub random: Mutex<Rng>,
    pub down_until: Arc<Mutex<Time>>,
    /// When the link that all of this machine's calls share is free again. `None` in a data centre.
    pub line: Option<Arc<Mutex<Instant>>>,
    /// Disables a layer: its calls to terminate or stop a pod never arrive.
    pub drops_terminations: bool,
}

impl Wire {
    fn account(key: &str) -> Account {
        let endpoint = Endpoint { api: API.into(), proxy: format!("{API}/proxy/{{pod}}/{{port}}") };
        Account { endpoint, key: key.into() }
    }

    pub fn providers(self, key: &str, clock: Clock) -> Arc<Providers> {
        let (site, account) = (self.schedule.site(), Self::account(key));
        let endpoint = account.endpoint.clone();
        let wire = Arc::new(self);
        let provider: Arc<dyn Provider> = if wire.cloud.vast.is_some() {
            let pinned = wire.clone();
            Arc::new(VastProvider::new(
                wire,
                Arc::new(move |_| Ok(pinned.clone())),
                account,
                clock,
                Arc::default(),
            ))
        } else {
            Arc::new(RunpodProvider::new(wire, account, clock))
        };
        Arc::new(Providers::new(vec![Member { site, endpoint, provider }]))
    }

    pub fn terminator(self, key: &str, clock: Clock, id: String) -> Arc<dyn SelfTerminator> {
        let (wire, account) = (Arc::new(self), Self::account(key));
        if wire.cloud.vast.is_some() {
            return Arc::new(VastTerminator::new(wire, account, clock, id));
        }
        Arc::new(RunpodTerminator {
            runpod: RunpodProvider::new(wire, account, clock),
            id,
            runpodctl: None,
        })
    }

    async fn carry(&self, bytes: usize) {
        let Some((line, rate)) =
            self.line.as_ref().zip(self.schedule.link_rate).filter(|_| bytes > 5000)
        else {
            return;
        };
        let arrives = {
            let mut free_at = lock(line);
            *free_at = Instant::now().max(*free_at) + Duration::from_secs_f64(bytes as f64 / rate);
            *free_at
        };
        tokio::time::sleep_until(arrives).await;
    }

    fn draw(&self, request: &Request) -> (Duration, Option<Effect>) {
        let mut random = lock(&self.random);
        let is_create = request.method() == "POST" && request.uri().path() == "/v2/pods"
            || request.uri().path().contains("/asks/");
        let rate = self.schedule.fault_rate.max(if is_create {
            self.schedule.create_fault_rate
        } else {
            0.0
        });
        let late = if is_create { [2_000, 25_000, 150_000][random.usize(..3)] } else { 1_000 };
        let effects = [
            Effect::LoseReply,
            Effect::LandsLate(random.u64(..late)),
            Effect::Slow(random.u64(..late)),
            Effect::Html([403, 404, 502, 524][random.usize(..4)]),
            Effect::WorksButSays(504),
            Effect::Status(429),
            Effect::Status(500),
        ];
        (
            Duration::from_millis(random.u64(5..200)),
            (random.f64() < rate).then(|| effects[random.usize(..effects.len())]),
        )
    }
}

#[async_trait]
impl Http for Wire {
    async fn send(&self, request: Request, limit: Duration) -> Result<Response, TransportError> {
        let (latency, effect) = self.draw(&request);
        let is_down = || self.cloud.clock.now() < *lock(&self.down_until);
        sleep(latency).await;
        if is_down()
            || self.drops_terminations
                && (request.method() == "DELETE" || request.uri().path().ends_with("/action"))
        {
            return Err(TransportError::NotSent("the network is down".into()));
        }
        // A call that has left takes effect even if its sender dies.
        let ports = self.cloud.vast.clone().filter(|_| request.uri().port().is_some());
        let is_direct = ports.is_some();
        let api = ports.map_or(self.cloud.api.clone(), |vast| Arc::new(PublicPorts(vast)));
        let exchange = async {
            let is_file = is_direct || request.uri().path().starts_with("/proxy");
            self.carry(if is_file { request.body().len() } else { 0 }).await;
            let mut reply = tokio::spawn(answer_under(api, effect, request)).await.unwrap();
            // There is no proxy to make up a reply.
            reply.take_if(|reply| is_direct && reply.headers().contains_key("content-type"));
            self.carry(reply.as_ref().filter(|_| is_file).map_or(0, |reply| reply.body().len()))
                .await;
            reply
        };
        timeout(limit, exchange)
            .await
            .map_err(|_| TransportError::TimedOut)?
            .filter(|_| !is_down())
            .ok_or(TransportError::Broken("cut".into()))
    }
}
