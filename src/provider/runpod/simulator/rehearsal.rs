//! The client's side of a simulator that it starts for one run.

use super::documents::problem;
use super::scenario::Scenario;
use crate::provider::Backend;
use crate::provider::rehearsal::{Rehearsal, RehearsalSpec, Simulator, Volume, json_reply};
use crate::provider::runpod::Runpod;
use crate::util::Result;
use crate::util::http::{Request, Response};

/// Starts and serves the simulated Runpod.
pub struct RunpodSimulator;

fn scenario_for(spec: RehearsalSpec) -> Scenario {
    let data_center = spec.data_center.clone().unwrap_or_else(|| "EU-RO-1".into());
    let volume = spec.volume.map(|(id, folder)| Volume { id, data_center, folder });
    Scenario {
        key: spec.key,
        scratch: spec.scratch,
        sandbox: spec.host.container.is_none(),
        data_centers: spec.data_center.into_iter().collect(),
        volumes: volume.into_iter().collect(),
        hosts: vec![spec.host],
        ..Scenario::default()
    }
}

#[async_trait::async_trait]
impl Simulator for RunpodSimulator {
    #[cfg(unix)]
    async fn serve(&self) -> std::io::Result<()> {
        super::server::run().await
    }

    fn start(&self, spec: RehearsalSpec) -> Result<Rehearsal> {
        let scenario = scenario_for(spec);
        Rehearsal::start(Runpod.info().usage, &scenario.key, &scenario)
    }
}

/// What the simulator would say if it had no pod.
pub fn answer_once_gone(request: &Request) -> Response {
    if request.method() == "GET" && request.uri().path() == "/v2/pods" {
        json_reply(200, &serde_json::json!({ "pods": [] }))
    } else {
        problem(404, "the simulator has exited")
    }
}
