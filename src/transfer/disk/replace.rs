//! Puts new versions of files in place, unless the files there have been edited.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Disk;
use super::write::make_folders;
use crate::transfer::{Digest, TransferResult, names};

/// A file to replace or remove.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replacement {
    pub path: String,
    /// The content that it was last given. `None` for a new file.
    pub old: Option<Digest>,
    /// `None` removes it.
    pub new: Option<Digest>,
    /// An edited file gets this ending, and makes way. Without one, it stays.
    pub set_aside_as: Option<String>,
}

/// What became of a [`Replacement`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Replaced {
    Done,
    /// It had been edited, and is now under its other name.
    SetAside,
    /// It has been edited, and is left as it is.
    Edited,
    Failed(String),
}

impl Disk {
    pub(super) fn replace_now(
        &self,
        from: &str,
        files: &[Replacement],
    ) -> TransferResult<Vec<Replaced>> {
        let folder = self.root.join(names::to_path(from)?);
        let replaced = files
            .iter()
            .map(|file| {
                self.replace_one(&folder, file)
                    .unwrap_or_else(|error| Replaced::Failed(error.to_string()))
            })
            .collect();
        let _ = fs::remove_dir_all(folder);
        Ok(replaced)
    }

    /// It is safe to repeat, since a file that already has its new content counts as done.
    fn replace_one(&self, folder: &Path, file: &Replacement) -> TransferResult<Replaced> {
        let relative = names::to_path(&file.path)?;
        let (target, arrived) = (self.root.join(&relative), folder.join(&relative));
        make_folders(&self.root, relative.parent().unwrap_or(Path::new("")))?;
        let here = target.symlink_metadata().ok();
        let digest = here
            .as_ref()
            .filter(|here| here.is_file())
            .and_then(|_| Digest::of_file(&fs::File::open(&target).ok()?).ok());
        let is_edited =
            here.is_some() && (digest.is_none() || ![file.old, file.new].contains(&digest));
        let mut aside = PathBuf::clone(&target).into_os_string();
        aside.push(file.set_aside_as.as_deref().unwrap_or_default());
        match (is_edited, &file.set_aside_as) {
            (true, None) => return Ok(Replaced::Edited),
            (true, Some(_)) => fs::rename(&target, &aside)?,
            (false, _) => {}
        }
        match file.new {
            Some(_) if digest == file.new && !arrived.exists() => {}
            Some(_) => fs::rename(arrived, &target)?,
            None if here.is_some() && !is_edited => fs::remove_file(&target)?,
            None => {}
        }
        Ok(if file.set_aside_as.is_some() && Path::new(&aside).symlink_metadata().is_ok() {
            Replaced::SetAside
        } else {
            Replaced::Done
        })
    }
}
