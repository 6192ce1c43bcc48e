//! A pod's log stream, which is the only place where a failed pull or a refused container shows.

use std::convert::Infallible;
use std::ops::ControlFlow;

use futures_util::StreamExt;
use sse_stream::SseStream;
use tokio::time::{sleep, timeout};

use super::api::Api;
use super::pod_path;
use super::wire::LogLine;
use crate::basics::http as net;
use crate::basics::time::secs;
use crate::provider::ApiError;

async fn open(api: &Api, id: &str, query: &str, resume: Option<&str>) -> Option<net::Stream> {
    api.wait_for_quota().await.ok()?;
    let headers: Vec<_> = [("accept", "text/event-stream")]
        .into_iter()
        .chain(resume.map(|last| ("last-event-id", last)))
        .collect();
    let request =
        api.request("GET", &format!("{}/logs?{query}", pod_path(id)), &headers, None).ok()?;
    api.http.stream(request, secs(600)).await.ok()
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

/// Hands each line to `watch` until it breaks. A resume may repeat lines.
pub async fn follow<T>(
    api: &Api,
    id: &str,
    mut watch: impl FnMut(&LogLine) -> ControlFlow<T>,
) -> T {
    let (mut resume, mut pause) = (None, secs(1));
    loop {
        match open(api, id, "tail=500", resume.as_deref()).await {
            // A restricted key may not read logs. The boot timeout still applies.
            Some(stream) if stream.status() == 403 => pause = secs(300),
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
        sleep(pause).await;
        pause = (pause * 2).min(secs(8));
    }
}

/// How many lines of the container's log can be read now, up to ten.
pub async fn count_lines(api: &Api, id: &str) -> Result<usize, ApiError> {
    let opened = timeout(secs(15), open(api, id, "source=container&tail=10", None)).await;
    let stream =
        opened.ok().flatten().ok_or_else(|| ApiError::Unclear("the log did not open".into()))?;
    match stream.status().as_u16() {
        200 => Ok(lines(stream).take(10).take_until(sleep(secs(3))).count().await),
        status @ 400..500 => Err(ApiError::Refused { status, detail: "no log".into() }),
        status => Err(ApiError::Unclear(status.to_string())),
    }
}

/// Our bootstrap prints a line as it starts, so a container with an empty log never ran.
pub async fn container_has_spoken(api: &Api, id: &str) -> Option<bool> {
    let stream = timeout(secs(15), open(api, id, "source=container&tail=1", None)).await.ok()??;
    match stream.status().as_u16() {
        200 => {
            let mut spoken =
                lines(stream).filter(|(_, line)| std::future::ready(line.source == "container"));
            Some(matches!(timeout(secs(3), spoken.next()).await, Ok(Some(_))))
        }
        // With no log to read, the pod's own report that it has no container is all there is.
        403 | 404 => Some(false),
        _ => None,
    }
}
