//! Where pods come from.

mod name;
pub mod runpod;
pub mod self_hosted;
pub mod slurm;

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use name::PodName;

use crate::catalog::Catalog;
use crate::cuda::{Binary, Version};
use crate::protocol::Link;
use crate::protocol::bundle::Bundle;
use crate::resolve::{Candidate, Plan, PodRequirements};
use crate::util::Cause;
use crate::util::{Clock, Exit, Failure, Time, Usd};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub volume: String,
    pub path: String,
}

pub struct PodSpec<'a> {
    pub name: &'a PodName,
    pub candidate: &'a Candidate,
    /// Empty leaves the choice to the provider.
    pub data_centers: &'a [String],
    pub disk_gb: u32,
    pub mount: Option<&'a Mount>,
    pub registry: Option<&'a str>,
    pub port: u16,
    pub token: &'a str,
    pub agent: &'a Bundle,
    pub boot_deadline: Time,
    /// The longest that it may run, once it has started.
    pub span: std::time::Duration,
    /// Hosts that have failed this run, by name.
    pub excluded: &'a [String],
    /// Told when the provider had to settle for less than it wanted.
    pub warn: &'a (dyn for<'s> Fn(&'s str) + Sync),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub id: String,
    pub name: String,
    /// Stopped or broken for good. Its disk is gone, and it only waits to be deleted.
    pub is_stopped: bool,
    /// Whether the provider reports a live container.
    pub has_container: bool,
    /// `None` while it is not billed, which says nothing of the run's rate.
    pub usd_per_hour: Option<Usd>,
    pub data_center: Option<String>,
    pub created_at: Option<Time>,
    pub boot_deadline: Option<Time>,
}

impl Pod {
    /// Runpod does not say that a broken pod stops billing.
    pub fn is_stopped_for_free(&self) -> bool {
        self.is_stopped && self.usd_per_hour.is_none()
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ApiError {
    #[error("Runpod answered {status}: {detail}")]
    Refused { status: u16, detail: String },
    /// The request had no effect.
    #[error("Runpod could not be reached: {0}")]
    NotSent(String),
    /// The request may or may not have had its effect.
    #[error("Runpod gave no clear answer: {0}")]
    Unclear(String),
    /// One of the user's own machines or tools refused, in these words.
    #[error("{0}")]
    Declined(String),
    /// The line to it broke, so the request may or may not have had its effect.
    #[error("{0}")]
    Cut(String),
}

impl ApiError {
    pub fn status(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { Some(*status) } else { None }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        let (exit, cause, next) = match error.status() {
            _ if matches!(error, ApiError::Declined(_) | ApiError::Cut(_)) => (
                Exit::Provider,
                Cause::ProviderFailed,
                "fix the error above, then try again; over ssh, the login must need no prompt",
            ),
            Some(401) => (
                Exit::BadInput,
                Cause::BadKey,
                "check RUNPOD_API_KEY; new Runpod keys expire after 30 days by default",
            ),
            Some(402) => (
                Exit::BadInput,
                Cause::NoFunds,
                "add credit to the account; Runpod wants enough for one hour",
            ),
            Some(403) => (
                Exit::BadInput,
                Cause::KeyNotAllowed,
                "give the key read and write access in Runpod's console",
            ),
            Some(404) => (
                Exit::BadInput,
                Cause::NotFound,
                "check the id, and that the key is of the right account",
            ),
            Some(413 | 422) => (
                Exit::Provider,
                Cause::RequestRejected,
                "Runpod's API may have changed; update gpudeploy",
            ),
            Some(429) => {
                (Exit::Provider, Cause::RateLimited, "wait until the limit resets, then try again")
            }
            _ => (
                Exit::Provider,
                Cause::ProviderFailed,
                "check the network and Runpod's status, then try again",
            ),
        };
        Self::new(exit, cause, error.to_string(), next)
    }
}

/// Why a container did not come up.
#[derive(Clone, Debug, PartialEq)]
pub struct BootFailure {
    pub failure: Failure,
    /// Whether another host could do better.
    pub is_hosts_fault: bool,
    /// What the image turned out to demand of its host.
    pub needs_cuda: Option<Version>,
}

/// Told what a boot is waiting for.
pub type OnStep<'a> = &'a (dyn for<'s> Fn(&'s str) + Sync);

#[async_trait]
pub trait Provider: Send + Sync {
    /// Set by the provider's replies.
    fn clock(&self) -> &Clock;
    fn key_fingerprint(&self) -> String;
    /// The pods to try for this program, in order.
    async fn plan(
        &self,
        wanted: &PodRequirements,
        program: &[Binary],
        catalog: &Catalog,
    ) -> Result<Plan, ApiError>;
    /// Never sent twice once it may have had an effect.
    async fn create(&self, spec: &PodSpec<'_>) -> Result<Pod, ApiError>;
    /// `None` only when the pod is confirmed gone.
    async fn pod(&self, id: &str) -> Result<Option<Pod>, ApiError>;
    async fn pods(&self) -> Result<Vec<Pod>, ApiError>;
    /// Returns once the new name has been read back.
    async fn rename(&self, id: &str, name: &PodName) -> Result<(), ApiError>;
    async fn delete(&self, id: &str) -> Result<(), ApiError>;
    /// Removes what a pod left on a disk that outlives it, once nothing there is wanted.
    async fn discard(&self, _id: &str) {}
    /// Whether a pod that shows no container ever had one; `None` when that cannot be told now.
    async fn ever_started(&self, id: &str) -> Option<bool>;
    fn link(&self, id: &str, port: u16, token: &str) -> Arc<Link>;
    /// Returns once the agent answers. The caller sets the time limit.
    async fn boot(
        &self,
        id: &str,
        link: &Link,
        agent: &Bundle,
        catalog: &Catalog,
        on_step: OnStep<'_>,
    ) -> Result<(), BootFailure>;
}
