//! A finished job in the store: `outputs/`, its log, and last of all `result.json`.

use std::collections::HashSet;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::log::Log;
use super::{End, Ending, Job};
use crate::transfer::store::{self, Store};
use crate::transfer::{
    Folder, Listing, TransferError, TransferResult, Tree, Unsaved, copy, retry_transfer,
};

pub const OUTPUTS: &str = "outputs";
const INDEX: &str = "result.json";

/// The content of `result.json`: how a job ended, and which of its files are in the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saved {
    pub attempt: u32,
    pub end: End,
    pub outputs: Listing,
    /// The files that could not be saved.
    #[serde(default)]
    pub failed: Vec<Unsaved>,
    /// The offset at which each part of the log starts.
    log_parts: Vec<u64>,
}

fn log_part(attempt: u32, offset: u64) -> String {
    format!("log/{attempt}-{offset}")
}

/// Saves the outputs and the log. The index is written even if some files failed, so that one bad file does not lose
/// the rest.
pub async fn save(
    job: &Job,
    end: End,
    files: &dyn Folder,
    log: &Log,
    store: &dyn Store,
) -> TransferResult<()> {
    let mut outputs = files.list(&job.output_names()).await?;
    let unsaved = copy(&outputs.entries, files, &*store.folder(OUTPUTS), &|_| {}).await;
    let failed: HashSet<&String> = unsaved.iter().map(|unsaved| &unsaved.path).collect();
    outputs.entries.retain(|entry| !failed.contains(&entry.path));
    let mut saved = Saved {
        attempt: job.attempt,
        end,
        outputs,
        failed: unsaved.clone(),
        log_parts: Vec::new(),
    };
    // The index is also written before the log, since a long log could use up the time that is left.
    store::put_json(store, INDEX, &saved).await?;
    let mut offset = 0;
    while offset < log.size() {
        let name = log_part(job.attempt, offset);
        let part = Bytes::from(log.read(offset));
        if part.is_empty() {
            return Err(TransferError::Failed("the log cannot be read".into()));
        }
        retry_transfer(|| store.put(&name, part.clone())).await?;
        saved.log_parts.push(offset);
        offset += part.len() as u64;
    }
    store::put_json(store, INDEX, &saved).await?;
    store::all_or_error(unsaved)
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
        _ => store::restore_checkpoint(store, to).await.map(Restored::Files),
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
