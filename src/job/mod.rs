//! A job as the ledger keeps it: all that another process needs to carry the run on. It holds no secret.

mod caps;
pub mod command;
pub mod environment;
mod gitignored;
pub mod identity;
pub mod init;
pub mod install;
pub mod job_file;
pub mod libraries;
mod lints;
mod pod_requirements;
pub mod prepare;
pub mod profile;
pub mod programs;
pub mod settings;
mod shell;
pub mod software;

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::caps::Caps;
use self::identity::Identity;
use crate::catalog::sizing::Profile;
use crate::cuda::Binary;
use crate::protocol;
use crate::provider::Mount;
use crate::provider::{Capabilities, Target};
use crate::resolve::PodRequirements;
use crate::util::Usd;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub wanted: PodRequirements,
    /// What each pod's agent is told.
    pub on_pod: protocol::Job,
    /// Each upload's place on the pod, and its source.
    pub uploads: Vec<(String, PathBuf)>,
    /// Local files whose GPU code decides the plan, each with the name to report it by.
    pub inspect: Vec<(String, PathBuf)>,
    /// Wheels and folders that do so too.
    pub packages: Vec<PathBuf>,
    /// The GPU code of the image and the requirements, as it was found before renting.
    pub software: Vec<Binary>,
    /// Names only; the values stay in the environment.
    pub secrets: Vec<String>,
    pub disk_gb: u32,
    pub disk_usd_per_hour: Usd,
    pub mount: Option<Mount>,
    pub registry: Option<String>,
    /// `s3://BUCKET/PREFIX`.
    pub bucket: Option<String>,
    pub boot_timeout: Duration,
    pub attempts: u32,
    pub wait_for_stock: Option<Duration>,
    /// The job file, by its real path.
    pub file: Option<PathBuf>,
    pub identity: Identity,
    #[serde(
        rename = "own",
        serialize_with = "Target::serialize_stored",
        deserialize_with = "Target::deserialize_stored"
    )]
    pub target: Target,
    pub profile: Profile,
    /// Where the job's port is offered on this machine; 0 for any.
    pub local_port: Option<u16>,
}

impl Job {
    /// The capabilities of the provider that it runs on.
    pub fn capabilities(&self) -> Capabilities {
        self.target.site.capabilities()
    }

    pub fn upload_names(&self) -> Vec<String> {
        self.uploads.iter().map(|(place, _)| place.clone()).collect()
    }

    /// Naming a checkpoint is the user's word that the job can be started again.
    pub fn can_resume(&self) -> bool {
        !self.on_pod.checkpoints.is_empty()
    }
}
