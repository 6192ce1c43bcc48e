//! The errors that a log has shown so far, which of them the job survived, and which is the cause.

use super::traceback::{Part, Traceback};
use super::{Diagnosis, advice};
use crate::catalog::{Failures, IfJobGoesOn, Signature};
use crate::util::{Cause, text};

/// How many bytes of a long line are shown before the text that matched.
const CONTEXT_BEFORE_MATCH: usize = 120;
/// The cause of an exception that only wraps another error. That error may be printed before or after it.
const WRAPPER: &str = "wrapper";

// Progress after an error is counted in points. One line is not enough, because a dying job still
// closes its progress bars, another rank finishes its step, and a script may print "done" regardless.
const WORK: u32 = 10;
const END: u32 = 10;
const FULL_BAR: u32 = 5;
const BAR: u32 = 1;
const SURVIVED: u32 = 15;
/// Until this much progress, the error may still be the one that a launcher reports later.
const LONG_AGO: u32 = 200;

/// One error in the log.
struct Finding<'a> {
    row: &'a Signature,
    line: Vec<u8>,
    line_number: u64,
    /// The traceback that this error ends.
    traceback: Option<Traceback>,
    is_uncaught: bool,
    /// The job said that it would try again, and has not yet shown any progress.
    is_retried: bool,
    progress: u32,
    has_seen_end: bool,
}

impl Finding<'_> {
    fn can_be_survived(&self) -> bool {
        self.row.if_job_goes_on != IfJobGoesOn::Keep && !self.is_uncaught
    }

    fn is_survived(&self) -> bool {
        let is_logged = self.traceback.as_ref().is_none_or(|it| it.is_logged_by_library);
        let is_slight = self.row.is_often_handled && !self.row.is_catch_all && is_logged;
        self.row.is_warning || self.progress >= if is_slight { FULL_BAR } else { SURVIVED }
    }

    /// Whether it may have been caught and logged, so that a later traceback is the better answer.
    fn may_be_handled(&self) -> bool {
        self.row.is_often_handled && !self.is_uncaught && !self.is_from_entry_point()
    }

    fn is_from_entry_point(&self) -> bool {
        self.traceback.as_ref().is_some_and(|traceback| traceback.is_from_entry_point)
    }

    /// Whether this is what other processes print when `earlier` has ended one of them.
    fn may_result_from(&self, earlier: &Self) -> bool {
        let has_lost_peer = self.row.cause == Cause::NcclFailure && self.row.is_symptom;
        earlier.progress < LONG_AGO
            && (self.is_wrapper() && earlier.traceback.is_some()
                || has_lost_peer && earlier.is_from_entry_point())
    }

    fn is_wrapper(&self) -> bool {
        self.row.cause.as_str() == WRAPPER
    }

    /// The lowest is the likeliest cause.
    fn rank(&self) -> (bool, bool, bool) {
        (self.is_wrapper(), self.is_retried, self.row.is_symptom)
    }
}

/// The errors of one log, in their order. Each signature has at most one that is current and one that was survived.
pub struct Findings<'a> {
    failures: &'a Failures,
    order_of_trial: Vec<usize>,
    /// For each signature, whether it can match: it has no `after`, or a line has matched that.
    is_enabled: Vec<bool>,
    traceback: Option<Traceback>,
    next_follows_another: bool,
    current: Vec<Finding<'a>>,
    survived: Vec<Finding<'a>>,
}

impl<'a> Findings<'a> {
    pub fn new(failures: &'a Failures) -> Self {
        Self {
            failures,
            order_of_trial: failures.order_of_trial(),
            is_enabled: failures.log.iter().map(|row| row.after.is_empty()).collect(),
            traceback: None,
            next_follows_another: false,
            current: Vec::new(),
            survived: Vec::new(),
        }
    }

    pub fn is_in_traceback(&self) -> bool {
        self.traceback.is_some()
    }

    pub fn awaits_progress(&self) -> bool {
        self.current.iter().any(Finding::can_be_survived)
            || self.survived.iter().any(|found| found.progress < LONG_AGO)
    }

