//! Calls to Vast's API: authentication, retries, paging, and the many forms of its errors.

use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::error::ApiError;
use super::pacing::Call;
use super::wire::Instance;
use super::{MAX_PAGES, Shared};
use crate::provider::Account;
use crate::util::http::{self as net, Http, Response, TransportError, header};
use crate::util::redact::Redactor;
use crate::util::time::secs;
use crate::util::{Clock, Time, text};

const TRIES: u32 = 4;
/// A longer `Retry-After` is returned as an error, so that the caller can decide.
const LONGEST_WAIT: Duration = secs(60);
const DAY_S: i64 = 86_400;

/// A client of Vast's API.
pub struct Api {
    pub http: Arc<dyn Http>,
    pub account: Account,
    pub clock: Clock,
    pub shared: Arc<Shared>,
}

pub fn escape(part: &str) -> String {
    utf8_percent_encode(part, NON_ALPHANUMERIC).collect()
}

/// Without its last slash, a path is answered with a redirect.
pub fn instance_path(id: &str) -> String {
    format!("/api/v0/instances/{}/", escape(id))
}

/// Whether a call may be sent again, and after how long.
fn retry_after(call: Call, outcome: &Result<Response, ApiError>, tries: u32) -> Option<Duration> {
    let backoff = Duration::from_millis(250) * tries;
    let is_unclear = match outcome {
        Ok(reply) if reply.status() == 429 => {
            let (allowed, window) = call.limit();
            let asked =
                header(reply.headers(), "retry-after").and_then(|wait| wait.trim().parse().ok());
            // At random, since another process of ours may be taking the same turns.
            let turn = (window / allowed as u32).mul_f64(fastrand::f64());
            return Some(asked.map_or(turn, secs))
                .filter(|wait| *wait <= LONGEST_WAIT && !says_quota_is_spent(reply));
        }
        Ok(reply) => reply.status().is_server_error(),
        Err(ApiError::NotSent(_)) => return (call != Call::Destroy).then_some(backoff),
        Err(_) => true,
    };
    // A second create could rent a second pod, and the caller of a destroy has its own loop.
    (is_unclear && !matches!(call, Call::Create | Call::Destroy)).then_some(backoff)
}

fn says_quota_is_spent(reply: &Response) -> bool {
    reply.status() == 429 && memchr::memmem::find(reply.body(), b"search_quota_exceeded").is_some()
}

