//! Keeps all the processes of a sweep, together, under the lowest rate limit that Runpod documents.

use std::io::{Read, Seek, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;

use crate::util::http::{Http, Request, Response, Stream, TransportError};
use crate::util::time::secs;
use crate::util::{Time, text};

/// Runpod allows 60 calls a minute. Deletes may use nearly all of them, since a pod bills while its delete waits.
const CALLS_PER_MINUTE: usize = 40;
const CALLS_PER_MINUTE_WITH_DELETES: usize = 58;
/// A little over a minute, since a call arrives later than it is counted.
const WINDOW: Duration = secs(63);

/// A rate limiter that processes share through a file, which holds the time of each recent call.
#[derive(Clone)]
pub struct SharedRateLimiter(pub PathBuf);

impl SharedRateLimiter {
    /// Counts `spent` calls if there is room for `needed` under `limit`, and otherwise says how long to wait.
    fn try_take(
        &self,
        needed: usize,
        spent: usize,
        limit: usize,
    ) -> std::io::Result<Option<Duration>> {
        let mut file = std::fs::File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&self.0)?;
        file.lock()?;
        let mut content = String::new();
        let now = Time::from(SystemTime::now());
        file.read_to_string(&mut content)?;
        let is_recent = |at: &i64| *at <= now.0 && Time(*at) + WINDOW > now;
        let mut calls: Vec<i64> =
            content.lines().filter_map(|line| line.parse().ok()).filter(is_recent).collect();
        if calls.len() + needed > limit {
            return Ok(Some((Time(calls[calls.len() + needed - limit - 1]) + WINDOW).since(now)));
        }
        calls.extend([now.0].repeat(spent));
        file.set_len(0).and_then(|()| file.rewind())?;
        file.write_all(text::join(calls, "\n").as_bytes()).map(|()| None)
    }

    /// Waits for room. If the file cannot be written it does not wait, since Runpod's own headers are obeyed as well.
    async fn take(&self, needed: usize, spent: usize, limit: usize) {
        while let Ok(Some(wait)) = self.try_take(needed, spent, limit) {
            tokio::time::sleep(wait).await;
        }
    }

    /// Returns once there is room for all the calls that start a pod, so that no pod is billed while it waits for them.
    pub async fn wait_for_room_for_pod(&self) {
        self.take(8, 0, CALLS_PER_MINUTE).await;
    }

    async fn wait_for_turn(&self, request: &Request) {
        match (request.method().as_str(), request.uri().path()) {
            (_, path) if !path.contains("/v2/") => {}
            ("DELETE", _) => self.take(1, 1, CALLS_PER_MINUTE_WITH_DELETES).await,
            // The new pod tries its own key once.
            ("POST", path) if path.ends_with("/v2/pods") => self.take(2, 2, CALLS_PER_MINUTE).await,
            _ => self.take(1, 1, CALLS_PER_MINUTE).await,
        }
    }
}

/// An HTTP transport whose calls to Runpod's API wait for a [`SharedRateLimiter`].
pub struct RateLimited(pub Arc<dyn Http>, pub SharedRateLimiter);

#[async_trait]
impl Http for RateLimited {
    async fn send(&self, request: Request, limit: Duration) -> Result<Response, TransportError> {
        self.1.wait_for_turn(&request).await;
        self.0.send(request, limit).await
    }

    async fn stream(&self, request: Request, limit: Duration) -> Result<Stream, TransportError> {
        self.1.wait_for_turn(&request).await;
        self.0.stream(request, limit).await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::util::http::request;

    #[tokio::test]
    async fn deletes_go_on_after_other_calls_must_wait_and_stop_short_of_runpods_limit() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let limiter = SharedRateLimiter(file.path().into());
        let passing = |method| {
            let call = request(method, "http://api/v2/pods/p", &[], "").unwrap();
            (0..100).filter(|_| limiter.wait_for_turn(&call).now_or_never().is_some()).count()
        };
        assert_eq!([passing("GET"), passing("DELETE")], [40, 18]);
    }
}