    pub fn read_line(&mut self, line: &[u8], number: u64) {
        let part = self.follow_traceback(line, number);
        if part == Some(Part::Frame) {
            return;
        }
        let failures = self.failures;
        let mut row = self.row_of(line);
        let is_exception = part == Some(Part::Exception)
            || part.is_some() && row.is_some_and(|row| !row.is_warning) && !self.is_remark(line);
        if is_exception {
            row = row.or(self.catch_all());
        } else if row.is_some_and(|row| self.is_harmless(row, line)) {
            row = None;
        }
        match row {
            Some(row) => {
                let traceback = self.traceback.take_if(|_| is_exception);
                self.add(row, line, number, traceback);
            }
            None => self.read_progress(line),
        }
        if self.traceback.as_ref().is_some_and(Traceback::is_cut_off) {
            self.end_traceback();
        }
        for (row, is_enabled) in failures.log.iter().zip(&mut self.is_enabled) {
            *is_enabled = *is_enabled || row.after.match_in(line);
        }
        // An exception's own text may speak of retrying.
        if !is_exception {
            self.clear(line);
        }
    }

    pub fn read_progress(&mut self, line: &[u8]) {
        let signs = &self.failures.progress;
        if !self.awaits_progress() || signs.except.match_in(line) {
            return;
        }
        let (points, is_end) = if signs.bar.match_in(line) {
            (if signs.full_bar.match_in(line) { FULL_BAR } else { BAR }, false)
        } else if signs.work.match_in(line) {
            (WORK, false)
        } else if signs.end.match_in(line) {
            (END, true)
        } else {
            return;
        };
        for found in self.current.iter_mut().chain(&mut self.survived) {
            if (found.can_be_survived() || found.is_survived()) && !(is_end && found.has_seen_end) {
                found.progress = found.progress.saturating_add(points);
                found.has_seen_end |= is_end;
            }
        }
        self.current.retain(|found| !(found.is_retried && found.progress >= FULL_BAR));
        self.set_survived_aside();
    }

    /// A traceback that never reached its exception is an error too.
    pub fn end_traceback(&mut self) {
        if let Some(mut traceback) = self.traceback.take()
            && let Some((header, number)) = traceback.header.take()
            && let Some(row) = self.catch_all()
        {
            // It says too little to take the place of an earlier error.
            traceback.follows_another = true;
            self.add(row, &header, number, Some(traceback));
        }
    }

    pub fn has_unsurvived_error(&self) -> bool {
        self.current.iter().any(|found| found.progress < SURVIVED)
    }

    /// Why the job failed. `head` is the start of the log.
    pub fn cause(&self, head: &[u8]) -> Option<Diagnosis> {
        let lasting =
            self.survived.iter().filter(|found| found.row.if_job_goes_on != IfJobGoesOn::Forget);
        let found = match self.current.iter().min_by_key(|found| found.rank()) {
            // One worker failed, and the others printed a little more before they noticed.
            Some(found) => self
                .survived
                .iter()
                .filter(|earlier| found.may_result_from(earlier))
                .min_by_key(|earlier| earlier.rank())
                .unwrap_or(found),
            None => lasting.min_by_key(|found| found.rank())?,
        };
        Some(self.diagnosis_of(found, head))
    }

    /// The first error of the GPU that the job did not say that it handled.
    pub fn gpu_error(&self, head: &[u8]) -> Option<Diagnosis> {
        let all = self.survived.iter().chain(&self.current);
        all.filter(|found| found.row.cause.is_about_gpu() && !found.is_retried)
            .min_by_key(|found| (found.rank(), found.line_number))
            .map(|found| self.diagnosis_of(found, head))
    }

    /// `None` outside a traceback.
    fn follow_traceback(&mut self, line: &[u8], number: u64) -> Option<Part> {
        let syntax = &self.failures.traceback;
        let is_header = syntax.header.match_in(line);
        if self.traceback.is_none() && (is_header || syntax.frame.match_in(line)) {
            let mut traceback = Traceback::default();
            traceback.follows_another = std::mem::take(&mut self.next_follows_another);
            self.traceback = Some(traceback);
        }
        self.next_follows_another |= syntax.follows_another.match_in(line);
        let traceback = self.traceback.as_mut()?;
        if is_header {
            traceback.header = Some((line.to_vec(), number));
            // The header may share its line with an error or a progress bar.
            return None;
        }
        Some(traceback.read(line, syntax))
    }

