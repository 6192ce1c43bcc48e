//! Follows a Python traceback to its exception, whatever a launcher or a logger puts before each line.

use crate::catalog::TracebackSyntax;

/// A traceback with no exception after this many lines that are not part of it was cut off.
const MOST_STRAY_LINES: u32 = 6;
/// How much of a traceback's frames is kept, to tell which framework raised the exception.
const MOST_FRAME_BYTES: usize = 16 << 10;

/// A traceback that is being read.
#[derive(Default)]
pub struct Traceback {
    /// Its first line, with the number. A pasted log may lack it, and a mere dump of the stack has none.
    pub header: Option<(Vec<u8>, u64)>,
    pub frames: Vec<u8>,
    /// It is chained to an earlier exception, or was printed while Python shut down.
    pub follows_another: bool,
    /// It starts where a program or a worker starts, so it is unlikely that a library caught and logged it.
    pub is_from_entry_point: bool,
    /// It starts inside a library's function, so that library caught and logged it.
    pub is_logged_by_library: bool,
    /// It was printed as its process ended.
    pub is_uncaught: bool,
    /// Where `File` starts in the last frame. The exception starts two columns before that.
    frame_column: usize,
    stray_lines: u32,
}

/// What a line is to the traceback before it.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// A frame, or quoted code, which may name errors that did not happen.
    Frame,
    /// It has the place and the form of an exception.
    Exception,
    /// Output of another process, or an exception in an unusual form.
    Other,
}

impl Traceback {
    pub fn read(&mut self, line: &[u8], syntax: &TracebackSyntax) -> Part {
        if let Some(column) = syntax.frame.find_in(line) {
            self.add_frame(line, column, syntax);
            return Part::Frame;
        }
        let from = |column: usize| line.get(column..).unwrap_or_default();
        let is_indented = self.frame_column >= 2 && from(self.frame_column).starts_with(b" ");
        let exception = from(self.frame_column.saturating_sub(2));
        if is_indented && exception.starts_with(b"  ") || syntax.source.match_in(line) {
            return Part::Frame;
        }
        if self.header.is_some() && !self.frames.is_empty() && syntax.exception.match_in(exception)
        {
            return Part::Exception;
        }
        self.stray_lines += 1;
        Part::Other
    }

    pub fn is_cut_off(&self) -> bool {
        self.stray_lines >= MOST_STRAY_LINES
    }

    fn add_frame(&mut self, line: &[u8], column: usize, syntax: &TracebackSyntax) {
        if self.frames.is_empty() {
            let is_in_library = memchr::memmem::find(line, b"-packages/").is_some();
            let is_entry_point = syntax.entry_point.match_in(line);
            self.is_from_entry_point = !is_in_library && is_entry_point;
            self.is_logged_by_library = is_in_library && !is_entry_point && self.header.is_some();
            self.is_uncaught = syntax.uncaught.match_in(line);
        }
        if self.frames.len() < MOST_FRAME_BYTES {
            self.frames.extend(line.iter().take(MOST_FRAME_BYTES).chain(b"\n"));
        }
        self.frame_column = column;
        self.stray_lines = 0;
    }
}
