//! Finds mistakes that would show only after a pod is paid for. Each is a warning, because the user may intend it.

use std::collections::BTreeSet;
use std::path::Path;

use super::command::{arguments, started};
use super::{gitignored, ignored_failures};
use crate::protocol::Job;
use crate::transfer::{Listing, place_of};
use crate::util::text;

/// Folders that hold the user's own files, which a new pod does not have.
const USER_FOLDERS: [&str; 8] =
    ["/home/", "/Users/", "/root/", "/mnt/", "/media/", "/data/", "/scratch/", "/tmp/"];

/// Returns the warnings for a job.
///
/// - `in_scripts` are the paths that the job's shell scripts name.
/// - `base` is the local folder that the command's paths start from.
/// - `is_on_new_disk` is true if the pod is rented, with a default image and no volume.
pub fn find(
    job: &Job,
    in_scripts: &BTreeSet<String>,
    uploads: &Listing,
    base: &Path,
    is_on_new_disk: bool,
) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(command) = &job.command {
        let outputs = job.output_names();
        let mut paths = arguments(command);
        paths.extend(in_scripts.iter().filter(|place| !place.is_empty()).cloned());

        warnings.extend(programs_not_on_path(command, base));
        if is_on_new_disk {
            warnings.extend(path_only_on_this_machine(&paths, &outputs));
        }
        for folder in gitignored::empty_output_folders(&outputs, uploads, base) {
            warnings.push(format!("the empty folder {folder} will not be on the pod; unless the job creates it, add it to `upload`"));
        }
        warnings.extend(paths_not_uploaded(
            paths,
            &[job.input_places(), outputs].concat(),
            uploads,
            base,
        ));
        warnings.extend(unwanted_uploads(uploads));
    }
    for (name, text) in [("command", &job.command), ("trial", &job.trial)] {
        if text.as_deref().is_some_and(ignored_failures::ignores_a_failed_line) {
            warnings.push(format!(
                "the {name} has several lines, and a line that fails does not stop it; add `set -e` as its first line"
            ));
        }
    }
    warnings
}

/// Local files that the command starts by name alone, with no `./`.
fn programs_not_on_path(command: &str, base: &Path) -> Vec<String> {
    let programs = started(command).into_iter().filter(|found| !found.is_script);
    programs
        .map(|found| found.word.text)
        .filter(|word| !word.contains('/') && base.join(word).is_file())
        .map(|word| format!("the pod looks for `{word}` on its PATH; the file here is ./{word}"))
        .collect()
}

fn path_only_on_this_machine(paths: &[String], outputs: &[String]) -> Option<String> {
    let path = paths.iter().find(|path| {
        USER_FOLDERS.iter().any(|folder| path.len() > folder.len() && path.starts_with(folder))
            && Path::new(path).exists()
            && !outputs.contains(&place_of(path))
    })?;
    Some(format!(
        "the command uses {}, which is on this machine and not on the pod; upload it, and use only its file name in the command",
        text::excerpt(path)
    ))
}

fn paths_not_uploaded(
    mut paths: Vec<String>,
    outputs: &[String],
    uploads: &Listing,
    base: &Path,
) -> Option<String> {
    paths.retain(|path| {
        let place = place_of(path);
        let covers = |other: &String| {
            Path::new(other).starts_with(&place)
                || Path::new(&place).starts_with(other) && outputs.contains(other)
        };
        !Path::new(path).has_root()
            && base.join(path).exists()
            && !uploads.entries.iter().map(|entry| &entry.path).chain(outputs).any(covers)
    });
    if paths.is_empty() {
        return None;
    }
    paths.sort();
    paths.dedup();
    let names = text::excerpt(&paths.join(", "));
    Some(format!(
        "the command uses {names}, which will not be uploaded; add it to `upload`, or pass --upload"
    ))
}

/// Files with keys in them, and virtual environments.
fn unwanted_uploads(uploads: &Listing) -> Vec<String> {
    let mut warnings = Vec::new();
    for path in uploads.entries.iter().map(|entry| &entry.path) {
        match path.rsplit_once('/').unwrap_or(("", path)) {
            (_, ".env") => warnings.push(format!("{path} is uploaded, with any keys in it; add it to .gitignore, and pass each key that the job needs with --secret")),
            (folder, "pyvenv.cfg") => warnings.push(format!("the virtual environment {folder} is uploaded, but will not work on the pod; add it to .gitignore")),
            _ => {}
        }
    }
    warnings
}
