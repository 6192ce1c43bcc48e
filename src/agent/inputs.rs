//! Gets a job's inputs and stored uploads onto the pod's disk.
//!
//! Each input has a folder of its own, outside the job's, where the next trial or run finds it again. The job's folder
//! gets a link to each file.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::try_join_all;

use super::machine::FetchResult;
use crate::protocol::{Job, Secrets};
use crate::transfer::inputs::{Access, Input, Remote};
use crate::transfer::packed::{Unpacked, UploadManifest};
use crate::transfer::store::{Store, all_or_error};
use crate::transfer::{
    Digest, Disk, Durability, Entry, OnStep, S3, TransferError, TransferResult, Watchdog,
    copy_changed, retry_reporting,
};
use crate::util::time::secs;
use crate::util::{lock, sha256_hex};

/// The inputs of one pod.
pub struct Inputs {
    folder: PathBuf,
    /// Each fetched file, and its place in the job's folder.
    files: Mutex<Vec<(PathBuf, String)>>,
}

/// Listing many files, and hashing a large one, show no progress.
fn stall_limit(files: usize, bytes: u64) -> Duration {
    secs(90 + files as u64 / 2000 + (bytes / 200_000_000).min(300))
}

fn folder_name(input: &Input) -> String {
    // Two inputs whose recorded URLs are the same may differ in their query strings.
    let variant = if input.has_secret {
        format!("{} {}", input.path, input.fingerprint)
    } else {
        String::new()
    };
    sha256_hex(format!("{} {}", input.url, input.revision.as_ref().unwrap_or(&variant)))[..24]
        .into()
}

impl Inputs {
    pub fn new(root: &Path) -> Self {
        Self { folder: root.join("inputs"), files: Mutex::default() }
    }

    pub async fn fetch(&self, job: &Job, secrets: &Secrets, on_step: OnStep<'_>) -> FetchResult {
        if secrets.inputs.len() != job.inputs.len() {
            return Err("the inputs' keys were lost in a restart".into());
        }
        self.remove_others(job);
        let base =
            job.cache.as_ref().map_or(self.folder.clone(), |cache| Path::new(cache).join("inputs"));
        let fetches = job
            .inputs
            .iter()
            .zip(&secrets.inputs)
            .map(|(input, access)| fetch_one(input, access, &base, on_step));
        let mut files = Vec::new();
        let mut warnings = Vec::new();
        for (input, remote) in job.inputs.iter().zip(try_join_all(fetches).await?) {
            if !input.fingerprint.is_empty() && remote.fingerprint() != input.fingerprint {
                warnings.push(format!(
                    "the input {} has changed since the run was launched",
                    input.path
                ));
            }
            let disk = Disk::new(&base.join(folder_name(input)), Durability::None);
            for entry in &remote.entries {
                files.push((
                    disk.source_of(&entry.path).map_err(|error| error.to_string())?,
                    remote.place_of(entry, &input.path),
                ));
            }
        }
        *lock(&self.files) = files;
        Ok(warnings)
    }

    /// Frees the disk of the inputs of earlier runs on this pod.
    fn remove_others(&self, job: &Job) {
        let wanted: Vec<String> = job.inputs.iter().map(folder_name).collect();
        for folder in std::fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            if !wanted.iter().any(|name| folder.file_name() == **name) {
                let _ = std::fs::remove_dir_all(folder.path());
            }
        }
    }

    pub async fn link(&self, into: Disk, keeps_existing: bool) -> FetchResult {
        let files = lock(&self.files).clone();
        let link_all = move || {
            files.iter().try_for_each(|(file, place)| {
                into.link(file, place, keeps_existing).map_err(|error| format!("{place}: {error}"))
            })
        };
        tokio::task::spawn_blocking(link_all)
            .await
            .map_err(|error| io::Error::from(error).to_string())?
            .map(|()| Vec::new())
    }
}

async fn fetch_one(
    input: &Input,
    access: &Access,
    base: &Path,
    on_step: OnStep<'_>,
) -> Result<Remote, String> {
    let watchdog = Watchdog::new(stall_limit(input.files, input.bytes));
    let on_step = watchdog.fed_by(on_step);
    let folder = base.join(folder_name(input));
    let fetch = Remote::fetch(input, access, &folder, &on_step);
    let fetched = watchdog.guard(fetch).await;
    fetched.map_err(|error| format!("{} from {}: {error}", input.path, input.url))
}

/// Copies the uploads from the store into the job's folder.
pub async fn fetch_uploads(
    manifest: Digest,
    except: &[String],
    secrets: &Secrets,
    into: &Disk,
    on_step: OnStep<'_>,
) -> TransferResult<()> {
    let bucket = secrets
        .bucket
        .as_ref()
        .ok_or_else(|| TransferError::Failed("the store's key is not on the pod".into()))?;
    let store = S3::open(&bucket.for_uploads())?.in_data_center();
    let watchdog = Watchdog::new(secs(180));
    let on_step = watchdog.fed_by(on_step);
    let fetch = async {
        let name = manifest.to_string();
        let data = retry_reporting(|| store.get(&name), &on_step).await?.unwrap_or_default();
        let uploads = Unpacked::new(UploadManifest::decode(&data, manifest)?, store.folder(""));
        let mut entries: Vec<Entry> = uploads.manifest.listing().entries;
        entries.retain(|entry| !except.contains(&entry.path));
        all_or_error(copy_changed(&entries, &uploads, into, &on_step).await)
    };
    watchdog.guard(fetch).await
}
