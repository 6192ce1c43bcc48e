//! What the providers' simulators share: their pods and faults, and the sandbox or container that a simulated host runs.

mod client;
#[cfg(unix)]
mod containers;
mod download_settings;
mod engine;
mod faults;
mod fleet;
#[cfg(unix)]
mod keeper;
#[cfg(unix)]
pub(super) mod process;
mod sandbox;

use std::collections::BTreeMap;
use std::path::PathBuf;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use client::{Rehearsal, ToRehearsal};
#[cfg(unix)]
pub(super) use containers::Containers;
pub use download_settings::DownloadSettings;
pub use engine::{ContainerPlan, Engine, full_name, is_local_name};
pub use faults::{Effect, Fault, SimulatedApi, answer_under, html_page, json_reply, query};
pub use fleet::{Fleet, Hosts, Launch, Metering, SimPod};
pub use sandbox::Hidden;

use crate::cuda::Version;
use crate::util::Result;

/// A provider's simulator. It runs as a process of its own, so that a rehearsed pod outlives its client as a real one does.
#[async_trait]
pub trait Simulator: Sync {
    /// Starts that process.
    fn start(&self, spec: RehearsalSpec) -> Result<Rehearsal>;
    /// The main function of that process.
    #[cfg(unix)]
    async fn serve(&self) -> std::io::Result<()>;
}

/// The pod and volume that a simulator must provide for one rehearsal.
pub struct RehearsalSpec {
    /// The key of the simulated account.
    pub key: String,
    /// The number of GPUs that the job asks for.
    pub gpu_count: u32,
    /// The folder for the pods' disks.
    pub scratch: PathBuf,
    pub data_center: Option<String>,
    /// The id of the job's volume, and the folder that stands in for it.
    pub volume: Option<(String, PathBuf)>,
    pub host: HostPlan,
}

/// A simulated network volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    pub id: String,
    pub data_center: String,
    pub folder: PathBuf,
}

/// The behaviour of one simulated host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostPlan {
    /// How long the image takes to pull.
    pub pull_ms: u64,
    /// How long the proxy takes to find a started container.
    pub route_ms: u64,
    /// The pod bills, and its container never starts.
    pub is_stuck: bool,
    /// The provider reports no container, though one runs.
    pub hides_runtime: bool,
    /// Lines that the host adds to the pod's log.
    pub system_log: Vec<String>,
    /// The host's CUDA version. `None` gives the oldest version that satisfies the order.
    pub cuda: Option<Version>,
    /// Load the `libcuda` that the environment points to, instead of simulating a GPU.
    pub uses_driver: bool,
    pub env: BTreeMap<String, String>,
    /// For a sandbox: the root folder to use instead of this machine's.
    pub root: Option<PathBuf>,
    /// More files and folders to mount read-only, by their path in the pod.
    pub mounts: BTreeMap<String, PathBuf>,
    /// Start the pod in a real container.
    pub container: Option<ContainerPlan>,
}
