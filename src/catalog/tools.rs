//! Programs that jobs start by name, and how to get each.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Names;

/// The contents of `tools.toml`: programs that jobs start by name, and the package that provides each.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tools {
    pub source: String,
    pub basic: Names,
    pub apt: BTreeMap<String, String>,
    pub python: BTreeMap<String, String>,
    pub libraries: BTreeMap<String, String>,
    other: Vec<Other>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Other {
    names: Names,
    fix: String,
}

impl Tools {
    /// How to get a tool that neither apt nor a Python package provides.
    pub fn other_fix(&self, tool: &str) -> Option<&str> {
        self.other.iter().find(|row| row.names.has(tool)).map(|row| row.fix.as_str())
    }

    pub fn knows(&self, tool: &str) -> bool {
        self.apt.contains_key(tool)
            || self.python.contains_key(tool)
            || self.other_fix(tool).is_some()
    }
}
