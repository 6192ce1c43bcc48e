//! The simulator on loopback, and the controls that tests have over it.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::Value;

use super::cloud::Cloud;
use super::documents::problem;
use super::scenario::Scenario;
use crate::provider::Endpoint;
use crate::provider::rehearsal::process::{self, Server};
use crate::provider::rehearsal::{Fault, html_page, json_reply, query};
use crate::provider::runpod::account::URL_VARIABLE;
use crate::util::http::{Request, Response, header};
use crate::util::{Usd, lock, server};

/// A test's request to `/control`.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Control {
    State,
    /// Replaces these fields of the scenario.
    Set(serde_json::Map<String, Value>),
    Restart {
        pod: String,
        wipe: bool,
    },
    /// Removes a pod, as a lost host or someone in Runpod's console would.
    Remove(String),
    /// Changes what a running pod is billed.
    Price {
        pod: String,
        usd_per_hour: Usd,
    },
}

/// The main function of the simulator's process.
pub async fn run() -> std::io::Result<()> {
    let scenario: Scenario = process::read_scenario()?;
    let Scenario { sandbox, wipes_on_restart, .. } = scenario;
    let server = Server::bind(&scenario.scratch, URL_VARIABLE, sandbox, wipes_on_restart).await?;
    server.fleet.clock.set_offset_ms(scenario.clock_skew_s * 1000);
    let api = server.api.clone();
    let endpoint = Endpoint { proxy: format!("{api}/proxy/{{pod}}/{{port}}"), api };
    let cloud = Cloud::new(scenario, server.fleet.clone());
    server.run(endpoint, move |request| answer(cloud.clone(), request)).await
}

async fn answer(cloud: Arc<Cloud>, request: http::Request<Body>) -> http::Response<Body> {
    let Some(request) = server::buffered(request).await else {
        return html_page(413).map(Body::from);
    };
    if request.uri().path() == "/control" {
        return control(&cloud, &request).map(Body::from);
    }
    let followed = request
        .uri()
        .path()
        .strip_prefix("/v2/pods/")
        .and_then(|rest| rest.strip_suffix("/logs"))
        .map(String::from);
    let source = query(&request, "source").map(String::from);
    let effect = Fault::effect_on(&mut lock(&cloud.account).scenario.faults, &request);
    match (process::answer(cloud.clone(), effect, request).await, followed) {
        (Some(reply), Some(pod))
            if reply.status().is_success() && cloud.fleet.find(&pod).is_some() =>
        {
            let body = follow_log(cloud, pod, source).await;
            reply.map(|_| body)
        }
        (reply, _) => process::reply_or_cut(reply),
    }
}

/// Streams a pod's log for as long as the pod exists. As on Runpod, no headers are sent before the first line.
async fn follow_log(cloud: Arc<Cloud>, id: String, source: Option<String>) -> Body {
    let events = stream::unfold(0, move |sent: usize| {
        let cloud = cloud.clone();
        let id = id.clone();
        let source = source.clone();
        async move {
            loop {
                let events = cloud.log_events(&cloud.fleet.find(&id)?, source.as_deref());
                if events.len() > sent {
                    return Some((events[sent..].concat(), events.len()));
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    });
    let (first, rest) = Box::pin(events.fuse()).into_future().await;
    Body::from_stream(stream::iter(first).chain(rest).map(Ok::<_, std::io::Error>))
}

fn control(cloud: &Cloud, request: &Request) -> Response {
    if header(request.headers(), "authorization")
        != Some(&format!("Bearer {}", lock(&cloud.account).scenario.key))
    {
        return problem(401, "the API key is not valid");
    }
    let outcome = serde_json::from_slice(request.body()).and_then(|control| {
        match control {
            Control::State => {}
            Control::Restart { pod, wipe } => cloud.fleet.restart(&pod, wipe),
            Control::Remove(pod) => cloud.fleet.end(&pod, "elsewhere", true),
            Control::Price { pod, usd_per_hour } => cloud.fleet.change_price(&pod, usd_per_hour),
            Control::Set(fields) => {
                process::set_fields(&mut lock(&cloud.account).scenario, fields)?
            }
        }
        let faults = lock(&cloud.account).scenario.faults.clone();
        Ok(process::state_of(&cloud.fleet, &faults))
    });
    outcome.map_or_else(|error| problem(422, &error.to_string()), |state| json_reply(200, &state))
}
