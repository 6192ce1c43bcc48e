//! Puts a run's uploads in its store before a pod is rented, so that no GPU waits for this machine's link.

use std::collections::BTreeSet;
use std::sync::Once;

use futures_util::{StreamExt, stream};
use indicatif::HumanBytes;
use tokio::sync::Mutex;

use crate::checks::StageName;
use crate::run::RunHandle;
use crate::transfer::packed::Unpacked;
use crate::transfer::store::{Store, all_or_error};
use crate::transfer::{
    Digest, Entry, OnStep, S3, Step, TransferResult, Watchdog, copy, retry_reporting,
};
use crate::util::time::secs;
use crate::util::{Cause, Exit, Failure, Result};

/// Smaller uploads reach the pod as fast directly.
pub const STAGED_ABOVE: u64 = 8 << 20;
const PARALLEL_LOOKUPS: usize = 32;

pub async fn stage(handle: &RunHandle) -> Result<()> {
    // The runs of a series share their uploads, and may start together.
    static STAGED: Mutex<BTreeSet<String>> = Mutex::const_new(BTreeSet::new());
    if handle.run().staged_uploads.is_some() {
        return Ok(());
    }
    let Some((uploads, store)) = handle.local.uploads_for_store(&handle.run().job)? else {
        return Ok(());
    };
    let manifest = uploads.manifest.encode();
    let digest = Digest::of(&manifest);
    let mut staged = STAGED.lock().await;
    if !staged.contains(&digest.to_string()) {
        let step = handle.begin(StageName::Prepare);
        let missing = missing_blobs(&uploads, &store).await;
        let bytes = missing.iter().map(|blob| blob.size).sum();
        let count = step.counting(bytes);
        let warning = Once::new();
        let on_step = |step: Step| match step {
            Step::Retrying(why) => warning.call_once(|| warn_of_retries(handle, why)),
            _ => _ = count(step),
        };
        let sent = send(&uploads, &missing, (&store, manifest), &on_step).await;
        // A file that has no copy here may have changed meanwhile, and must not stay under its old digest.
        if let Err(changed) = handle.uploads() {
            for blob in &missing {
                let _ = store.remove(&blob.path).await;
            }
            return Err(changed);
        }
        sent.map_err(|error| {
            let message = format!("the uploads could not be put in the store: {error}");
            Failure::new(
                Exit::BadInput,
                Cause::StoreUnusable,
                message,
                "let the bucket's key write under PREFIX/uploads/, or use --direct",
            )
        })?;
        step.done(match bytes {
            0 => "the store already has the uploads".into(),
            _ => format!("{} of uploads put in the store", HumanBytes(bytes)),
        });
        staged.insert(digest.to_string());
    }
    handle.update(|run| run.staged_uploads = Some(digest));
    Ok(())
}

fn warn_of_retries(handle: &RunHandle, why: &str) {
    handle.warn(&format!(
        "the store is not taking the uploads ({why}); this is retried while no pod bills, and --direct does without it"
    ));
}

async fn missing_blobs(uploads: &Unpacked, store: &S3) -> Vec<Entry> {
    let if_missing = |blob: Entry| async move {
        let is_there =
            store.describe(&blob.path).await.is_ok_and(|object| object.size == blob.size);
        (!is_there).then_some(blob)
    };
    let lookups = stream::iter(uploads.manifest.blobs()).map(if_missing).buffered(PARALLEL_LOOKUPS);
    lookups.filter_map(std::future::ready).collect().await
}

async fn send(
    uploads: &Unpacked,
    blobs: &[Entry],
    (store, manifest): (&S3, Vec<u8>),
    on_step: OnStep<'_>,
) -> TransferResult<()> {
    // Four parts of 16 MiB at once take this long at 0.5 Mbit/s.
    let watchdog = Watchdog::new(secs(1200));
    let on_step = watchdog.fed_by(on_step);
    watchdog
        .guard(async {
            all_or_error(copy(blobs, &*uploads.blobs, store, &on_step).await)?;
            let name = Digest::of(&manifest).to_string();
            retry_reporting(|| store.put(&name, manifest.clone().into()), &on_step).await
        })
        .await
}
