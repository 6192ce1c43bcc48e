//! The list of providers. No other file names a provider's folder.

use std::sync::Arc;

use super::{Backend, Site, runpod, slurm, ssh, vast};
use crate::agent::SelfTerminator;
use crate::util::{Clock, Failure, Result};

macro_rules! providers {
    ($($backend:expr),*) => {
        /// Every provider. The first is used when `--on` is not given.
        pub static PROVIDERS: &[&dyn Backend] = &[$($backend),*];

        /// It does not go through `PROVIDERS`, which would link every provider's whole client into the agent.
        pub fn self_terminator(cloud: Option<&str>, clock: Clock) -> Result<Arc<dyn SelfTerminator>> {
            $(if cloud.is_none_or(|cloud| cloud == $backend.info().usage) {
                return $backend.self_terminator(clock);
            })*
            Err(Failure::input("there is no such provider", "name one that rents pods"))
        }
    };
}

providers![&runpod::Runpod, &vast::Vast, &ssh::Local, &ssh::Remote, &slurm::Slurm];

impl Site {
    /// The site that `export slurm` writes a script for.
    pub fn for_sbatch() -> Self {
        Self::of(&slurm::Slurm)
    }
}

/// The providers that the in-memory simulation of whole runs uses.
#[cfg(test)]
pub mod simulated {
    pub use super::runpod::simulator::{Cloud as RunpodCloud, PodKey, Scenario, StopTime};
    pub use super::runpod::{RunpodProvider, RunpodTerminator};
    pub use super::vast::simulator::{
        Cloud as VastCloud, Quirk, Scenario as VastScenario, SimOffer,
    };
    pub use super::vast::{VastProvider, VastTerminator};
    pub use crate::provider::bootstrap::DEADLINE_VARIABLE;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::CLOUD_KEY_VARIABLES;

    #[test]
    fn the_agent_hides_the_key_of_every_cloud_from_the_job() {
        assert!(Site::key_variables().count() > 0);
        for variable in Site::key_variables() {
            assert!(
                CLOUD_KEY_VARIABLES.contains(&variable),
                "add {variable} to CLOUD_KEY_VARIABLES in agent/environment.rs"
            );
        }
    }
}
