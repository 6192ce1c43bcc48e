//! Simulated pods in real containers, started with podman or Docker.

use serde::{Deserialize, Serialize};

/// How a simulated host starts its container.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ContainerPlan {}
