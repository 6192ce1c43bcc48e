//! A Runpod to rehearse and test against, as awkward as the real one is reported to be.
//!
//! Only the API, the proxy and the hosts are simulated. What runs in a pod is the real bootstrap and agent.

mod cloud;
#[cfg(unix)]
mod container;
mod documents;
mod download_settings;
mod engine;
#[cfg(unix)]
mod keeper;
#[cfg(unix)]
mod process;
mod rehearsal;
mod routes;
mod sandbox;
mod scenario;
mod server;

#[cfg(test)]
pub use cloud::{Cloud, Hosts, SimPod};
pub use download_settings::DownloadSettings;
pub use engine::{ContainerPlan, Engine, full_name, is_local_name};
#[cfg(unix)]
pub use process::run;
pub use rehearsal::{Rehearsal, ToRehearsal};
pub use sandbox::Hidden;
#[cfg(test)]
pub use scenario::{Effect, PodKey};
pub use scenario::{HostPlan, Scenario, Volume};
