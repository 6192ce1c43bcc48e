//! `run.json`, the record of a run in its bucket. With it, a machine that has no ledger can collect the run.

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::open_bucket;
use crate::job::Job;
use crate::ledger::Run;
use crate::protocol::{self, End, StoreKind};
use crate::transfer::store::{Store, get_json, put_json};
use crate::transfer::{TransferResult, UPLOADS_FOLDER};
use crate::util::time::secs;
use crate::util::{Cause, Failure, Result, Time, text};

const FILE: &str = "run.json";
const PARALLEL_READS: usize = 16;

/// It is stored, so a field may be added but never renamed or removed.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredRun {
    pub id: String,
    name: Option<String>,
    created_at: Time,
    simulated: bool,
    outputs: Vec<String>,
    checkpoints: Vec<String>,
    /// As `--json` showed it when this was last written: at launch, and again at the end if the client was there.
    pub report: Value,
}

pub async fn write(store: &dyn Store, run: &Run, now: Time) -> TransferResult<()> {
    let stored = StoredRun {
        id: run.id.clone(),
        name: run.name.clone(),
        created_at: run.created_at,
        simulated: run.simulated,
        outputs: run.job.on_pod.outputs.clone(),
        checkpoints: run.job.on_pod.checkpoints.clone(),
        report: serde_json::json!(run.report(now)),
    };
    put_json(store, FILE, &stored).await
}

fn unreadable(error: impl std::fmt::Display) -> Failure {
    Failure::provider(
        Cause::StoreUnusable,
        format!("the store cannot be read: {error}"),
        "check its URL, credentials, region and endpoint",
    )
}

/// A run of an earlier release has no record, and its results say all that is needed.
async fn read(store: &dyn Store, id: &str) -> Result<Option<StoredRun>> {
    let reading = tokio::time::timeout(secs(60), get_json::<StoredRun>(store, FILE));
    let stored =
        reading.await.map_err(|_| unreadable("it does not answer"))?.map_err(unreadable)?;
    Ok(stored.map(|stored| StoredRun { id: id.into(), ..stored }))
}

/// Finds a run by its id, a unique prefix of that, its name or `last`.
pub async fn find(url: &str, wanted: &str) -> Result<StoredRun> {
    let could_be_id = |name: &str| {
        !name.is_empty()
            && name.chars().all(|c| c.is_ascii_alphanumeric())
            && name != UPLOADS_FOLDER
    };
    let read_run = async |id: &str| read(&open_bucket(url, id)?, id).await;
    // This needs no right to list the bucket.
    if could_be_id(wanted)
        && let Ok(Some(stored)) = read_run(wanted).await
    {
        return Ok(stored);
    }
    let mut ids = open_bucket(url, "")?.folders().await.map_err(unreadable)?;
    ids.retain(|id| could_be_id(id));
    let reads = stream::iter(&ids).map(async |id| {
        read_run(id)
            .await
            .ok()
            .flatten()
            .unwrap_or(StoredRun { id: id.clone(), ..StoredRun::default() })
    });
    let mut runs: Vec<StoredRun> = reads.buffered(PARALLEL_READS).collect().await;
    runs.sort_by_key(|run| run.created_at);
    if let Some(newest) =
        runs.iter().rposition(|run| wanted == "last" || run.name.as_deref() == Some(wanted))
    {
        return Ok(runs.swap_remove(newest));
    }
    runs.retain(|run| !wanted.is_empty() && run.id.starts_with(wanted));
    match runs.len() {
        1 => Ok(runs.remove(0)),
        0 => Err(Failure::input(
            format!("{url} has no run `{}`", text::excerpt(wanted)),
            "give the same --store as the run had, and the run's id or name",
        )),
        _ => Err(Failure::input(
            format!("`{wanted}` is the start of several run ids"),
            format!("use one of {}", text::join(runs.iter().map(|run| &run.id), ", ")),
        )),
    }
}

impl StoredRun {
    /// The record is still that of the launch if the client was away at the end.
    pub fn add_end(&mut self, end: End) {
        if self.report["state"] == "running" {
            self.report["state"] = end.state().into();
            self.report["exit_code"] = end.exit_code.into();
        }
    }

    /// As much of a run as collecting it needs.
    pub fn as_run(&self, url: &str) -> Run {
        let on_pod = protocol::Job {
            outputs: self.outputs.clone(),
            checkpoints: self.checkpoints.clone(),
            store: Some(StoreKind::Bucket),
            ..Default::default()
        };
        Run {
            id: self.id.clone(),
            name: self.name.clone(),
            simulated: self.simulated,
            job: Job { on_pod, bucket: Some(url.into()), ..Job::default() },
            ..Run::default()
        }
    }
}
