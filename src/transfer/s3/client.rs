//! Sends requests to a bucket, follows it to its region, and renews a key that has expired.

use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use object_store::RetryConfig;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{HttpClient, HttpError};

use super::Bucket;
use super::reply::{ErrorReply, ReplyReader};
use crate::transfer::{TransferError, TransferResult};
use crate::util::failure::chain;
use crate::util::http::Network;
use crate::util::redact::Redactor;
use crate::util::{lock, text};

/// Returns the bucket with the key that is valid now. It may block.
pub type Renew = Arc<dyn Fn() -> Option<Bucket> + Send + Sync>;

/// Why a request failed. Its text holds no key.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RequestError {
    /// There is no such object or upload.
    #[error("{0}")]
    Missing(String),
    /// The connection failed, or the service is busy or down.
    #[error("{0}")]
    Temporary(String),
    #[error("the bucket did not answer in time")]
    TimedOut,
    #[error("{0}")]
    Refused(String),
}

impl RequestError {
    /// For the pieces of files, which are worth retrying for as long as the caller has time.
    pub fn retry_if_temporary(self) -> TransferError {
        match self {
            Self::Temporary(_) | Self::TimedOut => TransferError::Unreachable(self.to_string()),
            Self::Missing(why) | Self::Refused(why) => TransferError::Failed(why),
        }
    }

    /// For the small requests that come first, so that a store that is down or misnamed is reported at once.
    pub fn fail_early(self) -> TransferError {
        match self {
            Self::Temporary(why) => TransferError::Failed(why),
            other => other.retry_if_temporary(),
        }
    }
}

/// A bucket's settings, and the `object_store` client that was built from them.
#[derive(Clone)]
struct Connection {
    bucket: Bucket,
    api: AmazonS3,
}

/// The client of one bucket. All folders of a store share it, and so share what it learns.
pub struct Client {
    http: HttpClient,
    renew: Option<Renew>,
    connection: Mutex<Connection>,
}

impl Client {
    pub fn open(bucket: &Bucket, renew: Option<Renew>) -> TransferResult<Self> {
        let network = Network::new().map_err(|failure| TransferError::Failed(failure.message))?;
        Self::over(HttpClient::new(network.0), bucket, renew)
    }

    pub fn over(http: HttpClient, bucket: &Bucket, renew: Option<Renew>) -> TransferResult<Self> {
        let connection = connect(&http, bucket.clone()).map_err(RequestError::fail_early)?;
        Ok(Self { http, renew, connection: Mutex::new(connection) })
    }

    /// The settings that are in use now.
    pub fn bucket(&self) -> Bucket {
        lock(&self.connection).bucket.clone()
    }

    /// Runs a request, which `object_store` retries a few times. Runs it again if the region or the key was wrong.
    pub async fn call<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        limit: Duration,
        request: impl Fn(AmazonS3) -> F,
    ) -> Result<T, RequestError> {
        // One for the region, and one for the key.
        let mut corrections_left = 2;
        loop {
            let Connection { bucket, api } = lock(&self.connection).clone();
            let error = match tokio::time::timeout(limit, request(api)).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => error,
                Err(_) => return Err(RequestError::TimedOut),
            };
            let corrected = match find::<ErrorReply>(&error) {
                Some(reply) if corrections_left > 0 => self.correct(&bucket, reply).await,
                _ => None,
            };
            let Some(corrected) = corrected else { return Err(classify(&error, &bucket)) };
            *lock(&self.connection) = connect(&self.http, corrected)?;
            corrections_left -= 1;
        }
    }

    /// Other settings, with which a refused request may work.
    async fn correct(&self, used: &Bucket, reply: &ErrorReply) -> Option<Bucket> {
        if let Some(region) = reply.region.clone().filter(|region| *region != used.region) {
            return Some(Bucket { region, ..used.clone() });
        }
        // Services have no common code for an expired key, so any refusal may mean that.
        let renew = self.renew.clone().filter(|_| !reply.is_missing() && !reply.is_temporary())?;
        let renewed = tokio::task::spawn_blocking(move || renew()).await.ok()??;
        Some(Bucket { region: used.region.clone(), ..renewed }).filter(|renewed| renewed != used)
    }
}

fn connect(http: &HttpClient, bucket: Bucket) -> Result<Connection, RequestError> {
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(&bucket.name)
        .with_region(&bucket.region)
        .with_access_key_id(&bucket.key_id)
        .with_secret_access_key(&bucket.secret)
        .with_allow_http(true)
        // A public bucket needs no key.
        .with_skip_signature(bucket.key_id.is_empty())
        // Runpod's S3 API has no batch delete.
        .with_disable_bulk_delete(true)
        .with_retry(RetryConfig {
            max_retries: 4,
            retry_timeout: Duration::from_secs(20),
            ..RetryConfig::default()
        })
        .with_http_connector(ReplyReader(http.clone()));
    if let Some(endpoint) = &bucket.endpoint {
        builder = builder.with_endpoint(endpoint.trim_end_matches('/'));
    }
    if let Some(token) = &bucket.session_token {
        builder = builder.with_token(token);
    }
    let api = builder.build().map_err(|error| RequestError::Refused(error.to_string()))?;
    Ok(Connection { bucket, api })
}

/// The first source of an error that has this type.
fn find<E: Error + 'static>(error: &object_store::Error) -> Option<&E> {
    std::iter::successors(error.source(), |&error| error.source())
        .find_map(|error| error.downcast_ref())
}

fn classify(error: &object_store::Error, bucket: &Bucket) -> RequestError {
    let secrets = [&bucket.secret, &bucket.key_id].into_iter().chain(&bucket.session_token);
    let redactor = Redactor::new(secrets.map(String::as_str));
    let masked = |text: String| text::excerpt(&redactor.mask_text(&text));
    let place = format!("s3://{} at {}", bucket.name, bucket.endpoint.as_deref().unwrap_or("AWS"));
    if let Some(reply) = find::<ErrorReply>(error) {
        let region = reply.region.as_ref().map(|region| format!(" is in {region}, and"));
        let why = masked(format!("{place}{} answered {reply}", region.unwrap_or_default()));
        return match (reply.is_missing(), reply.is_temporary()) {
            (true, _) => RequestError::Missing(why),
            (_, true) => RequestError::Temporary(why),
            _ => RequestError::Refused(why),
        };
    } else if let Some(broken) = find::<HttpError>(error) {
        return RequestError::Temporary(masked(format!("cannot reach {place}: {}", chain(broken))));
    }
    let why = error.to_string();
    // While it completes an upload, AWS sends status 200 first and any error after it.
    if ["<Code>InternalError<", "<Code>SlowDown<"].iter().any(|code| why.contains(code)) {
        RequestError::Temporary(masked(why))
    } else {
        RequestError::Refused(masked(why))
    }
}
