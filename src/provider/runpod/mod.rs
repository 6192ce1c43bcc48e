//! Runpod, through its REST API v2.

mod account;
mod api;
mod boot;
mod boot_failure;
pub mod bootstrap;
pub mod delegation;
mod logs;
mod rate_limit;
mod self_test;
pub mod simulator;
mod terminator;
mod wire;

use std::sync::Arc;

use async_trait::async_trait;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

pub use account::{Account, Endpoint, KEY_VARIABLE, URL_VARIABLE};
use api::{Api, Retry};
pub use boot::EXEC_PART;
pub use rate_limit::{RateLimited, SharedRateLimiter};
pub use terminator::RunpodTerminator;
pub use wire::Charge;

use super::{ApiError, BootFailure, OnStep, Pod, PodName, PodSpec, Provider};
use crate::catalog::{Catalog, Cloud, Offer};
use crate::cuda::Binary;
use crate::protocol::Link;
use crate::protocol::bundle::Bundle;
use crate::resolve::{self, Plan, PodRequirements};
use crate::util::http::Http;
use crate::util::time::secs;
use crate::util::{Clock, Failure, Time, Usd, text};

const MOST_PAGES: usize = 1000;
/// Each pod comes with its whole bootstrap, and Runpod refuses a page that grows too large.
const PAGE: &str = "/pods?limit=100";

pub struct Runpod {
    api: Api,
}

impl Runpod {
    pub fn new(http: Arc<dyn Http>, account: Account, clock: Clock) -> Self {
        Self { api: Api::new(http, account, clock) }
    }

    pub fn account(&self) -> &Account {
        &self.api.account
    }

    pub async fn offers(&self, clouds: &[Cloud], count: u32) -> Result<Vec<Offer>, ApiError> {
        let mut offers = Vec::new();
        for &cloud in clouds {
            let path = format!(
                "/catalog/gpus?include=AVAILABILITY&product=POD&cloud={}&count={count}",
                cloud.to_string().to_uppercase()
            );
            offers.extend(
                self.api
                    .get::<wire::GpuTypes>(&path)
                    .await?
                    .gpus
                    .into_iter()
                    .filter_map(|gpu| gpu.offer(cloud)),
            );
        }
        Ok(offers)
    }

    pub async fn data_center_of_volume(&self, id: &str) -> Result<String, Failure> {
        match self.api.get::<wire::Volume>(&format!("/network-volumes/{}", escape(id))).await {
            Ok(volume) => Ok(volume.data_center),
            Err(error) if error.status() == Some(404) => Err(Failure::input(
                format!("this account has no network volume `{id}`"),
                "copy its id, not its name, from Runpod's console",
            )),
            Err(error) => Err(error.into()),
        }
    }

    /// The id of a stored registry login, from its id or its name.
    pub async fn find_registry(&self, wanted: &str) -> Result<String, Failure> {
        let stored = self.api.get::<wire::Registries>("/registries").await?.registries;
        if let Some(login) = stored.iter().find(|login| login.id == wanted || login.name == wanted)
        {
            return Ok(login.id.clone());
        }
        // Runpod's console lists both kinds together.
        let is_delegation = self.delegations().await.unwrap_or_default().iter().any(|delegation| {
            delegation.id == wanted || delegation.name.as_deref() == Some(wanted)
        });
        if is_delegation {
            return Err(Failure::input(
                format!("`{wanted}` is an ECR delegation, and not a registry login"),
                "leave out --registry-auth; Runpod uses the delegation by itself",
            ));
        }
        let known = text::join(stored.iter().map(|login| format!("`{}`", login.name)), ", ");
        let next = format!(
            "add it under Container Registry Auth in Runpod's settings; it has: {}",
            if known.is_empty() { "none" } else { &known }
        );
        Err(Failure::input(format!("Runpod has no registry login `{wanted}`"), next))
    }

    /// The credit of a prepaid account. Any failure means unknown: the key may not be allowed to read it.
    pub async fn balance(&self) -> Option<Usd> {
        let balance: wire::Balance =
            self.api.call("GET", "/billing/balance", None, Retry::Urgent).await.ok()?;
        (!balance.billing_mode.to_lowercase().contains("post")).then_some(balance.balance_amount)
    }

    /// Runpod's own bill, per pod and day. It lags by an hour or more.
    pub async fn bill(&self, since: Time) -> Result<Vec<Charge>, ApiError> {
        let path = format!(
            "/billing/pods?bucketSize=day&startTime={}",
            escape(&format!("{}T00:00:00Z", since.day()))
        );
        Ok(self.api.get::<wire::Bill>(&path).await?.records)
    }

