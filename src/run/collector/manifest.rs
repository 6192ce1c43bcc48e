//! The record of the files that a run has downloaded, with their digests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::run::outputs::RUNS_FOLDER;
use crate::transfer::store::{Store, get_json, put_json};
use crate::transfer::{Disk, Durability, Entry, TransferResult};

const MANIFEST: &str = "collected.json";

/// The results of a run that are on this machine. It is `collected.json` in the run's folder.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    /// The folders that they were downloaded into.
    pub folders: Vec<PathBuf>,
    pub files: Vec<Entry>,
    /// The files that `--resume` uploads, under the names that the job knows.
    pub checkpoint: Vec<Entry>,
    /// That checkpoint changed just before the job ended, and no earlier one had been saved.
    pub is_checkpoint_unsure: bool,
}

impl Manifest {
    /// `None` if nothing was downloaded, or an earlier release did it.
    pub fn of_folder(run_folder: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(run_folder.join(MANIFEST)).ok()?).ok()
    }

    pub async fn read(own_store: &dyn Store) -> Option<Self> {
        get_json(own_store, MANIFEST).await.ok().flatten()
    }

    pub async fn write(&self, own_store: &dyn Store) -> TransferResult<()> {
        put_json(own_store, MANIFEST, self).await
    }

    /// Later files replace earlier ones of the same name.
    pub fn add(&mut self, folder: &Path, files: &[Entry]) {
        self.folders.retain(|known| known != folder);
        self.folders.insert(0, folder.into());
        let all = self.files.drain(..).chain(files.iter().cloned());
        let by_name: BTreeMap<String, Entry> =
            all.map(|entry| (entry.path.clone(), entry)).collect();
        self.files = by_name.into_values().collect();
    }

    /// Where a file with this very content now is: under its own name, or where a later download has moved it.
    pub fn locate(&self, entry: &Entry) -> Option<PathBuf> {
        let sides = |folder: &PathBuf| {
            std::fs::read_dir(folder.join(RUNS_FOLDER)).into_iter().flatten().flatten()
        };
        let mut places = self
            .folders
            .iter()
            .cloned()
            .chain(self.folders.iter().flat_map(sides).map(|side| side.path()));
        places.find_map(|place| {
            let disk = Disk::new(&place, Durability::None);
            let disk = if entry.digest.is_some() { disk.ignoring_times() } else { disk };
            disk.holds_now(entry).then(|| disk.source_of(&entry.path).ok())?
        })
    }
}
