//! Searches a job's uploads for the user's API keys.

use memchr::memmem;
use secrecy::{ExposeSecret, SecretString};

use super::freeze::{LARGEST_PACKED, sort_small_first};
use crate::job::Job;
use crate::transfer::{Entry, LARGEST_BATCH, Piece, Tree};
use crate::util::redact::SHORTEST_SEARCHED_SECRET;
use crate::util::{Failure, Home, OrFail, Result, text};

/// Keys are in scripts, settings and notebooks. Reading a whole dataset would delay every run.
const LARGEST_SEARCHED_FILE: u64 = 16 << 20;
const MOST_SEARCHED_BYTES: u64 = 1 << 30;

/// Splits files that are sorted small first into those that are searched, and the rest. The files that go into packs are
/// read anyway, so they do not count against the limit.
pub(super) fn split_searched(entries: &[Entry]) -> (&[Entry], &[Entry]) {
    let mut bytes = 0;
    let is_searched = |entry: &&Entry| {
        let has_room = bytes <= MOST_SEARCHED_BYTES;
        bytes += if entry.size > LARGEST_PACKED { entry.size } else { 0 };
        has_room && entry.size <= LARGEST_SEARCHED_FILE
    };
    entries.split_at(entries.iter().take_while(is_searched).count())
}

/// The name to show for a file, if its content has one of the keys.
fn name_if_holding(keys: &[SecretString], entry: &Entry, content: &[u8]) -> Option<String> {
    let key = keys.iter().map(SecretString::expose_secret).find(|key| {
        key.len() >= SHORTEST_SEARCHED_SECRET && memmem::find(content, key.as_bytes()).is_some()
    })?;
    Some(text::excerpt(&entry.path.replace(key, "***")))
}

fn refusal(file: String) -> Failure {
    Failure::input(
        format!("{file} holds the account key"),
        "take the key out, or leave that file out of the uploads; the account key never goes to the pod",
    )
}

/// Fails if the file's content has one of the keys.
pub(super) fn refuse(keys: &[SecretString], entry: &Entry, content: &[u8]) -> Result<()> {
    name_if_holding(keys, entry, content).map(refusal).map_or(Ok(()), Err)
}

/// Fails if uploads that were fixed earlier have one of the account's keys. A rehearsal may hold any key, and a run on
/// one cloud may hold the other's.
pub async fn refuse_in_frozen(home: &Home, job: &Job) -> Result<()> {
    let Some(file) = find_in_frozen(home, job, &job.target.guarded_keys()).await? else {
        return Ok(());
    };
    let next = "take the key out, and start a new run; the account key never goes to the pod";
    Err(Failure { next: next.into(), ..refusal(file) })
}

/// A warning for each key of another cloud that is in the job's fixed uploads.
pub async fn warnings(home: &Home, job: &Job) -> Result<Vec<String>> {
    // On the user's own machines, any key may go anywhere.
    let others = if job.capabilities().is_rented { job.target.other_keys() } else { Vec::new() };
    let mut warnings = Vec::new();
    for (cloud, key) in others {
        let cloud = cloud.title();
        warnings.extend(find_in_frozen(home, job, &[key]).await?.map(|file| {
            format!("{file} holds your {cloud} key, and goes to the pod; leave it out unless the job needs it")
        }));
    }
    Ok(warnings)
}

async fn find_in_frozen(home: &Home, job: &Job, keys: &[SecretString]) -> Result<Option<String>> {
    let Some(files) = super::frozen(home, job)?.filter(|_| !keys.is_empty()) else {
        return Ok(None);
    };
    let mut entries = files.manifest.listing().entries;
    sort_small_first(&mut entries);
    let mut searched = split_searched(&entries).0.iter().peekable();
    while searched.peek().is_some() {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(entry) = searched.next_if(|_| bytes < LARGEST_BATCH) {
            bytes += entry.size;
            batch.push(Piece { entry: entry.clone(), offset: 0, len: entry.size });
        }
        let mut data =
            files.read(&batch).await.or_fail("the uploads cannot be read", "start a new run")?;
        let found = batch.iter().find_map(|Piece { entry, len, .. }| {
            name_if_holding(keys, entry, &data.split_to(*len as usize))
        });
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_stops_at_the_first_file_past_either_limit() {
        let searched = |sizes: &[u64]| {
            let entries: Vec<Entry> =
                sizes.iter().map(|&size| Entry { size, ..Entry::default() }).collect();
            split_searched(&entries).0.len()
        };
        assert_eq!(searched(&[0, 10, 16 << 20, (16 << 20) + 1]), 3);
        assert_eq!(searched(&[16 << 20; 100]), 65);
        assert_eq!(searched(&[vec![100 << 10; 20_000], vec![10, 1 << 20]].concat()), 20_002);
    }
}