    fn row_of(&self, line: &[u8]) -> Option<&'a Signature> {
        let rows = &self.failures.log;
        let enabled = self.order_of_trial.iter().filter(|index| self.is_enabled[**index]);
        enabled.map(|index| &rows[*index]).find(|row| row.patterns.match_in(line))
    }

    fn catch_all(&self) -> Option<&'a Signature> {
        self.failures.log.iter().find(|row| row.is_catch_all)
    }

    fn is_remark(&self, line: &[u8]) -> bool {
        self.failures.harmless.match_in(line) || self.failures.remarks.match_in(line)
    }

    fn is_harmless(&self, row: &Signature, line: &[u8]) -> bool {
        if row.is_often_handled {
            self.is_remark(line)
        } else {
            self.failures.harmless.match_in(line)
        }
    }

    fn add(&mut self, row: &'a Signature, line: &[u8], number: u64, traceback: Option<Traceback>) {
        let is_uncaught = traceback.as_ref().is_some_and(|traceback| traceback.is_uncaught)
            || self.failures.traceback.uncaught.match_in(line);
        let new = Finding {
            row,
            line: line.to_vec(),
            line_number: number,
            traceback,
            is_uncaught,
            is_retried: false,
            progress: 0,
            has_seen_end: false,
        };
        let is_new_start = new.traceback.as_ref().is_some_and(|it| !it.follows_another)
            && (!row.is_symptom || row.is_catch_all);
        self.current.retain(|old| {
            !(row.replaces.contains(&old.row.cause) || is_new_start && old.may_be_handled())
        });
        match self.current.iter_mut().find(|old| std::ptr::eq(old.row, row)) {
            Some(old) if old.is_retried || old.progress >= WORK => *old = new,
            Some(old) if old.traceback.is_none() && new.traceback.is_some() && row.is_catch_all => {
                *old = new;
            }
            // The first line is shown, and the job has to survive the last.
            Some(old) => {
                (old.progress, old.has_seen_end) = (0, false);
                old.is_uncaught |= new.is_uncaught;
                old.traceback = old.traceback.take().or(new.traceback);
            }
            None => self.current.push(new),
        }
        self.set_survived_aside();
    }

    fn set_survived_aside(&mut self) {
        for found in self.current.extract_if(.., |found| found.is_survived()) {
            let earlier = self.survived.iter_mut().find(|old| std::ptr::eq(old.row, found.row));
            match earlier {
                Some(old) if old.row.if_job_goes_on == IfJobGoesOn::Forget => *old = found,
                Some(_) => {}
                None => self.survived.push(found),
            }
        }
    }

    /// Drops the errors that `line` says were handled. After a traceback, the job must also show progress.
    fn clear(&mut self, line: &[u8]) {
        let failures = self.failures;
        let is_cleared = |found: &Finding| {
            let is_retried = found.row.is_often_handled && failures.retries.match_in(line);
            (is_retried || found.row.cleared_by.match_in(line)) && !failures.harmless.match_in(line)
        };
        self.survived.retain(|found| found.progress >= LONG_AGO || !is_cleared(found));
        self.current.retain_mut(|found| {
            if !is_cleared(found) {
                return true;
            }
            found.is_retried = true;
            found.is_uncaught = false;
            found.traceback.is_some() && found.can_be_survived()
        });
    }

    fn diagnosis_of(&self, found: &Finding, head: &[u8]) -> Diagnosis {
        let Finding { row, line, .. } = found;
        let at = row.patterns.find_in(line).or(self.failures.traceback.header.find_in(line));
        let shown = &line[at.unwrap_or(0).saturating_sub(CONTEXT_BEFORE_MATCH)..];
        let frames = found.traceback.as_ref().map_or(&[][..], |traceback| &traceback.frames);
        Diagnosis {
            cause: if found.is_wrapper() { Cause::UserError } else { row.cause.clone() },
            fault_of: row.fault_of,
            line: text::excerpt(&String::from_utf8_lossy(shown)),
            line_number: found.line_number,
            fix: advice::fix_for(self.failures, row, [line, frames, head]).into(),
        }
    }
}
