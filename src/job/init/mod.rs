//! Drafts a job file from what a folder holds.

mod hints;
mod native;
mod python;

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::gitignored;
use super::programs::reader;
use crate::catalog::Catalog;
use crate::inspect::python::source;
use crate::transfer::{Listing, place_of};
use crate::util::os::slashed;
use crate::util::{Failure, OrFail, Result, text};

const DATA_FOLDERS: [&str; 5] = ["data", "dataset", "datasets", "config", "configs"];
/// Data that .gitignore matches is added to the uploads up to these limits. Above them, the user decides.
const MAX_ADDED_BYTES: u64 = 1 << 30;
const MAX_ADDED_PATHS: usize = 12;
/// How many folders down a program or its source is looked for.
const MAX_DEPTH: usize = 4;
const MAX_FILES: usize = 50_000;

/// The job file that `gpudeploy init` proposes for a folder.
#[derive(Debug, Default, Serialize)]
pub struct Draft {
    name: String,
    command: String,
    requirements: Option<String>,
    packages: Vec<String>,
    /// Packages that are imported only under a condition. The file names them in a comment.
    optional_packages: Vec<String>,
    apt: Vec<String>,
    setup: Option<String>,
    /// The base image of the project's Dockerfile. The file names it in a comment.
    base_image: Option<String>,
    upload: Vec<String>,
    output: Vec<String>,
    secrets: Vec<String>,
    /// What the user must check or change.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

/// A project's folder, and the files in it that git does not ignore, the shallowest first.
struct Folder {
    root: PathBuf,
    files: Vec<String>,
}

impl Folder {
    fn read(root: PathBuf) -> Self {
        let mut walker = ignore::WalkBuilder::new(&root);
        walker.require_git(false).max_depth(Some(MAX_DEPTH)).filter_entry(|entry| {
            entry.file_name() != "gpudeploy-runs" && !entry.path().join("pyvenv.cfg").exists()
        });
        let paths = walker.build().flatten().take(MAX_FILES).map(ignore::DirEntry::into_path);
        let name = |path: PathBuf| {
            path.strip_prefix(&root).ok().filter(|name| name.to_str().is_some()).map(slashed)
        };
        let mut files: Vec<String> = paths.filter(|path| path.is_file()).filter_map(name).collect();
        files.sort_by_key(|file| (file.matches('/').count(), file.clone()));
        Self { root, files }
    }

    fn text(&self, name: &str) -> Option<String> {
        source::read(&self.root.join(name))
    }

    fn list(&self, uploads: &[String]) -> (Vec<(String, PathBuf)>, Listing) {
        let places: Vec<String> = uploads.iter().map(|path| place_of(path)).collect();
        let sources: Vec<(String, PathBuf)> =
            places.iter().map(|place| (place.clone(), self.root.join(place))).collect();
        let listing = reader(&sources).list_now(&places).unwrap_or_default();
        (sources, listing)
    }
}

impl Draft {
    pub fn of(path: &Path, catalog: &Catalog) -> Result<Self> {
        let folder =
            Folder::read(path.canonicalize().or_fail(path.display(), "name a folder that exists")?);
        let program = python::find_program(&folder);
        let from_python = |program: &python::Program| python::draft(program, &folder, catalog);
        // A script with no typical name, such as train.py, is more often a helper than the job.
        let found = native::built_program(&folder, true)
            .or_else(|| program.as_ref().filter(|program| program.is_likely).map(from_python))
            .or_else(|| native::built_program(&folder, false))
            .or_else(|| native::from_source(&folder, catalog))
            .or_else(|| program.as_ref().map(from_python));
        let Some(mut draft) = found else {
            return Err(Failure::input(
                format!(
                    "{} has no CUDA program and no Python script, and no CUDA, CMake or Cargo source",
                    folder.root.display()
                ),
                "run it in the project's folder, or run `gpudeploy --command …` with no job file",
            ));
        };
        draft.name = folder.root.file_name().unwrap_or_default().to_string_lossy().into_owned();
        draft.base_image = base_image(&folder);
        draft.upload.extend(
            DATA_FOLDERS
                .into_iter()
                .filter(|name| folder.root.join(name).is_dir())
                .map(String::from),
        );
        draft.add_ignored_data(&folder);
        if draft.output.is_empty() {
            draft.warnings.push(
                "no output was found, so nothing would be downloaded: name one in the file".into(),
            );
        }
        Ok(draft)
    }

    fn add_ignored_data(&mut self, folder: &Folder) {
        let (uploads, listing) = folder.list(&self.upload);
        self.upload.extend(gitignored::empty_output_folders(&self.output, &listing, &folder.root));
        let is_data = |ignored: &gitignored::IgnoredPath| {
            DATA_FOLDERS.iter().any(|name| Path::new(&ignored.place).starts_with(name))
        };
        let (mut data, mut other): (Vec<_>, Vec<_>) =
            gitignored::find(&uploads, &listing, &self.output).into_iter().partition(is_data);
        if data.iter().map(|ignored| ignored.bytes).sum::<u64>() > MAX_ADDED_BYTES
            || data.len() > MAX_ADDED_PATHS
        {
            other.splice(..0, data.drain(..));
        }
        if !data.is_empty() {
            self.warnings.push(format!(
                ".gitignore would keep these out of the uploads, so `upload` names them: {}",
                gitignored::describe(&data)
            ));
        }
        self.upload.extend(data.into_iter().map(|ignored| ignored.place));
        self.warnings.extend(gitignored::warning(&other));
    }

    pub fn to_toml(&self) -> String {
        let line = |key: &str, value: toml::Value| format!("{key} = {value}\n");
        let list = |key: &str, items: &[String]| {
            if items.is_empty() { String::new() } else { line(key, items.to_vec().into()) }
        };
        let word = |key: &str, value: &str| line(key, value.into());
        let optional = match self.optional_packages.join(", ") {
            names if names.is_empty() => names,
            names => format!(
                "# Also imported, under a condition. Add to `packages` those that the job reaches: {names}\n"
            ),
        };
        [
            word("name", &self.name),
            word("command", &self.command),
            "# A short command that must pass before the job starts.\n# ".to_owned() + word("trial", &format!("{} --epochs 1", self.command)).replace('\n', " ").trim_end() + "\n",
            self.requirements.as_deref().map(|file| word("requirements", file)).unwrap_or_default(),
            list("packages", &self.packages),
            optional,
            list("apt", &self.apt),
            self.setup.as_deref().map(|script| "# Runs on the pod before the job.\n".to_owned() + &word("setup", script)).unwrap_or_default(),
            self.base_image.as_deref().map(|image| "# The base image of the Dockerfile.\n# ".to_owned() + &word("image", image)).unwrap_or_default(),
            list("upload", &self.upload),
            if self.output.is_empty() { "# Only what is named here is downloaded.\n# output = [\"model.safetensors\"]\n".into() } else { list("output", &self.output) },
            list("secrets", &self.secrets),
            "# Without this, the job gets the cheapest GPU of 16 GB or more that it runs on.\n# gpu = { type = \"L40S\", count = 1 }\n".into(),
            "budget = { max_cost = 5 }\n".into(),
        ]
        .concat()
    }
}

fn base_image(folder: &Folder) -> Option<String> {
    let file = text::read(&folder.root.join("Dockerfile")).ok()?;
    file.lines().rev().find_map(|line| {
        let mut words = line.strip_prefix("FROM ")?.split_whitespace();
        words
            .find(|word| word.contains('/') && !word.starts_with('-') && !word.contains('$'))
            .map(String::from)
    })
}
