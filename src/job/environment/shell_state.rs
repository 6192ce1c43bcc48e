//! What is known about a shell at one point of a command or script.

use std::collections::BTreeMap;

use super::files::join;

/// The state of a shell: its folder, its variables, and what it inherits from its parent.
#[derive(Clone, Default)]
pub struct Shell {
    /// The current folder, relative to the job's folder. `None` if it is unknown.
    pub folder: Option<String>,
    pub variables: BTreeMap<String, String>,
    pub arrays: BTreeMap<String, Vec<Option<String>>>,
    /// `$1` and so on. `None` unless all of them are known.
    pub arguments: Option<Vec<String>>,
    /// The folders of PYTHONPATH that are inside the job's folder.
    pub search_path: Vec<String>,
    /// The place of the script that the shell runs. `None` for the job's own command.
    pub script: Option<String>,
    /// True if the shell may not run at all, or may already have exited.
    pub is_conditional: bool,
    /// True if the job goes on after this shell fails.
    pub may_fail: bool,
    /// True under `set -e`.
    pub stops_at_error: bool,
    /// False for `sh`, which on the catalog's images is dash.
    pub is_bash: bool,
    /// How many shells are between this one and the job's own command.
    pub depth: usize,
}

impl Shell {
    /// A shell in the job's folder, with the job's variables.
    pub fn new(env: &BTreeMap<String, String>) -> Self {
        let mut shell = Self { folder: Some(String::new()), ..Self::default() };
        for (name, value) in env {
            shell.assign(name, Some(value));
        }
        shell
    }

    pub fn assign(&mut self, name: &str, value: Option<&str>) {
        // A `$` that is left in a word marks it as unknown.
        self.variables.insert(name.into(), value.unwrap_or("$").into());
        if name == "PYTHONPATH" {
            // If the value is unknown, assume the two most common folders.
            let entries = value.unwrap_or(".:src").split(':');
            self.search_path = entries.filter_map(|entry| self.place_of(entry)).collect();
        }
    }

    pub fn place_of(&self, path: &str) -> Option<String> {
        join(self.folder.as_deref()?, path)
    }
}
