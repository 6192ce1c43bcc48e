//! The parts of Runpod's replies that we read. Unknown fields and values are ignored.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::catalog::{Cloud, Offer};
use crate::protocol::{BOOT_DEADLINE_VARIABLE, PORT_VARIABLE};
use crate::provider;
use crate::util::{Time, Usd};

/// The body of an error reply.
#[derive(Deserialize)]
pub struct Problem {
    #[serde(alias = "error", alias = "message")]
    detail: String,
    #[serde(default)]
    errors: Vec<String>,
}

impl Problem {
    pub fn message(&self) -> String {
        [std::slice::from_ref(&self.detail), &self.errors].concat().join("; ")
    }
}

/// A pod, as Runpod describes it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pod {
    id: String,
    name: String,
    status: String,
    cost: Option<Usd>,
    data_center_id: Option<String>,
    created_at: Option<String>,
    stop_at: Option<String>,
    runtime: Option<serde::de::IgnoredAny>,
    env: Option<BTreeMap<String, String>>,
}

impl Pod {
    pub fn agent_port(&self) -> Option<u16> {
        self.env.as_ref()?.get(PORT_VARIABLE)?.parse().ok()
    }

    /// Converts it. Returns `None` for a pod that is already terminated.
    pub fn into_live_pod(self) -> Option<provider::Pod> {
        let boot_deadline =
            self.env.as_ref().and_then(|env| env.get(BOOT_DEADLINE_VARIABLE)?.parse().ok());
        (self.status != "TERMINATED").then(|| provider::Pod {
            is_stopped: matches!(self.status.as_str(), "EXITED" | "ERROR"),
            has_container: self.runtime.is_some(),
            usd_per_hour: self.cost.filter(|cost| *cost > Usd::ZERO),
            data_center: self.data_center_id,
            created_at: self.created_at.as_deref().and_then(Time::parse),
            boot_deadline: boot_deadline.map(Time::from_secs),
            stop_time: self.stop_at.as_deref().and_then(Time::parse),
            id: self.id,
            name: self.name,
        })
    }
}

/// One page of the list of pods.
#[derive(Deserialize)]
pub struct Pods {
    pub pods: Vec<Pod>,
    pub pagination: Option<Pagination>,
}

/// The link from one page of a list to the next.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pagination {
    pub next_cursor: Option<String>,
    pub has_next_page: bool,
}

/// The reply to `GET /catalog/gpus`.
#[derive(Deserialize)]
pub struct GpuTypes {
    pub gpus: Vec<GpuType>,
}

#[derive(Deserialize)]
struct PerCloud<T> {
    secure: Option<T>,
    community: Option<T>,
}

/// One GPU model, with its prices and stock.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuType {
    id: String,
    secure: bool,
    community: bool,
    price: PerCloud<Usd>,
    max_count: PerCloud<u32>,
    availability: Option<String>,
    data_centers: Option<Vec<DataCenter>>,
    cuda_versions: Option<Vec<CudaVersion>>,
}

#[derive(Deserialize)]
struct DataCenter {
    id: String,
    availability: String,
}

#[derive(Deserialize)]
struct CudaVersion {
    version: String,
    available: bool,
}

impl GpuType {
    /// `None` for a placeholder: Runpod lists prices for clouds that do not have the GPU.
    pub fn offer(self, cloud: Cloud) -> Option<Offer> {
        let (is_offered, price, max_count) = match cloud {
            Cloud::Secure => (self.secure, self.price.secure?, self.max_count.secure?),
            Cloud::Community => (self.community, self.price.community?, self.max_count.community?),
        };
        let data_centers =
            self.data_centers.filter(|centers| !centers.is_empty()).map(|mut centers| {
                centers.retain(|center| center.availability != "NONE");
                centers.sort_by_key(|center| {
                    ["LOW", "MEDIUM", "HIGH"]
                        .iter()
                        .rev()
                        .position(|level| *level == center.availability)
                });
                centers.into_iter().map(|center| center.id).collect()
            });
        let host_cuda = self
            .cuda_versions
            .into_iter()
            .flatten()
            .filter_map(|host| Some((host.version.parse().ok()?, host.available)));
        (is_offered && price > Usd::ZERO && max_count > 0).then(|| Offer {
            id: self.id,
            cloud,
            usd_per_gpu_hour: price,
            max_count,
            in_stock: self.availability.as_deref() != Some("NONE"),
            host_cuda: host_cuda.collect(),
            data_centers,
            ..Offer::default()
        })
    }
}

/// A network volume.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    pub data_center: String,
}

/// The reply to `GET /registries`.
#[derive(Deserialize)]
pub struct Registries {
    pub registries: Vec<Registry>,
}

/// A stored login for a container registry.
#[derive(Deserialize)]
pub struct Registry {
    pub id: String,
    pub name: String,
}

/// The reply to `GET /registries/delegations`.
#[derive(Deserialize)]
pub struct Delegations {
    pub delegations: Vec<Delegation>,
}

/// Permission for Runpod to pull from one repository in Amazon ECR.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Delegation {
    pub id: String,
    pub name: Option<String>,
    /// The number of the AWS account.
    pub aws_user: String,
    pub aws_region: String,
    pub docker_registry_uri: Option<String>,
    pub repository: String,
    #[serde(default)]
    pub tag: String,
}

/// The account's credit, and whether it is prepaid.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Balance {
    pub balance_amount: Usd,
    #[serde(default)]
    pub billing_mode: String,
}

/// The reply to `GET /billing/pods`.
#[derive(Deserialize)]
pub struct Bill {
    pub records: Vec<Charge>,
}

/// The amount billed for one pod on one day.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Charge {
    pub pod_id: String,
    pub start_time: String,
    pub total_amount: Usd,
}

/// The result of a command that was run through the exec call.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Executed {
    pub stdout: String,
    #[serde(default)]
    pub stderr: String,
    pub exit_code: Option<i32>,
}

/// One line of a pod's log. Its `source` is `system` or `container`.
#[derive(Deserialize)]
pub struct LogLine {
    pub source: String,
    pub line: String,
}