    fn create_request(&self, spec: &PodSpec) -> Value {
        let candidate = spec.candidate;
        let mut request = json!({
            "name": spec.name.to_string(),
            "image": candidate.image,
            "cloud": candidate.cloud.to_string().to_uppercase(),
            "gpu": { "id": candidate.provider_id, "count": candidate.count },
            "disk": spec.disk_gb,
            "ports": [format!("{}/http", spec.port)],
            "entrypoint": ["/bin/sh", "-c"],
            "cmd": [bootstrap::script()],
            "env": bootstrap::environment(spec, &self.api.account.endpoint),
        });
        if let Some(cuda) = candidate.min_cuda {
            request["gpu"]["minCudaVersion"] = json!(cuda);
        }
        if !spec.data_centers.is_empty() {
            request["dataCenterIds"] = json!(spec.data_centers);
        }
        if let Some(mount) = spec.mount {
            request["mounts"] =
                json!({ "network": [{ "volumeId": mount.volume, "path": mount.path }] });
        }
        if let Some(registry) = spec.registry {
            request["registry"] = json!(registry);
        }
        request
    }
}

fn pod_path(id: &str) -> String {
    format!("/pods/{}", escape(id))
}

fn escape(part: &str) -> String {
    const RESERVED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    percent_encoding::utf8_percent_encode(part, RESERVED).collect()
}

#[async_trait]
impl Provider for Runpod {
    fn clock(&self) -> &Clock {
        &self.api.clock
    }

    fn key_fingerprint(&self) -> String {
        self.api.account.fingerprint()
    }

    async fn plan(
        &self,
        wanted: &PodRequirements,
        program: &[Binary],
        catalog: &Catalog,
    ) -> Result<Plan, ApiError> {
        Ok(resolve::plan(
            wanted,
            program,
            &self.offers(&wanted.clouds, wanted.count).await?,
            catalog,
        ))
    }

    async fn create(&self, spec: &PodSpec<'_>) -> Result<Pod, ApiError> {
        let pod: wire::Pod = self
            .api
            .call("POST", "/pods", Some(&self.create_request(spec)), Retry::IfNotSent)
            .await?;
        pod.living().ok_or_else(|| ApiError::Unclear("the new pod is already terminated".into()))
    }

    async fn pod(&self, id: &str) -> Result<Option<Pod>, ApiError> {
        match self.api.get::<wire::Pod>(&pod_path(id)).await {
            // A new pod can be unknown for a moment, so the list must agree.
            Err(error) if error.status() == Some(404) => {
                Ok(self.pods().await?.into_iter().find(|pod| pod.id == id))
            }
            other => other.map(wire::Pod::living),
        }
    }

    async fn pods(&self) -> Result<Vec<Pod>, ApiError> {
        let (mut pods, mut path) = (Vec::new(), PAGE.to_owned());
        for _ in 0..MOST_PAGES {
            let page: wire::Pods = self.api.get(&path).await?;
            pods.extend(page.pods.into_iter().filter_map(wire::Pod::living));
            match page
                .pagination
                .filter(|pagination| pagination.has_next_page)
                .map(|pagination| pagination.next_cursor)
            {
                None => return Ok(pods),
                Some(Some(cursor)) => path = format!("{PAGE}&cursor={}", escape(&cursor)),
                Some(None) => break,
            }
        }
        Err(ApiError::Unclear("its list of pods does not end".into()))
    }

    async fn rename(&self, id: &str, name: &PodName) -> Result<(), ApiError> {
        // Only the name: a change to anything else restarts the container.
        let name = name.to_string();
        self.api
            .call::<IgnoredAny>(
                "PATCH",
                &pod_path(id),
                Some(&json!({ "name": name })),
                Retry::Freely,
            )
            .await?;
        let read_back = self.pod(id).await?.is_some_and(|pod| pod.name == name);
        read_back
            .then_some(())
            .ok_or_else(|| ApiError::Unclear("the pod did not take its new name".into()))
    }

    async fn delete(&self, id: &str) -> Result<(), ApiError> {
        match self.api.call::<IgnoredAny>("DELETE", &pod_path(id), None, Retry::Urgent).await {
            Err(error) if error.status() != Some(404) => Err(error),
            _ => Ok(()),
        }
    }

    async fn ever_started(&self, id: &str) -> Option<bool> {
        match logs::container_has_spoken(&self.api, id).await {
            Ok(true) => return Some(true),
            // A restricted key has no log to read.
            Ok(false) | Err(ApiError::Refused { status: 403 | 404, .. }) => {}
            Err(_) => return None,
        }
        // Even without the token, a refusal by the agent shows that it is there.
        let port = self.api.get::<wire::Pod>(&pod_path(id)).await.ok()?.agent_port();
        let Some(link) = port.map(|port| self.link(id, port, "")) else { return Some(false) };
        Some(link.post(&[], Default::default(), secs(10)).await.is_ok())
    }

    fn link(&self, id: &str, port: u16, token: &str) -> Arc<Link> {
        let url = self
            .api
            .account
            .endpoint
            .proxy
            .replace("{pod}", &escape(id))
            .replace("{port}", &port.to_string());
        Arc::new(Link::new(self.api.http.clone(), &url, token, self.api.clock.clone()))
    }

    async fn boot(
        &self,
        id: &str,
        link: &Link,
        agent: &Bundle,
        catalog: &Catalog,
        on_step: OnStep<'_>,
    ) -> Result<(), BootFailure> {
        boot::boot(&self.api, id, link, agent, catalog, on_step).await
    }
}
