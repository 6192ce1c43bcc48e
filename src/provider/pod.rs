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

/// The order for one pod.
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
    pub warn: OnMessage<'a>,
}

/// A pod that exists, as its provider reports it.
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
    /// Whether it is stopped and no longer billed. A broken pod may still be billed.
    pub fn is_stopped_for_free(&self) -> bool {
        self.is_stopped && self.usd_per_hour.is_none()
    }
}
