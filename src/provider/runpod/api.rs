//! Calls to Runpod's REST API: authentication, rate limits and retries.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use backon::Retryable;
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::error::ApiError;
use super::wire::Problem;
use crate::provider::Account;
use crate::util::backoff::doubling;
use crate::util::http::{Http, TransportError, header};
use crate::util::redact::Redactor;
use crate::util::time::secs;
use crate::util::{Clock, http as net, lock, text};

const RETRIES: usize = 4;
/// The longest wait for the rate limit. A longer one is returned as an error, so that the caller can decide.
const LONGEST_WAIT: Duration = secs(75);
/// The number of calls in each rate limit window that are reserved for terminating pods.
const RESERVED_FOR_TERMINATE: u64 = 2;
/// The end of the message for an error page that came from a proxy or gateway.
pub const NOT_FROM_API: &str = "with a page that is not the API's";

/// The policy for retrying a failed call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    /// The call is safe to repeat.
    Freely,
    /// Retry only when it is certain that nothing happened, since a create costs money.
    IfNotSent,
    /// Try once, briefly, without waiting for the rate limit. For a caller that has its own retry loop.
    Urgent,
}

impl Retry {
    fn allows_after(self, error: &ApiError) -> bool {
        match error {
            ApiError::NotSent(_) | ApiError::Refused { status: 429, .. } => self != Self::Urgent,
            ApiError::Unclear(_) => self == Self::Freely,
            ApiError::Refused { .. } => false,
        }
    }
}

/// A client of Runpod's REST API.
pub struct Api {
    pub http: Arc<dyn Http>,
    pub account: Account,
    pub clock: Clock,
    /// Calls wait until this time, because of the rate limit.
    paused_until: Mutex<Instant>,
}

impl Api {
    pub fn new(http: Arc<dyn Http>, account: Account, clock: Clock) -> Self {
        Self { http, account, clock, paused_until: Mutex::new(Instant::now()) }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        self.call("GET", path, None, Retry::Freely).await
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        body: Option<&Value>,
        retry: Retry,
    ) -> Result<T, ApiError> {
        let limit = secs(match retry {
            Retry::Urgent => 4,
            Retry::Freely => 30,
            Retry::IfNotSent => 60,
        });
        let call = || async {
            if retry != Retry::Urgent
                && let Err(too_long) = self.wait_for_quota().await
            {
                return Ok(Err(too_long));
            }
            match self.call_once(method, path, body, limit).await {
                Err(error) if retry.allows_after(&error) => Err(error),
                last => Ok(last),
            }
        };
        call.retry(doubling(Duration::from_millis(250), secs(2)).with_max_times(RETRIES)).await?
    }

    pub fn request(
        &self,
        method: &str,
        path: &str,
        extra: &[(&'static str, &str)],
        body: Option<&Value>,
    ) -> Result<net::Request, TransportError> {
        let bearer = format!("Bearer {}", self.account.key.expose_secret());
        let mut headers = [&[("authorization", bearer.as_str())], extra].concat();
        headers.extend(body.map(|_| ("content-type", "application/json")));
        net::request(
            method,
            &format!("{}/v2{path}", self.account.endpoint.api),
            &headers,
            body.map(Value::to_string).unwrap_or_default(),
        )
    }

    pub async fn wait_for_quota(&self) -> Result<(), ApiError> {
        let until = *lock(&self.paused_until);
        let wait = until.saturating_duration_since(Instant::now());
        if wait > LONGEST_WAIT {
            return Err(ApiError::Refused {
                status: 429,
                detail: format!("the rate limit resets in {} s", wait.as_secs()),
            });
        }
        if !wait.is_zero() {
            sleep_until(until).await;
        }
        Ok(())
    }

    async fn call_once<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        body: Option<&Value>,
        limit: Duration,
    ) -> Result<T, ApiError> {
        let sent = Instant::now();
        let reply = async { self.http.send(self.request(method, path, &[], body)?, limit).await }
            .await
            .inspect_err(|error| {
                tracing::warn!(ms = sent.elapsed().as_millis(), "{method} {path}: {error}")
            })
            .map_err(|error| match error {
                TransportError::NotSent(why) => ApiError::NotSent(why),
                other => ApiError::Unclear(other.to_string()),
            })?;
        let status = reply.status().as_u16();
        tracing::debug!(ms = sent.elapsed().as_millis(), "{method} {path}: {status}");
        self.clock.correct_by_reply(reply.headers(), sent.elapsed());
        if let Some(pause) = requested_pause(status, reply.headers()) {
            let mut until = lock(&self.paused_until);
            *until = (*until).max(Instant::now() + pause);
        }
        if reply.status().is_success() {
            let json = if reply.body().is_empty() { b"null" } else { &reply.body()[..] };
            return serde_json::from_slice(json).map_err(|error| {
                ApiError::Unclear(self.sanitize(&format!("its reply could not be read: {error}")))
            });
        }
        // An error page from a proxy says nothing about the request: its 404 does not mean that a pod is gone.
        match (
            status,
            serde_json::from_slice::<Problem>(reply.body())
                .map(|problem| self.sanitize(&problem.message())),
        ) {
            (400..500, Ok(detail)) if status != 408 => Err(ApiError::Refused { status, detail }),
            (401 | 413 | 429, Err(_)) => Err(ApiError::Refused {
                status,
                detail: reply.status().canonical_reason().unwrap_or_default().into(),
            }),
            (_, Ok(detail)) => Err(ApiError::Unclear(format!("{status}, {detail}"))),
            (_, Err(_)) => Err(ApiError::Unclear(format!("{status}, {NOT_FROM_API}"))),
        }
    }

    /// Makes text from Runpod safe to show: one short line, with the key masked.
    pub fn sanitize(&self, message: &str) -> String {
        text::excerpt(&Redactor::new([self.account.key.expose_secret()]).mask_text(message))
    }
}

/// How long to wait, from `Retry-After` or from a `RateLimit` such as `"minute";r=0;t=12, "hour";r=2800;t=1812`.
fn requested_pause(status: u16, headers: &http::HeaderMap) -> Option<Duration> {
    let number = |window: &str, key: &str| {
        window.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse::<u64>().ok())
    };
    let windows = header(headers, "ratelimit").unwrap_or_default().split(',');
    let spent = windows
        .filter(|window| number(window, "r=").is_some_and(|left| left <= RESERVED_FOR_TERMINATE));
    let reset = spent.filter_map(|window| number(window, "t=")).max();
    let asked = header(headers, "retry-after").and_then(|seconds| seconds.trim().parse().ok());
    let seconds = if status == 429 { asked.or(reset).or(Some(5)) } else { reset };
    seconds.map(|seconds| secs(seconds.min(86_400)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_comes_from_the_window_that_is_nearly_spent() {
        let pause = |status, headers: &[(&'static str, &str)]| {
            requested_pause(status, net::response(200, headers, "").headers())
                .map(|pause| pause.as_secs())
        };
        assert_eq!(
            pause(200, &[("ratelimit", r#""minute";r=3;t=12, "hour";r=2800;t=1812"#)]),
            None
        );
        assert_eq!(
            pause(200, &[("ratelimit", r#""minute";r=2;t=12, "hour";r=2800;t=1812"#)]),
            Some(12)
        );
        assert_eq!(
            pause(429, &[("retry-after", "7"), ("ratelimit", r#""minute";r=0;t=12"#)]),
            Some(7)
        );
        assert_eq!(pause(429, &[]), Some(5));
    }
}
