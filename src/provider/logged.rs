//! Writes every call to a provider to the debug log, with its result and its duration.

use std::fmt::Display;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::time::Instant;

use super::{
    Address, Billing, BootFailure, CreateError, OnMessage, Pod, PodName, PodSpec, Provider,
    ProviderError, Registries, SelfTest, Volumes,
};
use crate::catalog::{Catalog, Offer};
use crate::cuda::Binary;
use crate::protocol::Link;
use crate::protocol::bundle::Bundle;
use crate::resolve::{Plan, PodRequirements};
use crate::util::{Clock, Time};

/// A provider whose calls are logged.
pub struct Logged {
    pub site: String,
    pub inner: Arc<dyn Provider>,
}

impl Logged {
    async fn log<T, E: Display>(
        &self,
        call: &str,
        work: impl Future<Output = Result<T, E>>,
        describe: impl FnOnce(&T) -> String,
    ) -> Result<T, E> {
        let started = Instant::now();
        let result = work.await;
        let ms = started.elapsed().as_millis();
        match &result {
            Ok(value) => tracing::info!(ms, "{} {call}: {}", self.site, describe(value)),
            Err(error) => tracing::warn!(ms, "{} {call} failed: {error}", self.site),
        }
        result
    }
}

fn describe_pod(pod: &Pod) -> String {
    let state = match (pod.is_stopped, pod.has_container) {
        (true, _) => "stopped",
        (false, true) => "running",
        (false, false) => "starting",
    };
    let rate = pod.usd_per_hour.map(|rate| format!(" at {rate}/h")).unwrap_or_default();
    format!("pod {} is {state}{rate}", pod.id)
}

#[async_trait]
impl Provider for Logged {
    fn clock(&self) -> &Clock {
        self.inner.clock()
    }

    fn key_fingerprint(&self) -> String {
        self.inner.key_fingerprint()
    }

    async fn offers(
        &self,
        wanted: &PodRequirements,
        program: &[Binary],
        catalog: &Catalog,
    ) -> Result<Vec<Offer>, ProviderError> {
        self.log("offers", self.inner.offers(wanted, program, catalog), |offers| {
            format!("{} found", offers.len())
        })
        .await
    }

    async fn plan(
        &self,
        wanted: &PodRequirements,
        program: &[Binary],
        catalog: &Catalog,
    ) -> Result<Plan, ProviderError> {
        let describe = |plan: &Plan| {
            format!("{} to try, {} left out", plan.candidates.len(), plan.rejected.len())
        };
        self.log("plan", self.inner.plan(wanted, program, catalog), describe).await
    }

    async fn create(&self, spec: &PodSpec<'_>) -> Result<Pod, CreateError> {
        let order = spec.candidate;
        tracing::info!(
            image = order.image,
            machine = order.machine(),
            data_centers = ?spec.data_centers,
            excluded = ?spec.excluded,
            "{} create {}: asking for {} x {}", self.site, spec.name, order.count, order.gpu
        );
        self.log("create", self.inner.create(spec), describe_pod).await
    }

    async fn get(&self, id: &str) -> Result<Option<Pod>, ProviderError> {
        let describe = |pod: &Option<Pod>| pod.as_ref().map_or("it is gone".into(), describe_pod);
        self.log(&format!("get {id}"), self.inner.get(id), describe).await
    }

    async fn list(&self) -> Result<Vec<Pod>, ProviderError> {
        self.log("list", self.inner.list(), |pods| format!("{} found", pods.len())).await
    }

    async fn set_deadline(&self, id: &str, name: &PodName) -> Result<(), ProviderError> {
        let work = self.inner.set_deadline(id, name);
        self.log(&format!("set_deadline {id}"), work, |()| name.deadline.to_string()).await
    }

    async fn set_stop_time(&self, id: &str, at: Time) -> Result<(), ProviderError> {
        self.log(&format!("set_stop_time {id}"), self.inner.set_stop_time(id, at), |()| {
            at.to_string()
        })
        .await
    }

    async fn terminate(&self, id: &str) -> Result<(), ProviderError> {
        self.log(&format!("terminate {id}"), self.inner.terminate(id), |()| "accepted".into()).await
    }

    async fn remove_folder(&self, name: &str) {
        self.inner.remove_folder(name).await;
    }

    async fn ever_started(&self, id: &str) -> Option<bool> {
        self.inner.ever_started(id).await
    }

    fn note_created(&self, id: &str, at: Time) {
        self.inner.note_created(id, at);
    }

    fn link(&self, id: &str, port: u16, token: &str, address: Option<&Address>) -> Arc<Link> {
        self.inner.link(id, port, token, address)
    }

    fn address(&self, id: &str) -> Option<Address> {
        self.inner.address(id)
    }

    async fn boot(
        &self,
        id: &str,
        link: &Link,
        agent: &Bundle,
        catalog: &Catalog,
        on_step: OnMessage<'_>,
    ) -> Result<(), BootFailure> {
        let log_step = |step: &str| {
            tracing::debug!("boot {id}: {step}");
            on_step(step);
        };
        let work = self.inner.boot(id, link, agent, catalog, &log_step);
        self.log(&format!("boot {id}"), work, |()| "the agent answers".into()).await
    }

    fn billing(&self) -> Option<&dyn Billing> {
        self.inner.billing()
    }

    fn volumes(&self) -> Option<&dyn Volumes> {
        self.inner.volumes()
    }

    fn registries(&self) -> Option<&dyn Registries> {
        self.inner.registries()
    }

    fn self_test(&self) -> Option<&dyn SelfTest> {
        self.inner.self_test()
    }
}
