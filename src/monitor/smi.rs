//! Reads a saved `nvidia-smi --query-gpu … --format=csv` log.

use std::time::Duration;

use super::Reading;
use crate::cuda::throttle::REASONS;
use crate::util::lines::{cells, number};
use crate::util::{Time, text};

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

/// A parser that turns the lines of an `nvidia-smi` log into samples.
#[derive(Default)]
pub struct Log {
    /// The field names, without their units.
    columns: Vec<String>,
    delimiter: Option<u8>,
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
    has_guessed: bool,
    rows: u64,
    /// The lines that were skipped because they are not text.
    binary_lines: u64,
}

fn field_name(name: &str) -> String {
    name.split('[')
        .next()
        .unwrap_or_default()
        .trim()
        .to_lowercase()
        .replace("gpu_", "")
        .replace(".current.", ".")
}

fn is_field(name: &str) -> bool {
    ["name", "index", "timestamp", "uuid", "driver_version"].contains(&name) || is_counter(name)
}

fn is_counter(name: &str) -> bool {
    ["utilization.", "memory.", "power.", "temperature.", "clocks"]
        .iter()
        .any(|start| name.starts_with(start))
}

fn is_gpu_name(cell: &str) -> bool {
    ["NVIDIA", "Tesla", "Quadro", "GeForce"].iter().any(|start| cell.starts_with(start))
}

/// Whether nvidia-smi could have printed this for a counter: a number with its unit, or why there is none.
fn is_counter_value(cell: &str) -> bool {
    const LONGEST_UNIT: usize = 4;
    let digits = cell.trim_end_matches(|c: char| !c.is_ascii_digit());
    number(digits, false).is_some() && cell[digits.len()..].trim().len() <= LONGEST_UNIT
        || cell.starts_with('[') && cell.ends_with(']')
        || cell.starts_with("0x")
        || ["N/A", "ERR!", "Active", "Not Active"].contains(&cell)
}

/// A log in another encoding than UTF-8 has a few replacement characters, so those alone do not count.
fn is_binary(line: &str) -> bool {
    // A crash can leave zeros before a line.
    line.trim_matches('\0').contains(|c: char| c.is_ascii_control() && c != '\t')
}

fn is_unknown(cell: &str) -> bool {
    cell.is_empty() || cell.starts_with('[') || cell == "N/A"
}

/// Parses a timestamp. The time zone is ignored, since only differences are used.
fn timestamp_ms(cell: &str) -> Option<i64> {
    Time::parse(&format!("{}Z", cell.trim_end_matches('Z').replace('/', "-").replace(',', ".")))
        .map(|time| time.0)
}

/// One row of the log, with the names of its columns.
struct Row<'a> {
    columns: &'a [String],
    cells: &'a [String],
}

impl Row<'_> {
    /// Whether it is a row about a GPU, and not other text with the same number of cells.
    fn is_reading(&self) -> bool {
        let is_about_a_gpu = |(column, cell): (&String, &String)| match column.as_str() {
            "name" => is_gpu_name(cell),
            "uuid" => cell.starts_with("GPU-"),
            "driver_version" => cell.starts_with(|c: char| c.is_ascii_digit()),
            _ => is_counter(column) && is_counter_value(cell),
        };
        self.cells.len() == self.columns.len()
            && self.columns.iter().zip(self.cells).any(is_about_a_gpu)
    }

    /// The first known value in a column that has one of these names.
    fn cell(&self, names: &[&str]) -> Option<&str> {
        let mut cells = self.columns.iter().zip(self.cells);
        let (_, cell) =
            cells.find(|(column, cell)| names.contains(&column.as_str()) && !is_unknown(cell))?;
        Some(cell)
    }

    fn number(&self, names: &[&str]) -> Option<f64> {
        let without_unit = self.cell(names)?.trim_end_matches(|c: char| !c.is_ascii_digit());
        number(without_unit, names[0].starts_with("power")).filter(|value| value.is_finite())
    }

    /// Newer drivers call these columns event reasons.
    fn throttle_reason(&self, name: &str) -> Option<&str> {
        self.cell(&[
            &format!("clocks_throttle_reasons.{name}"),
            &format!("clocks_event_reasons.{name}"),
        ])
    }

    fn reading(&self) -> Reading {
        let bits_from_columns = REASONS
            .iter()
            .filter_map(|(bit, _, name)| {
                Some(if self.throttle_reason(name)? == "Active" { *bit } else { 0 })
            })
            .reduce(|all, bit| all | bit);
        Reading {
            name: self.cell(&["name"]).map(text::excerpt),
            uuid: self.cell(&["uuid"]).map(text::excerpt),
            utilization_pct: self.number(&["utilization.gpu"]),
            memory_used_mib: self
                .number(&["memory.used"])
                .or_else(|| Some(self.number(&["memory.total"])? - self.number(&["memory.free"])?)),
            memory_total_mib: self
                .number(&["memory.total"])
                .or_else(|| Some(self.number(&["memory.used"])? + self.number(&["memory.free"])?)),
            temperature_c: self.number(&["temperature.gpu"]),
            power_w: self.number(&["power.draw", "power.draw.average", "power.draw.instant"]),
            power_limit_w: self.number(&["power.limit", "enforced.power.limit"]),
            sm_clock_mhz: self.number(&["clocks.sm", "clocks.graphics", "clocks.gr"]),
            max_sm_clock_mhz: self.number(&[
                "clocks.max.sm",
                "clocks.max.graphics",
                "clocks.max.gr",
            ]),
            memory_clock_mhz: self.number(&["clocks.memory", "clocks.mem"]),
            throttle_bits: self
                .throttle_reason("active")
                .and_then(|bits| u64::from_str_radix(bits.trim_start_matches("0x"), 16).ok())
                .or(bits_from_columns),
            ..Reading::default()
        }
    }
}

