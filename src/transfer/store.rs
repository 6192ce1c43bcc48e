//! The store, where a run's results outlive its pod.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::copy::WORKERS;
use super::{TransferError, TransferResult, Tree, Unsaved, rate, retry_transfer};

/// Storage for one run's results: on a volume, in a bucket or on this machine.
#[async_trait]
pub trait Store: Send + Sync {
    fn folder(&self, name: &str) -> Arc<dyn Tree>;
    async fn put(&self, name: &str, data: Bytes) -> TransferResult<()>;
    async fn get(&self, name: &str) -> TransferResult<Option<Bytes>>;
    async fn remove(&self, name: &str) -> TransferResult<()>;
}

pub async fn put_json(
    store: &dyn Store,
    name: &str,
    value: &(impl Serialize + Sync),
) -> TransferResult<()> {
    let json = Bytes::from(
        serde_json::to_vec(value).map_err(|error| TransferError::Failed(error.to_string()))?,
    );
    retry_transfer(|| store.put(name, json.clone())).await
}

pub async fn get_json<T: DeserializeOwned>(
    store: &dyn Store,
    name: &str,
) -> TransferResult<Option<T>> {
    let parse = |json: Bytes| {
        serde_json::from_slice(&json)
            .map_err(|error| TransferError::Failed(format!("{name} is damaged: {error}")))
    };
    retry_transfer(|| store.get(name)).await?.map(parse).transpose()
}

/// Writes, reads back and deletes a small file.
pub async fn check_access(store: &dyn Store) -> TransferResult<()> {
    const NAME: &str = "write-test";
    store.put(NAME, Bytes::from_static(NAME.as_bytes())).await?;
    if store.get(NAME).await?.as_deref() != Some(NAME.as_bytes()) {
        return Err(TransferError::Failed("a test file could not be read back".into()));
    }
    store.remove(NAME).await
}

/// How many bytes a second the store takes.
pub async fn measure_rate(store: &dyn Store) -> Option<f64> {
    let name = |number| format!("speed-test-{number}");
    let put =
        |number, len| async move { store.put(&name(number), rate::sample(len)).await.is_ok() };
    let measured = rate::measure(put).await;
    for number in 0..WORKERS {
        let _ = store.remove(&name(number)).await;
    }
    measured
}

pub fn all_or_error(unsaved: Vec<Unsaved>) -> TransferResult<()> {
    match unsaved.as_slice() {
        [] => Ok(()),
        [only] => Err(TransferError::Failed(format!("{}: {}", only.path, only.why))),
        [first, rest @ ..] => Err(TransferError::Failed(format!(
            "{} and {} more: {}",
            first.path,
            rest.len(),
            first.why
        ))),
    }
}
