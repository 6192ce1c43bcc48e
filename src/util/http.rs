//! The HTTP client for providers and agents. It is a trait, so that tests can use an in-memory network.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;

use super::failure::chain;
use super::{OrFail, Result};

/// An HTTP request with its whole body.
pub type Request = http::Request<Bytes>;
/// An HTTP response with its whole body.
pub type Response = http::Response<Bytes>;
/// An HTTP response whose body arrives in pieces.
pub type Stream = http::Response<BoxStream<'static, Bytes>>;

/// Runpod's proxy refuses requests without a User-Agent.
pub const USER_AGENT: &str = concat!("gpudeploy/", env!("CARGO_PKG_VERSION"));
/// The largest body that we read, as a client or a server.
pub const LARGEST_BODY: usize = 96 << 20;

/// Why a request got no response.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TransportError {
    /// No connection was made, so the request had no effect.
    #[error("could not connect: {0}")]
    NotSent(String),
    #[error("no answer in time")]
    TimedOut,
    #[error("the connection broke: {0}")]
    Broken(String),
}

/// Sends HTTP requests. `limit` is the timeout of the whole call.
#[async_trait]
pub trait Http: Send + Sync {
    async fn send(&self, request: Request, limit: Duration) -> Result<Response, TransportError>;

    /// For a body that keeps coming. The stream simply ends when the connection does.
    async fn stream(&self, request: Request, limit: Duration) -> Result<Stream, TransportError> {
        Ok(self.send(request, limit).await?.map(|body| futures_util::stream::iter([body]).boxed()))
    }
}

pub fn header<'a>(headers: &'a http::HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// A reply from parts that are known to be valid.
pub fn response(status: u16, headers: &[(&'static str, &str)], body: impl Into<Bytes>) -> Response {
    let builder =
        headers.iter().fold(http::Response::builder().status(status), |builder, (name, value)| {
            builder.header(*name, *value)
        });
    builder.body(body.into()).expect("the status and headers are ours")
}

/// Fails, without naming the values, if the address or a header is not valid.
pub fn request(
    method: &str,
    url: &str,
    headers: &[(&'static str, &str)],
    body: impl Into<Bytes>,
) -> Result<Request, TransportError> {
    let builder = http::Request::builder().method(method).uri(url).header("user-agent", USER_AGENT);
    let builder =
        headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, *value));
    builder.body(body.into()).map_err(|error| TransportError::NotSent(error.to_string()))
}

/// The real network's implementation of [`Http`].
pub struct Network(pub reqwest::Client);

impl Network {
    /// Trusts the system's certificates and the ones built in; a bare image has only the latter.
    pub fn new() -> Result<Self> {
        Self::secure(Self::builder)
    }

    /// For downloads. A token is not passed on to another host.
    pub fn following_redirects() -> Result<Self> {
        Self::secure(|| Self::builder().redirect(reqwest::redirect::Policy::default()))
    }

    fn secure(builder: impl Fn() -> reqwest::ClientBuilder) -> Result<Self> {
        let roots = || {
            webpki_root_certs::TLS_SERVER_ROOT_CERTS
                .iter()
                .flat_map(|der| reqwest::Certificate::from_der(der))
        };
        let client = builder()
            .tls_certs_merge(roots())
            .build()
            .or_else(|_| builder().tls_certs_only(roots()).build());
        client.map(Self).or_fail(
            "could not set up HTTPS",
            "check the proxy and certificate variables of this shell",
        )
    }

    /// For plain HTTP to this machine. It ignores any proxy that is set in the environment.
    pub fn loopback() -> Result<Self> {
        Self::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()
            .map(Self)
            .or_fail("could not set up HTTP", "try again")
    }

    /// For one server that has a certificate of its own making. Without `uses_proxy`, as [`Self::loopback`].
    pub fn pinned(fingerprint: &str, uses_proxy: bool) -> Result<Self> {
        let config =
            super::tls::pinned_to(fingerprint).or_fail("could not set up TLS", "try again")?;
        let builder = if uses_proxy { Self::builder() } else { Self::builder().no_proxy() };
        let client = builder.https_only(true).tls_backend_preconfigured(config).build();
        client.map(Self).or_fail("could not set up TLS", "check the proxy variables of this shell")
    }

    fn builder() -> reqwest::ClientBuilder {
        reqwest::Client::builder()
            .user_agent(USER_AGENT)
            .connect_timeout(Duration::from_secs(10))
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
    }

    async fn open(
        &self,
        request: Request,
        limit: Duration,
    ) -> Result<reqwest::Response, TransportError> {
        let mut request = reqwest::Request::try_from(request).map_err(classify)?;
        *request.timeout_mut() = Some(limit);
        self.0.execute(request).await.map_err(classify)
    }
}

#[async_trait]
impl Http for Network {
    async fn send(&self, request: Request, limit: Duration) -> Result<Response, TransportError> {
        let mut reply = self.open(request, limit).await?;
        let mut body =
            Vec::with_capacity(LARGEST_BODY.min(reply.content_length().unwrap_or(0) as usize));
        while let Some(chunk) = reply.chunk().await.map_err(classify)? {
            if body.len() + chunk.len() > LARGEST_BODY {
                return Err(TransportError::Broken("the reply is over the limit of 96 MiB".into()));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(head_of(&reply).map(|()| body.into()))
    }

    async fn stream(&self, request: Request, limit: Duration) -> Result<Stream, TransportError> {
        let reply = self.open(request, limit).await?;
        Ok(head_of(&reply).map(|()| {
            reply.bytes_stream().scan((), |(), chunk| std::future::ready(chunk.ok())).boxed()
        }))
    }
}

fn head_of(reply: &reqwest::Response) -> http::Response<()> {
    let mut head = http::Response::new(());
    *head.status_mut() = reply.status();
    *head.headers_mut() = reply.headers().clone();
    head
}

fn classify(error: reqwest::Error) -> TransportError {
    if error.is_connect() || error.is_builder() {
        TransportError::NotSent(chain(&error.without_url()))
    } else if error.is_timeout() {
        TransportError::TimedOut
    } else {
        TransportError::Broken(chain(&error.without_url()))
    }
}
