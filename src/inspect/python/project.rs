//! What a folder's pyproject.toml, setup.py and .python-version say about the project in it.

use std::collections::BTreeMap;
use std::path::Path;

use pep440_rs::VersionSpecifiers;
use toml::{Table, Value};

use crate::cuda::Version;
use crate::util::text;

/// A Python project that can be installed.
#[derive(Clone, Debug, Default)]
pub struct Project {
    /// It has build settings, so it is meant to be installed.
    pub is_package: bool,
    /// Each command that it installs, with the module that the command starts.
    pub scripts: BTreeMap<String, String>,
    pub requires_python: Option<VersionSpecifiers>,
}

/// The value at a path of keys.
pub fn lookup<'a>(table: &'a Table, keys: &[&str]) -> Option<&'a Value> {
    let (first, rest) = keys.split_first()?;
    rest.iter().try_fold(table.get(*first)?, |value, key| value.get(key))
}

impl Project {
    /// `None` where the folder has nothing that could be installed.
    pub fn read(folder: &Path) -> Option<Self> {
        let file: Table = text::read(&folder.join("pyproject.toml"))
            .ok()
            .and_then(|text| text.parse().ok())
            .unwrap_or_default();
        let has_setup = folder.join("setup.py").is_file();
        let has_backend = file.contains_key("build-system");
        if !has_setup && !has_backend && !file.contains_key("project") {
            return None;
        }
        let scripts = lookup(&file, &["project", "scripts"])
            .or(lookup(&file, &["tool", "poetry", "scripts"]))
            .and_then(Value::as_table);
        let script = |(name, target): (&String, &Value)| {
            Some((name.clone(), target.as_str()?.split(':').next()?.trim().to_owned()))
        };
        Some(Self {
            is_package: lookup(&file, &["tool", "uv", "package"])
                .and_then(Value::as_bool)
                .unwrap_or(has_setup || has_backend),
            scripts: scripts.into_iter().flatten().filter_map(script).collect(),
            requires_python: lookup(&file, &["project", "requires-python"])
                .and_then(|value| value.as_str()?.parse().ok()),
        })
    }
}

/// The version in the folder's .python-version. That file may instead name a pyenv environment.
pub fn pinned_python(folder: &Path) -> Option<Version> {
    let written = text::read(&folder.join(".python-version")).ok()?;
    let line =
        written.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'))?;
    let numbers = line
        .trim_start_matches("cpython")
        .trim_start_matches("python")
        .trim_start_matches(['-', '@']);
    let minor = numbers.strip_prefix("3.")?.split(|c: char| !c.is_ascii_digit()).next()?;
    Some(Version::new(3, minor.parse().ok()?))
}

pub fn allows(specifiers: &VersionSpecifiers, python: Version) -> bool {
    // Any patch release may match, as for `==3.10.13` or `>=3.11.4`.
    (0..30)
        .any(|patch| specifiers.contains(&pep440_rs::Version::new([3, python.minor.into(), patch])))
}

/// A wheel, an archive, or a folder that pip could build.
pub fn is_installable(path: &Path) -> bool {
    path.is_file()
        || ["pyproject.toml", "setup.py", "setup.cfg"].iter().any(|name| path.join(name).is_file())
}
