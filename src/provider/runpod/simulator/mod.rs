//! A simulated Runpod for rehearsals and tests, with the faults that users of the real one report.
//!
//! Only the API, the proxy and the hosts are simulated. What runs in a pod is the real bootstrap and agent.

mod cloud;
#[cfg(unix)]
mod container;
mod create;
mod documents;
#[cfg(unix)]
mod keeper;
#[cfg(unix)]
mod process;
mod rehearsal;
mod routes;
mod scenario;
mod server;
mod update;

#[cfg(test)]
pub use cloud::{Cloud, Hosts, SimPod};

pub use rehearsal::{RunpodSimulator, ToRehearsal};
#[cfg(test)]
pub use scenario::{Effect, PodKey, Scenario, StopTime};
