//! An in-memory network that loses, delays and garbles calls, and has a limited rate.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use tokio::time::{Instant, sleep, timeout};

use super::schedule::Schedule;
use crate::provider::simulated::{Cloud, Effect, RunpodProvider};
use crate::provider::{Account, Endpoint};
use crate::util::http::{Http, Request, Response, TransportError};
use crate::util::{Clock, Time, lock};

pub const START: Time = Time(1_800_000_000_000);

pub fn clock(since: Instant, skew_s: i64) -> Clock {
    Clock::reading(move || Time(START.0 + skew_s * 1000) + since.elapsed())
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
    pub fn runpod(self, key: &str, clock: Clock) -> RunpodProvider {
        let endpoint = Endpoint {
            api: "http://simulated".into(),
            proxy: "http://simulated/proxy/{pod}/{port}".into(),
        };
        RunpodProvider::new(Arc::new(self), Account { endpoint, key: key.into() }, clock)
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
        let is_create = request.method() == "POST" && request.uri().path() == "/v2/pods";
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
        let cloud = self.cloud.clone();
        let exchange = async {
            let is_file = request.uri().path().starts_with("/proxy");
            self.carry(if is_file { request.body().len() } else { 0 }).await;
            let reply = tokio::spawn(async move { cloud.handle_under(effect, request).await })
                .await
                .unwrap();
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