impl Log {
    /// `query` is what was given to `--query-gpu`, for a log with no header.
    pub fn new(query: Option<&str>, interval: Duration) -> Self {
        let columns =
            query.map(|query| query.split(',').map(field_name).collect()).unwrap_or_default();
        Self { columns, interval, ..Self::default() }
    }

    /// Calls `emit` with each whole sample, and its time since the first.
    pub fn line(&mut self, line: &str, is_whole: bool, emit: impl FnMut(Duration, Vec<Reading>)) {
        if ERROR_MESSAGES.iter().any(|words| line.contains(words)) {
            self.complaint.get_or_insert_with(|| text::excerpt(line));
            return;
        }
        if is_binary(line) {
            self.binary_lines += 1;
            return;
        }
        let found = [b';', b'\t']
            .into_iter()
            .find(|delimiter| line.as_bytes().contains(delimiter))
            .unwrap_or(b',');
        let names: Vec<String> = if line.starts_with(|c: char| c.is_ascii_digit()) {
            Vec::new()
        } else {
            cells(line, found).iter().map(|name| field_name(name)).collect()
        };
        if names.iter().any(|name| is_field(name)) {
            // A header that is printed again starts a new sample.
            self.flush(emit);
            self.columns = names;
            self.delimiter = Some(found);
            return;
        }
        let row = cells(line, self.delimiter.unwrap_or(found));
        if self.columns.is_empty() && row.len() > 1 {
            self.columns = guess_columns(&row);
            self.has_guessed = true;
        }
        // A last row that was cut short has lost its unit, or its last digits.
        let is_cut = !is_whole && self.samples > 0 && line.ends_with(|c: char| c.is_ascii_digit());
        if !is_cut && (Row { columns: &self.columns, cells: &row }).is_reading() {
            self.rows += 1;
            self.add_row(&row, emit);
        }
    }

    /// Whether most of the input is not text. A few lines of such data can look like rows by chance.
    pub fn is_mostly_binary(&self) -> bool {
        self.binary_lines > self.rows
    }

    fn add_row(&mut self, row: &[String], mut emit: impl FnMut(Duration, Vec<Reading>)) {
        let row = Row { columns: &self.columns, cells: row };
        let mut reading = row.reading();
        let at = row.cell(&["timestamp"]).and_then(timestamp_ms);
        let index = row.number(&["index"]);
        let key = row
            .cell(&["index", "uuid", "pci.bus_id", "bus_id", "serial"])
            .unwrap_or_default()
            .to_owned();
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
        reading.index = index.map_or(self.sample.len() as u32, |index| index as u32);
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
                self.has_guessed,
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

/// Guesses the columns of a log with no header, from the form of each cell. Memory is never guessed, since it
/// could be the used or the total amount.
fn guess_columns(row: &[String]) -> Vec<String> {
    let columns: Vec<String> =
        (0..row.len()).map(|index| guess_column(row, index).into()).collect();
    if columns.iter().any(|column| column == "name" || column.contains('.')) {
        columns
    } else {
        Vec::new()
    }
}

/// The field name of one cell, or "" if it cannot be guessed.
fn guess_column(row: &[String], index: usize) -> &'static str {
    let cell = &row[index];
    let is_percent = |cell: &String| cell.ends_with('%') && is_counter_value(cell);
    let is_first_percent = row.iter().position(is_percent) == Some(index);
    let power_cells = row.iter().filter(|cell| cell.ends_with(" W")).count();
    if timestamp_ms(cell).is_some() {
        "timestamp"
    } else if cell.starts_with("GPU-") {
        "uuid"
    } else if is_gpu_name(cell) {
        "name"
    } else if is_first_percent {
        "utilization.gpu"
    } else if cell.ends_with(" W") && is_counter_value(cell) && power_cells == 1 {
        "power.draw"
    } else if cell == "0" && row[..index].iter().all(|before| timestamp_ms(before).is_some()) {
        "index"
    } else {
        ""
    }
}
