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
    fn any_of<'a>(all: impl Iterator<Item = &'a Self>) -> Self {
        OneOrMany::Many(all.flat_map(|patterns| patterns.sources.clone()).collect()).into()
    }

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

    /// Where the first match starts.
    pub fn find_in(&self, line: &[u8]) -> Option<usize> {
        let regex = self.regex().ok().filter(|_| !self.is_empty())?;
        regex.find(line).map(|found| found.start())
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }
}

/// What becomes of a finding when the log shows that the job went on working.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IfJobGoesOn {
    /// It counts as before.
    #[default]
    Keep,
    /// It counts only if nothing later does.
    Demote,
    /// It is not the cause of a failure.
    Forget,
}

/// One known failure: the log lines that show it, its cause and its fix.
/// The comments in `failures.toml` explain the optional fields.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signature {
    pub cause: Cause,
    pub fault_of: FaultOf,
    pub patterns: Patterns,
    pub fix: String,
    #[serde(default)]
    pub is_symptom: bool,
    #[serde(default)]
    pub is_warning: bool,
    #[serde(default)]
    pub is_often_handled: bool,
    #[serde(default)]
    pub is_catch_all: bool,
    #[serde(default)]
    pub if_job_goes_on: IfJobGoesOn,
    #[serde(default)]
    pub after: Patterns,
    #[serde(default)]
    pub cleared_by: Patterns,
    #[serde(default)]
    pub replaces: Vec<Cause>,
}

/// A fix for one cause in one framework, in place of the signature's general fix.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Advice {
    pub cause: Cause,
    pub when: Patterns,
    pub fix: String,
}

/// The lines that show that a job is still working.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Progress {
    pub work: Patterns,
    pub bar: Patterns,
    pub full_bar: Patterns,
    pub end: Patterns,
    pub except: Patterns,
}

/// The parts of a Python traceback.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TracebackSyntax {
    pub header: Patterns,
    pub frame: Patterns,
    pub exception: Patterns,
    pub source: Patterns,
    pub follows_another: Patterns,
    pub entry_point: Patterns,
    pub uncaught: Patterns,
}

/// The contents of `failures.toml`: known failures of containers and of jobs.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Failures {
    pub source: String,
    pub harmless: Patterns,
    pub remarks: Patterns,
    pub retries: Patterns,
    pub progress: Progress,
    pub traceback: TracebackSyntax,
    container: Vec<Signature>,
    pub log: Vec<Signature>,
    pub advice: Vec<Advice>,
    #[serde(skip)]
    of_interest: OnceLock<Patterns>,
    #[serde(skip)]
    any_progress: OnceLock<Patterns>,
}

impl Failures {
    pub fn of_container(&self, line: &str) -> Option<&Signature> {
        self.container.iter().find(|signature| signature.patterns.match_in(line.as_bytes()))
    }

    /// Matches every line of a log that could matter, except for lines of progress.
    pub fn of_interest(&self) -> &Patterns {
        let rows = self.log.iter().flat_map(|row| [&row.patterns, &row.after, &row.cleared_by]);
        let TracebackSyntax { header, frame, follows_another, .. } = &self.traceback;
        self.of_interest.get_or_init(|| {
            Patterns::any_of(rows.chain([header, frame, follows_another, &self.retries]))
        })
    }

    pub fn any_progress(&self) -> &Patterns {
        let Progress { work, bar, end, .. } = &self.progress;
        self.any_progress.get_or_init(|| Patterns::any_of([work, bar, end].into_iter()))
    }

    /// The indexes of `log`, in the order in which they are tried on a line.
    /// A user's rows come after the catch-all in the table, and a broad built-in row must not hide them.
    pub fn order_of_trial(&self) -> Vec<usize> {
        let catch_all = self.log.iter().position(|row| row.is_catch_all).unwrap_or(usize::MAX);
        let mut order: Vec<usize> = (0..self.log.len()).collect();
        order.sort_by_key(|&index| {
            (index == catch_all, index < catch_all || self.log[index].is_symptom)
        });
        order
    }
}
