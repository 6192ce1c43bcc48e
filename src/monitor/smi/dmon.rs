//! The output of `nvidia-smi dmon`: a header that starts with `#`, and a row of numbers for each GPU.

use jiff::civil;

use super::{Line, Row};
use crate::cuda::throttle::{HEAT, POWER_CAP};
use crate::monitor::Reading;

/// A column of each group that `dmon -s` can select, and that has a counter which we use.
const COUNTERS: [&str; 5] = ["pwr", "sm", "pclk", "fb", "tviol"];
const MAX_COLUMNS: usize = 256;
const DAY_MS: i64 = 86_400_000;

/// A parser of `dmon`'s lines, which remembers their header.
#[derive(Default)]
pub struct Dmon {
    columns: Vec<String>,
    last_at_ms: i64,
    last_row_length: usize,
}

/// Columns are aligned by spaces, or separated by commas after `--format csv`.
fn words(line: &str) -> impl DoubleEndedIterator<Item = &str> {
    line.split([' ', '\t', ',', ';']).filter(|word| !word.is_empty())
}

impl Dmon {
    pub fn line(&mut self, line: &str, may_be_cut: bool) -> Option<Line> {
        if let Some((_, header)) = line.split_once('#') {
            let names: Vec<String> =
                words(header).take(MAX_COLUMNS).map(str::to_lowercase).collect();
            let has = |name: &str| names.iter().any(|listed| listed == name);
            if has("gpu") && COUNTERS.into_iter().any(has) {
                // `pmon` has a similar header, but its rows are processes.
                self.columns = if has("pid") { Vec::new() } else { names };
                return Some(Line::Header);
            }
            return has("idx").then_some(Line::Other);
        }
        if self.columns.is_empty() {
            return None;
        }
        // Count from the right, since a logger may put its own words in front.
        let mut cells: Vec<&str> = words(line).rev().take(self.columns.len()).collect();
        cells.reverse();
        let is_value = |(column, cell): (&String, &&str)| {
            ["date", "time"].contains(&column.as_str())
                || ["-", "N/A"].contains(cell)
                || cell.parse::<f64>().is_ok_and(f64::is_finite)
        };
        if cells.len() < self.columns.len() || !self.columns.iter().zip(&cells).all(is_value) {
            return None;
        }
        if may_be_cut && line.len() < self.last_row_length {
            return Some(Line::Other);
        }
        self.last_row_length = line.len();
        self.row(&cells).map(|row| Line::Gpu(Box::new(row)))
    }

    fn row(&mut self, cells: &[&str]) -> Option<Row> {
        let cell = |name: &str| Some(cells[self.columns.iter().position(|column| column == name)?]);
        let number = |name: &str| cell(name)?.parse::<f64>().ok();
        let violation = |name: &str, bit: u64| Some(if number(name)? > 0.0 { bit } else { 0 });
        let index: u32 = cell("gpu")?.parse().ok()?;
        // The column `mem` is how busy the memory is, and not how full.
        let reading = Reading {
            utilization_pct: number("sm"),
            memory_used_mib: number("fb"),
            temperature_c: number("gtemp").or(number("temp")),
            power_w: number("pwr"),
            sm_clock_mhz: number("pclk"),
            memory_clock_mhz: number("mclk"),
            throttle_bits: violation("tviol", HEAT)
                .map(|heat| heat | violation("pviol", POWER_CAP).unwrap_or(0)),
            ..Reading::default()
        };
        let at_ms = cell("time").and_then(|time| time_ms(cell("date"), time, self.last_at_ms));
        self.last_at_ms = at_ms.unwrap_or(self.last_at_ms);
        Some(Row { id: index.to_string(), index: Some(index), at_ms, reading })
    }
}

/// The time of a row. With no date, a time that is long before the last one is on the next day.
fn time_ms(date: Option<&str>, time: &str, last_ms: i64) -> Option<i64> {
    let time: civil::Time = time.parse().ok()?;
    let in_day = time.duration_since(civil::Time::midnight()).as_millis() as i64;
    if let Some(date) = date.and_then(|date| date.parse::<civil::Date>().ok()) {
        return Some(date.duration_since(civil::date(1970, 1, 1)).as_millis() as i64 + in_day);
    }
    let on_same_day = last_ms - last_ms.rem_euclid(DAY_MS) + in_day;
    Some(if on_same_day < last_ms - DAY_MS / 2 { on_same_day + DAY_MS } else { on_same_day })
}
