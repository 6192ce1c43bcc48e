//! Fetches an input into a folder, and skips the files that are already there.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use backon::Retryable;
use futures_util::future::try_join_all;
use sha2::{Digest as _, Sha256};

use super::web::{Server, next_chunk};
use super::{Access, Input, InputError, Remote, Source};
use crate::transfer::queue::SMALLEST_BATCH;
use crate::transfer::store::all_or_error;
use crate::transfer::{
    Disk, Durability, Entry, Folder, OnStep, Step, TransferError, TransferResult, copy, names,
    versions,
};
use crate::util::backoff::doubling;
use crate::util::time::secs;

/// Until a file has been verified, its time is off by this much, so that no later run takes it for fetched.
const UNVERIFIED_NS: i64 = 1_000_000_000;
const HASHING_THREADS: usize = 8;

fn failed(error: impl ToString) -> TransferError {
    TransferError::Failed(error.to_string())
}

/// Retries for as long as the network is at fault, so the caller must set a time limit.
async fn patiently<T, F: Future<Output = Result<T, InputError>>>(
    call: impl FnMut() -> F,
    on_step: OnStep<'_>,
) -> TransferResult<T> {
    let retried = call.retry(doubling(Duration::from_millis(200), secs(10)));
    retried
        .when(|error| matches!(error, InputError::Unreachable(_)))
        .notify(|error, _| on_step(Step::Retrying(&error.to_string())))
        .await
        .map_err(failed)
}

impl Remote {
    /// Opens the input, and makes `folder` hold its files under the names of its entries.
    pub async fn fetch(
        input: &Input,
        access: &Access,
        folder: &Path,
        on_step: OnStep<'_>,
    ) -> TransferResult<Self> {
        let remote = patiently(|| Self::open(input, access), on_step).await?;
        let disk = Disk::new(folder, Durability::None);
        let mut held = disk.holds(&remote.entries).await?.into_iter();
        let (here, mut wanted): (Vec<Entry>, Vec<Entry>) = remote
            .entries
            .iter()
            .cloned()
            .partition(|_| held.next() == Some(true) && remote.has_versions);
        here.iter().for_each(|entry| on_step(Step::Held(entry)));
        let tree = match (&remote.source, wanted.first()) {
            (_, None) => return Ok(remote),
            (Source::Ranges(tree), _) => tree,
            (Source::Whole(server, url), Some(entry)) => {
                let furthest = AtomicU64::new(0);
                patiently(
                    || download_whole(server, url, entry, folder, &furthest, on_step),
                    on_step,
                )
                .await?;
                return Ok(remote);
            }
        };
        // A file that may come in several pieces could be replaced between two of them.
        let needs_check =
            |entry: &Entry| entry.size > SMALLEST_BATCH || remote.sha256.contains_key(&entry.path);
        let unverified: Vec<Entry> =
            wanted.iter().filter(|entry| needs_check(entry)).cloned().collect();
        wanted
            .iter_mut()
            .filter(|entry| needs_check(entry))
            .for_each(|entry| entry.modified_ns -= UNVERIFIED_NS);
        all_or_error(copy(&wanted, &**tree, &disk, on_step).await)?;
        if remote.revision.is_none() && !unverified.is_empty() {
            let now = patiently(|| Self::open(input, access), on_step).await?;
            let current: HashSet<_> = versions(&now.entries);
            if let Some(changed) =
                unverified.iter().find(|entry| !current.contains(&entry.version()))
            {
                return Err(failed(format!("{} changed while it was fetched", changed.path)));
            }
        }
        remote.verify(&unverified, folder, on_step).await?;
        Ok(remote)
    }

    /// Checks the files whose SHA-256 is known, and gives all of them their right times.
    async fn verify(
        &self,
        entries: &[Entry],
        folder: &Path,
        on_step: OnStep<'_>,
    ) -> TransferResult<()> {
        let check_all = async |first: usize| {
            for entry in entries.iter().skip(first).step_by(HASHING_THREADS) {
                let path: PathBuf = folder.join(names::to_path(&entry.path)?);
                let (file, sha256) = (entry.clone(), self.sha256.get(&entry.path).cloned());
                tokio::task::spawn_blocking(move || verify_file(&path, &file, sha256))
                    .await
                    .map_err(failed)??;
                on_step(Step::Bytes(0));
            }
            Ok::<_, TransferError>(())
        };
        try_join_all((0..HASHING_THREADS).map(check_all)).await.map(drop)
    }
}

fn set_time(file: &File, entry: &Entry) {
    // A volume that keeps no times only makes the next run fetch again.
    let _ = file.set_modified(UNIX_EPOCH + Duration::from_nanos(entry.modified_ns as u64));
}

fn verify_file(path: &Path, entry: &Entry, sha256: Option<String>) -> TransferResult<()> {
    let file = File::options().read(true).write(true).open(path)?;
    if let Some(expected) = sha256 {
        let (mut hasher, mut reader) = (Sha256::new(), BufReader::with_capacity(1 << 20, &file));
        while let data @ [_, ..] = reader.fill_buf()? {
            let len = data.len();
            hasher.update(data);
            reader.consume(len);
        }
        if hex::encode(hasher.finalize()) != expected {
            std::fs::remove_file(path)?;
            return Err(failed(format!("{} does not match its SHA-256", entry.path)));
        }
    }
    set_time(&file, entry);
    Ok(())
}

async fn download_whole(
    server: &Server,
    url: &str,
    entry: &Entry,
    folder: &Path,
    furthest: &AtomicU64,
    on_step: OnStep<'_>,
) -> Result<(), InputError> {
    let unwritable =
        |error: io::Error| InputError::Unusable(TransferError::from(error).to_string());
    let mut reply = server.get(url, None).await?;
    let mut part = std::fs::create_dir_all(folder)
        .and_then(|()| tempfile::NamedTempFile::new_in(folder))
        .map_err(unwritable)?;
    let mut written = 0;
    while let Some(chunk) = next_chunk(&mut reply).await? {
        part.write_all(&chunk).map_err(unwritable)?;
        written += chunk.len() as u64;
        // Only a new furthest point is progress, so that a server that always breaks off is given up.
        let before = furthest.fetch_max(written, Ordering::Relaxed);
        if written > before {
            on_step(Step::Bytes(written - before));
        }
    }
    let _ = crate::util::os::set_mode(part.as_file(), entry.mode);
    set_time(part.as_file(), entry);
    part.persist(folder.join(&entry.path)).map(drop).map_err(|error| unwritable(error.error))
}
