//! Starts a new run from the checkpoint that an earlier run downloaded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::collector::Manifest;
use super::{Client, uploads};
use crate::job::Job;
use crate::ledger::Run;
use crate::transfer::{Disk, Durability, Entry, files, is_under};
use crate::util::{Failure, OrFail, Result};

fn checkpoint_outside_folder(job: &Job) -> Option<&String> {
    job.on_pod.checkpoints.iter().find(|path| Path::new(path).has_root() || path.starts_with(".."))
}

/// Whether the run has downloaded a checkpoint that its job can be resumed from.
pub fn is_possible(run: &Run) -> bool {
    run.checkpoint_in.is_some() && checkpoint_outside_folder(&run.job).is_none()
}

/// Adds the earlier run's checkpoint to the job's uploads.
///
/// Each file is named separately, so that no `.gitignore` can leave out part of the checkpoint.
pub fn upload_checkpoint(client: &Client, earlier: &Run, job: &mut Job) -> Result<()> {
    if let Some(outside) = checkpoint_outside_folder(job) {
        return Err(Failure::input(
            format!("--resume cannot restore {outside}, which is outside the job's folder"),
            "on a volume it is still there, so leave --resume out; otherwise name a relative --checkpoint",
        ));
    }
    let names = job.on_pod.checkpoint_names();
    let manifest = Manifest::of_folder(&client.home.run_dir(&earlier.id));
    let files = match (&manifest, &earlier.checkpoint_in) {
        (Some(manifest), _) => find_recorded(earlier, manifest, &names)?,
        (None, Some(folder)) => list_unrecorded(folder, &names)?,
        (None, None) => BTreeMap::new(),
    };
    if files.is_empty() {
        return Err(Failure::input(
            format!("run {} has no complete checkpoint of this job on this machine", earlier.id),
            format!(
                "name the same --checkpoint as that run, and run `gpudeploy pull {} --into DIR` in case one was saved; to start from files that you have checked, name them with --upload and leave --resume out",
                earlier.id
            ),
        ));
    }
    if manifest.is_some_and(|manifest| manifest.is_checkpoint_unsure) {
        client.warn(&format!("the checkpoint of run {} changed just before its job ended, so check that the job can load it", earlier.id));
    }
    // First, so that they replace older files of the same names.
    job.uploads.retain(|(place, _)| !files.contains_key(place));
    let files = Vec::from_iter(files);
    uploads::add(client, job, &files)?;
    job.uploads.splice(..0, files);
    // The trial is usually the job itself, and would write over them.
    job.on_pod.trial = None;
    Ok(())
}

/// Each file's name, and where it is on this machine.
fn find_recorded(
    earlier: &Run,
    manifest: &Manifest,
    names: &[String],
) -> Result<BTreeMap<String, PathBuf>> {
    let is_wanted = is_under(names);
    let find = |entry: &Entry| {
        let changed = || {
            Failure::input(
                format!(
                    "{} of run {} has been changed or removed since it was downloaded",
                    entry.path, earlier.id
                ),
                "to start from the files as they are now, name them with --upload and leave --resume out",
            )
        };
        Ok((entry.path.clone(), manifest.locate(entry).ok_or_else(changed)?))
    };
    manifest.checkpoint.iter().filter(|entry| is_wanted(&entry.path)).map(find).collect()
}

/// For a run of an earlier release, which recorded only the folder.
fn list_unrecorded(folder: &Path, names: &[String]) -> Result<BTreeMap<String, PathBuf>> {
    let saved = Disk::new(folder, Durability::None);
    let listing =
        saved.list_now(names).or_fail("the checkpoint cannot be listed", "check the folder")?;
    let source = |file: &Entry| {
        Ok((file.path.clone(), saved.source_of(&file.path).or_fail(&file.path, "rename the file")?))
    };
    files(&listing.entries).map(source).collect()
}
