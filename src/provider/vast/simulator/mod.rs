//! A simulated Vast.ai for rehearsals and tests, with the habits and faults that users of the real one report.
//!
//! Only the API, the public ports and the hosts are simulated. What runs in a pod is the real bootstrap and agent.

mod cloud;
mod create;
mod documents;
#[cfg(unix)]
mod ports;
mod routes;
mod scenario;
mod search;
#[cfg(unix)]
mod server;

use serde_json::json;

#[cfg(test)]
pub use cloud::Cloud;
pub use scenario::Scenario;
#[cfg(test)]
pub use scenario::{Quirk, SimOffer};

use crate::provider::rehearsal::{Rehearsal, RehearsalSpec, Simulator, json_reply};
use crate::util::Result;
use crate::util::http::{Request, Response};

/// Starts and serves the simulated Vast.
pub struct VastSimulator;

#[async_trait::async_trait]
impl Simulator for VastSimulator {
    #[cfg(unix)]
    async fn serve(&self) -> std::io::Result<()> {
        server::run().await
    }

    fn start(&self, spec: RehearsalSpec) -> Result<Rehearsal> {
        let scenario = Scenario {
            offers: Some(scenario::listed_offers(spec.gpu_count, spec.data_center.as_deref())),
            key: spec.key,
            scratch: spec.scratch,
            sandbox: spec.host.container.is_none(),
            host: spec.host,
            ..Scenario::default()
        };
        Rehearsal::start(super::NAME, &scenario.key, &scenario)
    }
}

/// What the simulator would say if it had no pod.
pub fn answer_once_gone(request: &Request) -> Response {
    match (request.method().as_str(), request.uri().path()) {
        ("GET", "/api/v1/instances/") => json_reply(200, &json!({ "instances": [] })),
        ("GET", _) => json_reply(200, &json!({ "instances": null })),
        _ => documents::error(404, "no_such_instance", "the simulator has exited"),
    }
}
