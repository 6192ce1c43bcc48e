//! What the providers' simulators share: the description of a simulated host, and the sandbox or container that it runs in.

mod download_settings;
mod engine;
pub(super) mod sandbox;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Child;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use download_settings::DownloadSettings;
pub use engine::{ContainerPlan, Engine, full_name, is_local_name};
pub use sandbox::Hidden;

use super::Account;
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
    /// The folder for the pods' disks.
    pub scratch: PathBuf,
    pub data_center: Option<String>,
    /// The id of the job's volume, and the folder that stands in for it.
    pub volume: Option<(String, PathBuf)>,
    pub host: HostPlan,
}

/// A simulator that was started for one run. It lives at least as long as this value.
pub struct Rehearsal {
    pub account: Account,
    pub is_sandboxed: bool,
    pub(super) _child: Child,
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
