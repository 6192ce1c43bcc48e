//! The link: the client's connection to one pod's agent.

mod files;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use backon::Retryable;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

pub use self::files::CheckpointPlaces;
use super::compression::Compressing;
use super::log::{CHUNK, Decoder, LARGEST_CHUNK, Stream};
use super::stream::{KEYSTROKES, StreamOp};
use super::{ARM_LIMIT, Check, DecodeError, LONG_POLL, Limits, Metered, Request, Status};
use crate::util::http::{Http, TransportError, header};
use crate::util::time::secs;
use crate::util::{Clock, Time, backoff, http as net, lock, text};

const SHORT_TIMEOUT: Duration = secs(10);
const TRANSFER_TIMEOUT: Duration = secs(90);

/// A failed call to an agent.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LinkError {
    /// The network or the proxy failed. A retry may work.
    #[error("{0}")]
    Unreachable(String),
    #[error("the call was too large or too slow for the connection")]
    TooLarge,
    /// The bootstrap's receiver answered, so the container has no agent yet, or has lost it in a restart.
    #[error("the pod has no agent")]
    NoAgent,
    #[error("the agent refused: {0}")]
    Refused(String),
    /// The agent answered, but the job does not accept connections on its port.
    #[error("nothing is listening on port {0} yet")]
    NotListening(u16),
}

impl LinkError {
    /// Reads the text with which the agent refused a request. The agent writes `NotListening` as its message.
    pub fn from_refusal(text: &str) -> Self {
        let port = text.split(' ').find_map(|word| word.parse().ok());
        port.map(Self::NotListening)
            .filter(|error| error.to_string() == text)
            .unwrap_or_else(|| Self::Refused(text.into()))
    }
}

/// The client's connection to one agent. It also tracks whether that agent still answers.
pub struct Link {
    http: Compressing,
    url: String,
    token: String,
    failing_since: Mutex<Option<Instant>>,
    /// The receiver has answered since the agent last did.
    receiver_answered: AtomicBool,
    receiver_wants: AtomicUsize,
    clock: Clock,
    last_heard: Mutex<Option<Time>>,
    /// The next line of the agent's debug log to fetch. `None` if this link does not fetch it.
    debug_from: Mutex<Option<u64>>,
    /// How much of the log to ask for at once. It grows while the link keeps up.
    log_chunk: Mutex<u64>,
    /// The last reading of the pod's traffic, and when it came.
    metered: Mutex<Option<(Metered, Time)>>,
}

impl Link {
    pub fn new(http: Arc<dyn Http>, url: &str, token: &str, clock: Clock) -> Self {
        let url = url.trim_end_matches('/').to_owned();
        Self {
            http: Compressing::new(http),
            receiver_wants: AtomicUsize::default(),
            log_chunk: Mutex::new(CHUNK),
            metered: Mutex::default(),
            url,
            token: token.into(),
            failing_since: Mutex::default(),
            receiver_answered: AtomicBool::default(),
            clock,
            last_heard: Mutex::default(),
            debug_from: Mutex::default(),
        }
    }

    /// How long every call has failed; `None` if the last one worked.
    pub fn failing_for(&self) -> Option<Duration> {
        lock(&self.failing_since).map(|since| since.elapsed())
    }

    pub fn last_heard(&self) -> Option<Time> {
        *lock(&self.last_heard)
    }

    /// Whether the receiver has answered since the agent last did.
    pub fn has_lost_agent(&self) -> bool {
        self.receiver_answered.load(Ordering::Relaxed)
    }

    pub fn metered(&self) -> Option<(Metered, Time)> {
        *lock(&self.metered)
    }

    pub fn sent_bytes(&self) -> u64 {
        self.http.sent.load(Ordering::Relaxed)
    }

    /// The size of the archive that the receiver last asked for.
    pub fn receiver_wants(&self) -> usize {
        self.receiver_wants.load(Ordering::Relaxed)
    }

