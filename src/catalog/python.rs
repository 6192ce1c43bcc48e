//! Python's standard modules, the packages that provide common imports, and the Python in each catalog image.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Names;
use crate::cuda::Version;

/// The contents of `python.toml`, which explains each field.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Python {
    pub source: String,
    standard: Names,
    same_name: Names,
    pub optional: Names,
    pub build_tools: Names,
    added: BTreeMap<Version, Names>,
    removed: BTreeMap<Version, Names>,
    packages: BTreeMap<String, Names>,
    pub for_gpu: BTreeMap<String, String>,
    pub from_source: BTreeMap<String, Names>,
    pub placeholders: BTreeMap<String, String>,
    implied: BTreeMap<String, Names>,
    pub layers: BTreeMap<String, PythonLayer>,
}

/// What one layer of an image adds to its Python.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PythonLayer {
    pub python: Option<Version>,
    pub packages: Names,
    pub modules: Names,
    pub incidental: Names,
}

impl Python {
    /// Whether any version of Python has this module.
    pub fn is_standard(&self, module: &str) -> bool {
        module.starts_with('_') || self.standard.has(module)
    }

    /// For a standard module that `python` lacks, the nearest version that has it.
    pub fn version_with(&self, module: &str, python: Version) -> Option<Version> {
        let when = |table: &BTreeMap<Version, Names>| {
            table.iter().find(|(_, names)| names.has(module)).map(|(version, _)| *version)
        };
        let added = when(&self.added).filter(|added| python < *added);
        let removed = when(&self.removed).filter(|removed| python >= *removed);
        added.or(removed.map(|removed| Version::new(3, removed.minor.saturating_sub(1))))
    }

    /// The packages known to provide a module. The first is the one to suggest.
    pub fn packages_of(&self, module: &str) -> Vec<String> {
        match self.packages.get(module) {
            Some(names) => names.iter().map(String::from).collect(),
            None if self.same_name.has(module) => vec![module.to_lowercase().replace('_', "-")],
            None => Vec::new(),
        }
    }

    /// The requirement that provides a module. If the catalog has none, the module's own name is used as a guess.
    pub fn requirement_for(&self, module: &str) -> String {
        let name = self.packages_of(module).into_iter().next().unwrap_or_else(|| module.into());
        self.for_gpu.get(&name).cloned().unwrap_or(name)
    }

    /// The modules that importing a dotted name also needs.
    pub fn implied_by<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let rows = self.implied.iter().filter(move |(start, _)| name.starts_with(*start));
        rows.flat_map(|(_, modules)| modules.iter())
    }
}
