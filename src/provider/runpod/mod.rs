//! Runpod, through its REST API v2.

mod account;
mod api;
mod backend;
mod boot;
mod bootstrap;
mod delegation;
mod error;
mod logs;
mod no_exec;
mod rate_limit;
mod refusal;
mod self_test;
mod services;
pub mod simulator;
mod terminator;
mod wire;

use std::sync::Arc;

use async_trait::async_trait;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use account::KEY_VARIABLE;
use api::{Api, Retry};
pub use backend::Runpod;
use error::ApiError;
pub use terminator::RunpodTerminator;

use super::{
    Account, Address, Billing, BootFailure, CreateError, OnMessage, Pod, PodName, PodSpec,
    Provider, ProviderError, Registries, SelfTest, Volumes,
};
use crate::catalog::{Catalog, Offer};
use crate::cuda::Binary;
use crate::protocol::Link;
use crate::protocol::bundle::Bundle;
use crate::resolve::PodRequirements;
use crate::util::http::Http;
use crate::util::time::secs;
use crate::util::{Clock, Time};

const MAX_PAGES: usize = 1000;
/// The path of one page of pods. Each pod comes with its whole bootstrap, and Runpod refuses a page that grows too
/// large.
const PAGE: &str = "/pods?limit=100";

const STOP_AT: &str = "stopAt";

/// A connection to one Runpod account.
pub struct RunpodProvider {
    api: Api,
}

impl RunpodProvider {
    pub fn new(http: Arc<dyn Http>, account: Account, clock: Clock) -> Self {
        Self { api: Api::new(http, account, clock) }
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
        if let Some(at) = spec.stop_time {
            request[STOP_AT] = json!(at.to_string());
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
impl Provider for RunpodProvider {
    fn clock(&self) -> &Clock {
        &self.api.clock
    }

    fn key_fingerprint(&self) -> String {
        self.api.account.fingerprint()
    }

    async fn offers(
        &self,
        wanted: &PodRequirements,
        _: &[Binary],
        _: &Catalog,
    ) -> Result<Vec<Offer>, ProviderError> {
        let count = wanted.count;
        let mut offers = Vec::new();
        for &cloud in &wanted.clouds {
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

    async fn create(&self, spec: &PodSpec<'_>) -> Result<Pod, CreateError> {
        let mut request = self.create_request(spec);
        let mut stop_time = spec.stop_time;
        let mut reply = self.api.call("POST", "/pods", Some(&request), Retry::IfNotSent).await;
        // A refusal proves that no pod was made, so a second request is safe.
        if let Err(ApiError::Refused { status: 400 | 422, detail }) = &reply
            && detail.contains(STOP_AT)
            && stop_time.take().is_some()
        {
            (spec.warn)(&format!(
                "Runpod refused the pod's stop time ({detail}), so the pod has none"
            ));
            request.as_object_mut().map(|fields| fields.remove(STOP_AT));
            reply = self.api.call("POST", "/pods", Some(&request), Retry::IfNotSent).await;
        }
        let terminated = || ApiError::Unclear("the new pod is already terminated".into());
        reply
            .and_then(|pod: wire::Pod| pod.into_live_pod().ok_or_else(terminated))
            // A stop time that was accepted may be in force even if the reply does not show it.
            .map(|pod| Pod { stop_time: pod.stop_time.or(stop_time), ..pod })
            .map_err(|error| refusal::explain(error, &spec.candidate.image))
    }

    async fn get(&self, id: &str) -> Result<Option<Pod>, ProviderError> {
        match self.api.get::<wire::Pod>(&pod_path(id)).await {
            // A new pod can be unknown for a moment, so the list must agree.
            Err(error) if error.status() == Some(404) => {
                Ok(self.list().await?.into_iter().find(|pod| pod.id == id))
            }
            other => Ok(other?.into_live_pod()),
        }
    }

    async fn list(&self) -> Result<Vec<Pod>, ProviderError> {
        let mut pods = Vec::new();
        let mut path = PAGE.to_owned();
        for _ in 0..MAX_PAGES {
            let page: wire::Pods = self.api.get(&path).await?;
            pods.extend(page.pods.into_iter().filter_map(wire::Pod::into_live_pod));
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
        Err(ApiError::Unclear("its list of pods does not end".into()).into())
    }

    async fn set_deadline(&self, id: &str, name: &PodName) -> Result<(), ProviderError> {
        // Only the name: a change to most other fields restarts the container.
        let name = name.to_string();
        self.api
            .call::<IgnoredAny>(
                "PATCH",
                &pod_path(id),
                Some(&json!({ "name": name })),
                Retry::Freely,
            )
            .await?;
        let is_renamed = self.get(id).await?.is_some_and(|pod| pod.name == name);
        is_renamed
            .then_some(())
            .ok_or_else(|| ApiError::Unclear("the pod still has its old name".into()).into())
    }

    async fn set_stop_time(&self, id: &str, at: Time) -> Result<(), ProviderError> {
        let body = json!({ STOP_AT: at.to_string() });
        self.api.call::<IgnoredAny>("PATCH", &pod_path(id), Some(&body), Retry::Freely).await?;
        let has_moved = self.get(id).await?.is_some_and(|pod| pod.stop_time == Some(at));
        has_moved.then_some(()).ok_or_else(|| {
            ApiError::Unclear("the pod does not show its new stop time".into()).into()
        })
    }

    async fn terminate(&self, id: &str) -> Result<(), ProviderError> {
        match self.api.call::<IgnoredAny>("DELETE", &pod_path(id), None, Retry::Urgent).await {
            Err(error) if error.status() != Some(404) => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn ever_started(&self, id: &str) -> Option<bool> {
        match logs::container_has_started(&self.api, id).await {
            Ok(true) => return Some(true),
            // A restricted key has no log to read.
            Ok(false) | Err(ApiError::Refused { status: 403 | 404, .. }) => {}
            Err(_) => return None,
        }
        // Even without the token, a refusal by the agent shows that it is there.
        let port = self.api.get::<wire::Pod>(&pod_path(id)).await.ok()?.agent_port();
        let Some(link) = port.map(|port| self.link(id, port, "", None)) else { return Some(false) };
        Some(link.post(&[], Default::default(), secs(10)).await.is_ok())
    }

    fn link(&self, id: &str, port: u16, token: &str, _: Option<&Address>) -> Arc<Link> {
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
        on_step: OnMessage<'_>,
    ) -> Result<(), BootFailure> {
        boot::boot(&self.api, id, link, agent, catalog, on_step).await
    }

    fn billing(&self) -> Option<&dyn Billing> {
        Some(self)
    }

    fn volumes(&self) -> Option<&dyn Volumes> {
        Some(self)
    }

    fn registries(&self) -> Option<&dyn Registries> {
        Some(self)
    }

    fn self_test(&self) -> Option<&dyn SelfTest> {
        Some(self)
    }
}