    /// Sends raw bytes. It is always a POST to one path with no extension, so that no cache keeps the reply.
    pub async fn post(
        &self,
        headers: &[(&'static str, &str)],
        body: Bytes,
        limit: Duration,
    ) -> Result<net::Response, LinkError> {
        let ours = [
            (super::TOKEN_HEADER, self.token.as_str()),
            ("content-type", "application/octet-stream"),
        ];
        let sent = async {
            self.http
                .send(
                    net::request(
                        "POST",
                        &format!("{}/call", self.url),
                        &[&ours, headers].concat(),
                        body,
                    )?,
                    limit,
                )
                .await
        };
        let reply = sent.await.map_err(|error| match error {
            TransportError::TimedOut => LinkError::TooLarge,
            other => LinkError::Unreachable(other.to_string()),
        })?;
        if let Some(Ok(size)) = header(reply.headers(), super::RECEIVER_HEADER).map(str::parse) {
            self.receiver_wants.store(size, Ordering::Relaxed);
        }
        let is_from_pod = [super::AGENT_HEADER, super::RECEIVER_HEADER]
            .iter()
            .any(|name| reply.headers().contains_key(*name));
        match reply.status().as_u16() {
            408 | 413 | 504 | 524 => Err(LinkError::TooLarge),
            _ if is_from_pod => Ok(reply),
            status => Err(LinkError::Unreachable(format!("the proxy answered {status}"))),
        }
    }

    /// Sends one request, with no retry.
    pub async fn call<T: DeserializeOwned>(
        &self,
        request: &Request,
        payload: &[u8],
    ) -> Result<(T, Bytes), LinkError> {
        let limit = match request {
            Request::Arm { .. } => ARM_LIMIT,
            Request::Status { seen: None, log_offset: None, .. }
            | Request::Trial
            | Request::Release { .. }
            | Request::Gpus
            | Request::Stop
            | Request::End
            | Request::EndBy(_) => SHORT_TIMEOUT,
            Request::Stream { op: StreamOp::Send { .. }, .. } if payload.len() <= KEYSTROKES => {
                SHORT_TIMEOUT
            }
            Request::Status { .. }
            | Request::Stream { .. }
            | Request::Check(_)
            | Request::Exec { .. }
            | Request::Fetch { .. }
            | Request::Tunnel(_) => LONG_POLL + SHORT_TIMEOUT * 2,
            _ => TRANSFER_TIMEOUT,
        };
        let (body, checksum) = super::encode(request, payload);
        let outcome = self
            .post(&[(super::CHECKSUM_HEADER, &checksum)], body, limit)
            .await
            .and_then(|reply| read_reply(&reply));
        let mut failing_since = lock(&self.failing_since);
        match (&outcome, *failing_since) {
            (Ok(_), Some(since)) => {
                tracing::info!("the agent answers, after {:.1?} without an answer", since.elapsed())
            }
            // A caller may try a port many times a second while its server starts.
            (Err(LinkError::NotListening(_)), _) => {}
            (Err(error), None) | (Err(error @ LinkError::Refused(_)), _) => {
                tracing::info!("a call to the agent failed: {error}")
            }
            _ => {}
        }
        match &outcome {
            Ok(_) | Err(LinkError::Refused(_) | LinkError::NotListening(_)) => {
                *failing_since = None;
                *lock(&self.last_heard) = Some(self.clock.now());
                self.receiver_answered.store(false, Ordering::Relaxed);
            }
            Err(error) => {
                failing_since.get_or_insert_with(Instant::now);
                self.receiver_answered.fetch_or(*error == LinkError::NoAgent, Ordering::Relaxed);
            }
        }
        outcome
    }

    /// Retries for as long as the error may come from the network, so the caller must set a time limit.
    pub async fn call_with_retry<T: DeserializeOwned>(
        &self,
        request: impl Fn() -> Request,
    ) -> Result<(T, Bytes), LinkError> {
        self.send_with_retry(request, &[]).await
    }

    pub async fn send_with_retry<T: DeserializeOwned>(
        &self,
        request: impl Fn() -> Request,
        payload: &[u8],
    ) -> Result<(T, Bytes), LinkError> {
        let call = || async { self.call(&request(), payload).await };
        call.retry(backoff::doubling(Duration::from_millis(20), secs(3)))
            .when(|error| matches!(error, LinkError::Unreachable(_) | LinkError::TooLarge))
            .await
    }

    /// From now on, each `status` also copies the agent's new debug lines into ours.
    pub fn follow_debug_log(&self) {
        lock(&self.debug_from).get_or_insert(0);
    }

    /// Sends a request that has no result, with retries.
    pub async fn tell(&self, request: Request) -> Result<(), LinkError> {
        self.ask(request).await
    }

    /// Sends a request and returns its result, with retries.
    pub async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, LinkError> {
        self.call_with_retry(|| request.clone()).await.map(|(answer, _)| answer)
    }

    pub async fn status(
        &self,
        seen: Option<u64>,
        log_offset: Option<u64>,
    ) -> Result<(Status, Bytes), LinkError> {
        // After a failure, ask for an answer at once, to learn that the link works again.
        let request = || Request::Status {
            seen: seen.filter(|_| self.failing_for().is_none()),
            log_offset,
            debug_from: *lock(&self.debug_from),
            log_chunk: Some(*lock(&self.log_chunk)).filter(|_| self.failing_for().is_none()),
        };
        let started = Instant::now();
        let (mut status, log) = self.call_with_retry::<Status>(request).await?;
        if log.len() as u64 >= CHUNK {
            let next = if started.elapsed() < secs(1) { log.len() * 4 } else { log.len() / 2 };
            *lock(&self.log_chunk) = (next as u64).clamp(CHUNK, LARGEST_CHUNK);
        }
        if let Some(reading) = status.traffic {
            *lock(&self.metered) = Some((reading, self.clock.now()));
        }
        if let Some((lines, next)) = status.debug.take() {
            for line in lines {
                tracing::debug!("agent: {line}");
            }
            *lock(&self.debug_from) = Some(next);
        }
        Ok((status, log))
    }

    /// Sends the pod's time limits to the agent.
    pub async fn arm(&self, limits: Limits) -> Result<(), LinkError> {
        self.call_with_retry::<()>(|| Request::Arm {
            now: self.clock.is_checked().then(|| self.clock.now()),
            limits,
        })
        .await
        .map(drop)
    }

    pub async fn check<T: DeserializeOwned>(&self, check: Check) -> Result<T, LinkError> {
        loop {
            if let (Some(observed), _) = self.call_with_retry(|| Request::Check(check)).await? {
                return Ok(observed);
            }
        }
    }

    /// Runs a command beside the job, once for each `id`, and returns its exit code.
    pub async fn execute(
        &self,
        id: &str,
        argv: &[String],
        mut emit: impl FnMut(Stream, &[u8]),
    ) -> Result<i32, LinkError> {
        let mut decoder = Decoder::default();
        loop {
            let request = Request::Exec {
                id: id.into(),
                argv: argv.into(),
                offset: decoder.offset,
                is_logged: false,
            };
            let (exit_code, records) =
                self.call_with_retry::<Option<i32>>(|| request.clone()).await?;
            decoder.feed(&records, &mut emit);
            if let Some(code) = exit_code {
                return Ok(code);
            }
        }
    }

    /// Runs a command whose output goes to the run's log, and returns its exit code.
    pub async fn execute_logged(&self, id: String, argv: &[String]) -> Result<i32, LinkError> {
        let request = Request::Exec { id, argv: argv.into(), offset: u64::MAX, is_logged: true };
        loop {
            if let Some(code) = self.ask(request.clone()).await? {
                return Ok(code);
            }
        }
    }
}

fn read_reply<T: DeserializeOwned>(reply: &net::Response) -> Result<(T, Bytes), LinkError> {
    let version = header(reply.headers(), super::AGENT_HEADER).ok_or(LinkError::NoAgent)?;
    if !semver::Version::parse(version).is_ok_and(|version| version.major == super::VERSION.major) {
        let ours = super::VERSION;
        return Err(LinkError::Refused(format!(
            "it uses protocol {}, but this release uses {ours}",
            text::excerpt(version)
        )));
    }
    let message = || text::excerpt(&String::from_utf8_lossy(reply.body()));
    match reply.status().as_u16() {
        200 => super::decode(reply.body(), header(reply.headers(), super::CHECKSUM_HEADER))
            .map_err(|error| match error {
                DecodeError::Checksum => LinkError::Unreachable(error.to_string()),
                DecodeError::Unknown => LinkError::Refused(error.to_string()),
            }),
        503 => Err(LinkError::Unreachable(message())),
        _ => Err(LinkError::from_refusal(&message())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_is_not_open_is_not_reported_as_a_refusal() {
        for (text, expected) in [
            ("nothing is listening on port 8000 yet", "nothing is listening on port 8000 yet"),
            (
                "the limit of 1024 connections is reached",
                "the agent refused: the limit of 1024 connections is reached",
            ),
            ("the job has no port", "the agent refused: the job has no port"),
        ] {
            assert_eq!(LinkError::from_refusal(text).to_string(), expected);
        }
    }
}
