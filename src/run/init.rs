//! Drafts a job file from what a folder holds.

use std::path::{Path, PathBuf};

use regex::Regex;
use serde::Serialize;

use crate::basics::os::slashed;
use crate::basics::{Failure, OrFail, Result, text};
use crate::cuda::Format;
use crate::inspect;
use crate::inspect::requirements::Requirements;

/// Where build tools leave programs, the likeliest first.
const PROGRAM_FOLDERS: [&str; 6] =
    ["", "target/release", "build", "build/bin", "bin", "target/debug"];
const SCRIPT_FOLDERS: [&str; 3] = ["", "src", "scripts"];
const SCRIPT_NAMES: [&str; 6] = ["train", "finetune", "fine_tune", "main", "run", "app"];
const DATA_FOLDERS: [&str; 5] = ["data", "dataset", "datasets", "config", "configs"];
const SECRETS: [&str; 4] = ["HF_TOKEN", "WANDB_API_KEY", "OPENAI_API_KEY", "COMET_API_KEY"];

#[derive(Debug, Default, Serialize)]
pub struct Draft {
    name: String,
    command: String,
    requirements: Option<String>,
    /// What the Dockerfile starts from, which is only offered.
    base_image: Option<String>,
    upload: Vec<String>,
    pub output: Vec<String>,
    secrets: Vec<String>,
}

impl Draft {
    pub fn of(folder: &Path) -> Result<Self> {
        let folder =
            folder.canonicalize().or_fail(folder.display(), "name a folder that exists")?;
        let data =
            DATA_FOLDERS.into_iter().filter(|name| folder.join(name).is_dir()).map(String::from);
        let mut draft = Self {
            name: folder.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            upload: data.collect(),
            base_image: text::read(&folder.join("Dockerfile")).ok().and_then(|file| {
                file.lines().rev().find_map(|line| {
                    line.strip_prefix("FROM ")?
                        .split_whitespace()
                        .find(|word| word.contains('/') && !word.starts_with('-'))
                        .map(String::from)
                })
            }),
            ..Self::default()
        };

        if let Some(program) = find_program(&folder) {
            draft.command = text::quote(&format!("./{program}"));
        } else if let Some((script, source)) = find_script(&folder) {
            let is_usable = |name: &&str| Requirements::read(&folder.join(name)).is_ok();
            draft.requirements = ["uv.lock", "requirements.txt", "pyproject.toml"]
                .into_iter()
                .find(is_usable)
                .map(String::from);
            draft.command = format!("python3 {}", text::quote(&script));
            draft.upload.insert(0, ".".into());
            draft.output = saved_paths(&source);
            draft.secrets = SECRETS
                .into_iter()
                .filter(|name| source.contains(name))
                .map(String::from)
                .collect();
        } else {
            let message = format!("{} has no CUDA program and no Python script", folder.display());
            return Err(Failure::input(
                message,
                "build the program first, or run `gpudeploy --command …` with no job file",
            ));
        }
        Ok(draft)
    }

    pub fn to_toml(&self) -> String {
        let line = |key: &str, value: toml::Value| format!("{key} = {value}\n");
        let list = |key: &str, items: &[String]| {
            if items.is_empty() { String::new() } else { line(key, items.to_vec().into()) }
        };
        let word = |key: &str, value: &str| line(key, value.into());
        [
            word("name", &self.name),
            word("command", &self.command),
            "# A short trial that must pass before the job starts.\n# ".to_owned() + &word("smoke", &format!("{} --epochs 1", self.command)),
            self.requirements.as_deref().map(|file| word("requirements", file)).unwrap_or_default(),
            self.base_image.as_deref().map(|image| "# What the Dockerfile starts from.\n# ".to_owned() + &word("image", image)).unwrap_or_default(),
            list("upload", &self.upload),
            if self.output.is_empty() { "# Only what is named here comes back.\n# output = [\"model.safetensors\"]\n".into() } else { list("output", &self.output) },
            list("secrets", &self.secrets),
            "# Without this, the cheapest GPU of 16 GB or more that it runs on.\n# gpu = { type = \"L40S\", count = 1 }\n".into(),
            "budget = { max_cost = 5 }\n".into(),
        ]
        .concat()
    }
}

/// Each file's name relative to `root`, and its path, in a fixed order.
fn files_in(root: &Path, folders: &[&str]) -> Vec<(String, PathBuf)> {
    let files = folders.iter().flat_map(|folder| {
        let mut paths: Vec<PathBuf> = std::fs::read_dir(root.join(folder))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .collect();
        paths.sort();
        paths
    });
    files
        .filter(|path| path.is_file())
        .filter_map(|path| {
            Some((
                slashed(path.strip_prefix(root).ok().filter(|name| name.to_str().is_some())?),
                path,
            ))
        })
        .collect()
}

fn find_program(root: &Path) -> Option<String> {
    let is_it = |path: &Path| {
        inspect::map(path).is_ok_and(|data| data.starts_with(&object::elf::ELFMAG))
            && inspect::file(path)
                .is_ok_and(|binary| binary.format == Format::ElfExecutable && binary.uses_cuda())
    };
    files_in(root, &PROGRAM_FOLDERS).into_iter().find(|(_, path)| is_it(path)).map(|(name, _)| name)
}

/// By its name, and then by whether it is meant to be run.
fn find_script(root: &Path) -> Option<(String, String)> {
    let scripts = files_in(root, &SCRIPT_FOLDERS).into_iter().filter_map(|(name, path)| {
        let stem = path.file_name()?.to_str()?.strip_suffix(".py").filter(|stem| {
            !["setup", "conftest", "__init__"].contains(stem) && !stem.starts_with("test_")
        })?;
        let (rank, source) = (
            SCRIPT_NAMES.iter().position(|known| stem.starts_with(known)),
            text::read(&path).ok()?,
        );
        Some(((rank.unwrap_or(usize::MAX), !source.contains("__main__")), name, source))
    });
    scripts.min_by_key(|(order, ..)| *order).map(|(_, name, source)| (name, source))
}

/// The literal paths that a script saves to.
fn saved_paths(source: &str) -> Vec<String> {
    let calls = r#"(?:\b(?:save|save_file|save_pretrained|save_model|savefig|save_weights)\((?:[^"'\n]*,)? *|output_dir *= *)["']([\w./-]+)["']"#;
    let calls = Regex::new(calls).expect("the pattern is fixed");
    let mut paths: Vec<String> = calls
        .captures_iter(source)
        .map(|found| found[1].trim_start_matches("./").to_owned())
        .collect();
    paths.retain(|path| !path.starts_with('.') && !path.is_empty());
    paths.sort();
    paths.dedup();
    paths
}
