//! The list of providers. No other file names a provider's folder.

use super::{Backend, Site, runpod, slurm, ssh};

/// Every provider. The first is used when `--on` is not given.
pub static PROVIDERS: &[&dyn Backend] =
    &[&runpod::Runpod, &ssh::Local, &ssh::Remote, &slurm::Slurm];

impl Site {
    /// The site that `export slurm` writes a script for.
    pub fn for_sbatch() -> Self {
        Self::of(&slurm::Slurm)
    }
}

/// The provider that the in-memory simulation of whole runs uses.
#[cfg(test)]
pub mod simulated {
    pub use super::runpod::bootstrap::DEADLINE_VARIABLE;
    pub use super::runpod::simulator::{Cloud, Effect, Hosts, PodKey, Scenario, SimPod, StopTime};
    pub use super::runpod::{RunpodProvider, RunpodTerminator};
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
