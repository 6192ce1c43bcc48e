//! Inspects every native file and wheel in a folder or a virtual environment, once each.

use std::collections::HashSet;
use std::path::Path;

use crate::cuda::{Binary, Format};
use crate::util::threads::{MAX_THREADS, SMALL_STACK, on_threads};
use crate::util::{Cause, Exit, Failure, Result, os};

const MAX_ENTRIES: usize = 1_000_000;
const NATIVE_ENDINGS: [&str; 9] =
    ["so", "a", "o", "cubin", "fatbin", "ptx", "engine", "plan", "trt"];

/// Whether the name could be that of a library, GPU code, or a program (which has no extension).
pub fn may_be_native(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default();
    !name.is_empty()
        && name
            .rsplit_once('.')
            .is_none_or(|(_, ending)| NATIVE_ENDINGS.contains(&ending) || name.contains(".so."))
}

/// Inspects a folder. Links to files are followed. Links to folders are not, since they can form a loop.
pub fn read(folder: &Path, cache: Option<&Path>) -> Result<Vec<Binary>> {
    let mut files = Vec::new();
    let mut wheels = Vec::new();
    let mut seen = HashSet::new();
    let walker = ignore::WalkBuilder::new(folder)
        .standard_filters(false)
        .filter_entry(|entry| entry.file_name() != ".git")
        .build();
    for (count, entry) in walker.flatten().enumerate() {
        if count > MAX_ENTRIES {
            let message =
                format!("{} holds more than the limit of {MAX_ENTRIES} files", folder.display());
            return Err(Failure::new(
                Exit::BadInput,
                Cause::TooLarge,
                message,
                "name the folders inside it that hold code",
            ));
        }
        let name = entry.file_name().to_string_lossy();
        let is_code = |file: &std::fs::Metadata| {
            may_be_native(&name)
                || name.ends_with(".whl")
                || os::mode(file).is_some_and(|mode| mode & 0o111 != 0)
        };
        if entry.path().metadata().is_ok_and(|file| {
            file.is_file() && is_code(&file) && os::file_id(&file).is_none_or(|id| seen.insert(id))
        }) {
            let list = if name.ends_with(".whl") { &mut wheels } else { &mut files };
            list.push(entry.path().to_owned());
        }
    }
    let mut binaries = on_threads(MAX_THREADS, SMALL_STACK, &files, |path| super::file(path))
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    binaries.retain(|binary| binary.format != Format::Other);
    for wheel in wheels {
        binaries.extend(super::all(&wheel, cache)?);
    }
    Ok(binaries.into_iter().map(|binary| Binary { is_packaged: true, ..binary }).collect())
}
