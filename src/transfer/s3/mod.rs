//! A prefix in an S3 bucket.

mod client;
mod reply;
#[cfg(test)]
mod tests;
mod uploads;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use self::client::Client;
pub use self::client::RequestError;
use self::uploads::Uploads;
use super::store::Store;
use super::{Entry, Piece, TransferError, TransferResult, Tree, split};
use crate::util::{Failure, Result, text};

/// In a store, beside the folders of the runs.
pub const UPLOADS_FOLDER: &str = "uploads";
/// S3 allows 10,000 parts, so a file may be 156 GiB.
const PART_SIZE: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const PARALLEL_REQUESTS: usize = 8;
/// The time limit of a request that moves little data.
const REQUEST_LIMIT: Duration = Duration::from_secs(180);
/// In bytes a second. Four batches at this rate share a link of 1 Mbit/s.
const SLOWEST_RATE: u64 = 32 << 10;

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

/// A [`Store`] under one prefix of an S3 bucket. Dropping it aborts its unfinished uploads.
pub struct S3 {
    client: Arc<Client>,
    prefix: Path,
    uploads: Uploads,
    /// Set once the bucket has answered, and so has had a chance to name its region.
    has_answered: Arc<OnceCell<()>>,
    workers: usize,
}

impl S3 {
    pub fn open(bucket: &Bucket) -> TransferResult<Self> {
        Client::open(bucket, None).map(Self::new)
    }

    /// Like [`S3::open`], for a key that may expire during a transfer. `renew` returns the current one, and may block.
    pub fn open_renewing(
        bucket: &Bucket,
        renew: impl Fn() -> Option<Bucket> + Send + Sync + 'static,
    ) -> TransferResult<Self> {
        Client::open(bucket, Some(Arc::new(renew))).map(Self::new)
    }

    fn new(client: Client) -> Self {
        let client = Arc::new(client);
        Self {
            prefix: key(&Path::default(), &client.bucket().prefix),
            uploads: Uploads::new(client.clone()),
            has_answered: Arc::default(),
            workers: super::copy::WORKERS,
            client,
        }
    }

    pub fn in_data_center(mut self) -> Self {
        self.workers = super::DATA_CENTER_WORKERS;
        self
    }

    /// Every object under the prefix, by its name below it. Fails past `most`.
    pub async fn objects(&self, most: usize) -> Result<Vec<(String, ObjectMeta)>, RequestError> {
        let list = |api: object_store::aws::AmazonS3| {
            api.list(Some(&self.prefix)).take(most + 1).try_collect::<Vec<_>>()
        };
        let objects = self.client.call(REQUEST_LIMIT * 10, list).await?;
        if objects.len() > most {
            return Err(RequestError::Refused(format!(
                "it has more than the limit of {most} files"
            )));
        }
        Ok(objects
            .into_iter()
            .filter_map(|object| Some((self.name_of(&object.location)?, object)))
            .collect())
    }

    /// The names of the folders directly under the prefix.
    pub async fn folders(&self) -> Result<Vec<String>, RequestError> {
        let list = self.client.call(REQUEST_LIMIT, |api| async move {
            api.list_with_delimiter(Some(&self.prefix)).await
        });
        Ok(list.await?.common_prefixes.iter().filter_map(|path| self.name_of(path)).collect())
    }

    fn name_of(&self, path: &Path) -> Option<String> {
        Some(text::join(path.prefix_match(&self.prefix)?.map(|part| part.as_ref().to_owned()), "/"))
            .filter(|name| !name.is_empty())
    }

    /// Reads the first byte, which also shows that the key may read the object.
    pub async fn describe(&self, name: &str) -> Result<ObjectMeta, RequestError> {
        let path = &key(&self.prefix, name);
        let first_byte = |api: object_store::aws::AmazonS3| async move {
            Ok(api.get_opts(path, GetOptions::new().with_range(Some(0..1))).await?.meta)
        };
        match self.client.call(REQUEST_LIMIT, first_byte).await {
            // An empty object has no first byte.
            Err(RequestError::Refused(why)) => {
                let head =
                    self.client.call(REQUEST_LIMIT, |api| async move { api.head(path).await });
                head.await.map_err(|_| RequestError::Refused(why))
            }
            found => found,
        }
    }

    /// Deletes the parts of a file that will not be committed. A file that is already visible stays.
    async fn abort(&self, name: &str) {
        self.uploads.abort(&key(&self.prefix, name)).await;
    }

    /// Sends one small request before any file. The wrong region may close the connection in the middle of a large
    /// one, and then its reply, which names the right region, is lost.
    async fn find_region(&self) -> Result<(), RequestError> {
        let ask = || async {
            match self.download("region-test").await {
                Ok(_) | Err(RequestError::Missing(_) | RequestError::Refused(_)) => Ok(()),
                Err(error) => Err(error),
            }
        };
        self.has_answered.get_or_try_init(ask).await.copied()
    }

