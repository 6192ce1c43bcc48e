//! Finds the cause of a failure in a log, in one pass and constant memory.

mod advice;
mod findings;
#[cfg(test)]
mod tests;
mod traceback;

use std::ops::Range;

use memchr::{memchr, memchr2, memrchr2};
use regex::bytes::Regex;
use serde::Serialize;

use self::findings::Findings;
use crate::catalog::{Failures, FaultOf};
use crate::util::lines::LONGEST_LINE;
use crate::util::{Cause, OrFail, Result};

const ESCAPE: u8 = 0x1B;
/// How much of the start of a log is kept, to tell which framework wrote it.
const HEAD_BYTES: usize = 32 << 10;

/// The cause of a failure, the log line that shows it, and the fix.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Diagnosis {
    pub cause: Cause,
    pub fault_of: FaultOf,
    pub line: String,
    pub line_number: u64,
    pub fix: String,
}

/// A reader that takes a log in chunks, and finds why its job failed.
pub struct Reader<'a> {
    of_interest: &'a Regex,
    any_progress: &'a Regex,
    colours: Regex,
    head: Vec<u8>,
    unfinished: Vec<u8>,
    lines_read: u64,
    findings: Findings<'a>,
}

impl<'a> Reader<'a> {
    pub fn new(failures: &'a Failures) -> Result<Self> {
        let [of_interest, any_progress] =
            [failures.of_interest(), failures.any_progress()].map(|patterns| {
                patterns.regex().or_fail("failures.toml has a bad pattern", "correct it")
            });
        Ok(Self {
            of_interest: of_interest?,
            any_progress: any_progress?,
            colours: Regex::new(r"(?-u)\x1B\[[0-9;?]*[A-Za-z]").expect("the pattern is fixed"),
            head: Vec::new(),
            unfinished: Vec::new(),
            lines_read: 0,
            findings: Findings::new(failures),
        })
    }

    /// Takes the next chunk of the log. A chunk may end anywhere.
    pub fn feed(&mut self, data: &[u8]) {
        self.head.extend_from_slice(&data[..data.len().min(HEAD_BYTES - self.head.len())]);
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

    /// Why the job failed. `None` for a healthy log.
    pub fn finish(mut self) -> Option<Diagnosis> {
        self.flush();
        self.findings.end_traceback();
        self.findings.cause(&self.head)
    }

    /// The error that the log ends in, whatever the exit code was. A pipe into `tee` hides that code.
    pub fn last_error(mut self) -> Option<Diagnosis> {
        self.flush();
        self.findings.end_traceback();
        self.findings.cause(&self.head).filter(|_| self.findings.has_unsurvived_error())
    }

    /// For a job that exited with code 0. An error of the GPU comes first, even one that the job
    /// survived, since it may have skipped the work. One that it handled, as in a probe, does not count.
    pub fn finish_after_success(mut self) -> Option<Diagnosis> {
        self.flush();
        self.findings.end_traceback();
        self.findings.gpu_error(&self.head).or_else(|| self.findings.cause(&self.head))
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
        while let Some(line) = self.next_line_to_read(rest) {
            self.skip(&rest[..line.start]);
            self.findings.read_line(&rest[line.clone()], self.lines_read + 1);
            self.lines_read += u64::from(rest.get(line.end) == Some(&b'\n'));
            rest = &rest[rest.len().min(line.end + 1)..];
        }
        self.skip(rest);
    }

    fn next_line_to_read(&self, lines: &[u8]) -> Option<Range<usize>> {
        if self.findings.is_in_traceback() {
            let start = lines.iter().position(|byte| !b"\r\n".contains(byte))?;
            return Some(line_around(lines, start));
        }
        first_line_matching(self.of_interest, lines)
    }

    /// Passes over lines with no error. Most lines of a log are progress, so that is
    /// looked for only just after an error.
    fn skip(&mut self, mut lines: &[u8]) {
        self.lines_read += memchr::memchr_iter(b'\n', lines).count() as u64;
        while self.findings.awaits_progress()
            && let Some(line) = first_line_matching(self.any_progress, lines)
        {
            self.findings.read_progress(&lines[line.clone()]);
            lines = &lines[lines.len().min(line.end + 1)..];
        }
    }
}

fn first_line_matching(regex: &Regex, lines: &[u8]) -> Option<Range<usize>> {
    let end = regex.shortest_match(lines).filter(|_| !lines.is_empty())?;
    Some(line_around(lines, end.saturating_sub(1)))
}

/// A carriage return ends a line too, since a progress bar never writes a newline.
fn line_around(lines: &[u8], at: usize) -> Range<usize> {
    let start = memrchr2(b'\n', b'\r', &lines[..at]).map_or(0, |before| before + 1);
    let end = memchr2(b'\n', b'\r', &lines[at..]).map_or(lines.len(), |after| at + after);
    start..end
}
