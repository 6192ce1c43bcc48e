//! Turns flags and a job file into a [`Job`]. Start reading at [`prepare::prepare`].
//!
//! Two words are used throughout. A file's *place* is its path on the pod, relative to the job's folder.
//! Its *source* is its path on this machine.

pub mod addresses;
pub mod again;
mod caps;
pub mod command;
mod commit;
pub mod environment;
mod gitignored;
pub mod identity;
mod ignored_failures;
pub mod init;
pub mod install;
pub mod job_file;
pub mod libraries;
mod lints;
mod pod_options;
mod pod_requirements;
pub mod prepare;
pub mod profile;
pub mod programs;
#[cfg(test)]
mod schema;
pub mod settings;
mod settings_checks;
mod shell;
pub mod software;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::addresses::PrivateUrls;
pub use self::caps::Caps;
pub use self::commit::Commit;
use self::identity::Identity;
pub use self::pod_requirements::DEFAULT_VRAM_GB;
use crate::catalog::sizing::Profile;
use crate::cuda::Binary;
use crate::protocol;
use crate::provider::{Capabilities, Mount, Site, Target};
use crate::resolve::{Candidate, PodRequirements};
use crate::transfer::Digest;
use crate::util::Usd;

/// A job as the ledger stores it: all that another process needs to continue the run. It holds no secret.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    /// What a pod must have to run the job.
    pub wanted: PodRequirements,
    /// The instructions that each pod's agent gets.
    pub on_pod: protocol::Job,
    /// Each upload's place on the pod, and its source.
    pub uploads: Vec<(String, PathBuf)>,
    /// Local files whose GPU code decides the plan, each with the name to report it by.
    pub inspect: Vec<(String, PathBuf)>,
    /// Local wheels and folders whose GPU code also decides the plan.
    pub packages: Vec<PathBuf>,
    /// The GPU code of the image and the requirements, as it was found before renting.
    pub software: Vec<Binary>,
    /// The names of the secret variables. Their values stay in the environment.
    pub secrets: Vec<String>,
    pub disk_gb: u32,
    /// The disk's price, unless a candidate has its own.
    pub disk_usd_per_hour: Usd,
    pub mount: Option<Mount>,
    /// The provider's id of the login for a private image.
    pub registry: Option<String>,
    /// The same for each of the other clouds, by its name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub other_registries: BTreeMap<String, String>,
    /// The bucket that results are saved in, as `s3://BUCKET/PREFIX`.
    pub bucket: Option<String>,
    pub boot_timeout: Duration,
    /// How many pods to try.
    pub attempts: u32,
    pub wait_for_stock: Option<Duration>,
    /// The job file's canonical path.
    pub file: Option<PathBuf>,
    pub identity: Identity,
    /// Where the job runs.
    #[serde(
        rename = "own",
        serialize_with = "Target::serialize_stored",
        deserialize_with = "Target::deserialize_stored"
    )]
    pub target: Target,
    pub profile: Profile,
    /// The port of this machine that is forwarded to the job's port. Zero means any free port.
    pub local_port: Option<u16>,
    /// The provider is not told when to stop the pods.
    pub no_stop_time: bool,
    /// Files travel between this machine and the pod, even with a bucket.
    pub direct: bool,
    /// The digest of the list of its uploads, once they are fixed. Releases before this field sent the files as they were then.
    pub upload_manifest: Option<Digest>,
    /// For each `sync`, the digest of the list of what it changed.
    pub syncs: Vec<Digest>,
    /// The job file's folder, or else the one that the job was launched in.
    pub folder: Option<PathBuf>,
    /// The flags and the job file, merged, from which the job can be prepared again.
    pub settings: serde_json::Value,
    pub params: BTreeMap<String, String>,
    /// Each program from outside the job's folder, as the command names it, with its name on the pod.
    pub moved_programs: BTreeMap<String, String>,
    /// The git commit of the job's folder.
    pub commit: Option<Commit>,
    #[serde(skip)]
    pub private: PrivateUrls,
}

impl Job {
    /// Whether the store stands between this machine and the pod.
    pub fn goes_through_store(&self) -> bool {
        self.bucket.is_some() && !self.direct && self.capabilities().is_rented
    }

    /// The capabilities of the provider that it runs on, or of the first of its clouds.
    pub fn capabilities(&self) -> Capabilities {
        self.target.site.capabilities()
    }

    pub fn registry_at(&self, site: &Site) -> Option<&str> {
        match *site == self.target.site {
            true => self.registry.as_deref(),
            false => self.other_registries.get(&site.to_string()).map(String::as_str),
        }
    }

    pub fn disk_rate(&self, pod: &Candidate) -> Usd {
        pod.disk_usd_per_hour.unwrap_or(self.disk_usd_per_hour)
    }

    /// The hourly price of the job on this pod, with the disk.
    pub fn rate(&self, pod: &Candidate) -> Usd {
        pod.usd_per_hour + self.disk_rate(pod)
    }

    /// What its pods get that their hosts must not read.
    pub fn credentials(&self) -> Vec<&'static str> {
        let has_input_keys =
            self.on_pod.inputs.iter().any(|input| input.needs_key || input.has_secret);
        let kinds = [
            (!self.secrets.is_empty(), "its secrets"),
            (self.bucket.is_some(), "the store's credentials"),
            (has_input_keys, "the inputs' credentials"),
            (self.private.notify.is_some(), "the address of --notify"),
        ];
        kinds.into_iter().filter(|(has_it, _)| *has_it).map(|(_, kind)| kind).collect()
    }

    pub fn upload_names(&self) -> Vec<String> {
        self.uploads.iter().map(|(place, _)| place.clone()).collect()
    }

    /// A user who names a checkpoint tells us that the job can safely be started again.
    pub fn can_resume(&self) -> bool {
        !self.on_pod.checkpoints.is_empty()
    }
}
