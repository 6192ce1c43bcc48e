//! Starts a new run from the checkpoint that an earlier run downloaded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::job::Job;
use crate::ledger::Run;
use crate::transfer::{Disk, Durability, Entry};
use crate::util::{Failure, OrFail, Result};

/// Adds the earlier run's checkpoint to the job's uploads.
///
/// Each file is named separately, so that no `.gitignore` can leave out part of the checkpoint.
pub fn upload_checkpoint(earlier: &Run, job: &mut Job) -> Result<()> {
    if let Some(outside) = job
        .on_pod
        .checkpoints
        .iter()
        .find(|path| Path::new(path).has_root() || path.starts_with(".."))
    {
        return Err(Failure::input(
            format!("--resume cannot restore {outside}, which is outside the job's folder"),
            "on a volume it is still there, so leave --resume out; otherwise name a relative --checkpoint",
        ));
    }
    let next = format!(
        "name the same --checkpoint as that run; `gpudeploy pull {} --into DIR` downloads the last complete one",
        earlier.id
    );
    let no_checkpoint = || {
        Failure::input(
            format!("run {} has no complete checkpoint of this job on this machine", earlier.id),
            &next,
        )
    };
    let saved =
        Disk::new(earlier.checkpoint_in.as_ref().ok_or_else(no_checkpoint)?, Durability::None);
    let files = saved
        .list_now(&job.on_pod.checkpoint_names())
        .or_fail("the checkpoint cannot be listed", &next)?
        .entries;
    let source = |file: Entry| {
        Ok((file.path.clone(), saved.source_of(&file.path).or_fail(&file.path, "rename the file")?))
    };
    let files: BTreeMap<String, PathBuf> =
        files.into_iter().filter(|entry| !entry.is_dir).map(source).collect::<Result<_>>()?;
    if files.is_empty() {
        return Err(no_checkpoint());
    }
    // First, so that they replace older files of the same names.
    job.uploads.retain(|(place, _)| !files.contains_key(place));
    job.uploads.splice(..0, files);
    // The trial is usually the job itself, and would write over them.
    job.on_pod.trial = None;
    Ok(())
}
