//! Measures an OpenAI-compatible server from outside, as its users would see it.

mod figures;

use std::error::Error;
use std::io::ErrorKind;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use sse_stream::SseStream;
use tokio::time::Instant;

use self::figures::Reply;
pub use self::figures::{Level, Percentiles};
use crate::util::failure::chain;
use crate::util::http::Network;
use crate::util::redact::Redactor;
use crate::util::time::secs;
use crate::util::{Failure, Result, Usd, random_hex, text};

const REQUEST_TIMEOUT: Duration = secs(600);

/// Why a request got no usable answer.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    /// Nothing listens at the address.
    #[error("the connection was refused")]
    Refused,
    #[error("it answered {code}: {body}")]
    Status { code: u16, body: String },
    #[error("{0}")]
    Other(String),
}

impl RequestError {
    fn from_transport(error: reqwest::Error) -> Self {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        let is_refused = causes.any(|cause| {
            let io_error = cause.downcast_ref::<std::io::Error>();
            io_error.is_some_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        });
        if is_refused { Self::Refused } else { Self::Other(chain(&error.without_url())) }
    }
}

/// A client for the server that is measured.
pub struct Server {
    client: reqwest::Client,
    /// The base URL, which ends in `/v1`.
    base: String,
    key: Option<String>,
}

/// What each request asks the server for.
pub struct Load<'a> {
    pub model: &'a str,
    pub prompt: &'a str,
    pub max_tokens: u32,
}

impl Server {
    pub fn new(url: &str, key: Option<String>) -> Result<Self> {
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let parsed = reqwest::Url::parse(&url).ok().filter(|url| url.scheme().starts_with("http"));
        let parsed = parsed.ok_or_else(|| {
            Failure::input("that is not an http address", "write it like http://localhost:8000")
        })?;
        let network = if matches!(parsed.host_str(), Some("localhost" | "127.0.0.1"))
            && parsed.scheme() == "http"
        {
            Network::loopback()?
        } else {
            Network::new()?
        };
        let root =
            url.trim_end_matches('/').trim_end_matches("/chat/completions").trim_end_matches("/v1");
        Ok(Self { client: network.0, base: format!("{root}/v1"), key })
    }

    async fn send(
        &self,
        request: reqwest::RequestBuilder,
    ) -> Result<reqwest::Response, RequestError> {
        let mut request = request.timeout(REQUEST_TIMEOUT);
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let mut reply = request.send().await.map_err(RequestError::from_transport)?;
        if reply.status().is_success() {
            return Ok(reply);
        }
        let body = reply.chunk().await.ok().flatten().unwrap_or_default();
        let body = Redactor::new(self.key.as_deref()).mask_text(&String::from_utf8_lossy(&body));
        Err(RequestError::Status { code: reply.status().as_u16(), body: text::excerpt(&body) })
    }

    /// Sends one short request that is not measured, since the first request may load the model.
    ///
    /// Returns the model's name: `model`, or else the first that the server lists.
    pub async fn warm_up(&self, model: Option<&str>, prompt: &str) -> Result<String, RequestError> {
        let model = match model {
            Some(model) => model.to_owned(),
            None => self.first_model().await?,
        };
        self.ask(&Load { model: &model, prompt, max_tokens: 8 }).await?;
        Ok(model)
    }

    async fn first_model(&self) -> Result<String, RequestError> {
        let listed = self
            .send(self.client.get(format!("{}/models", self.base)))
            .await?
            .bytes()
            .await
            .unwrap_or_default();
        let listed: Value = serde_json::from_slice(&listed).unwrap_or_default();
        listed["data"][0]["id"]
            .as_str()
            .map(String::from)
            .ok_or_else(|| RequestError::Other("it lists no model".into()))
    }

    /// Sends one request, and times its streamed answer.
    async fn ask(&self, load: &Load<'_>) -> Result<Reply, RequestError> {
        // Each prompt starts differently, so that no prompt is answered from the server's cache.
        let message = format!("[{}] {}", random_hex(4), load.prompt);
        let body = json!({
            "model": load.model, "messages": [{ "role": "user", "content": message }], "max_tokens": load.max_tokens,
            "stream": true, "stream_options": { "include_usage": true },
        });
        let request = self
            .client
            .post(format!("{}/chat/completions", self.base))
            .header("content-type", "application/json")
            // llama.cpp closes a connection after a stream without saying so, and the next request would be lost on it.
            .header("connection", "close")
            .body(body.to_string());
        let started = Instant::now();
        let mut events = SseStream::from_bytes_stream(self.send(request).await?.bytes_stream());
        let mut first = None;
        let mut last = Duration::ZERO;
        let mut chunks = 0;
        let mut counted = None;
        let mut is_complete = false;
        while let Some(event) = events.next().await {
            let data = event
                .map_err(|_| RequestError::Other("the stream broke".into()))?
                .data
                .unwrap_or_default();
            let chunk: Value = serde_json::from_str(&data).unwrap_or_default();
            if !chunk["error"].is_null() {
                return Err(RequestError::Other(text::excerpt(&chunk["error"].to_string())));
            }
            let choice = &chunk["choices"][0];
            if ["content", "reasoning_content", "reasoning"]
                .iter()
                .any(|part| choice["delta"][part].as_str().is_some_and(|words| !words.is_empty()))
            {
                last = started.elapsed();
                chunks += 1;
                first.get_or_insert(last);
            }
            counted = chunk["usage"]["completion_tokens"].as_u64().or(counted);
            is_complete |= data == "[DONE]" || choice["finish_reason"].is_string();
        }
        match first.filter(|_| is_complete) {
            Some(first) => Ok(Reply {
                first,
                last,
                total: started.elapsed(),
                tokens: counted.unwrap_or(chunks),
                is_counted: counted.is_some(),
            }),
            None => Err(RequestError::Other("it did not stream a complete answer".into())),
        }
    }

    /// Keeps `concurrency` requests open until `requests` have been answered.
    pub async fn measure(
        &self,
        load: &Load<'_>,
        concurrency: u32,
        requests: u32,
        usd_per_hour: Option<Usd>,
    ) -> Level {
        let started = Instant::now();
        let replies: Vec<_> = stream::iter(0..requests)
            .map(|_| async { self.ask(load).await.map_err(|error| error.to_string()) })
            .buffer_unordered(concurrency as usize)
            .collect()
            .await;
        Level::of(concurrency, &replies, started.elapsed(), usd_per_hour)
    }
}
