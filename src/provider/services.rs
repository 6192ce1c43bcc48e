//! Optional services of a provider.

use async_trait::async_trait;

use super::{PodName, ProviderError};
use crate::util::{Failure, Time, Usd};

/// What a provider has billed for one pod on one day.
pub struct Charge {
    pub pod: String,
    pub day: Time,
    pub amount: Usd,
}

/// The account's credit and bill.
#[async_trait]
pub trait Billing: Send + Sync {
    /// The credit of a prepaid account. `None` if it is unknown: the key may not be allowed to read it.
    async fn balance(&self) -> Option<Usd>;
    /// The provider's own bill, for each pod and day. It may be an hour or more behind.
    async fn charges(&self, since: Time) -> Result<Vec<Charge>, ProviderError>;
}

/// Network volumes, for `--volume`.
#[async_trait]
pub trait Volumes: Send + Sync {
    async fn data_center_of(&self, volume: &str) -> Result<String, Failure>;
}

/// Logins for container registries that are stored with the provider, for `--registry-auth`.
#[async_trait]
pub trait Registries: Send + Sync {
    /// Returns the id of the login that has this id or name.
    async fn find_login(&self, wanted: &str) -> Result<String, Failure>;
}

/// Calls that only `selftest` makes, to measure limits that the provider does not document.
/// A request that is over a limit fails with [`super::ErrorKind::TooLarge`].
#[async_trait]
pub trait SelfTest: Send + Sync {
    /// The size in bytes of an ordinary create request.
    fn create_size(&self) -> usize;
    /// Sends a create of this size for a GPU that does not exist. `Ok` if it is refused for anything but its size.
    async fn try_create(&self, name: &PodName, bytes: usize) -> Result<(), ProviderError>;
    /// Create sizes to try above that, around the limits that the provider has documented.
    fn larger_create_sizes(&self) -> &'static [usize];

    async fn has_log(&self, id: &str) -> Result<bool, ProviderError>;

    /// `None` for a provider that has no exec call.
    fn exec(&self) -> Option<&dyn ExecTest> {
        None
    }

    /// The answer to a question about this running pod. `None` if the question is not one for this provider.
    async fn observe(
        &self,
        _question: Question,
        _id: &str,
    ) -> Option<Result<String, ProviderError>> {
        None
    }
}

/// Things that a market does not document, and that gpudeploy is built not to depend on.
#[derive(Clone, Copy, Debug)]
pub enum Question {
    VariableSize,
    NewPodVisible,
    LogDelay,
    PullBilled,
    ScheduledDelete,
}

/// The provider's exec call, which is a second way for the agent to reach a pod.
#[async_trait]
pub trait ExecTest: Send + Sync {
    /// The size in bytes of one part of the agent.
    fn part_size(&self) -> usize;

    /// Sends one such part, and checks that it arrives intact.
    async fn try_part(&self, id: &str, part: &[u8]) -> Result<(), ProviderError>;

    /// A script that exits 0 on a pod whose agent came through the receiver, and not through exec.
    fn came_by_receiver_script(&self) -> &'static str;
}
