//! Finds metrics in a job's output or a file, in the styles that training code prints them.

use regex::{Regex, RegexSet};

use super::metric::Metric;
use super::series::Readings;
use super::verdict::TIME;
use crate::util::lines::{Lines, cells, number};
use crate::util::{OrFail, Result, text};

const NUMBER: &str =
    r"[-+]?(?:(?:\d+(?:,\d+)*(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b)";
/// Words that make a different metric when they come before a name, as in `val loss`.
const QUALIFIERS: &str =
    "train|training|val|valid|validation|eval|test|best|avg|average|mean|min|max|total|lm|aux";
/// What logs call the time of a whole run. A plain `time` is usually one step's.
const DURATIONS: [&str; 9] = [
    "seconds",
    "train_runtime",
    "duration",
    "duration_s",
    "elapsed",
    "elapsed_s",
    "wall_time",
    "total_time",
    "runtime",
];
const DELIMITERS: [u8; 3] = [b';', b'\t', b','];
const LINES_SEARCHED_FOR_NAMES: u64 = 2000;

/// A metric or a duration to look for.
struct WantedValue {
    name: String,
    finder: Regex,
    has_own_pattern: bool,
}

/// A CSV or TSV table whose header has been read.
struct Table {
    delimiter: u8,
    width: usize,
    /// Each wanted name's index, its column, and its qualifier.
    columns: Vec<(usize, usize, &'static str)>,
    starts_with_number: bool,
}

/// A reader that takes a log or a table in chunks, and collects the values of metrics.
pub struct Reader {
    lines: Lines,
    scanner: Scanner,
}

struct Scanner {
    /// The metrics, and then the names of durations.
    wanted: Vec<WantedValue>,
    metric_count: usize,
    any: RegexSet,
    /// Matches a line with a cell that may be a wanted name.
    heading: Regex,
    timestamp: Regex,
    names: Regex,
    table: Option<Table>,
    has_decimal_commas: bool,
    lines_read: u64,
    found: Readings,
    problem: Option<String>,
}

fn normalized(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

/// A pattern that matches the name with spaces, `_` or `-` between its words.
fn name_pattern(name: &str) -> String {
    text::join(name.split([' ', '_', '-']).map(regex::escape), "[ _-]")
}

/// Whether the text before `runtime 12.4` shows that the number is a version, and not a duration.
fn names_a_runtime(before: &str) -> bool {
    let before = before.trim_end().to_lowercase();
    ["cuda", "onnx", "hip", "tensorrt", "container", "java"]
        .iter()
        .any(|product| before.ends_with(product))
}

fn default_pattern(name: &str) -> String {
    if name == "it/s" {
        return format!(r"(?P<value>{NUMBER}) ?(?P<unit>it/s|s/it)");
    }
    let name = name_pattern(name);
    let wrapper = r"(?:(?:tensor|array|np\.float\d+)\()?";
    format!(r#"(?i)(?:^|[^0-9a-z_/.-]|\d\.? )(?:(?P<word>{QUALIFIERS}) |(?P<train>train)[_/])?{name}['"]?(?: *[=:] *|[ \t]+){wrapper}['"]?(?P<value>{NUMBER})(?: ?(?P<unit>ms|min|m|h)(?:[^a-z]|$))?"#)
        .replace(r"\d", "[0-9]")
        .replace(r"\b", r"(?-u:\b)")
}

impl Reader {
    pub fn new<'a>(metrics: impl IntoIterator<Item = &'a Metric>) -> Result<Self> {
        let mut names: Vec<(&str, Option<&str>)> =
            metrics.into_iter().map(|metric| (&*metric.name, metric.pattern.as_deref())).collect();
        let count = names.len();
        names.extend(DURATIONS.map(|name| (name, None)));
        let compile = |(name, own): (&str, Option<&str>)| {
            let finder = Regex::new(&own.map_or_else(|| default_pattern(name), String::from))
                .map_err(|error| text::excerpt(&error.to_string()));
            let finder = finder.and_then(|regex| {
                if regex.captures_len() > 1 { Ok(regex) } else { Err("it has no group".into()) }
            });
            let finder = finder.or_fail(
                format_args!("the pattern of `{name}`"),
                r"put the number in parentheses, as in 'score is (\S+)'",
            )?;
            Ok(WantedValue { name: name.into(), finder, has_own_pattern: own.is_some() })
        };
        let wanted: Vec<WantedValue> = names.into_iter().map(compile).collect::<Result<_>>()?;
        let fixed = |pattern: &str| Regex::new(pattern).expect("the pattern is fixed");
        let any_name = text::join(wanted.iter().map(|wanted| name_pattern(&wanted.name)), "|");
        let heading =
            format!(r#"(?i)(?:^|[,;\t])[ "]*(?:train[ _/])?(?:{any_name})[ "]*(?:$|[,;\t])"#);
        let scanner = Scanner {
            heading: Regex::new(&heading).or_fail("the metrics", "name fewer metrics")?,
            any: RegexSet::new(wanted.iter().map(|wanted| wanted.finder.as_str()))
                .or_fail("the metrics", "name fewer metrics")?,
            wanted,
            metric_count: count,
            timestamp: fixed(r"(?-u)20\d\d-\d\d-\d\d[ T]\d\d:\d\d"),
            names: fixed(r#"(?-u)([A-Za-z][\w/().]*)['"]? *[=: ] *['"]?-?\d"#),
            table: None,
            has_decimal_commas: false,
            lines_read: 0,
            found: Readings::default(),
            problem: None,
        };
        Ok(Self { lines: Lines::default(), scanner })
    }

    /// Takes the next chunk. A chunk may end anywhere.
    pub fn feed(&mut self, data: &[u8]) {
        self.lines.feed(data, |line| self.scanner.read_line(line, true));
    }

    /// Fails, with the reason, on a table that cannot be read with certainty.
    pub fn finish(mut self) -> Result<Readings, String> {
        self.lines.flush(|line| self.scanner.read_line(line, false));
        self.scanner.problem.map_or(Ok(self.scanner.found), Err)
    }
}

impl Scanner {
    fn read_line(&mut self, line: &str, is_whole: bool) {
        self.lines_read += 1;
        self.found.says_simulated |=
            ["SIMULATED run ", "SIMULATED: "].iter().any(|mark| line.starts_with(mark))
                || line.starts_with("(run ") && line.ends_with(" is simulated)");
        if self.read_row(line, is_whole) || self.read_header(line) {
            return;
        }
        // A warning's timestamp can directly follow the last number of a progress bar.
        let line = self.timestamp.replace_all(line, " ");
        if self.lines_read <= LINES_SEARCHED_FOR_NAMES {
            self.found.names.extend(
                self.names.captures_iter(&line).take(32).map(|found| text::excerpt(&found[1])),
            );
        }
        for index in self.any.matches(&line) {
            let wanted = &self.wanted[index];
            let mut values = Vec::new();
            for found in wanted.finder.captures_iter(&line) {
                let part =
                    |name: &str| found.name(name).map_or("", |part| part.as_str()).to_lowercase();
                let written =
                    found.name("value").or(found.get(1)).map_or("", |value| value.as_str());
                self.has_decimal_commas |= written.starts_with("0,");
                let Some(value) = number(written, self.has_decimal_commas) else { continue };
                let value = match part("unit").as_str() {
                    "s/it" => 1.0 / value,
                    "ms" if index >= self.metric_count => value / 1000.0,
                    "m" | "min" if index >= self.metric_count => value * 60.0,
                    "h" if index >= self.metric_count => value * 3600.0,
                    _ => value,
                };
                // `elapsed 1:02:03` and `1m30s` are not plain numbers.
                let rest = &line[found.get_match().end()..];
                let is_compound = index >= self.metric_count
                    && (rest.starts_with(':')
                        || found[0].ends_with(|c: char| c.is_ascii_digit())
                            && found.name("unit").is_some());
                let is_version = index >= self.metric_count
                    && names_a_runtime(&line[..found.get_match().start()]);
                if !is_compound && !is_version {
                    values.push((part("word") + &part("train"), value));
                }
            }
            for (qualifier, value) in values {
                self.record(index, &qualifier, value);
            }
        }
    }

    fn record(&mut self, index: usize, qualifier: &str, value: f64) {
        let is_own_time = |wanted: &WantedValue| wanted.name == TIME && wanted.has_own_pattern;
        if is_own_time(&self.wanted[index]) {
            self.found.seconds = Some(value).filter(|value| value.is_finite());
        } else if index < self.metric_count {
            self.found
                .series
                .entry(self.wanted[index].name.clone())
                .or_default()
                .entry(qualifier.into())
                .or_default()
                .push(value);
        } else if value.is_finite()
            && value >= 0.0
            && ["", "train", "total"].contains(&qualifier)
            && !self.wanted.iter().any(is_own_time)
        {
            self.found.seconds = Some(value);
        }
    }

    fn column_of(&self, cell: &str) -> Vec<(usize, &'static str)> {
        let cell = normalized(cell);
        let unqualified = cell.strip_prefix("train_").or(cell.strip_prefix("train/"));
        let matching = self.wanted.iter().enumerate().filter(|(_, wanted)| !wanted.has_own_pattern);
        matching
            .filter_map(|(index, wanted)| match normalized(&wanted.name) {
                name if name == cell => Some((index, "")),
                name => (Some(&*name) == unqualified).then_some((index, "train")),
            })
            .collect()
    }

    /// Returns whether the line is a table's header: a line with a wanted name as a cell. Titles may come before it.
    fn read_header(&mut self, line: &str) -> bool {
        let delimiter =
            DELIMITERS.into_iter().find(|delimiter| line.as_bytes().contains(delimiter));
        // Most lines of a log return here, which saves the time to split them.
        if self.lines_read > 4 && !self.heading.is_match(line) {
            return false;
        }
        let names = cells(line, delimiter.unwrap_or(b';'));
        let columns: Vec<_> = names
            .iter()
            .enumerate()
            .flat_map(|(column, name)| {
                self.column_of(name)
                    .into_iter()
                    .map(move |(index, qualifier)| (index, column, qualifier))
            })
            .collect();
        match (columns.as_slice(), names.as_slice()) {
            ([], _) => {
                let is_first_row = self.lines_read <= 4
                    && names.len() > 1
                    && names.iter().all(|name| number(name, true).is_none());
                if is_first_row {
                    self.found.names.extend(names.iter().take(64).map(|name| text::excerpt(name)));
                }
                return false;
            }
            (&[(_, 0, _), ..], [_, value]) if let Some(value) = number(value, true) => {
                for &(index, _, qualifier) in &columns {
                    self.record(index, qualifier, value);
                }
            }
            _ if names.iter().any(|name| number(name, true).is_some_and(f64::is_finite)) => {
                return false;
            }
            _ => {
                self.found.names.extend(names.iter().take(64).map(|name| text::excerpt(name)));
                self.table = Some(Table {
                    delimiter: delimiter.unwrap_or(b';'),
                    width: names.len(),
                    columns,
                    starts_with_number: false,
                });
            }
        }
        true
    }

    fn read_row(&mut self, line: &str, is_whole: bool) -> bool {
        let Some(table) = &mut self.table else { return false };
        let row = cells(line, table.delimiter);
        let value = |cell: &str| match cell.trim_start_matches('\'').trim_end_matches('%') {
            "#NUM!" | "#DIV/0!" | "#VALUE!" => Some(f64::NAN),
            cell => number(cell, true),
        };
        let starts_with_number = row.first().is_some_and(|first| value(first).is_some());
        let used = row.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        if used > table.width && starts_with_number {
            let words = format!(
                "the row `{}` has {used} cells under a header of {}",
                text::excerpt(line),
                table.width
            );
            self.problem
                .get_or_insert(words + "; decimal commas need semicolons between the cells");
            return true;
        }
        // Skip a row of totals, and a last row that is incomplete.
        let is_footer = table.starts_with_number
            && !starts_with_number
            && row.first().is_some_and(|first| !first.is_empty());
        if is_footer || used > table.width || !is_whole && row.len() < table.width {
            return !is_footer && !is_whole
                || is_footer
                    && row.len() == table.width
                    && row.iter().any(|cell| value(cell).is_some());
        }
        table.starts_with_number |= starts_with_number;
        let values: Vec<_> = table
            .columns
            .iter()
            .filter_map(|&(index, column, qualifier)| {
                Some((index, qualifier, value(row.get(column)?)?))
            })
            .collect();
        for &(index, qualifier, value) in &values {
            self.record(index, qualifier, value);
        }
        starts_with_number || !values.is_empty()
    }
}
