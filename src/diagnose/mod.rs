//! Finds the first cause of a failure in a log, in one pass and constant memory.

mod advice;
#[cfg(test)]
mod tests;

use memchr::{memchr, memchr2, memrchr2};
use regex::bytes::Regex;
use serde::Serialize;

use crate::catalog::{Failures, FaultOf};
use crate::util::lines::LONGEST_LINE;
use crate::util::{Cause, OrFail, Result, text};

const ESCAPE: u8 = 0x1B;
/// How many bytes of a long line are shown before the text that matched.
const CONTEXT_BEFORE_MATCH: usize = 120;
/// The cause of an exception that only wraps another error. That error may be printed before or after it.
const WRAPPER: &str = "wrapper";

/// The cause of a failure, the log line that shows it, and the fix.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Diagnosis {
    pub cause: Cause,
    pub fault_of: FaultOf,
    pub line: String,
    pub line_number: u64,
    pub fix: String,
}

/// A reader that takes a log in chunks, and finds its first known failure.
pub struct Reader<'a> {
    failures: &'a Failures,
    of_interest: &'a Regex,
    colours: Regex,
    unfinished: Vec<u8>,
    lines_read: u64,
    /// For each signature, whether it can match: it has no `after`, or a line has matched that.
    is_enabled: Vec<bool>,
    /// For each signature, the first line that matched it and has not been cleared.
    found: Vec<Option<Diagnosis>>,
    /// The indexes of the signatures in `found`, in the order in which they matched.
    order: Vec<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(failures: &'a Failures) -> Result<Self> {
        Ok(Self {
            of_interest: failures
                .of_interest()
                .regex()
                .or_fail("failures.toml has a bad pattern", "correct it")?,
            colours: Regex::new(r"(?-u)\x1B\[[0-9;?]*[A-Za-z]").expect("the pattern is fixed"),
            unfinished: Vec::new(),
            lines_read: 0,
            is_enabled: failures.log.iter().map(|signature| signature.after.is_empty()).collect(),
            found: vec![None; failures.log.len()],
            order: Vec::new(),
            failures,
        })
    }

    /// Takes the next chunk of the log. A chunk may end anywhere.
    pub fn feed(&mut self, data: &[u8]) {
        let Some((first, last)) = memchr2(b'\n', b'\r', data).zip(memrchr2(b'\n', b'\r', data))
        else {
            self.unfinished.extend_from_slice(data);
            if self.unfinished.len() > LONGEST_LINE {
                self.flush();
            }
            return;
        };
        self.unfinished.extend_from_slice(&data[..=first]);
        self.flush();
        self.scan(&data[first + 1..=last]);
        self.unfinished.extend_from_slice(&data[last + 1..]);
    }

    /// `None` for a healthy log.
    pub fn finish(mut self) -> Option<Diagnosis> {
        self.flush();
        let first = self.order.iter().min_by_key(|index| {
            let signature = &self.failures.log[**index];
            (signature.cause.as_str() == WRAPPER, signature.is_symptom)
        })?;
        self.found[*first].take()
    }

    fn flush(&mut self) {
        let line = std::mem::take(&mut self.unfinished);
        self.scan(&line);
    }

    fn scan(&mut self, lines: &[u8]) {
        let plain = if memchr(ESCAPE, lines).is_some() {
            self.colours.replace_all(lines, &b""[..])
        } else {
            lines.into()
        };
        // A log that was pasted from a web page has no-break spaces.
        let is_pasted = memchr::memmem::find(&plain, "\u{a0}".as_bytes()).is_some();
        let plain = if is_pasted {
            String::from_utf8_lossy(&plain).replace('\u{a0}', " ").into_bytes().into()
        } else {
            plain
        };
        let mut rest = &plain[..];
        let newlines = |text: &[u8]| memchr::memchr_iter(b'\n', text).count() as u64;
        // A carriage return ends a line too, since a progress bar never writes a newline.
        while let Some(hit) = self.of_interest.shortest_match(rest).map(|end| end.saturating_sub(1))
        {
            let start = memrchr2(b'\n', b'\r', &rest[..hit]).map_or(0, |before| before + 1);
            let end = memchr2(b'\n', b'\r', &rest[hit..]).map_or(rest.len(), |after| hit + after);
            self.lines_read += newlines(&rest[..start]);
            self.match_line(&rest[start..end]);
            let next = rest.len().min(end + 1);
            self.lines_read += newlines(&rest[start..next]);
            rest = &rest[next..];
        }
        self.lines_read += newlines(rest);
    }

    fn match_line(&mut self, line: &[u8]) {
        let signatures = &self.failures.log;
        let matching = signatures
            .iter()
            .zip(&self.is_enabled)
            .position(|(signature, is_enabled)| *is_enabled && signature.patterns.match_in(line));
        if let Some(index) = matching
            .filter(|index| self.found[*index].is_none() && !self.failures.harmless.match_in(line))
        {
            let signature = &signatures[index];
            let at = signature
                .patterns
                .regex()
                .ok()
                .and_then(|regex| regex.find(line))
                .map_or(0, |words| words.start());
            self.order.push(index);
            self.found[index] = Some(Diagnosis {
                cause: if signature.cause.as_str() == WRAPPER {
                    Cause::UserError
                } else {
                    signature.cause.clone()
                },
                fault_of: signature.fault_of,
                line: text::excerpt(&String::from_utf8_lossy(
                    &line[at.saturating_sub(CONTEXT_BEFORE_MATCH)..],
                )),
                line_number: self.lines_read + 1,
                fix: signature.fix.clone(),
            });
        }
        for (index, signature) in signatures.iter().enumerate() {
            self.is_enabled[index] = self.is_enabled[index] || signature.after.match_in(line);
            if self.found[index].is_some() && signature.cleared_by.match_in(line) {
                self.found[index] = None;
                self.order.retain(|other| *other != index);
            }
        }
    }
}
