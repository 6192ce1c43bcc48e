//! The error messages by which failures are recognised.

use std::sync::OnceLock;

use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;

use crate::util::Cause;
pub use crate::util::FaultOf;

/// Regular expressions, any of which may match. They are compiled at first use, since most commands read no log.
#[derive(Debug, Default, Deserialize)]
#[serde(from = "OneOrMany")]
pub struct Patterns {
    sources: Vec<String>,
    compiled: OnceLock<Result<Regex, regex::Error>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl From<OneOrMany> for Patterns {
    fn from(written: OneOrMany) -> Self {
        let sources = match written {
            OneOrMany::One(pattern) => vec![pattern],
            OneOrMany::Many(patterns) => patterns,
        };
        Self { sources, compiled: OnceLock::new() }
    }
}

impl Patterns {
    pub fn regex(&self) -> Result<&Regex, &regex::Error> {
        let compile = || {
            let either = format!("(?:{})", self.sources.join(")|(?:"));
            RegexBuilder::new(&either)
                .unicode(false)
                .multi_line(true)
                // Many lines are searched at once, and a progress bar ends its lines with a carriage return.
                .crlf(true)
                .dfa_size_limit(8 << 20)
                .build()
        };
        self.compiled.get_or_init(compile).as_ref()
    }

    pub fn match_in(&self, line: &[u8]) -> bool {
        !self.is_empty() && self.regex().is_ok_and(|regex| regex.is_match(line))
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }
}

/// One known failure: the log lines that show it, its cause and its fix.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signature {
    pub cause: Cause,
    pub fault_of: FaultOf,
    pub patterns: Patterns,
    pub fix: String,
    /// It counts only if no other signature matches anywhere in the log.
    #[serde(default)]
    pub is_symptom: bool,
    /// It counts only if an earlier line matched one of these.
    #[serde(default)]
    pub after: Patterns,
    /// It no longer counts once a later line matches one of these.
    #[serde(default)]
    pub cleared_by: Patterns,
}

/// The contents of `failures.toml`: known failures of containers and of jobs.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Failures {
    pub source: String,
    pub harmless: Patterns,
    container: Vec<Signature>,
    pub log: Vec<Signature>,
    #[serde(skip)]
    of_interest: OnceLock<Patterns>,
}

impl Failures {
    pub fn of_container(&self, line: &str) -> Option<&Signature> {
        self.container.iter().find(|signature| signature.patterns.match_in(line.as_bytes()))
    }

    /// Matches every line of a log that could matter.
    pub fn of_interest(&self) -> &Patterns {
        let all = self
            .log
            .iter()
            .flat_map(|signature| [&signature.patterns, &signature.after, &signature.cleared_by]);
        self.of_interest.get_or_init(|| {
            OneOrMany::Many(all.flat_map(|patterns| patterns.sources.clone()).collect()).into()
        })
    }
}
