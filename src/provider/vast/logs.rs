//! A pod's log. Vast puts a copy at a public address some time after it is asked.

use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::api::{Api, escape};
use super::error::ApiError;
use super::pacing::Call;
use crate::util::time::secs;
use crate::util::{Backoff, http as net};

const LONGEST_WAIT: Duration = secs(20);

/// Whose log.
#[derive(Clone, Copy)]
pub enum Source {
    Container,
    Host,
}

/// The last lines of the log.
pub async fn read(api: &Api, id: &str, source: Source) -> Result<String, ApiError> {
    let body = match source {
        Source::Container => json!({ "tail": "200" }),
        Source::Host => json!({ "daemon_logs": "true" }),
    };
    let path = format!("/api/v0/instances/request_logs/{}/", escape(id));
    let url: String =
        api.field(&mut api.call(Call::Logs, "PUT", &path, Some(&body)).await?, "result_url")?;
    // The agent's certificate is known by this log, so nobody on the way may be able to change it.
    if api.account.endpoint.api.starts_with("https:") && !url.starts_with("https:") {
        return Err(ApiError::Unclear("the log's address is not https".into()));
    }
    let started = Instant::now();
    let mut backoff = Backoff::new(Duration::from_millis(100), secs(1));
    while started.elapsed() < LONGEST_WAIT {
        // It is another server, so it gets no key.
        let reply = async { api.http.send(net::request("GET", &url, &[], "")?, secs(10)).await };
        match reply.await {
            Ok(reply) if reply.status() == 200 => {
                return Ok(String::from_utf8_lossy(reply.body()).into_owned());
            }
            _ => backoff.wait().await,
        }
    }
    Err(ApiError::Unclear("the pod's log did not arrive".into()))
}
