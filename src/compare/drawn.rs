//! Reads tables that are drawn for a terminal: columns aligned by spaces, and boxes.

use std::sync::LazyLock;

use regex::Regex;

use super::brackets::SEVERAL;
use super::delimited::row_fields;
use super::names::{self, Kind, is_listed};
use super::quantity::{Quantity, split_number};
use super::recorder::{Field, Vocabulary};

const BARS: [char; 4] = ['|', '│', '┃', '║'];
/// Labels of the row that stands for all the others.
const SUMMARIES: &str = "all overall total mean average avg macroavg";
/// A table has ended after this many other lines.
const LONGEST_PAUSE: u32 = 50;
const MOST_HELD_ROWS: usize = 1000;
const MOST_COLUMNS: usize = 100;
const LONGEST_ROW: usize = 4096;

/// What launchers and loggers put before each line.
static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)^(?:\s*(?:\[[\t -\\^-~]*\]:?|\(\w+ pid=\d+[ -(*-~]*\)|[\w-]+[-_]\d+ +\| |(?:- )?(?:[\w.]+ - )?INFO(?::[\w.]*:| -|\b)|\d+: ))+").unwrap()
});
/// Ultralytics ends headers and rows with a progress bar.
static PROGRESS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r": +[0-9]+%.*").unwrap());

/// How many names the header of an aligned row may have. pandas and scikit-learn give the first column no name.
fn header_widths(label: &str, values: &[&str]) -> [usize; 2] {
    let columns = values.len() + usize::from(!label.is_empty());
    [columns, columns - 1]
}

/// A table whose header has been read.
struct Table {
    /// The names of the columns. If single spaces may separate them or not, there is a list for each case.
    headers: Vec<Vec<String>>,
    /// The labels of the rows so far.
    labels: Vec<String>,
    has_summary: bool,
    lines_since_row: u32,
}

/// The state of reading the drawn tables of one log.
#[derive(Default)]
pub struct Drawn {
    table: Option<Table>,
    /// The last row of a box such as `rollout/`.
    section: String,
    /// The rows of a box of names and values. They wait for its end, since the step may come last.
    held: Vec<Field>,
    /// The labels of rows that a later row has summed up.
    pub summed_up: Vec<String>,
}

fn is_value(cell: &str) -> bool {
    split_number(cell.trim_start_matches('*')).is_some()
}

fn is_border(line: &str) -> bool {
    line.chars().all(|c| "-=+|: ".contains(c) || ('\u{2500}'..='\u{257f}').contains(&c))
}

/// Names the columns of Ultralytics' `Box(P R mAP50 mAP50-95) Mask(P …)`. Later groups keep their name as `Mask:P`.
fn ungrouped<'a>(cells: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    let mut group = "";
    let mut groups = 0;
    for mut cell in cells {
        if let Some((name, first)) = cell.split_once('(').filter(|_| !cell.contains(')')) {
            group = if groups == 0 { "" } else { name };
            groups += 1;
            cell = first;
        }
        let bare = if cell.contains('(') { cell } else { cell.trim_end_matches(')') };
        let name = match bare {
            "P" => "precision",
            "R" => "recall",
            name => name,
        };
        names.push(if group.is_empty() { name.into() } else { format!("{group}:{name}") });
        group = if bare.len() < cell.len() { "" } else { group };
    }
    names
}

impl Drawn {
    /// The rows of a box that has ended.
    pub fn release(&mut self) -> Vec<Field> {
        std::mem::take(&mut self.held)
    }

    /// `None` if the line is not part of a table. A line that `has_fields` is no header.
    pub fn read(
        &mut self,
        line: &str,
        has_fields: bool,
        vocabulary: &Vocabulary,
    ) -> Option<Vec<Field>> {
        if line.len() > LONGEST_ROW {
            return None;
        }
        let text = line[PREFIX.find(line).map_or(0, |prefix| prefix.end())..].trim();
        if is_border(text) {
            self.section.clear();
            return Some(self.release());
        }
        let text =
            text[..PROGRESS.find(text).map_or(text.len(), |bar| bar.start())].trim_end_matches(':');
        let has_bars = text.contains(BARS);
        let cells: Vec<&str> = if has_bars {
            text.trim_matches(BARS).split(BARS).map(str::trim).collect()
        } else {
            text.split_whitespace().collect()
        };
        if !(cells.iter().any(|cell| is_value(cell)) || has_bars && has_fields)
            && self.read_header(text, &cells, has_bars, vocabulary)
        {
            return Some(Vec::new());
        }
        let row = self.read_row(&cells, has_bars, line, vocabulary);
        if let Some(table) = &mut self.table {
            table.lines_since_row = if row.is_some() { 0 } else { table.lines_since_row + 1 };
        }
        self.table.take_if(|table| table.lines_since_row > LONGEST_PAUSE);
        row.or_else(|| {
            (has_bars && self.read_pairs(&cells, line, vocabulary) && !has_fields)
                .then(|| if self.held.len() > MOST_HELD_ROWS { self.release() } else { Vec::new() })
        })
    }

