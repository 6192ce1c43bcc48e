//! A prefix in an S3 bucket.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{HttpClient, HttpConnector};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStoreExt, RetryConfig};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::store::Store;
use super::{Entry, Piece, TransferError, TransferResult, Tree, split};
use crate::util::http::Network;
use crate::util::redact::Redactor;
use crate::util::{Failure, Result, text};

/// S3 allows 10,000 parts, so a file may be 156 GiB.
const PART_SIZE: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const PARALLEL_REQUESTS: usize = 8;
const REQUEST_LIMIT: Duration = Duration::from_secs(180);

/// The address and key of a prefix in a bucket. It holds a secret, so it has no `Debug` and is never stored.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Bucket {
    pub name: String,
    pub prefix: String,
    pub region: String,
    pub endpoint: Option<String>,
    pub key_id: String,
    pub secret: String,
    pub session_token: Option<String>,
}

#[derive(Debug)]
struct SharedHttpClient(reqwest::Client);

impl HttpConnector for SharedHttpClient {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

/// A multipart upload: its id, and the parts so far by their offset.
type Upload = (String, BTreeMap<u64, PartId>);

/// A [`Store`] under one prefix of an S3 bucket.
pub struct S3 {
    client: AmazonS3,
    prefix: Path,
    redactor: Redactor,
    uploads: Mutex<HashMap<String, Upload>>,
}

impl S3 {
    pub fn open(bucket: &Bucket) -> TransferResult<Self> {
        let network = Network::new().map_err(|failure| TransferError::Failed(failure.message))?;
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(&bucket.name)
            .with_region(&bucket.region)
            .with_access_key_id(&bucket.key_id)
            .with_secret_access_key(&bucket.secret)
            .with_allow_http(true)
            // Runpod's S3 API has no batch delete.
            .with_disable_bulk_delete(true)
            .with_retry(RetryConfig {
                max_retries: 4,
                retry_timeout: Duration::from_secs(20),
                ..RetryConfig::default()
            })
            .with_http_connector(SharedHttpClient(network.0));
        if let Some(endpoint) = &bucket.endpoint {
            builder = builder.with_endpoint(endpoint.trim_end_matches('/'));
        }
        if let Some(token) = &bucket.session_token {
            builder = builder.with_token(token);
        }
        let client = builder.build().map_err(|error| TransferError::Failed(error.to_string()))?;
        let redactor = Redactor::new(
            [&bucket.secret, &bucket.key_id]
                .into_iter()
                .chain(&bucket.session_token)
                .map(String::as_str),
        );
        Ok(Self {
            client,
            prefix: key(&Path::default(), &bucket.prefix),
            redactor,
            uploads: Mutex::default(),
        })
    }

