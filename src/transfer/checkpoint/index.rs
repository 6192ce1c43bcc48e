//! The layout of checkpoints in a store: two folders, called slots, and an index.
//!
//! A new version of a file goes into the slot that the last whole checkpoint does not use for it. So a host that is
//! lost during a save leaves that checkpoint whole, and a file that has not changed is never sent again.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::transfer::store::{Store, all_or_error, get_json, put_json};
use crate::transfer::{
    Entry, OnStep, Prefixed, TransferResult, Tree, Unsaved, copy, retry_transfer, versions,
};

const INDEX: &str = "checkpoint.json";
pub const SLOTS: [&str; 2] = ["checkpoint-0", "checkpoint-1"];

/// How far a file has come.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// It may or may not be in its slot.
    Pending,
    /// It is in its slot, and waits for the rest of its set.
    Saved,
    /// It belongs to the last whole checkpoint.
    Current,
}

/// A file or folder in the index.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stored {
    pub entry: Entry,
    pub slot: usize,
    pub state: State,
}

/// The content of `checkpoint.json`.
#[derive(Default, Serialize, Deserialize)]
struct IndexFile {
    /// The slot that holds all of the last whole checkpoint, if one does. Protocol 1.1 had only this and `slots`.
    current: Option<usize>,
    slots: [Vec<Entry>; 2],
    files: Option<Vec<Stored>>,
}

/// The checkpoint files in a store.
#[derive(Default)]
pub struct SavedCheckpoint {
    pub(super) files: Vec<Stored>,
}

impl SavedCheckpoint {
    pub async fn read(store: &dyn Store) -> TransferResult<Self> {
        let IndexFile { current, slots, files } = get_json(store, INDEX).await?.unwrap_or_default();
        let of_slot = |(slot, entries): (usize, Vec<Entry>)| {
            let state = if current == Some(slot) { State::Current } else { State::Pending };
            entries.into_iter().map(move |entry| Stored { entry, slot, state })
        };
        let mut files =
            files.unwrap_or_else(|| slots.into_iter().enumerate().flat_map(of_slot).collect());
        files.retain(|file| file.slot < SLOTS.len());
        Ok(Self { files })
    }

    pub(super) async fn write(&self, store: &dyn Store) -> TransferResult<()> {
        let mut index = IndexFile { files: Some(self.files.clone()), ..IndexFile::default() };
        let slots: HashSet<usize> = self.current().map(|file| file.slot).collect();
        if let [slot] = Vec::from_iter(slots)[..] {
            index.current = Some(slot);
            index.slots[slot] = self.entries();
        }
        put_json(store, INDEX, &index).await
    }

    fn current(&self) -> impl Iterator<Item = &Stored> {
        self.files.iter().filter(|file| file.state == State::Current)
    }

    /// The files and folders of the last whole checkpoint. Empty if none was saved.
    pub fn entries(&self) -> Vec<Entry> {
        self.current().map(|file| file.entry.clone()).collect()
    }

    /// Adds the files of `set` that the store lacks, as pending. Returns the files that are no longer needed.
    pub(super) fn begin(&mut self, set: &[Entry]) -> Vec<Stored> {
        let wanted = versions(set);
        let is_obsolete = |file: &mut Stored| match file.state {
            State::Pending => true,
            State::Saved => !wanted.contains(&file.entry.version()),
            State::Current => false,
        };
        let obsolete = self.files.extract_if(.., is_obsolete).collect();
        let present: HashSet<_> = self.files.iter().map(|file| file.entry.version()).collect();
        let in_use: HashMap<&str, usize> =
            self.current().map(|file| (&*file.entry.path, file.slot)).collect();
        let missing: Vec<Stored> = set
            .iter()
            .filter(|entry| !present.contains(&entry.version()))
            .map(|entry| Stored {
                slot: usize::from(!entry.is_dir && in_use.get(&*entry.path) == Some(&0)),
                entry: entry.clone(),
                state: State::Pending,
            })
            .collect();
        self.files.extend(missing);
        obsolete
    }

    /// Makes `set` the last whole checkpoint. Returns the files that are no longer needed.
    pub(super) fn complete(&mut self, set: &[Entry]) -> Vec<Stored> {
        let wanted: HashSet<_> = set.iter().map(Entry::version).collect();
        let obsolete =
            self.files.extract_if(.., |file| !wanted.contains(&file.entry.version())).collect();
        for file in &mut self.files {
            file.state = State::Current;
        }
        obsolete
    }

    /// Copies those files of the last whole checkpoint that are `wanted`, with `prefix` before their names.
    pub async fn restore(
        &self,
        store: &dyn Store,
        wanted: &(dyn Fn(&Entry) -> bool + Sync),
        (to, prefix): (&dyn Tree, &str),
        on_step: OnStep<'_>,
    ) -> Vec<Unsaved> {
        let mut unsaved = Vec::new();
        for (slot, name) in SLOTS.into_iter().enumerate() {
            let entries: Vec<Entry> = self
                .current()
                .filter(|file| file.slot == slot && wanted(&file.entry))
                .map(|file| Entry { path: format!("{prefix}{}", file.entry.path), ..file.entry })
                .collect();
            let source = store.folder(name);
            unsaved
                .extend(copy(&entries, &Prefixed { source: &*source, prefix }, to, on_step).await);
        }
        unsaved
    }

    /// Copies the last whole checkpoint, and returns how many files it has; 0 when none was ever saved.
    pub async fn restore_all(store: &dyn Store, to: &dyn Tree) -> TransferResult<usize> {
        let saved = Self::read(store).await?;
        all_or_error(saved.restore(store, &|_| true, (to, ""), &|_| {}).await)?;
        Ok(saved.current().filter(|file| !file.entry.is_dir).count())
    }

    /// Removes every checkpoint file from the store.
    pub async fn remove_all(store: &dyn Store) -> TransferResult<()> {
        let saved = Self::read(store).await?;
        store.remove(INDEX).await?;
        remove(store, &saved.files).await
    }
}

pub async fn remove(store: &dyn Store, files: &[Stored]) -> TransferResult<()> {
    for file in files.iter().filter(|file| !file.entry.is_dir) {
        let name = format!("{}/{}", SLOTS[file.slot], file.entry.path);
        retry_transfer(|| store.remove(&name)).await?;
    }
    Ok(())
}
