//! A pod's log stream, which is the only place where a failed pull or a refused container shows.

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::time::Duration;

use futures_util::StreamExt;
use sse_stream::SseStream;
use tokio::time::{sleep, timeout};

use super::api::Api;
use super::error::ApiError;
use super::pod_path;
use super::wire::LogLine;
use crate::util::Backoff;
use crate::util::http as net;
use crate::util::time::secs;

async fn open(api: &Api, id: &str, query: &str, resume: Option<&str>) -> Option<net::Stream> {
    api.wait_for_quota().await.ok()?;
    let headers: Vec<_> = [("accept", "text/event-stream")]
        .into_iter()
        .chain(resume.map(|last| ("last-event-id", last)))
        .collect();
    let request =
        api.request("GET", &format!("{}/logs?{query}", pod_path(id)), &headers, None).ok()?;
    let sent = tokio::time::Instant::now();
    let reply = api.http.stream(request, secs(600)).await;
    let status = reply
        .as_ref()
        .map_or_else(ToString::to_string, |reply| reply.status().as_u16().to_string());
    tracing::debug!(ms = sent.elapsed().as_millis(), "GET {}/logs: {status}", pod_path(id));
    reply.ok()
}

fn lines(
    stream: net::Stream,
) -> impl futures_util::Stream<Item = (Option<String>, LogLine)> + Unpin {
    let events = SseStream::from_bytes_stream(stream.into_body().map(Ok::<_, Infallible>));
    events.filter_map(|event| {
        std::future::ready(
            event.ok().and_then(|event| Some((event.id, serde_json::from_str(&event.data?).ok()?))),
        )
    })
}

/// Passes each line to `watch` until that returns `Break`. It reconnects as often as needed.
pub async fn follow<T>(
    api: &Api,
    id: &str,
    mut watch: impl FnMut(&LogLine) -> ControlFlow<T>,
) -> T {
    let mut resume = None;
    let mut backoff = Backoff::new(secs(1), secs(8));
    loop {
        match open(api, id, "tail=500", resume.as_deref()).await {
            // A restricted key may not read logs. The boot timeout still applies.
            Some(stream) if stream.status() == 403 => {
                sleep(secs(300)).await;
                backoff = Backoff::new(secs(8), secs(8));
                continue;
            }
            Some(stream) if stream.status().is_success() => {
                let mut lines = lines(stream);
                while let Some((event, line)) = lines.next().await {
                    resume = event.or(resume);
                    if let ControlFlow::Break(found) = watch(&line) {
                        return found;
                    }
                }
            }
            _ => {}
        }
        backoff.wait().await;
    }
}

/// How long to wait for the container's log, after the system log has been tried.
const SECOND_SOURCE_TIMEOUT: Duration = secs(3);
const LOG_TIMEOUT: Duration = secs(15);

/// Whether this source has a line. Runpod sends no headers until it has one, so the caller must set a time limit.
async fn has_line(api: &Api, id: &str, source: &str) -> Result<bool, ApiError> {
    let stream = open(api, id, &format!("source={source}&tail=1"), None).await;
    let stream = stream.ok_or_else(|| ApiError::Unclear("the log did not open".into()))?;
    match stream.status().as_u16() {
        200 => Ok(lines(stream).any(|(_, line)| std::future::ready(line.source == source)).await),
        status @ (403 | 404 | 410) => Err(ApiError::Refused { status, detail: "no log".into() }),
        status => Err(ApiError::Unclear(status.to_string())),
    }
}

pub async fn has_container_line(api: &Api, id: &str) -> Result<bool, ApiError> {
    timeout(LOG_TIMEOUT, has_line(api, id, "container")).await.unwrap_or(Ok(false))
}

/// Whether the container ever started, judged by the line that the bootstrap prints first. An empty log proves that it
/// did not only if the system log does answer.
pub async fn container_has_started(api: &Api, id: &str) -> Result<bool, ApiError> {
    api.wait_for_quota().await?;
    let system = timeout(LOG_TIMEOUT, has_line(api, id, "system")).await;
    let container = timeout(SECOND_SOURCE_TIMEOUT, has_line(api, id, "container")).await;
    match (container.unwrap_or(Ok(false)), system) {
        (Ok(false), Ok(Ok(true))) => Ok(false),
        (Ok(false), Ok(Err(error))) => Err(error),
        (Ok(false), _) => Err(ApiError::Unclear("the log does not answer".into())),
        (answer, _) => answer,
    }
}
