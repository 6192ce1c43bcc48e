//! The settings and faults of the simulated Runpod.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::provider::rehearsal::{Fault, HostPlan, Volume};
use crate::util::Usd;

/// The behaviour of the simulated Runpod. By default it has no faults.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    pub key: String,
    /// The key of another account, which has no pods.
    pub other_key: Option<String>,
    /// Where the pods' disks go.
    pub scratch: PathBuf,
    /// Use bubblewrap, where it works.
    pub sandbox: bool,
    /// Keep every exchange with the API, for tests to read.
    pub journal: bool,
    pub clock_skew_s: i64,
    pub page_size: Option<usize>,
    /// The number of calls allowed in a window, and the window's length in seconds.
    pub rate_limit: Option<(u32, u64)>,
    pub balance: Option<Usd>,
    /// What a pod is billed, as a multiple of its listed price.
    pub price_factor: Option<f64>,
    /// Listed prices that replace the snapshot's, by GPU id.
    pub prices: BTreeMap<String, Usd>,
    /// GPU ids that the catalog shows as out of stock.
    pub no_stock: Vec<String>,
    /// GPU ids that the catalog shows in stock, and that a create is refused for.
    pub sold_out: Vec<String>,
    /// Replaces the message with which a create is refused for lack of stock.
    pub no_stock_words: Option<String>,
    /// Images that a create is refused for, by the start of their names.
    pub missing_images: Vec<String>,
    /// A refusal for stock or for an image comes as a 500, as it did from the first version of Runpod's API.
    pub refuses_with_500: bool,
    /// The data centers. Empty gives two default ones.
    pub data_centers: Vec<String>,
    pub pod_key: PodKey,
    pub stop_time: StopTime,
    /// How long after its `stopAt` a pod is stopped.
    pub stop_delay_ms: u64,
    pub no_exec: bool,
    pub proxy_body_limit: Option<usize>,
    /// A container that exits comes back with an empty disk.
    pub wipes_on_restart: bool,
    /// A pod's log can be read after its deletion.
    pub keeps_logs: bool,
    pub volumes: Vec<Volume>,
    /// Names of stored registry logins.
    pub registries: Vec<String>,
    /// ECR delegations, as the API lists them.
    pub delegations: Vec<serde_json::Value>,
    /// The host of the first pod, the second, and so on. The last is used for all later pods.
    pub hosts: Vec<HostPlan>,
    pub faults: Vec<Fault>,
}

/// The rights that a pod's own key has over its pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PodKey {
    #[default]
    Deletes,
    OnlyStops,
    Refused,
}

/// What Runpod does with `stopAt`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StopTime {
    /// As documented.
    #[default]
    Honoured,
    /// It is an unknown field.
    Refused,
    /// It is accepted and shown, and nothing happens at that time.
    Ignored,
    /// It is honoured, and a PATCH of it is accepted and changes nothing.
    Fixed,
    /// It is honoured, and a PATCH of it restarts the container.
    RestartsWhenMoved,
}

impl Scenario {
    pub(super) fn all_data_centers(&self) -> Vec<String> {
        let mut centers = self.data_centers.clone();
        if centers.is_empty() {
            centers = vec!["EU-RO-1".into(), "US-KS-2".into()];
        }
        let of_volumes: Vec<String> = self
            .volumes
            .iter()
            .map(|volume| volume.data_center.clone())
            .filter(|center| !centers.contains(center))
            .collect();
        [centers, of_volumes].concat()
    }
}
