//! The simulator on loopback, and the controls that tests have over it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use serde::Deserialize;
use serde_json::Value;

use super::cloud::Cloud;
use super::documents::error;
use super::ports::Ports;
use super::scenario::Scenario;
use crate::catalog::Traffic;
use crate::provider::Endpoint;
use crate::provider::rehearsal::process::{self, Server};
use crate::provider::rehearsal::{Fault, html_page, json_reply};
use crate::provider::vast::URL_VARIABLE;
use crate::util::http::{Request, Response, header};
use crate::util::{lock, server};

/// A test's request to `/control`.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Control {
    State,
    /// Replaces these fields of the scenario.
    Set(serde_json::Map<String, Value>),
    /// Stops a pod, as a higher bid does.
    Outbid(String),
    /// Starts it again, as when that bid has gone.
    WinBack(String),
    /// Moves a pod to a new port. `stranger` is a server that gets the old one.
    Move {
        pod: String,
        stranger: Option<SocketAddr>,
    },
    /// Counts traffic that the job has made.
    Traffic {
        pod: String,
        more: Traffic,
    },
}

/// The main function of the simulator's process.
pub async fn run() -> std::io::Result<()> {
    let scenario: Scenario = process::read_scenario()?;
    let server = Server::bind(&scenario.scratch, URL_VARIABLE, scenario.sandbox, false).await?;
    let ports =
        Arc::new(Ports { containers: server.containers.clone(), strangers: Mutex::default() });
    let opening = ports.clone();
    let open_port = Box::new(move |cloud: &Arc<Cloud>| opening.open(cloud).ok());
    let cloud = Cloud::new(scenario, server.fleet.clone(), &server.api, open_port);
    let endpoint = Endpoint { api: server.api.clone(), proxy: String::new() };
    let serving = (cloud.clone(), ports.clone());
    tokio::select! {
        done = server.run(endpoint, move |request| answer(serving.clone(), request)) => done,
        () = ports.write_counters(&cloud) => Ok(()),
    }
}

async fn answer(
    (cloud, ports): (Arc<Cloud>, Arc<Ports>),
    request: http::Request<Body>,
) -> http::Response<Body> {
    let Some(request) = server::buffered(request).await else {
        return html_page(413).map(Body::from);
    };
    if request.uri().path() == "/control" {
        return control(&cloud, &ports, &request).map(Body::from);
    }
    let effect = Fault::effect_on(&mut lock(&cloud.account).scenario.faults, &request);
    process::reply_or_cut(process::answer(cloud, effect, request).await)
}

fn control(cloud: &Arc<Cloud>, ports: &Ports, request: &Request) -> Response {
    let bearer = format!("Bearer {}", lock(&cloud.account).scenario.key);
    if header(request.headers(), "authorization") != Some(&bearer) {
        return error(404, "not_found", "Invalid user key");
    }
    let outcome = serde_json::from_slice(request.body()).and_then(|control| {
        match control {
            Control::State => {}
            Control::Set(fields) => {
                process::set_fields(&mut lock(&cloud.account).scenario, fields)?
            }
            Control::Outbid(pod) => cloud.fleet.park(&pod),
            Control::WinBack(pod) => cloud.fleet.unpark(&pod),
            Control::Move { pod, stranger } => {
                let old = lock(&cloud.account).rentals.get(&pod).and_then(|rental| rental.socket);
                lock(&ports.strangers).extend(old.zip(stranger));
                cloud.change_address(&pod);
            }
            Control::Traffic { pod, more } => _ = cloud.fleet.add_traffic(&pod, more),
        }
        let faults = lock(&cloud.account).scenario.faults.clone();
        Ok(process::state_of(&cloud.fleet, &faults))
    });
    outcome.map_or_else(
        |why| error(400, "invalid_args", &why.to_string()),
        |state| json_reply(200, &state),
    )
}
