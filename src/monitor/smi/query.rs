//! The output of `nvidia-smi --query-gpu … --format=csv`.

use super::{Line, Row};
use crate::cuda::throttle::REASONS;
use crate::monitor::Reading;
use crate::util::lines::{cells, number};
use crate::util::{Time, text};

/// A parser of CSV lines, which remembers their header.
#[derive(Default)]
pub struct Query {
    /// The field names, without their units.
    columns: Vec<String>,
    delimiter: Option<u8>,
    are_columns_guessed: bool,
    /// A row was read with guessed columns.
    pub has_guessed: bool,
}

impl Query {
    /// `fields` is what was given to `--query-gpu`, for a log with no header.
    pub fn new(fields: Option<&str>) -> Self {
        let columns = fields.map(|fields| fields.split(',').map(field_name).collect());
        Self { columns: columns.unwrap_or_default(), ..Self::default() }
    }

    pub fn line(&mut self, line: &str, may_be_cut: bool) -> Option<Line> {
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
            self.columns = names;
            self.delimiter = Some(found);
            self.are_columns_guessed = false;
            return Some(Line::Header);
        }
        let row = cells(line, self.delimiter.unwrap_or(found));
        if self.columns.is_empty() && row.len() > 1 {
            self.columns = guess_columns(&row);
            self.are_columns_guessed = true;
        }
        // A last row that was cut short has lost its unit, or its last digits.
        let is_cut = may_be_cut && line.ends_with(|c: char| c.is_ascii_digit());
        let row = Cells { columns: &self.columns, cells: &row };
        if is_cut || !row.is_reading() {
            return None;
        }
        self.has_guessed |= self.are_columns_guessed;
        Some(Line::Gpu(Box::new(row.row())))
    }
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

fn is_unknown(cell: &str) -> bool {
    cell.is_empty() || cell.starts_with('[') || cell == "N/A"
}

/// Parses a timestamp. The time zone is ignored, since only differences are used.
fn timestamp_ms(cell: &str) -> Option<i64> {
    Time::parse(&format!("{}Z", cell.trim_end_matches('Z').replace('/', "-").replace(',', ".")))
        .map(|time| time.0)
}

/// The cells of one line, with the names of their columns.
struct Cells<'a> {
    columns: &'a [String],
    cells: &'a [String],
}

impl Cells<'_> {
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

    fn row(&self) -> Row {
        let id = self.cell(&["index", "uuid", "pci.bus_id", "bus_id", "serial"]);
        Row {
            id: id.unwrap_or_default().to_owned(),
            index: self.number(&["index"]).map(|index| index as u32),
            at_ms: self.cell(&["timestamp"]).and_then(timestamp_ms),
            reading: self.reading(),
        }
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