    /// Runs a request, which the S3 client retries by itself. `None` when there is no such object.
    async fn call<T>(
        &self,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> TransferResult<Option<T>> {
        match tokio::time::timeout(REQUEST_LIMIT, request).await {
            Ok(Ok(value)) => Ok(Some(value)),
            Ok(Err(error @ object_store::Error::NotFound { .. }))
                if !error.to_string().contains("NoSuchBucket") =>
            {
                Ok(None)
            }
            Ok(Err(error)) => Err(TransferError::Failed(text::excerpt(
                &self.redactor.mask_text(&error.to_string()),
            ))),
            Err(_) => Err(TransferError::Unreachable("the bucket did not answer in time".into())),
        }
    }

    async fn call_existing<T>(
        &self,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> TransferResult<T> {
        self.call(request)
            .await?
            .ok_or_else(|| TransferError::Failed("it is not in the bucket".into()))
    }

    async fn read_piece(&self, piece: &Piece) -> TransferResult<Bytes> {
        if piece.len == 0 {
            return Ok(Bytes::new());
        }
        self.call_existing(self.client.get_range(
            &key(&self.prefix, &piece.entry.path),
            piece.offset..piece.offset + piece.len,
        ))
        .await
    }

    async fn write_piece(&self, piece: &Piece, data: Bytes) -> TransferResult<()> {
        let name = &piece.entry.path;
        let path = key(&self.prefix, &piece.entry.path);
        if piece.entry.is_dir {
            return Ok(());
        } else if piece.is_whole() {
            return self.call_existing(self.client.put(&path, data.into())).await.map(drop);
        } else if piece.entry.size > PART_SIZE * MAX_PARTS {
            return Err(TransferError::Failed(
                "it is over the limit of 156 GiB for one file in a bucket".into(),
            ));
        }
        let id = {
            let mut uploads = self.uploads.lock().await;
            if !uploads.contains_key(name) {
                uploads.insert(
                    name.clone(),
                    (
                        self.call_existing(self.client.create_multipart(&path)).await?,
                        BTreeMap::new(),
                    ),
                );
            }
            uploads[name].0.clone()
        };
        let part = self
            .call_existing(self.client.put_part(
                &path,
                &id,
                (piece.offset / PART_SIZE) as usize,
                data.into(),
            ))
            .await?;
        if let Some((_, parts)) = self.uploads.lock().await.get_mut(name) {
            parts.insert(piece.offset, part);
        }
        Ok(())
    }
}

/// Keeps each part as it is where S3 allows that, and escapes it otherwise.
fn key(prefix: &Path, name: &str) -> Path {
    let parts = name.split('/').filter(|part| !part.is_empty());
    parts.fold(prefix.clone(), |path, part| {
        path.join(object_store::path::PathPart::parse(part).unwrap_or_else(|_| part.into()))
    })
}

#[async_trait]
impl Tree for S3 {
    fn fixed_piece(&self) -> Option<u64> {
        Some(PART_SIZE)
    }

    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        let reads: Vec<_> = pieces.iter().map(|piece| self.read_piece(piece)).collect();
        let parts: Vec<Bytes> =
            stream::iter(reads).buffered(PARALLEL_REQUESTS).try_collect().await?;
        Ok(parts.concat().into())
    }

    async fn write(&self, pieces: &[Piece], data: Bytes) -> TransferResult<()> {
        let writes: Vec<_> = split(pieces, &data)?
            .into_iter()
            .map(|(piece, data)| self.write_piece(piece, data))
            .collect();
        stream::iter(writes).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }

    async fn commit(&self, entries: &[Entry]) -> TransferResult<()> {
        for entry in entries {
            let upload = self.uploads.lock().await.get(&entry.path).cloned();
            let (id, parts) = upload.ok_or_else(|| {
                TransferError::Failed(format!("pieces of {} are missing", entry.path))
            })?;
            self.call_existing(self.client.complete_multipart(
                &key(&self.prefix, &entry.path),
                &id,
                parts.into_values().collect(),
            ))
            .await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Store for S3 {
    fn folder(&self, name: &str) -> Arc<dyn Tree> {
        let prefix = key(&self.prefix, name);
        Arc::new(Self {
            client: self.client.clone(),
            prefix,
            redactor: self.redactor.clone(),
            uploads: Mutex::default(),
        })
    }

    async fn put(&self, name: &str, data: Bytes) -> TransferResult<()> {
        self.call_existing(self.client.put(&key(&self.prefix, name), data.into())).await.map(drop)
    }

    async fn get(&self, name: &str) -> TransferResult<Option<Bytes>> {
        self.call(async { self.client.get(&key(&self.prefix, name)).await?.bytes().await }).await
    }

    async fn remove(&self, name: &str) -> TransferResult<()> {
        self.call(self.client.delete(&key(&self.prefix, name))).await.map(drop)
    }
}

impl Bucket {
    /// Splits `s3://BUCKET/PREFIX` into the bucket's name and the prefix.
    pub fn parse_url(url: &str) -> Result<(&str, &str)> {
        let path = url.trim().strip_prefix("s3://").unwrap_or_default();
        let (name, prefix) = path.split_once('/').unwrap_or((path, ""));
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        {
            return Err(Failure::input(
                "--store is not an S3 bucket",
                "write it as s3://BUCKET/PREFIX; for another S3-compatible service, also set AWS_ENDPOINT_URL",
            ));
        }
        Ok((name, prefix))
    }
}
