//! The simulator on loopback, and the controls that tests have over it.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::cloud::Cloud;
use super::documents::{html_page, json_reply, problem};
use super::routes::query;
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

pub async fn answer(cloud: Arc<Cloud>, request: http::Request<Body>) -> http::Response<Body> {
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
    // In a task of its own, so that a caller who hangs up does not undo the call.
    let handling = cloud.clone();
    match (
        tokio::spawn(async move { handling.handle(request).await }).await.ok().flatten(),
        followed,
    ) {
        (Some(reply), Some(pod)) if reply.status().is_success() && cloud.find(&pod).is_some() => {
            let body = follow_log(cloud, pod, source).await;
            reply.map(|_| body)
        }
        (Some(reply), _) => reply.map(Body::from),
        (None, _) => http::Response::new(Body::from_stream(stream::iter([Err::<&[u8], _>(
            std::io::Error::other("cut"),
        )]))),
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
                let events = cloud.log_events(&cloud.find(&id)?, source.as_deref());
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
            Control::Restart { pod, wipe } => cloud.restart(&pod, wipe),
            Control::Remove(pod) => cloud.end(&pod, "elsewhere", true),
            Control::Price { pod, usd_per_hour } => cloud.change_price(&pod, usd_per_hour),
Control::Set(fields) => {
                let mut account = lock(&cloud.account);
                let mut scenario = json!(account.scenario);
                for (name, value) in fields {
                    scenario[name] = value;
                }
                account.scenario = serde_json::from_value(scenario)?;
            }
        }
        let account = lock(&cloud.account);
        Ok(json!({ "now": cloud.clock.now(), "pods": account.pods, "journal": account.journal, "faults": account.scenario.faults }))
    });
    outcome.map_or_else(|error| problem(422, &error.to_string()), |state| json_reply(200, &state))
}
