//! Reads saved output of `nvidia-smi`, and groups its rows into samples.

mod dmon;
mod query;
mod table;

use std::time::Duration;

use self::dmon::Dmon;
use self::query::Query;
use self::table::Table;
use super::{Process, Reading};
use crate::util::text;

const MAX_PROCESSES: usize = 256;
const MAX_GPUS: usize = 1024;
/// With no index or timestamp, more rows than this cannot be one machine's GPUs. They are read as one GPU over time.
const MAX_ANONYMOUS: usize = 16;
const ERROR_MESSAGES: [&str; 5] = [
    "NVIDIA-SMI has failed",
    "Failed to initialize NVML",
    "Unable to determine the device handle",
    "No devices were found",
    "is not a valid field to query",
];

/// What one line says.
enum Line {
    /// A header, which starts a new sample.
    Header,
    Gpu(Box<Row>),
    /// A process on the GPU with this index.
    Process(u32, Process),
    /// A part of the format that gives no reading by itself.
    Other,
}

/// One GPU at one moment.
struct Row {
    /// The text that identifies the GPU. Empty if there is none.
    id: String,
    index: Option<u32>,
    at_ms: Option<i64>,
    reading: Reading,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Format {
    #[default]
    Query,
    Dmon,
    Table,
}

/// A parser that turns the lines of an `nvidia-smi` log into samples.
#[derive(Default)]
pub struct Log {
    query: Query,
    dmon: Dmon,
    table: Table,
    /// The format of the last row.
    format: Format,
    /// The time between samples, for a log that has no timestamps.
    interval: Duration,
    /// The rows of the current sample, each with the text that identifies its GPU.
    sample: Vec<(String, Reading)>,
    sample_at: Option<i64>,
    first_at: Option<i64>,
    samples: u32,
    is_one_gpu: bool,
    /// The error that nvidia-smi printed instead of a table.
    pub complaint: Option<String>,
    rows: u64,
    /// The lines that were skipped because they are not text.
    binary_lines: u64,
}

/// A log in another encoding than UTF-8 has a few replacement characters, so those alone do not count.
fn is_binary(line: &str) -> bool {
    // A crash can leave zeros before a line.
    line.trim_matches('\0').contains(|c: char| c.is_ascii_control() && c != '\t')
}

impl Log {
    /// `query` is what was given to `--query-gpu`, for a log with no header.
    pub fn new(query: Option<&str>, interval: Duration) -> Self {
        Self { query: Query::new(query), interval, ..Self::default() }
    }

    /// Calls `emit` with each whole sample, and its time since the first.
    pub fn line(
        &mut self,
        line: &str,
        is_whole: bool,
        mut emit: impl FnMut(Duration, Vec<Reading>),
    ) {
        if ERROR_MESSAGES.iter().any(|words| line.contains(words)) {
            self.complaint.get_or_insert_with(|| text::excerpt(line));
            return;
        }
        if is_binary(line) {
            self.binary_lines += 1;
            return;
        }
        let may_be_cut = !is_whole && self.samples > 0;
        let read = (self.table.line(line).map(|read| (Format::Table, read)))
            .or_else(|| Some((Format::Dmon, self.dmon.line(line, may_be_cut)?)))
            .or_else(|| Some((Format::Query, self.query.line(line, may_be_cut)?)));
        match read {
            Some((_, Line::Header)) => self.flush(emit),
            Some((format, Line::Gpu(row))) => {
                // A job's log may have the table first, and then another format with its own clock.
                if std::mem::replace(&mut self.format, format) != format {
                    self.flush(&mut emit);
                    self.first_at = None;
                }
                self.rows += 1;
                self.add_row(*row, emit);
            }
            Some((_, Line::Process(index, process))) => self.add_process(index, process),
            Some((_, Line::Other)) | None => {}
        }
    }

    fn add_process(&mut self, index: u32, process: Process) {
        if let Some((_, gpu)) = self.sample.iter_mut().find(|(_, gpu)| gpu.index == index) {
            let processes = gpu.processes.get_or_insert_default();
            processes.extend((processes.len() < MAX_PROCESSES).then_some(process));
        }
    }

    /// Whether most of the input is not text. A few lines of such data can look like rows by chance.
    pub fn is_mostly_binary(&self) -> bool {
        self.binary_lines > self.rows
    }

    fn add_row(&mut self, row: Row, mut emit: impl FnMut(Duration, Vec<Reading>)) {
        let Row { id: key, index, at_ms: at, mut reading } = row;
        // With nothing to tell GPUs apart, rows of one sample are those within half a second of its first.
        let is_next = match (at.zip(self.sample_at), key.is_empty()) {
            (_, false) => self.sample.iter().any(|(other, _)| *other == key),
            (Some((at, began)), true) => at.abs_diff(began) >= 500,
            (None, true) => false,
        };
        // The row has neither a GPU id nor a time.
        let is_anonymous = key.is_empty() && at.is_none();
        if is_anonymous && (self.is_one_gpu || self.sample.len() >= MAX_ANONYMOUS) {
            self.is_one_gpu = true;
            for (key, earlier) in std::mem::take(&mut self.sample) {
                self.sample.push((key, Reading { index: 0, ..earlier }));
                self.flush(&mut emit);
            }
        } else if is_next || self.sample.len() >= MAX_GPUS {
            self.flush(emit);
        }
        reading.index = index.unwrap_or(self.sample.len() as u32);
        self.sample_at = self.sample_at.or(at);
        self.sample.push((key, reading));
    }

    /// Emits the current sample. Call it also at the end of the log.
    pub fn flush(&mut self, mut emit: impl FnMut(Duration, Vec<Reading>)) {
        self.first_at = self.first_at.or(self.sample_at);
        let stamped = self
            .sample_at
            .take()
            .zip(self.first_at)
            .map(|(at, first)| Duration::from_millis((at - first).max(0) as u64));
        if !self.sample.is_empty() {
            emit(
                stamped.unwrap_or(self.interval * self.samples),
                self.sample.drain(..).map(|(_, reading)| reading).collect(),
            );
            self.samples += 1;
        }
    }

    pub fn caveats(&self) -> Vec<&'static str> {
        let caveats = [
            (self.binary_lines > 0, "some lines of the log are not text, and are skipped"),
            (
                self.query.has_guessed,
                "the log has no header, so only the cells that name their own unit are read; name its fields with --query-gpu",
            ),
            (
                self.is_one_gpu,
                "the log has no index, and no timestamp that can be read, so its rows are read as one GPU over time",
            ),
        ];
        caveats.into_iter().filter_map(|(applies, caveat)| applies.then_some(caveat)).collect()
    }
}