impl Api {
    /// Returns the body of a reply that reports success.
    pub async fn call(
        &self,
        call: Call,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value, ApiError> {
        self.read(&self.send(call, method, path, body).await?)
    }

    /// Returns the last reply, whatever it says.
    pub async fn send(
        &self,
        call: Call,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Response, ApiError> {
        let mut tries = 0;
        loop {
            self.shared.pacing.wait_for_turn(call).await;
            let outcome = self.send_once(call, method, path, body).await;
            tries += 1;
            match retry_after(call, &outcome, tries).filter(|_| tries < TRIES) {
                Some(wait) => sleep(wait).await,
                None => return outcome,
            }
        }
    }

    async fn send_once(
        &self,
        call: Call,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Response, ApiError> {
        let limit = secs(match call {
            Call::Create => 60,
            Call::Destroy => 5,
            _ => 20,
        });
        let bearer = format!("Bearer {}", self.account.key.expose_secret());
        let mut headers = vec![("authorization", bearer.as_str())];
        headers.extend(body.map(|_| ("content-type", "application/json")));
        let url = format!("{}{path}", self.account.endpoint.api);
        let request =
            net::request(method, &url, &headers, body.map(Value::to_string).unwrap_or_default());
        let sent = Instant::now();
        let reply = async { self.http.send(request?, limit).await }.await;
        let ms = sent.elapsed().as_millis();
        let reply = reply.map_err(|error| {
            tracing::warn!(ms, "{method} {path}: {error}");
            match error {
                TransportError::NotSent(why) => ApiError::NotSent(why),
                other => ApiError::Unclear(other.to_string()),
            }
        })?;
        tracing::debug!(ms, "{method} {path}: {}", reply.status().as_u16());
        self.clock.correct_by_reply(reply.headers(), sent.elapsed());
        Ok(reply)
    }

    /// An error may have any of `success`, `error`, `msg` and `detail`, or be plain text.
    pub fn read(&self, reply: &Response) -> Result<Value, ApiError> {
        let status = reply.status().as_u16();
        let body: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        let words = ["error", "msg", "detail"].iter().filter_map(|key| body[key].as_str());
        let detail = self.sanitize(&text::join(words, ": "));
        match status {
            200 if body.is_object() && body["success"] != false => Ok(body),
            _ if says_quota_is_spent(reply) => {
                let midnight = (self.clock.now().secs() / DAY_S + 1) * DAY_S;
                let reset = header(reply.headers(), "x-ratelimit-reset")
                    .and_then(|at| at.trim().parse().ok());
                Err(ApiError::QuotaSpent(Time::from_secs(reset.unwrap_or(midnight))))
            }
            200 | 400..500 if !detail.is_empty() && status != 408 => {
                Err(ApiError::Refused { status, detail })
            }
            401 | 413 | 429 => Err(ApiError::Refused {
                status,
                detail: reply.status().canonical_reason().unwrap_or_default().into(),
            }),
            // Also a redirect, whose body can look like an empty account.
            _ if detail.is_empty() => {
                Err(ApiError::Unclear(format!("{status}, with no reason given")))
            }
            _ => Err(ApiError::Unclear(format!("{status}, {detail}"))),
        }
    }

    /// A field that is missing is an error, and never read as empty.
    pub fn field<T: DeserializeOwned>(&self, reply: &mut Value, name: &str) -> Result<T, ApiError> {
        let value = reply
            .get_mut(name)
            .ok_or_else(|| ApiError::Unclear(format!("its reply has no `{name}`")))?;
        serde_json::from_value(value.take()).map_err(|error| {
            ApiError::Unclear(self.sanitize(&format!("its reply could not be read: {error}")))
        })
    }

    /// The `rows` of every page of a list.
    pub async fn pages<T: DeserializeOwned>(
        &self,
        call: Call,
        path: &str,
        query: &[(&str, &str)],
        rows: &str,
    ) -> Result<Vec<T>, ApiError> {
        let query =
            text::join(query.iter().map(|(name, value)| format!("{name}={}", escape(value))), "&");
        let mut all = Vec::new();
        let mut after = String::new();
        for _ in 0..MAX_PAGES {
            let mut page = self.call(call, "GET", &format!("{path}?{query}{after}"), None).await?;
            all.extend(self.field::<Vec<T>>(&mut page, rows)?);
            match page["next_token"].as_str().filter(|token| !token.is_empty()) {
                Some(token) => after = format!("&after_token={}", escape(token)),
                None => return Ok(all),
            }
        }
        Err(ApiError::Unclear("its list does not end".into()))
    }

    /// `None` if Vast says that there is no such pod. It also notes the pod's address, which can change.
    pub async fn instance(&self, id: &str) -> Result<Option<Instance>, ApiError> {
        let mut reply =
            self.call(Call::Show, "GET", &format!("{}?owner=me", instance_path(id)), None).await?;
        let instance: Option<Instance> = self.field(&mut reply, "instances")?;
        self.shared.pod(id, |known| match &instance {
            Some(instance) => {
                known.was_seen = true;
                known.socket = instance.socket(known.port).or(known.socket.take());
            }
            None => known.times_read_as_gone += 1,
        });
        Ok(instance)
    }

    pub async fn destroy(&self, id: &str) -> Result<(), ApiError> {
        self.call(Call::Destroy, "DELETE", &instance_path(id), Some(&json!({}))).await.map(drop)
    }

    /// Makes text from Vast or one of its hosts safe to show: one short line, with the key masked.
    pub fn sanitize(&self, message: &str) -> String {
        text::excerpt(&Redactor::new([self.account.key.expose_secret()]).mask_text(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::provider::{ErrorKind, ProviderError};
    use crate::util::http::{Network, response};

    #[test]
    fn no_form_of_error_reads_as_success_or_as_a_pod_that_is_gone() {
        let account = Account { endpoint: Default::default(), key: "the-account-key".into() };
        let api = Api {
            http: Arc::new(Network::loopback().unwrap()),
            account,
            clock: Clock::system(),
            shared: Arc::default(),
        };
        let cases = [
            (
                404,
                r#"{"success": false, "error": "not_found", "msg": "Invalid user key"}"#,
                ErrorKind::BadKey,
            ),
            (404, "<html>not_found</html>", ErrorKind::OutcomeUnknown),
            (301, r#"{"instances": []}"#, ErrorKind::OutcomeUnknown),
            (200, r#"{"success": false}"#, ErrorKind::OutcomeUnknown),
            (200, "[]", ErrorKind::OutcomeUnknown),
            (429, "API requests too frequent", ErrorKind::Rejected),
            (429, r#"{"detail": "API requests too frequent"}"#, ErrorKind::Rejected),
            (400, r#"{"msg": "error 400/3471: the-account-key"}"#, ErrorKind::TooLarge),
            (502, r#"{"error": "no_such_instance"}"#, ErrorKind::OutcomeUnknown),
        ];
        for (status, body, kind) in cases {
            let error = api.read(&response(status, &[], body)).unwrap_err();
            assert!(
                !error.says_no_such_instance() && !error.to_string().contains("the-account-key"),
                "{body}"
            );
            assert_eq!(ProviderError::from(error).kind, kind, "{body}");
        }
    }

    #[test]
    fn a_create_is_sent_again_only_when_it_cannot_have_arrived() {
        let again = |outcome| retry_after(Call::Create, &outcome, 1).is_some();
        assert!(again(Err(ApiError::NotSent(String::new()))) && again(Ok(response(429, &[], ""))));
        assert!(
            !again(Err(ApiError::Unclear(String::new()))) && !again(Ok(response(502, &[], "")))
        );
    }
}
