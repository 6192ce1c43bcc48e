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
    pub use super::runpod::simulator::{Cloud, Effect, Hosts, PodKey, Scenario, SimPod};
    pub use super::runpod::{RunpodProvider, RunpodTerminator};
}
