//! Vast.ai, a market: each offer is one host. What Vast calls an instance is a pod here.

mod api;
mod backend;
mod boot;
mod create;
mod error;
mod listings;
mod logs;
mod offers;
mod pacing;
mod route;
mod search;
mod self_test;
mod services;
pub mod simulator;
mod terminator;
mod wire;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use serde_json::json;

use api::Api;
pub use backend::Vast;
use error::ApiError;
use offers::Market;
use pacing::{Call, Pacing};
use route::{Pinning, Route};
pub use terminator::VastTerminator;

use super::{
    Account, Address, Billing, BootFailure, CreateError, OnMessage, Pod, PodName, PodSpec,
    Provider, ProviderError, Registries, SelfTest,
};
use crate::catalog::{Catalog, Offer};
use crate::cuda::Binary;
use crate::protocol::Link;
use crate::protocol::bundle::Bundle;
use crate::resolve::PodRequirements;
use crate::util::http::Http;
use crate::util::time::secs;
use crate::util::{Clock, Time, lock};

const NAME: &str = "vast";
const API: &str = "https://console.vast.ai";
const URL_VARIABLE: &str = "GPUDEPLOY_VAST_URL";
const MAX_PAGES: usize = 1000;
/// Vast does not say whether a new pod can read as gone. For this long after its create, that is not believed.
const NEW_POD_TIME: Duration = secs(30);

/// What all of one process's connections to an API have in common.
#[derive(Default)]
pub struct Shared {
    pacing: Pacing,
    market: Market,
    pods: Mutex<HashMap<String, Known>>,
}

/// What this process has learned of one pod.
#[derive(Clone, Default)]
struct Known {
    /// The agent's port inside the container, and the `HOST:PORT` that last led there.
    port: u16,
    socket: Option<String>,
    fingerprint: Option<String>,
    /// When its create was answered, in this process or another.
    created_at: Option<Time>,
    /// The API has shown it, or has destroyed it.
    was_seen: bool,
    times_read_as_gone: u32,
}

impl Known {
    fn may_be_hidden(&self, now: Time) -> bool {
        !self.was_seen && self.created_at.is_some_and(|at| now < at + NEW_POD_TIME)
    }
}

impl Shared {
    fn pod<T>(&self, id: &str, work: impl FnOnce(&mut Known) -> T) -> T {
        work(lock(&self.pods).entry(id.into()).or_default())
    }
}

/// A connection to one Vast account.
pub struct VastProvider {
    api: Arc<Api>,
    pinning: Pinning,
}

impl VastProvider {
    pub fn new(
        http: Arc<dyn Http>,
        pinning: Pinning,
        account: Account,
        clock: Clock,
        shared: Arc<Shared>,
    ) -> Self {
        Self { api: Arc::new(Api { http, account, clock, shared }), pinning }
    }
}

#[async_trait]
impl Provider for VastProvider {
    fn clock(&self) -> &Clock {
        &self.api.clock
    }

    fn key_fingerprint(&self) -> String {
        self.api.account.fingerprint()
    }

    async fn offers(
        &self,
        wanted: &PodRequirements,
        program: &[Binary],
        catalog: &Catalog,
    ) -> Result<Vec<Offer>, ProviderError> {
        Ok(offers::find(&self.api, wanted, program, catalog).await?)
    }

    async fn create(&self, spec: &PodSpec<'_>) -> Result<Pod, CreateError> {
        create::create(&self.api, spec).await
    }

    async fn get(&self, id: &str) -> Result<Option<Pod>, ProviderError> {
        if let Some(instance) = self.api.instance(id).await? {
            return Ok(Some(instance.into_pod()));
        }
        let listed = self.list().await?.into_iter().find(|pod| pod.id == id);
        let now = self.api.clock.now();
        if listed.is_none() && self.api.shared.pod(id, |known| known.may_be_hidden(now)) {
            return Err(ApiError::Unclear("it does not show the new pod yet".into()).into());
        }
        Ok(listed)
    }

    async fn list(&self) -> Result<Vec<Pod>, ProviderError> {
        let query = [
            ("select_filters", "{}"),
            ("order_by", r#"[{"col": "id", "dir": "asc"}]"#),
            ("limit", "25"),
        ];
        let pages = self.api.pages(Call::List, "/api/v1/instances/", &query, "instances");
        Ok(pages.await?.into_iter().map(wire::Instance::into_pod).collect())
    }

    async fn set_deadline(&self, id: &str, name: &PodName) -> Result<(), ProviderError> {
        let label = name.to_string();
        self.api
            .call(Call::Label, "PUT", &api::instance_path(id), Some(&json!({ "label": label })))
            .await?;
        let is_renamed = self.get(id).await?.is_some_and(|pod| pod.name == label);
        is_renamed
            .then_some(())
            .ok_or_else(|| ApiError::Unclear("the pod still has its old label".into()).into())
    }

    /// Destroys it, and never only stops it: a stopped pod's disk is still billed.
    async fn terminate(&self, id: &str) -> Result<(), ProviderError> {
        match self.api.destroy(id).await {
            Ok(()) => self.api.shared.pod(id, |known| known.was_seen = true),
            Err(error) if error.says_no_such_instance() => {}
            Err(error) => return Err(error.into()),
        }
        self.api.shared.market.release(id);
        Ok(())
    }

    async fn ever_started(&self, id: &str) -> Option<bool> {
        Some(!self.api.instance(id).await.ok()??.is_loading())
    }

    fn note_created(&self, id: &str, at: Time) {
        self.api.shared.pod(id, |known| known.created_at = Some(at));
    }

    fn link(&self, id: &str, port: u16, token: &str, address: Option<&Address>) -> Arc<Link> {
        self.api.shared.pod(id, |known| {
            known.port = port;
            if let Some(address) = address {
                known.socket.get_or_insert_with(|| address.socket.clone());
                known.fingerprint = Some(address.fingerprint.clone());
            }
        });
        Arc::new(Route::link(&self.api, id, token, Some(self.pinning.clone())))
    }

    fn address(&self, id: &str) -> Option<Address> {
        let Known { socket, fingerprint, .. } = self.api.shared.pod(id, |known| known.clone());
        Some(Address { socket: socket?, fingerprint: fingerprint? })
    }

    async fn boot(
        &self,
        id: &str,
        link: &Link,
        agent: &Bundle,
        catalog: &Catalog,
        on_step: OnMessage<'_>,
    ) -> Result<(), BootFailure> {
        boot::Boot { api: &self.api, id, catalog, on_step }.run(link, agent).await
    }

    fn billing(&self) -> Option<&dyn Billing> {
        Some(self)
    }

    fn registries(&self) -> Option<&dyn Registries> {
        Some(self)
    }

    fn self_test(&self) -> Option<&dyn SelfTest> {
        Some(self)
    }
}
