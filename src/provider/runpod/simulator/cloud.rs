//! The simulated Runpod account.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use serde_json::json;

use super::documents::{NO_STOCK, problem};
use super::scenario::Scenario;
use crate::provider::rehearsal::{Fleet, SimPod, SimulatedApi};
use crate::util::http::{Request, Response};
use crate::util::{Time, lock};

/// The state of the simulated account, besides its pods.
#[derive(Default)]
pub struct Account {
    pub scenario: Scenario,
    /// When the rate limit's window opened, and the calls made in it.
    pub(super) window: (Time, u32),
}

/// The simulated Runpod: its API, its proxy and its hosts.
pub struct Cloud {
    pub fleet: Arc<Fleet>,
    pub account: Mutex<Account>,
}

#[async_trait]
impl SimulatedApi for Cloud {
    fn fleet(&self) -> &Arc<Fleet> {
        &self.fleet
    }

    async fn route(self: Arc<Self>, request: Request) -> Response {
        self.api_or_proxy(request).await
    }

    fn problem(&self, status: u16, detail: &str) -> Response {
        problem(status, detail)
    }

    fn unproven_refusal(&self) -> Response {
        problem(500, NO_STOCK)
    }

    fn is_journaled(&self, request: &Request) -> bool {
        lock(&self.account).scenario.journal && request.uri().path().starts_with("/v2/")
    }
}

impl Cloud {
    pub fn new(scenario: Scenario, fleet: Arc<Fleet>) -> Arc<Self> {
        Arc::new(Self { fleet, account: Mutex::new(Account { scenario, ..Account::default() }) })
    }

    /// The pod's log as server-sent events.
    pub(super) fn log_events(&self, pod: &SimPod, source: Option<&str>) -> Vec<String> {
        let pulling = format!("pulling {}", pod.order["image"].as_str().unwrap_or_default());
        let system =
            [pulling].into_iter().chain(pod.host.system_log.clone()).map(|line| ("system", line));
        let container =
            self.fleet.hosts.container_log(&pod.id).into_iter().map(|line| ("container", line));
        let at = pod.created_at.to_string();
        let lines = system.chain(container);
        let event = |(source, line)| {
            format!("id: {at}\ndata: {}\n\n", json!({ "source": source, "line": line, "ts": at }))
        };
        lines.filter(|(from, _)| source.is_none_or(|wanted| wanted == *from)).map(event).collect()
    }
}
