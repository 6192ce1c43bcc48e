//! What a provider tells the rest of gpudeploy about itself, before any connection is made.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use secrecy::SecretString;

use super::rehearsal::Simulator;
use super::{Account, Endpoint, Mount, OnMessage, Provider, ProviderError, Site, Target};
use crate::agent::SelfTerminator;
use crate::catalog::{Catalog, Offer};
use crate::cluster::NodeGpus;
use crate::cuda::Binary;
use crate::resolve::PodRequirements;
use crate::transfer::Bucket;
use crate::util::{Clock, Failure, Home, Result};

/// The fixed facts about a provider.
pub struct Info {
    /// How `--on` names it, such as `slurm` or `ssh://HOST`.
    pub usage: &'static str,
    /// Its name in messages. `None` uses the site as the user wrote it.
    pub title: Option<&'static str>,
    pub capabilities: Capabilities,
    /// `None` for the user's own machines.
    pub cloud: Option<CloudInfo>,
}

/// The API and environment variables of a cloud.
pub struct CloudInfo {
    /// The address of the real API. A run against any other address proves nothing about the cloud.
    pub api: &'static str,
    /// The variable that overrides that address.
    pub url_variable: &'static str,
    /// The variable that holds the account's key. It is never passed to a job.
    pub key_variable: &'static str,
    /// It refuses to rent a pod unless the account has credit for an hour of it.
    pub needs_hour_of_credit: bool,
    /// How long it may take to show that a pod has terminated itself.
    pub self_termination_time: Duration,
}

/// The ways in which providers differ. Code outside a provider's folder decides by these, and never by a name.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// Pods are billed to an account, have the GPU that was ordered, and lose their disk when terminated.
    pub is_rented: bool,
    /// The provider itself can stop a pod at a set time.
    pub has_stop_time: bool,
    /// Each offer is one host, which sets its own prices, bills traffic, and takes bids.
    pub is_market: bool,
    /// A pod can mount a network volume.
    pub has_volumes: bool,
    /// Jobs run in a container image. Otherwise they run on the machine itself.
    pub runs_image: bool,
    /// The provider picks a host that has the GPUs, and a bad host can be replaced by another.
    pub has_many_hosts: bool,
    /// A create can name hosts that must not be used.
    pub can_exclude_host: bool,
    /// A pod may wait in a queue, and gets a fixed time limit when it starts.
    pub has_queue: bool,
    /// One job can run on several nodes.
    pub can_span_nodes: bool,
    /// GPU types have names that the site chose, which need not be in the catalog.
    pub has_own_gpu_names: bool,
    /// Jobs see this machine's home folders, and run this machine's build as their agent.
    pub shares_disk: bool,
    /// Jobs run on this same machine, with its ports and its system libraries.
    pub is_this_machine: bool,
}

impl Capabilities {
    /// One remote machine that belongs to the user.
    pub const NONE: Self = Self {
        is_rented: false,
        has_stop_time: false,
        is_market: false,
        has_volumes: false,
        runs_image: false,
        has_many_hosts: false,
        can_exclude_host: false,
        has_queue: false,
        can_span_nodes: false,
        has_own_gpu_names: false,
        shares_disk: false,
        is_this_machine: false,
    };
}

/// Everything that is needed to connect to a provider.
pub struct Connection<'a> {
    pub target: &'a Target,
    pub account: Account,
    pub home: &'a Home,
    /// For a cloud. All the clouds of a run correct the same clock.
    pub clock: Clock,
    /// The account is on the provider's simulator, on loopback.
    pub is_rehearsal: bool,
    /// A file through which several processes share the provider's rate limit.
    pub shared_rate_limit: Option<&'a Path>,
}

/// A kind of provider, as the registry lists it. Only `info` and `connect` are required.
#[async_trait]
pub trait Backend: Sync {
    fn info(&self) -> &'static Info;

    fn connect(&self, connection: Connection<'_>) -> Result<Arc<dyn Provider>>;

    /// If this value of `--on` is for this provider, returns it in its standard spelling.
    fn parse_site(&self, text: &str) -> Option<String> {
        let name = self.info().usage;
        text.eq_ignore_ascii_case(name).then(|| name.into())
    }

    /// The provider's addresses, with any overrides from environment variables.
    fn endpoint(&self, site: &Site) -> Result<Endpoint> {
        Ok(Endpoint { api: site.to_string(), proxy: String::new() })
    }

    /// The account's key, or `None` if the user has not set one. A provider without keys returns an empty one.
    fn find_key(&self) -> Result<Option<SecretString>> {
        Ok(Some(SecretString::default()))
    }

    /// For a cloud: the built-in prices and their date, for when it cannot be asked.
    fn price_list(&self, _wanted: &PodRequirements, _catalog: &Catalog) -> (Vec<Offer>, String) {
        Default::default()
    }

    /// Called by the agent on a rented pod. Returns the code with which it terminates that pod.
    fn self_terminator(&self, _clock: Clock) -> Result<Arc<dyn SelfTerminator>> {
        Err(Failure::input("this provider does not rent pods", "name one that does"))
    }

    /// The simulator for `--rehearse`.
    fn simulator(&self) -> Option<&dyn Simulator> {
        None
    }

    fn cluster(&self) -> Option<&dyn Cluster> {
        None
    }

    /// The folder that holds the pods' folders, if those outlive their pods.
    fn pods_folder(&self, _home: &Home) -> Option<PathBuf> {
        None
    }

    /// A way to read `folder` of a network volume when no pod has it mounted.
    fn volume_as_bucket(
        &self,
        mount: &Mount,
        _data_center: &str,
        _folder: &str,
        _catalog: &Catalog,
    ) -> Result<Bucket> {
        Err(Failure::input(
            format!("volume {} cannot be read from here", mount.volume),
            "add --store",
        ))
    }

    /// Whether the provider may be able to pull this private image with no stored login.
    async fn may_pull_without_login(&self, _image: &str, _warn: OnMessage<'_>) -> bool {
        false
    }

    /// Waits until the shared rate limit has room for all the calls that start a pod.
    async fn wait_for_rate_limit(&self, _shared_rate_limit: &Path) {}
}

/// A provider that is a batch scheduler, for `gpus --on` and `export`.
#[async_trait]
pub trait Cluster: Sync {
    /// The GPUs of each node.
    async fn node_gpus(&self) -> Result<Vec<NodeGpus>, ProviderError>;

    /// The scheduler's options for a batch script that runs this program.
    async fn batch_options(
        &self,
        target: &Target,
        wanted: &PodRequirements,
        program: &[Binary],
        max_time: Duration,
        catalog: &Catalog,
        warn: OnMessage<'_>,
    ) -> Result<Vec<String>>;
}
