//! Reads the replies of S3 services, which differ from each other in small ways.

use std::fmt;
use std::sync::LazyLock;

use async_trait::async_trait;
use http::{HeaderMap, StatusCode};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use regex::Regex;

use crate::util::http::header;

/// A reply whose status is not a success.
#[derive(Debug, thiserror::Error)]
pub struct ErrorReply {
    status: StatusCode,
    code: String,
    message: String,
    /// The bucket's region, if the reply is about that.
    pub region: Option<String>,
}

impl ErrorReply {
    /// Keeps only the code and the message, because the rest of the body can repeat the key's id and token.
    pub fn new(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let code = element(body, "Code");
        let message = if code.is_some() { element(body, "Message") } else { Some(body) };
        let may_be_about_region = status.is_redirection() || status == StatusCode::BAD_REQUEST;
        Self {
            status,
            code: code.unwrap_or_default().into(),
            message: message.unwrap_or_default().trim().into(),
            region: named_region(headers, body).filter(|_| may_be_about_region).map(String::from),
        }
    }

    /// Whether there is no such object or upload. Runpod says so with `InvalidArgument`.
    pub fn is_missing(&self) -> bool {
        match self.code.as_str() {
            "NoSuchBucket" => false,
            "InvalidArgument" => self.message.to_lowercase().contains("object not found"),
            _ => self.status == StatusCode::NOT_FOUND,
        }
    }

    /// Whether the same request may work later.
    pub fn is_temporary(&self) -> bool {
        match self.status.as_u16() {
            // Not implemented, and out of space.
            501 | 507 => false,
            408 | 429 | 500.. => !self.is_missing(),
            // AWS answers an upload that stalled or was cut short with 400.
            _ => matches!(self.code.as_str(), "RequestTimeout" | "IncompleteBody"),
        }
    }
}

impl fmt::Display for ErrorReply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.status)?;
        let mut details = [&self.code, &self.message].into_iter().filter(|text| !text.is_empty());
        details.try_for_each(|text| write!(f, ": {text}"))
    }
}

fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = xml.split_once(&format!("<{name}>"))?;
    Some(rest.split_once('<')?.0)
}

fn named_region<'a>(headers: &'a HeaderMap, body: &'a str) -> Option<&'a str> {
    // For a region that accounts must opt in to, AWS may name it only in this sentence.
    static IN_MESSAGE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"The ([a-z]+(?:-[a-z0-9]+)+) location constraint").expect("a valid pattern")
    });
    let region = header(headers, "x-amz-bucket-region")
        .or_else(|| element(body, "Region"))
        .or_else(|| Some(IN_MESSAGE.captures(body)?.get(1)?.as_str()))?;
    // The region becomes part of a host name, so it must not be able to name another host.
    let is_plain = region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    (is_plain && !region.is_empty()).then_some(region)
}

/// An HTTP client for `object_store` that turns each failed reply into an [`ErrorReply`].
///
/// `object_store`'s own errors drop the headers, and give the status and the body only as text.
#[derive(Clone, Debug)]
pub struct ReplyReader(pub HttpClient);

impl HttpConnector for ReplyReader {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for ReplyReader {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let mut response = self.0.execute(request).await?;
        if response.status().is_success() {
            // We never use this date, and `object_store` refuses Runpod's, which ends in `UTC`.
            response.headers_mut().remove(http::header::LAST_MODIFIED);
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = body.bytes().await?;
        let reply = ErrorReply::new(head.status, &head.headers, &String::from_utf8_lossy(&body));
        // `object_store` retries the first kind, and never the second.
        let kind =
            if reply.is_temporary() { HttpErrorKind::Request } else { HttpErrorKind::Unknown };
        Err(HttpError::new(kind, reply))
    }
}
