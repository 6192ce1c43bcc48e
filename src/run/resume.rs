//! Starts a new run from the checkpoint that an earlier one brought home.

use std::path::Path;

use super::{Job, Run};
use crate::basics::{Failure, OrFail, Result};
use crate::transfer::{Disk, Durability};

/// Each file is named by itself, so that no `.gitignore` can leave half a checkpoint out.
pub fn send_checkpoint(earlier: &Run, job: &mut Job) -> Result<()> {
    if let Some(outside) = job
        .on_pod
        .checkpoints
        .iter()
        .find(|path| Path::new(path).has_root() || path.starts_with(".."))
    {
        return Err(Failure::input(
            format!("--resume cannot put back {outside}, which is outside the job's folder"),
            "on a volume it is still there, so leave --resume out; otherwise name a relative --checkpoint",
        ));
    }
    let saved = Disk::new(&earlier.outputs_dir, Durability::None);
    let next = "name the same --checkpoint as that run; `gpudeploy pull` fetches what it saved";
    let mut files = saved
        .list_now(&job.on_pod.checkpoint_names())
        .or_fail("the checkpoint cannot be listed", next)?
        .entries;
    files.retain(|entry| !entry.is_dir);
    if files.is_empty() {
        return Err(Failure::input(
            format!("{} has no checkpoint of this job", earlier.outputs_dir.display()),
            next,
        ));
    }
    // First, so that they win over older files of the same names.
    for file in files {
        let source = saved.source_of(&file.path).or_fail(&file.path, "rename the file")?;
        job.uploads.retain(|(place, _)| *place != file.path);
        job.uploads.insert(0, (file.path, source));
    }
    Ok(())
}
