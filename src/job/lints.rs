//! Slips that would show only after a pod is paid for. Each is a warning, since the user may mean it.

use std::collections::BTreeSet;
use std::path::Path;

use super::command::{arguments, started};
use super::gitignored;
use crate::protocol::Job;
use crate::transfer::{Listing, place_of};
use crate::util::text;

/// `base` is the folder that the command's paths start from.
/// `is_on_new_disk`: the pod is rented, with a default image and no volume.
/// `in_scripts` are the paths that the job's shell scripts name.
pub fn find(
    job: &Job,
    in_scripts: &BTreeSet<String>,
    uploads: &Listing,
    base: &Path,
    is_on_new_disk: bool,
) -> Vec<String> {
    let Some(command) = &job.command else { return Vec::new() };
    let outputs = job.output_names();
    let is_left_behind = |name: &String| {
        let place = place_of(name);
        let covers = |other: &String| {
            Path::new(other).starts_with(&place)
                || Path::new(&place).starts_with(other) && outputs.contains(other)
        };
        !Path::new(name).has_root()
            && base.join(name).exists()
            && !uploads.entries.iter().map(|entry| &entry.path).chain(&outputs).any(covers)
    };
    let (mut named, mut slips) = (arguments(command), Vec::new());
    for found in started(command) {
        let word = found.word.text;
        if !found.is_script && !word.contains('/') && base.join(&word).is_file() {
            slips
                .push(format!("the pod looks for `{word}` on its PATH; the file here is ./{word}"));
        }
    }
    named.extend(in_scripts.iter().filter(|place| !place.is_empty()).cloned());
    let is_only_here = |name: &&String| {
        let is_personal =
            ["/home/", "/Users/", "/root/", "/mnt/", "/media/", "/data/", "/scratch/", "/tmp/"]
                .iter()
                .any(|start| name.len() > start.len() && name.starts_with(start));
        is_on_new_disk
            && is_personal
            && Path::new(name).exists()
            && !outputs.contains(&place_of(name))
    };
    if let Some(path) = named.iter().find(is_only_here) {
        slips.push(format!("the command uses {}, which is on this machine and not on the pod; upload it, and name it by its last part", text::excerpt(path)));
    }
    for folder in gitignored::empty_output_folders(&outputs, uploads, base) {
        slips.push(format!("the empty folder {folder} will not be on the pod; unless the job creates it, add it to `upload`"));
    }
    named.retain(is_left_behind);
    named.sort();
    named.dedup();
    if !named.is_empty() {
        let names = text::excerpt(&named.join(", "));
        slips.push(format!(
            "the command uses {names}, which will not be uploaded; add it to `upload`, or pass --upload"
        ));
    }
    for entry in &uploads.entries {
        match entry.path.rsplit_once('/').unwrap_or(("", &entry.path)) {
            (_, ".env") => slips.push(format!("{} is uploaded, with any keys in it; .gitignore keeps it here, and --secret hands over one key", entry.path)),
            (folder, "pyvenv.cfg") => slips.push(format!("the virtual environment {folder} is uploaded, and will not work there; add it to .gitignore")),
            _ => {}
        }
    }
    slips
}
