//! Finds the files that a pattern names on a disk.

use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::disk::PART_PREFIX;
use super::sources::Glob;
use super::{Entry, Listing, TransferError, TransferResult, Unsaved, names};
use crate::cuda::COPIES_FOLDER;
use crate::util::os;
use crate::util::threads::in_parallel;

/// The most files in one listing, which must fit in one reply.
const MAX_FILES: usize = 500_000;
const FILES_DESCRIBED_AT_ONCE: usize = 4096;
pub const LINKED_FOLDER: &str = "it is a link to a folder; name it to include it";

pub fn entry(path: String, metadata: &Metadata) -> Entry {
    let is_dir = metadata.is_dir();
    let modified_ns = metadata
        .modified()
        .ok()
        .and_then(|at| at.duration_since(UNIX_EPOCH).ok())
        .map_or(0, |since| since.as_nanos().try_into().unwrap_or(i64::MAX));
    Entry {
        path,
        size: if is_dir { 0 } else { metadata.len() },
        // Windows keeps no modes, and any file may be a script.
        mode: os::mode(metadata).unwrap_or(0o755),
        modified_ns,
        is_dir,
        digest: None,
    }
}

/// Adds the file or folder at `source` under the name `name`. Returns false if it does not exist.
pub fn add(
    source: &Path,
    name: &str,
    obey_gitignore: bool,
    listing: &mut Listing,
) -> TransferResult<bool> {
    let entries = listing.entries.len();
    let skipped = listing.skipped.len();
    if source.symlink_metadata().is_err() {
        return Ok(false);
    }
    walk(source, name, obey_gitignore, Vec::new(), listing)?;
    // Naming a folder whose whole content is ignored, such as `data/*`, can only mean that it is wanted.
    let is_visible = |entry: &Entry| {
        !entry.is_dir && !entry.path.rsplit('/').next().unwrap_or_default().starts_with('.')
    };
    if obey_gitignore && !name.is_empty() && !listing.entries[entries..].iter().any(is_visible) {
        listing.entries.truncate(entries);
        listing.skipped.truncate(skipped);
        walk(source, name, false, Vec::new(), listing)?;
    }
    Ok(true)
}

/// Adds what a glob matches. `source` is the path that `name` would have if it were not a glob.
pub fn add_matches(source: &Path, name: &str, listing: &mut Listing) -> TransferResult<bool> {
    let Some(Glob { matcher, folder: above, depth }) = Glob::of(name) else { return Ok(false) };

    let folder = source.ancestors().nth(depth).unwrap_or(source);
    let mut found = false;
    let walker = ignore::WalkBuilder::new(folder)
        .standard_filters(false)
        .filter_entry(|item| item.file_name() != COPIES_FOLDER)
        .max_depth((!name.contains("**")).then_some(depth))
        .build();
    for item in walker.flatten().filter(|item| item.depth() > 0) {
        let name = child_name(&above, item.path(), folder);
        if matcher.is_match(&name) {
            found |= add(item.path(), &name, false, listing)?;
        }
    }
    Ok(found)
}

fn child_name(parent: &str, path: &Path, root: &Path) -> String {
    let below = names::to_name(path.strip_prefix(root).unwrap_or(path));
    if parent.is_empty() || below.is_empty() {
        format!("{parent}{below}")
    } else {
        format!("{parent}/{below}")
    }
}

/// A link to a file is sent as that file. A link to a folder could hold a whole volume, so it must be named.
fn describe(item: &ignore::DirEntry, path: String) -> Result<Entry, Unsaved> {
    match item.path().metadata() {
        Ok(found) if found.is_dir() && item.path_is_symlink() && item.depth() > 0 => {
            Err(Unsaved::new(path, LINKED_FOLDER))
        }
        Ok(found) if found.is_dir() || found.is_file() => Ok(entry(path, &found)),
        Ok(_) => Err(Unsaved::new(path, "it is not a regular file")),
        Err(error) => Err(Unsaved::new(path, error)),
    }
}

/// Adds `source` and all that is in it, but for the paths in `except`.
pub fn walk(
    source: &Path,
    name: &str,
    obey_gitignore: bool,
    except: Vec<PathBuf>,
    listing: &mut Listing,
) -> TransferResult<()> {
    let mut walker = ignore::WalkBuilder::new(source);
    walker
        .standard_filters(false)
        .git_ignore(obey_gitignore)
        .git_exclude(obey_gitignore)
        .parents(obey_gitignore)
        .require_git(false);
    walker.filter_entry(move |item| {
        let name = item.file_name().to_string_lossy();
        !(name.starts_with(PART_PREFIX)
            || name == COPIES_FOLDER
            || obey_gitignore && [".git", "gpudeploy-runs"].contains(&&*name)
            || except.iter().any(|path| path == item.path()))
    });
    let mut items = walker.build().peekable();
    while items.peek().is_some() {
        let batch: Vec<_> = items.by_ref().take(FILES_DESCRIBED_AT_ONCE).collect();
        let described = in_parallel(&batch, |item| match item {
            Ok(item) => describe(item, child_name(name, item.path(), source)),
            Err(error) => Err(Unsaved::new(name, error)),
        });
        for found in described {
            match found {
                Ok(entry) if entry.path.is_empty() => {}
                Ok(entry) => listing.entries.push(entry),
                Err(skipped) => listing.skipped.push(skipped),
            }
        }
        if listing.entries.len() > MAX_FILES {
            return Err(TransferError::Failed(format!(
                "there are more files than the limit of {MAX_FILES}; pack them with tar"
            )));
        }
    }
    Ok(())
}
