//! A pod, as it is ordered from a provider and as the provider reports it.

use serde::{Deserialize, Serialize};

use super::{OnMessage, PodName};
use crate::protocol::bundle::Bundle;
use crate::resolve::Candidate;
use crate::util::{Time, Usd};

/// A network volume, and the path at which the pod sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub volume: String,
    pub path: String,
}

/// Where a pod's agent listens, and how to know that it is that agent. Stored with the attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    /// `HOST:PORT`. It may have changed since.
    pub socket: String,
    /// The SHA-256 of the agent's certificate.
    pub fingerprint: String,
}

/// The order for one pod.
pub struct PodSpec<'a> {
    pub name: &'a PodName,
    pub candidate: &'a Candidate,
    /// The data centers that may be used. Empty leaves the choice to the provider.
    pub data_centers: &'a [String],
    pub disk_gb: u32,
    pub mount: Option<&'a Mount>,
    /// The id of a stored login for a container registry.
    pub registry: Option<&'a str>,
    /// The port that the agent will listen on.
    pub port: u16,
    /// The secret that the client sends with each request. The pod gets only its hash.
    pub token: &'a str,
    pub agent: &'a Bundle,
    /// When the pod terminates itself if no client has reached its agent.
    pub boot_deadline: Time,
    /// When the provider itself should stop the pod.
    pub stop_time: Option<Time>,
    /// The longest time that the pod may run, once it has started.
    pub span: std::time::Duration,
    /// The names of hosts that failed earlier in this run.
    pub excluded: &'a [String],
    /// Called with a warning when the provider had to accept less than it asked for.
    pub warn: OnMessage<'a>,
}

/// A pod that exists, as its provider reports it.
#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub id: String,
    pub name: String,
    /// The pod is stopped or permanently broken. It only waits to be terminated.
    pub is_stopped: bool,
    /// Whether the provider reports a live container.
    pub has_container: bool,
    /// The price that is billed now. `None` while nothing is billed; the pod may have been billed earlier.
    pub usd_per_hour: Option<Usd>,
    pub data_center: Option<String>,
    pub created_at: Option<Time>,
    pub boot_deadline: Option<Time>,
    /// When the provider itself will stop it.
    pub stop_time: Option<Time>,
}

impl Pod {
    /// Whether it is stopped and no longer billed. A broken pod may still be billed.
    pub fn is_stopped_for_free(&self) -> bool {
        self.is_stopped && self.usd_per_hour.is_none()
    }
}