    async fn download(&self, name: &str) -> Result<Bytes, RequestError> {
        let path = &key(&self.prefix, name);
        self.client
            .call(REQUEST_LIMIT, |api| async move { api.get(path).await?.bytes().await })
            .await
    }

    async fn upload(&self, name: &str, data: &Bytes, limit: Duration) -> Result<(), RequestError> {
        let path = &key(&self.prefix, name);
        let request =
            self.client.call(limit, |api| async move { api.put(path, data.clone().into()).await });
        request.await.map(drop)
    }

    async fn read_piece(&self, piece: &Piece, limit: Duration) -> TransferResult<Bytes> {
        if piece.len == 0 {
            return Ok(Bytes::new());
        }
        let path = &key(&self.prefix, &piece.entry.path);
        let request = self.client.call(limit, |api| async move {
            api.get_range(path, piece.offset..piece.offset + piece.len).await
        });
        request.await.map_err(|error| match error {
            RequestError::Missing(_) => TransferError::Failed("it is not in the bucket".into()),
            other => other.retry_if_temporary(),
        })
    }

    async fn write_piece(
        &self,
        piece: &Piece,
        data: Bytes,
        limit: Duration,
    ) -> Result<(), RequestError> {
        let name = &piece.entry.path;
        if piece.entry.is_dir {
            return Ok(());
        } else if piece.entry.size > PART_SIZE * MAX_PARTS {
            let why = "it is over the limit of 156 GiB for one file in a bucket";
            return Err(RequestError::Refused(why.into()));
        }
        self.find_region().await?;
        if piece.is_whole() {
            // An earlier, larger version of the file may have left parts.
            self.abort(name).await;
            self.upload(name, &data, limit).await
        } else {
            self.uploads.write(&key(&self.prefix, name), piece, &data, limit).await
        }
    }
}

/// The time limit of each request of a batch. They share the link, so each may take as long as the whole batch.
fn time_limit(batch_bytes: u64) -> Duration {
    REQUEST_LIMIT + Duration::from_secs(batch_bytes / SLOWEST_RATE)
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

    fn workers(&self) -> usize {
        self.workers
    }

    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        let limit = time_limit(pieces.iter().map(|piece| piece.len).sum());
        if let [only] = pieces {
            return self.read_piece(only, limit).await;
        }
        let reads: Vec<_> = pieces.iter().map(|piece| self.read_piece(piece, limit)).collect();
        let parts: Vec<Bytes> =
            stream::iter(reads).buffered(PARALLEL_REQUESTS).try_collect().await?;
        Ok(parts.concat().into())
    }

    async fn write(&self, pieces: &[Piece], data: Bytes) -> TransferResult<()> {
        let limit = time_limit(data.len() as u64);
        let writes: Vec<_> = split(pieces, &data)?
            .into_iter()
            .map(|(piece, data)| self.write_piece(piece, data, limit))
            .collect();
        let written = stream::iter(writes).buffer_unordered(PARALLEL_REQUESTS).try_collect();
        written.await.map_err(RequestError::retry_if_temporary)
    }

    async fn discard(&self, entry: &Entry) {
        self.abort(&entry.path).await;
    }

    async fn commit(&self, entries: &[Entry]) -> TransferResult<()> {
        for entry in entries {
            let path = key(&self.prefix, &entry.path);
            self.uploads.complete(&path, entry).await.map_err(RequestError::retry_if_temporary)?;
        }
        Ok(())
    }
}

#[async_trait]
impl Store for S3 {
    fn folder(&self, name: &str) -> Arc<dyn Tree> {
        Arc::new(Self {
            client: self.client.clone(),
            prefix: key(&self.prefix, name),
            uploads: Uploads::new(self.client.clone()),
            has_answered: self.has_answered.clone(),
            workers: self.workers,
        })
    }

    async fn put(&self, name: &str, data: Bytes) -> TransferResult<()> {
        let limit = time_limit(data.len() as u64);
        self.upload(name, &data, limit).await.map_err(RequestError::fail_early)
    }

    async fn get(&self, name: &str) -> TransferResult<Option<Bytes>> {
        match self.download(name).await {
            Err(RequestError::Missing(_)) => Ok(None),
            found => found.map(Some).map_err(RequestError::fail_early),
        }
    }

    async fn remove(&self, name: &str) -> TransferResult<()> {
        let path = &key(&self.prefix, name);
        match self.client.call(REQUEST_LIMIT, |api| async move { api.delete(path).await }).await {
            Err(RequestError::Missing(_)) => Ok(()),
            removed => removed.map_err(RequestError::fail_early),
        }
    }
}

impl Bucket {
    /// The folder beside the run's own in which uploads wait, named by their digests.
    pub fn for_uploads(&self) -> Self {
        let (above, _run) = self.prefix.rsplit_once('/').unwrap_or_default();
        Self { prefix: format!("{above}/{UPLOADS_FOLDER}"), ..self.clone() }
    }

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
