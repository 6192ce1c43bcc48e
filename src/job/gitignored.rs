//! Finds the data that .gitignore keeps out of an uploaded folder.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;

use super::programs::reader;
use crate::transfer::Listing;
use crate::util::os::slashed;
use crate::util::text;

/// Folders that tools write, and that no job reads.
const GENERATED_FOLDERS: [&str; 21] = [
    "__pycache__",
    "node_modules",
    "venv",
    "env",
    "target",
    "build",
    "dist",
    "gpudeploy-runs",
    "wandb",
    "mlruns",
    "runs",
    "logs",
    "log",
    "lightning_logs",
    "outputs",
    "output",
    "out",
    "results",
    "htmlcov",
    "site",
    "tmp",
];
const GENERATED_ENDINGS: [&str; 12] =
    [".pyc", ".o", ".d", ".a", ".log", ".egg-info", ".swp", "~", ".tmp", ".bak", ".py", ".lock"];
/// At most this many files are counted for a folder's size.
const MAX_COUNTED: usize = 10_000;
const MAX_NAMED: usize = 5;

/// A file or a whole folder that will not be on the pod.
#[derive(Debug)]
pub struct IgnoredPath {
    pub place: String,
    pub bytes: u64,
}

/// Whether a .gitignore rule matches the file itself.
pub fn is_ignored(file: &Path) -> bool {
    let mut walker = ignore::WalkBuilder::new(file.with_file_name("."));
    walker
        .standard_filters(false)
        .git_ignore(true)
        .git_exclude(true)
        .parents(true)
        .require_git(false)
        .max_depth(Some(1));
    !walker.build().flatten().any(|entry| Some(entry.file_name()) == file.file_name())
}

fn size_of(path: &Path) -> u64 {
    let files =
        ignore::WalkBuilder::new(path).standard_filters(false).build().flatten().take(MAX_COUNTED);
    files
        .filter_map(|entry| entry.path().metadata().ok())
        .filter(|found| found.is_file())
        .map(|found| found.len())
        .sum()
}

/// The ignored files and folders that may be data, the largest first. `outputs` are left out, because the job writes them.
pub fn find(
    uploads: &[(String, PathBuf)],
    listing: &Listing,
    outputs: &[String],
) -> Vec<IgnoredPath> {
    let sources = reader(uploads);
    let listed = listing.entries.iter().map(|entry| &entry.path);
    let known: HashSet<&String> =
        listed.chain(listing.skipped.iter().map(|skipped| &skipped.path)).chain(outputs).collect();
    let top = uploads.iter().filter(|(place, _)| place.is_empty()).map(|(place, _)| place);
    let folders =
        listing.entries.iter().filter(|entry| entry.is_dir).map(|entry| &entry.path).chain(top);
    let mut found = Vec::new();
    for folder in folders {
        let entries =
            sources.source_of(folder).ok().and_then(|source| std::fs::read_dir(source).ok());
        for entry in entries.into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let place = if folder.is_empty() { name.clone() } else { format!("{folder}/{name}") };
            let is_generated = || {
                name.starts_with('.')
                    || GENERATED_FOLDERS.contains(&&*name)
                    || GENERATED_ENDINGS.iter().any(|ending| name.ends_with(ending))
                    || ["pyvenv.cfg", "CMakeCache.txt", "conda-meta"]
                        .iter()
                        .any(|mark| entry.path().join(mark).exists())
            };
            if !known.contains(&place) && !is_generated() {
                found.push(IgnoredPath { place, bytes: size_of(&entry.path()) });
            }
        }
    }
    found.retain(|ignored| ignored.bytes > 0);
    found.sort_by(|a, b| (b.bytes, &a.place).cmp(&(a.bytes, &b.place)));
    found
}

/// The empty local folders that would hold outputs and are not uploaded. The job probably expects them to exist.
pub fn empty_output_folders(
    outputs: &[String],
    listing: &Listing,
    base: &Path,
) -> BTreeSet<String> {
    let is_empty = |folder: &&Path| {
        let is_hidden =
            |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().starts_with('.');
        std::fs::read_dir(base.join(folder)).is_ok_and(|entries| entries.flatten().all(is_hidden))
    };
    let folders = outputs
        .iter()
        .filter_map(|output| Path::new(output).parent())
        .filter(|folder| folder.is_relative() && folder.file_name().is_some());
    let is_absent = |folder: &&Path| {
        !listing.entries.iter().any(|entry| Path::new(&entry.path).starts_with(folder))
    };
    folders.filter(is_empty).filter(is_absent).map(slashed).collect()
}

pub fn describe(ignored: &[IgnoredPath]) -> String {
    let named = ignored
        .iter()
        .take(MAX_NAMED)
        .map(|ignored| format!("{} ({})", ignored.place, HumanBytes(ignored.bytes)));
    let more = ignored.len().saturating_sub(MAX_NAMED);
    text::excerpt(&text::join(named.chain((more > 0).then(|| format!("and {more} more"))), ", "))
}

pub fn warning(ignored: &[IgnoredPath]) -> Option<String> {
    let example = toml::Value::from(ignored.first()?.place.as_str());
    Some(format!(
        ".gitignore keeps these out of the uploads: {}; if the job reads them, add each to `upload`, such as {example}",
        describe(ignored)
    ))
}
