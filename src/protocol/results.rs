//! A finished job in the store: `outputs/`, its log, and `result.json`.
//!
//! The index is written first, and again as files arrive. It lists as saved only files that are, so the store can be
//! read whenever the pod is lost.

use std::collections::HashMap;

use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::log::Log;
use super::outputs::{JobOutputs, Misplaced};
use super::{End, Ending};
use crate::transfer::checkpoint::SavedCheckpoint;
use crate::transfer::store::{self, Store};
use crate::transfer::{
    Entry, Listing, Step, TransferError, TransferResult, Tree, Unsaved, copy, retry_transfer,
};
use crate::util::lock;

pub const OUTPUTS: &str = "outputs";
const INDEX: &str = "result.json";
const INDEX_PAUSE: Duration = Duration::from_millis(250);
const NOT_YET: &str = "the pod had not saved it to the store when its time ended";

/// The content of `result.json`: how a job ended, and which of its files are in the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saved {
    pub attempt: u32,
    pub end: End,
    pub outputs: Listing,
    /// The files that could not be saved.
    #[serde(default)]
    pub failed: Vec<Unsaved>,
    #[serde(default)]
    pub misplaced: Vec<Misplaced>,
    /// The offset at which each part of the log starts.
    log_parts: Vec<u64>,
}

fn log_part(attempt: u32, offset: u64) -> String {
    format!("log/{attempt}-{offset}")
}

/// The saving of one job's results.
pub struct Save<'a> {
    pub attempt: u32,
    pub end: End,
    pub outputs: JobOutputs,
    pub from: &'a dyn Tree,
    pub log: &'a Log,
    pub store: &'a dyn Store,
}

impl Save<'_> {
    /// The index, given the files that have arrived and those that have failed.
    fn index(&self, arrived: &HashMap<String, Entry>, failed: &[Unsaved]) -> Saved {
        let reasons: HashMap<&str, &str> =
            failed.iter().map(|file| (&*file.path, &*file.why)).collect();
        let Listing { entries, missing, skipped } = &self.outputs.listing;
        let mut saved = Saved {
            attempt: self.attempt,
            end: self.end,
            outputs: Listing {
                entries: Vec::new(),
                missing: missing.clone(),
                skipped: skipped.clone(),
            },
            failed: Vec::new(),
            misplaced: self.outputs.misplaced.clone(),
            log_parts: Vec::new(),
        };
        for entry in entries {
            match (arrived.get(&entry.path), reasons.get(&*entry.path)) {
                (Some(with_digest), None) => saved.outputs.entries.push(with_digest.clone()),
                _ if entry.is_dir => {}
                (_, why) => saved.failed.push(Unsaved::new(&entry.path, why.unwrap_or(&NOT_YET))),
            }
        }
        saved
    }

    /// The files that an earlier try has saved, and that have not changed since.
    async fn saved_before(&self) -> HashMap<String, Entry> {
        let earlier = Saved::find(self.store)
            .await
            .ok()
            .flatten()
            .filter(|saved| saved.attempt == self.attempt);
        let listed = crate::transfer::versions(&self.outputs.listing.entries);
        let entries = earlier.into_iter().flat_map(|saved| saved.outputs.entries);
        entries
            .filter(|entry| listed.contains(&entry.version()))
            .map(|entry| (entry.path.clone(), entry))
            .collect()
    }

    /// Saves the outputs, and then the log. When `time_is_up`, it gives up the files that have not arrived.
    pub async fn run(&self, time_is_up: impl Future<Output = ()>) -> TransferResult<()> {
        let arrived = Mutex::new(self.saved_before().await);
        let is_new = |entry: &&Entry| !lock(&arrived).contains_key(&entry.path);
        let entries: Vec<Entry> =
            self.outputs.listing.entries.iter().filter(is_new).cloned().collect();
        let has_news = Notify::new();
        let on_step = |step: Step| {
            if let Step::Saved(entry) = step {
                lock(&arrived).insert(entry.path.clone(), entry.clone());
                has_news.notify_one();
            }
        };
        let target = self.store.folder(OUTPUTS);
        let mut copying = Box::pin(async {
            tokio::select! {
            biased;
            failed = copy(&entries, self.from, &*target, &on_step) => failed,
            () = time_is_up => Vec::new(),
            }
        });
        // A write of the index is never cancelled, since it could then land after a later one.
        let failed = loop {
            let started = Instant::now();
            let index = self.index(&lock(&arrived), &[]);
            let mut writing = Box::pin(store::put_json(self.store, INDEX, &index));
            let done = tokio::select! {
            biased;
            written = &mut writing => written.map(|()| None)?,
            failed = &mut copying => writing.await.map(|()| Some(failed))?,
            };
            if let Some(failed) = done {
                break failed;
            }
            let next_news = async {
                sleep(INDEX_PAUSE.max(started.elapsed() * 2)).await;
                has_news.notified().await;
            };
            tokio::select! {
            biased;
            failed = &mut copying => break failed,
            () = next_news => {}
            }
        };
        drop(copying);
        drop(target);
        let mut saved = self.index(&lock(&arrived), &failed);
        store::put_json(self.store, INDEX, &saved).await?;
        saved.log_parts = self.save_log().await?;
        store::put_json(self.store, INDEX, &saved).await?;
        store::all_or_error(saved.failed)
    }

    /// Returns the offset at which each part starts.
    async fn save_log(&self) -> TransferResult<Vec<u64>> {
        let mut starts = Vec::new();
        let mut offset = 0;
        while offset < self.log.size() {
            let name = log_part(self.attempt, offset);
            let part = Bytes::from(self.log.read(offset));
            if part.is_empty() {
                return Err(TransferError::Failed("the log cannot be read".into()));
            }
            retry_transfer(|| self.store.put(&name, part.clone())).await?;
            starts.push(offset);
            offset += part.len() as u64;
        }
        Ok(starts)
    }
}

/// The result of restoring a run from its store.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Restored {
    /// This many checkpoint files were restored.
    Files(usize),
    /// The previous pod was not lost: it finished the job and terminated itself.
    AlreadyOver(End),
}

pub async fn restore(store: &dyn Store, to: &dyn Tree) -> TransferResult<Restored> {
    match Saved::find(store).await? {
        Some(saved) if saved.end.why != Ending::Restarted => Ok(Restored::AlreadyOver(saved.end)),
        _ => SavedCheckpoint::restore_all(store, to).await.map(Restored::Files),
    }
}

impl Saved {
    pub async fn find(store: &dyn Store) -> TransferResult<Option<Self>> {
        store::get_json(store, INDEX).await
    }

    /// Adds to `log` what it does not have yet.
    pub async fn complete_log(&self, store: &dyn Store, log: &Log) -> TransferResult<()> {
        let first = self.log_parts.partition_point(|start| *start <= log.size()).saturating_sub(1);
        for &start in &self.log_parts[first..] {
            let name = log_part(self.attempt, start);
            let part = retry_transfer(|| store.get(&name)).await?.unwrap_or_default();
            log.append(
                log.size()
                    .checked_sub(start)
                    .and_then(|known| part.get(known as usize..))
                    .unwrap_or_default(),
            );
        }
        Ok(())
    }
}
