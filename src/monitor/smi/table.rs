//! The table that plain `nvidia-smi` prints: two rows of three boxes for each GPU, and then the processes.

use std::sync::LazyLock;

use jiff::civil;
use regex::Regex;

use super::{Line, Row};
use crate::monitor::{Process, Reading};
use crate::util::text;

macro_rules! pattern {
    ($text:literal) => {{
        static PATTERN: LazyLock<Regex> =
            LazyLock::new(|| Regex::new($text).expect("the pattern is fixed"));
        &*PATTERN
    }};
}

/// A parser of the table's lines.
#[derive(Default)]
pub struct Table {
    /// The time above the table.
    at_ms: Option<i64>,
    /// The index and the name of the GPU whose counters are in the next row.
    named: Option<(u32, String)>,
    is_in_processes: bool,
}

impl Table {
    pub fn line(&mut self, line: &str) -> Option<Line> {
        let Some((inside, _)) = line.rsplit_once('|') else {
            // The test for commas keeps long CSV logs fast.
            if !line.contains(',') {
                self.at_ms = time_ms(line).or(self.at_ms);
            }
            return None;
        };
        // Count from the right, since a logger may put its own words and bars in front.
        let boxes: Vec<&str> = inside.rsplitn(4, '|').map(str::trim).collect();
        let named = self.named.take();
        if boxes[0].starts_with("NVIDIA-SMI") {
            self.is_in_processes = false;
            return Some(Line::Header);
        } else if boxes[0].starts_with("Processes:") || boxes[0].starts_with("Compute processes:") {
            self.is_in_processes = true;
            return Some(Line::Other);
        }
        if let [busy, memory, left, _] = boxes[..] {
            self.named = index_and_name(left, memory);
            if self.named.is_some() {
                return Some(Line::Other);
            } else if let Some((index, name)) = named {
                let reading = Reading { name: Some(name), ..counters(left, memory, busy) };
                let row =
                    Row { id: index.to_string(), index: Some(index), at_ms: self.at_ms, reading };
                return Some(Line::Gpu(Box::new(row)));
            }
        }
        process(boxes[0]).filter(|_| self.is_in_processes)
    }
}

/// Finds a time such as `Wed Oct  9 09:39:44 2019`.
fn time_ms(line: &str) -> Option<i64> {
    let found = pattern!(r"[A-Z][a-z]{2} +[0-9]{1,2} [0-9:]{8} [0-9]{4}$").find(line)?;
    let words = text::join(found.as_str().split_whitespace(), " ");
    let time = civil::DateTime::strptime("%b %d %H:%M:%S %Y", words).ok()?;
    Some(time.duration_since(civil::date(1970, 1, 1).into()).as_millis() as i64)
}

/// Reads a GPU's first row. Its second box holds the bus address, which no other part of the table has.
fn index_and_name(left: &str, middle: &str) -> Option<(u32, String)> {
    if !pattern!(r"^(?:[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:|ERR! )").is_match(middle) {
        return None;
    }
    let found = pattern!(r"^([0-9]+)\.?[ \t]+(.+?)(?:[ \t]+(?:On|Off|TCC|WDDM|MCDM|N/A|ERR!))?$")
        .captures(left)?;
    Some((found[1].parse().ok()?, text::excerpt(&found[2])))
}

/// Reads a GPU's second row. Any counter may be `N/A` or `ERR!`.
fn counters(left: &str, memory: &str, busy: &str) -> Reading {
    let number = |pattern: &Regex, text: &str| pattern.captures(text)?[1].parse::<f64>().ok();
    Reading {
        temperature_c: number(pattern!(r"([0-9]{1,3}) ?C"), left),
        power_w: number(pattern!(r"([0-9]{1,5}) ?W */"), left),
        power_limit_w: number(pattern!(r"/ *([0-9]{1,5}) ?W"), left),
        memory_used_mib: number(pattern!(r"([0-9]{1,9}) ?Mi?B */"), memory),
        memory_total_mib: number(pattern!(r"/ *([0-9]{1,9}) ?Mi?B"), memory),
        utilization_pct: number(pattern!(r"^([0-9]{1,3}) ?%"), busy),
        ..Reading::default()
    }
}

/// Reads a row of the process list. Newer drivers add two MIG ids before the PID, and a type after it.
fn process(row: &str) -> Option<Line> {
    let found = pattern!(
        r"^([0-9]+)\.? +(?:(?:(?:[0-9]+|N/A) +){2})?([0-9]+) +(?:[A-Z](?:\+[A-Z])* +)?(.+?) +(?:([0-9]+) ?Mi?B|N/A)$"
    )
    .captures(row)?;
    let process = Process {
        pid: found[2].parse().ok()?,
        name: Some(text::excerpt(&found[3])),
        memory_mib: found.get(4).and_then(|memory| memory.as_str().parse().ok()),
    };
    Some(Line::Process(found[1].parse().ok()?, process))
}
