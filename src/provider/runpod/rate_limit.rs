//! Keeps all the processes of a sweep, together, under the lowest rate limit that Runpod documents.

use std::io::{Read, Seek, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;

use crate::util::http::{Http, Request, Response, Stream, TransportError};
use crate::util::time::secs;
use crate::util::{Time, text};

/// The limit is 60 a minute. The rest is for deletes, which never wait, and are sent again while their confirmation does.
const CALLS_PER_MINUTE: usize = 40;
/// A little over a minute, since a call arrives later than it is counted.
const WINDOW: Duration = secs(63);

/// A file with the time of each recent call.
#[derive(Clone)]
pub struct SharedRateLimiter(pub PathBuf);

impl SharedRateLimiter {
    /// Counts `spent` calls if there is room for `needed`, and otherwise says how long to wait.
    fn try_take(&self, needed: usize, spent: usize) -> std::io::Result<Option<Duration>> {
        let mut file = std::fs::File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&self.0)?;
        file.lock()?;
        let (mut written, now) = (String::new(), Time::from(SystemTime::now()));
        file.read_to_string(&mut written)?;
        let is_recent = |at: &i64| *at <= now.0 && Time(*at) + WINDOW > now;
        let mut calls: Vec<i64> =
            written.lines().filter_map(|line| line.parse().ok()).filter(is_recent).collect();
        if needed > 0 && calls.len() + needed > CALLS_PER_MINUTE {
            return Ok(Some(
                (Time(calls[calls.len() + needed - CALLS_PER_MINUTE - 1]) + WINDOW).since(now),
            ));
        }
        calls.extend([now.0].repeat(spent));
        file.set_len(0).and_then(|()| file.rewind())?;
        file.write_all(text::join(calls, "\n").as_bytes()).map(|()| None)
    }

    /// A file that cannot be written holds nothing up, since Runpod's own headers are obeyed as well.
    async fn take(&self, needed: usize, spent: usize) {
        while let Ok(Some(wait)) = self.try_take(needed, spent) {
            tokio::time::sleep(wait).await;
        }
    }

    /// Returns once a new pod would not have to wait, and bill, for the calls that start it.
    pub async fn room_for_a_pod(&self) {
        self.take(8, 0).await;
    }

    async fn admit(&self, request: &Request) {
        match (request.method().as_str(), request.uri().path()) {
            (_, path) if !path.contains("/v2/") => {}
            ("DELETE", _) => self.take(0, 1).await,
            // The new pod tries its own key once.
            ("POST", path) if path.ends_with("/v2/pods") => self.take(2, 2).await,
            _ => self.take(1, 1).await,
        }
    }
}

pub struct RateLimited(pub Arc<dyn Http>, pub SharedRateLimiter);

#[async_trait]
impl Http for RateLimited {
    async fn send(&self, request: Request, limit: Duration) -> Result<Response, TransportError> {
        self.1.admit(&request).await;
        self.0.send(request, limit).await
    }

    async fn stream(&self, request: Request, limit: Duration) -> Result<Stream, TransportError> {
        self.1.admit(&request).await;
        self.0.stream(request, limit).await
    }
}
