//! A simulated Runpod for rehearsals and tests, with the faults that users of the real one report.
//!
//! Only the API, the proxy and the hosts are simulated. What runs in a pod is the real bootstrap and agent.

mod cloud;
mod create;
mod documents;
mod rehearsal;
mod routes;
mod scenario;
#[cfg(unix)]
mod server;
mod update;

#[cfg(test)]
pub use cloud::Cloud;
pub use rehearsal::{RunpodSimulator, answer_once_gone};
#[cfg(test)]
pub use scenario::{PodKey, Scenario, StopTime};
