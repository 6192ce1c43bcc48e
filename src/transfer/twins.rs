//! Sends each content only once. A file that equals another is copied from that one, at the target.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::copy::GROUP;
use super::{Entry, Folder, OnStep, Step, Tree, Unsaved, copy, retry_transfer};

/// A smaller file is sent faster than it is asked about, and compression finds most such repeats.
const SMALLEST_TWIN: u64 = 128 << 10;

/// A file to make from one of the same content that has arrived.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Twin {
    pub original: String,
    /// It has its digest.
    pub entry: Entry,
}

/// Groups of files, the smaller first, each with whether it has two files of one size.
///
/// A twin is made as soon as its group has arrived, so it does not wait for much larger files.
fn rounds(entries: &[Entry]) -> Vec<(Vec<Entry>, bool)> {
    let mut by_magnitude: BTreeMap<u32, Vec<Entry>> = BTreeMap::new();
    for entry in entries {
        let magnitude = if entry.size < SMALLEST_TWIN { 0 } else { entry.size.ilog2() / 3 };
        by_magnitude.entry(magnitude).or_default().push(entry.clone());
    }
    let mut rounds: Vec<(Vec<Entry>, bool)> = Vec::new();
    for mut group in by_magnitude.into_values() {
        let has_pair = !same_sized(&mut group).is_empty();
        match rounds.last_mut() {
            Some((last, false)) if !has_pair => last.extend(group),
            _ => rounds.push((group, has_pair)),
        }
    }
    rounds
}

fn same_sized(entries: &mut [Entry]) -> Vec<&mut Entry> {
    let mut counts: HashMap<u64, usize> = HashMap::new();
    for entry in entries.iter().filter(|entry| entry.size >= SMALLEST_TWIN) {
        *counts.entry(entry.size).or_default() += 1;
    }
    entries.iter_mut().filter(|entry| counts.get(&entry.size) > Some(&1)).collect()
}

/// Removes and returns each file that has the digest of an earlier one.
fn take_twins(entries: &mut Vec<Entry>) -> Vec<Twin> {
    let mut originals = HashMap::new();
    let mut twins = Vec::new();
    entries.retain(|entry| {
        let Some(digest) = entry.digest.filter(|_| entry.size >= SMALLEST_TWIN) else {
            return true;
        };
        let original = originals.entry(digest).or_insert_with(|| entry.path.clone());
        let is_first = *original == entry.path;
        twins
            .extend((!is_first).then(|| Twin { original: original.clone(), entry: entry.clone() }));
        is_first
    });
    twins
}

async fn add_digests(entries: &mut [Entry], from: &dyn Tree) {
    let mut wanted = same_sized(entries);
    wanted.retain(|entry| entry.digest.is_none());
    for group in wanted.chunks_mut(GROUP) {
        let asked: Vec<Entry> = group.iter().map(|entry| Entry::clone(entry)).collect();
        let digests = retry_transfer(|| from.digests(&asked)).await.unwrap_or_default();
        group.iter_mut().zip(digests).for_each(|(entry, digest)| entry.digest = digest);
    }
}

/// Like [`copy`], to a folder that can make copies of its own files.
pub async fn copy_once(
    entries: &[Entry],
    from: &dyn Tree,
    to: &dyn Folder,
    on_step: OnStep<'_>,
) -> Vec<Unsaved> {
    let mut unsaved = Vec::new();
    for (mut round, has_pair) in rounds(entries) {
        if has_pair {
            add_digests(&mut round, from).await;
        }
        let twins = take_twins(&mut round);
        unsaved.extend(copy(&round, from, to, on_step).await);
        let mut not_made = Vec::new();
        for group in twins.chunks(GROUP) {
            let mut made =
                retry_transfer(|| to.duplicate(group)).await.unwrap_or_default().into_iter();
            for Twin { entry, .. } in group {
                match made.next() {
                    Some(true) => {
                        [Step::Bytes(entry.size), Step::Saved(entry)].into_iter().for_each(on_step)
                    }
                    _ => not_made.push(entry.clone()),
                }
            }
        }
        unsaved.extend(copy(&not_made, from, to, on_step).await);
    }
    unsaved
}
