//! A run's uploads, fixed at launch: a manifest of digests, and copies of the files that are named by those digests.

mod copies;
mod freeze;
pub mod idle;
pub mod keys;
mod staging;
pub mod sync;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

pub use self::copies::Copies;
pub use self::freeze::{add, freeze};
pub use self::staging::{STAGED_ABOVE, stage};
use crate::job::{Job, programs};
use crate::transfer::packed::{InPack, Stored, Unpacked, UploadManifest, blob};
use crate::transfer::{Disk, Durability, Entry, Folder};
use crate::util::{Cause, Exit, Failure, Home, Result, text};

/// The files that the job uploads: as they were at launch, if they have been fixed, and otherwise as they are now.
pub fn of_job(home: &Home, job: &Job) -> Result<Arc<dyn Folder>> {
    Ok(match frozen(home, job)? {
        Some(frozen) => Arc::new(frozen),
        None => Arc::new(programs::reader(&job.uploads)),
    })
}

/// A file of which there is no copy is read from its source. Fails if that has changed.
pub fn frozen(home: &Home, job: &Job) -> Result<Option<Unpacked>> {
    if job.upload_manifest.is_none() && job.syncs.is_empty() {
        return Ok(None);
    }
    let copies = Copies::new(home);
    unpack(&copies, copies.latest(job)?, job).map(Some)
}

fn unpack(copies: &Copies, mut manifest: UploadManifest, job: &Job) -> Result<Unpacked> {
    let sources = programs::reader(&job.uploads);
    // Thousands of files share a pack, so each blob is looked for once.
    let mut is_copied = HashMap::new();
    let lacks_copy = |file: &&mut Stored| {
        file.holder().is_some_and(|InPack { digest, size, .. }| {
            !*is_copied.entry(digest).or_insert_with(|| copies.has(&blob(digest, size)))
        })
    };
    let mut originals: Vec<(String, PathBuf)> = Vec::new();
    for file in manifest.files.iter_mut().filter(lacks_copy) {
        file.pack = None;
        let source = unchanged_source(&sources, &file.entry).ok_or_else(|| changed(&file.entry))?;
        originals.extend(file.entry.digest.map(|digest| (digest.to_string(), source)));
    }
    let blobs = Disk::new(&copies.blobs, Durability::None).reading_from(originals).ignoring_times();
    Ok(Unpacked::new(manifest, Arc::new(blobs)))
}

/// The same size and time are enough, since the pod checks the digest too.
fn unchanged_source(sources: &Disk, entry: &Entry) -> Option<PathBuf> {
    let source = sources.source_of(&entry.path).ok()?;
    let now = sources.list_now(std::slice::from_ref(&entry.path)).ok()?.entries.pop()?;
    let has_same_content =
        || now.size == entry.size && entry.digest.is_some_and(|digest| digest.is_of(&source));
    (now.version() == entry.version() || has_same_content()).then_some(source)
}

fn changed(entry: &Entry) -> Failure {
    Failure::new(
        Exit::BadInput,
        Cause::UploadsChanged,
        format!(
            "{} has been changed or removed since the run was launched, and there is no copy of it",
            text::excerpt(&entry.path)
        ),
        "put it back, or start a new run (for a sweep, with --fresh); large files and the oldest ones are not kept",
    )
}
