//! The store, where a run's results outlive its pod, and the layout of checkpoints in it.
//!
//! An index is written after the files that it names, so a reader never trusts half a save.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Entry, Folder, TransferError, TransferResult, Tree, Unsaved, copy, retry_transfer};

const CHECKPOINT_INDEX: &str = "checkpoint.json";
/// Files must be unchanged for this long to count as completely written.
const UNCHANGED_FOR: Duration = Duration::from_secs(2);
/// The user is warned of a checkpoint that keeps changing for longer than both this and its interval.
const LONGEST_WRITE: Duration = Duration::from_secs(60);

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

/// The index of checkpoints. Saves alternate between two slots, so that a host lost during a save leaves the previous
/// one whole.
#[derive(Default, Serialize, Deserialize)]
struct Checkpoints {
    current: Option<usize>,
    slots: [Vec<Entry>; 2],
}

fn slot_name(slot: usize) -> String {
    format!("checkpoint-{slot}")
}

/// Saves a checkpoint at each interval, and sooner after finding the job in the middle of writing one.
pub async fn keep_checkpoints(
    from: &dyn Folder,
    patterns: &[String],
    store: &dyn Store,
    every: Duration,
    warn: impl Fn(String),
) -> Infallible {
    let mut pause = every;
    let mut busy_for = Duration::ZERO;
    loop {
        tokio::time::sleep(pause).await;
        let saved = save_checkpoint(from, patterns, store).await;
        (pause, busy_for) = match saved {
            Ok(Some(_)) => {
                (every.min(UNCHANGED_FOR), busy_for + pause.min(UNCHANGED_FOR) + UNCHANGED_FOR)
            }
            _ => (every, Duration::ZERO),
        };
        match saved {
            Err(error) => warn(format!("the checkpoint was not saved: {error}")),
            Ok(Some(busy)) if busy_for > every.max(LONGEST_WRITE) => {
                warn(format!(
                    "the checkpoint is not being saved, since {busy} never stops changing; keep such files out of --checkpoint"
                ));
                busy_for = Duration::ZERO;
            }
            Ok(_) => {}
        }
    }
}

/// Saves a checkpoint. If the job is still writing it, keeps the previous one and returns a file that is changing.
pub(super) async fn save_checkpoint(
    from: &dyn Folder,
    patterns: &[String],
    store: &dyn Store,
) -> TransferResult<Option<String>> {
    let list =
        || async { retry_transfer(|| from.list(patterns)).await.map(|listing| listing.entries) };
    let entries = list().await?;
    let mut index: Checkpoints = get_json(store, CHECKPOINT_INDEX).await?.unwrap_or_default();
    if entries.iter().all(|entry| entry.is_dir)
        || index.current.is_some_and(|slot| index.slots[slot % 2] == entries)
    {
        return Ok(None);
    }
    tokio::time::sleep(UNCHANGED_FOR).await;
    if let Some(busy) = first_change(&entries, &list().await?) {
        return Ok(Some(busy));
    }
    let slot = index.current.map_or(0, |current| (current + 1) % 2);
    let wanted: HashSet<&Entry> = entries.iter().collect();
    let (kept, stale): (Vec<Entry>, Vec<Entry>) =
        index.slots[slot].drain(..).partition(|entry| wanted.contains(entry));
    let changed: Vec<Entry> = {
        let kept: HashSet<&Entry> = kept.iter().collect();
        entries.iter().filter(|entry| !kept.contains(entry)).cloned().collect()
    };
    index.slots[slot] = kept;
    put_json(store, CHECKPOINT_INDEX, &index).await?;
    for entry in stale.iter().filter(|entry| !entry.is_dir) {
        let name = format!("{}/{}", slot_name(slot), entry.path);
        retry_transfer(|| store.remove(&name)).await?;
    }
    let unsaved = copy(&changed, from, &*store.folder(&slot_name(slot)), &|_| {}).await;
    if let Some(busy) = first_change(&entries, &list().await?) {
        return Ok(Some(busy));
    }
    all_or_error(unsaved)?;
    index.current = Some(slot);
    index.slots[slot] = entries;
    put_json(store, CHECKPOINT_INDEX, &index).await.map(|()| None)
}

fn first_change(before: &[Entry], now: &[Entry]) -> Option<String> {
    let files = |entries: &[Entry]| {
        entries.iter().filter(|entry| !entry.is_dir).cloned().collect::<HashSet<_>>()
    };
    files(before).symmetric_difference(&files(now)).map(|entry| entry.path.clone()).min()
}

/// The files of the last whole checkpoint.
pub async fn list_checkpoint(store: &dyn Store) -> TransferResult<Vec<Entry>> {
    let index: Checkpoints = get_json(store, CHECKPOINT_INDEX).await?.unwrap_or_default();
    Ok(index.current.map(|slot| index.slots[slot % 2].clone()).unwrap_or_default())
}

/// Returns how many files were restored; 0 when no checkpoint was ever saved.
pub async fn restore_checkpoint(store: &dyn Store, to: &dyn Tree) -> TransferResult<usize> {
    let index: Checkpoints = get_json(store, CHECKPOINT_INDEX).await?.unwrap_or_default();
    let Some(slot) = index.current.map(|slot| slot % 2) else { return Ok(0) };
    all_or_error(copy(&index.slots[slot], &*store.folder(&slot_name(slot)), to, &|_| {}).await)?;
    Ok(index.slots[slot].iter().filter(|entry| !entry.is_dir).count())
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
