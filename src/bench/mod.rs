//! Measures an OpenAI-compatible server from outside, as its users would feel it.

mod figures;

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

const LONGEST_REPLY: Duration = secs(600);

pub struct Server {
    client: reqwest::Client,
    /// Ends in `/v1`.
    base: String,
    key: Option<String>,
}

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

    async fn send(&self, request: reqwest::RequestBuilder) -> Result<reqwest::Response, String> {
        let request = self
            .key
            .iter()
            .fold(request.timeout(LONGEST_REPLY), |request, key| request.bearer_auth(key));
        let mut reply = request.send().await.map_err(|error| chain(&error.without_url()))?;
        if reply.status().is_success() {
            return Ok(reply);
        }
        let words = reply.chunk().await.ok().flatten().unwrap_or_default();
        let words = Redactor::new(self.key.as_deref()).mask_text(&String::from_utf8_lossy(&words));
        Err(format!("it answered {}: {}", reply.status().as_u16(), text::excerpt(&words)))
    }

    pub async fn first_model(&self) -> Result<String, String> {
        let listed = self
            .send(self.client.get(format!("{}/models", self.base)))
            .await?
            .bytes()
            .await
            .unwrap_or_default();
        let listed: Value = serde_json::from_slice(&listed).unwrap_or_default();
        listed["data"][0]["id"].as_str().map(String::from).ok_or_else(|| "it lists no model".into())
    }

    pub async fn ask(&self, load: &Load<'_>) -> Result<Reply, String> {
        // A start of its own, so that no prompt is answered from the server's cache.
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
        let (mut first, mut last, mut chunks, mut counted, mut is_whole) =
            (None, Duration::ZERO, 0, None, false);
        while let Some(event) = events.next().await {
            let data = event.map_err(|_| "the stream broke")?.data.unwrap_or_default();
            let chunk: Value = serde_json::from_str(&data).unwrap_or_default();
            if !chunk["error"].is_null() {
                return Err(text::excerpt(&chunk["error"].to_string()));
            }
            let choice = &chunk["choices"][0];
            if ["content", "reasoning_content", "reasoning"]
                .iter()
                .any(|part| choice["delta"][part].as_str().is_some_and(|words| !words.is_empty()))
            {
                (last, chunks) = (started.elapsed(), chunks + 1);
                first.get_or_insert(last);
            }
            counted = chunk["usage"]["completion_tokens"].as_u64().or(counted);
            is_whole |= data == "[DONE]" || choice["finish_reason"].is_string();
        }
        match first.filter(|_| is_whole) {
            Some(first) => Ok(Reply {
                first,
                last,
                total: started.elapsed(),
                tokens: counted.unwrap_or(chunks),
                is_counted: counted.is_some(),
            }),
            None => Err("it streamed no whole answer".into()),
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
            .map(|_| self.ask(load))
            .buffer_unordered(concurrency as usize)
            .collect()
            .await;
        Level::of(concurrency, &replies, started.elapsed(), usd_per_hour)
    }
}