    fn read_header(
        &mut self,
        text: &str,
        cells: &[&str],
        has_bars: bool,
        vocabulary: &Vocabulary,
    ) -> bool {
        let meanings = || cells.iter().map(|cell| vocabulary.meaning(cell.trim_end_matches(')')));
        let is_spaced = has_bars || text.contains("  ");
        // With single spaces, only the words tell a header from a sentence.
        let is_header = cells.iter().filter(|cell| !cell.is_empty()).count() > 1
            && cells.len() <= MOST_COLUMNS
            && !text.contains(['=', ',', '\'', '"'])
            && !cells.iter().any(|cell| cell.split(':').skip(1).any(is_value))
            && (is_spaced
                || meanings().all(|meaning| meaning.is_known || meaning.kind != Kind::Other)
                || is_listed("epoch class classes", cells[0]))
            && meanings().any(|meaning| meaning.is_known);
        if is_header {
            let mut headers = vec![ungrouped(cells.iter().copied())];
            if !has_bars && is_spaced {
                headers.insert(
                    0,
                    ungrouped(text.split("  ").map(str::trim).filter(|cell| !cell.is_empty())),
                );
            }
            self.table =
                Some(Table { headers, labels: Vec::new(), has_summary: false, lines_since_row: 0 });
        }
        is_header
    }

    fn read_row(
        &mut self,
        cells: &[&str],
        has_bars: bool,
        line: &str,
        vocabulary: &Vocabulary,
    ) -> Option<Vec<Field>> {
        let table = self.table.as_mut()?;
        let first_value = cells.iter().position(|cell| is_value(cell))?;
        let (label, values) = cells.split_at(first_value);
        let label = label.join(" ");
        let value_count = values.iter().filter(|cell| is_value(cell)).count();
        if !has_bars && value_count * 3 < values.len() * 2
            || label.contains([':', '='])
            || names::kind(&label) == Kind::Score && !table.has_summary
        {
            return None;
        }
        let widths = if has_bars { [cells.len(); 2] } else { header_widths(&label, values) };
        let fitting = widths
            .iter()
            .find_map(|width| table.headers.iter().find(|names| names.len() == *width));
        let Some(names) = fitting
            .filter(|names| label.is_empty() || value_count > 1 || names.len() == 2 || has_bars)
        else {
            let is_misfit = table.lines_since_row == 0
                && value_count > 1
                && value_count == values.len()
                && (!table.has_summary || label == "all");
            let doubt = |name: &String| {
                Field::new(
                    name,
                    Quantity::default().doubted("the row does not fit the columns of its header"),
                    line,
                )
            };
            return is_misfit.then(|| table.headers[0].iter().map(doubt).map(in_group).collect());
        };
        let shared = names.len().min(values.len());
        let fields = row_fields(
            &names[names.len() - shared..],
            &values[values.len() - shared..],
            false,
            line,
            vocabulary,
        );
        let stage = match names::held_out_stage(&label) {
            Some(stage) => stage.into(),
            None if is_listed(SUMMARIES, &names::id(&label)) => {
                table.has_summary = true;
                self.summed_up.append(&mut table.labels);
                String::new()
            }
            None if table.has_summary => return Some(Vec::new()),
            None if names::is_training(&label) || label.is_empty() => String::new(),
            None => {
                table.labels.truncate(MOST_HELD_ROWS);
                table.labels.push(label.clone());
                label
            }
        };
        Some(
            fields
                .into_iter()
                .map(|field| in_group(Field { stage: stage.clone(), ..field }))
                .collect(),
        )
    }

    /// Holds each cell of a box that is a name, with the value in the next cell. Returns whether there was one.
    fn read_pairs(&mut self, cells: &[&str], line: &str, vocabulary: &Vocabulary) -> bool {
        let cells: Vec<&str> =
            cells.iter().copied().filter(|cell| !["", "↑", "↓"].contains(cell)).collect();
        let is_name = |cell: &str| {
            !is_value(cell)
                && cell.contains(char::is_alphabetic)
                && !cell.contains(['=', '['])
                && !cell.contains(": ")
        };
        if let [section] = cells[..]
            && section.ends_with('/')
        {
            self.section = section.into();
            return true;
        }
        // A progress bar whose length is not known yet.
        if line.contains("/? [") {
            return false;
        }
        let held_before = self.held.len();
        for (at, pair) in
            cells.windows(2).enumerate().filter(|(_, pair)| is_name(pair[0]) && is_value(pair[1]))
        {
            let name = format!("{}{}", self.section, pair[0].trim_matches(['*', ':']));
            let Some(mut field) = vocabulary.cell(&name, pair[1], false, line) else { continue };
            if cells.get(at + 2).is_some_and(|next| is_value(next)) {
                field.quantity.doubt = Some(SEVERAL);
            }
            // lm-evaluation-harness has a row for each task, with the metric's name in the middle.
            if at > 1 && is_name(cells[0]) && !vocabulary.meaning(cells[0]).is_known {
                field.stage = cells[0].into();
            }
            field.is_labelled = cells.len() == 2;
            field.is_measured = pair[1].contains(['.', '%', 'e']);
            self.held.push(field);
        }
        self.held.len() > held_before
    }
}

/// Moves the group that [`ungrouped`] wrote before a name into the stage.
fn in_group(mut field: Field) -> Field {
    if let Some((group, name)) = field.name.split_once(':') {
        field.stage = format!("{} {group}", field.stage).trim().into();
        field.name = name.into();
    }
    field
}
