//! Providers: the clouds and machines that pods run on.
//!
//! Each provider is a private folder that implements [`Backend`] and [`Provider`], and one line in `registry.rs`.
//! Other code reaches it through a [`Site`], and decides by its [`Capabilities`].

mod account;
mod backend;
mod bootstrap;
mod error;
pub mod kubectl;
mod logged;
mod name;
mod pod;
mod providers;
mod registry;
pub mod rehearsal;
pub mod self_hosted;
mod services;
mod site;

mod runpod;
mod slurm;
mod ssh;
mod vast;

use std::sync::Arc;

use async_trait::async_trait;

pub use account::{Account, Endpoint};
pub use backend::{Backend, Capabilities, CloudInfo, Cluster, Connection, Info};
pub use bootstrap::EXIT_ONCE;
pub use error::{BootFailure, CreateError, ErrorKind, ProviderError, Refusal};
pub use name::PodName;
pub use pod::{Address, Mount, Pod, PodSpec};
pub use providers::{Member, Providers};
pub use registry::self_terminator;
#[cfg(test)]
pub use registry::simulated;
pub use services::{Billing, Charge, ExecTest, Question, Registries, SelfTest, Volumes};
pub use site::{Site, Sites, Target};

use crate::catalog::{Catalog, Offer};
use crate::cuda::Binary;
use crate::protocol::Link;
use crate::protocol::bundle::Bundle;
use crate::resolve::{Plan, PodRequirements};
use crate::util::{Clock, Failure, Time};

/// A callback for one line of progress or one warning.
pub type OnMessage<'a> = &'a (dyn for<'s> Fn(&'s str) + Sync);

/// A connection to one account of a provider: everything that a run does with its pods.
#[async_trait]
pub trait Provider: Send + Sync {
    /// The provider's time, corrected by its replies. All deadlines are in this time.
    fn clock(&self) -> &Clock;

    /// Tells two keys apart without revealing either. Empty for a provider that has no keys.
    fn key_fingerprint(&self) -> String {
        String::new()
    }

    /// For a cloud: what is for rent now. It may leave out what cannot suit the job.
    async fn offers(
        &self,
        _wanted: &PodRequirements,
        _program: &[Binary],
        _catalog: &Catalog,
    ) -> Result<Vec<Offer>, ProviderError> {
        Ok(Vec::new())
    }

    /// For the user's own machines: the pods to try for this program, best first.
    async fn plan(
        &self,
        _wanted: &PodRequirements,
        _program: &[Binary],
        _catalog: &Catalog,
    ) -> Result<Plan, ProviderError> {
        Ok(Plan::default())
    }

    /// Creates a pod. A request that may have taken effect must never be sent again: it could rent a second pod.
    async fn create(&self, spec: &PodSpec<'_>) -> Result<Pod, CreateError>;

    /// Returns `None` only when the pod is confirmed gone.
    async fn get(&self, id: &str) -> Result<Option<Pod>, ProviderError> {
        Ok(self.list().await?.into_iter().find(|pod| pod.id == id))
    }

    /// All the account's pods, including those that gpudeploy did not create.
    async fn list(&self) -> Result<Vec<Pod>, ProviderError>;

    /// Tells the provider the deadline in `name`, and returns once that is confirmed.
    async fn set_deadline(&self, id: &str, name: &PodName) -> Result<(), ProviderError>;

    /// Moves the stop time of a pod that has one, and returns once the new time has been read back.
    async fn set_stop_time(&self, _id: &str, _at: Time) -> Result<(), ProviderError> {
        let failure = Failure::input("this provider has no stop time", "use --no-stop-time");
        Err(ProviderError { kind: ErrorKind::Rejected, failure })
    }
    /// Asks once for the pod to be terminated. A pod that is already gone is not an error.
    async fn terminate(&self, id: &str) -> Result<(), ProviderError>;

    /// Removes a folder that a pod left on a disk that outlives it.
    async fn remove_folder(&self, _name: &str) {}

    /// Whether a pod that shows no container ever had one. `None` if that cannot be found out now.
    async fn ever_started(&self, _id: &str) -> Option<bool> {
        Some(true)
    }

    /// Tells of a pod that another process may have just created. A cloud that is slow to show it must not call it gone.
    fn note_created(&self, _id: &str, _at: Time) {}

    /// The link to a pod's agent. Nothing is sent yet.
    fn link(&self, id: &str, port: u16, token: &str, address: Option<&Address>) -> Arc<Link>;

    /// What `boot` found out that a later `link` needs. `None` where the pod's id is enough.
    fn address(&self, _id: &str) -> Option<Address> {
        None
    }

    /// Delivers the agent if `create` did not, and returns once it answers. The caller sets the time limit.
    async fn boot(
        &self,
        id: &str,
        link: &Link,
        agent: &Bundle,
        catalog: &Catalog,
        on_step: OnMessage<'_>,
    ) -> Result<(), BootFailure>;

    fn billing(&self) -> Option<&dyn Billing> {
        None
    }

    fn volumes(&self) -> Option<&dyn Volumes> {
        None
    }

    fn registries(&self) -> Option<&dyn Registries> {
        None
    }

    fn self_test(&self) -> Option<&dyn SelfTest> {
        None
    }
}
