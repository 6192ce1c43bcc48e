//! Reads tables whose cells are separated by commas, semicolons or tabs.

use super::recorder::{Field, Vocabulary, is_blank, shortened};
use super::{groups, names};
use crate::util::lines::{cells, number};
use crate::util::text;

const DELIMITERS: [u8; 3] = [b';', b'\t', b','];
pub const REPEATED_COLUMN: &str = "two columns have its name";

/// A table whose header has been read.
struct Table {
    delimiter: u8,
    names: Vec<String>,
    starts_with_number: bool,
    /// The columns of a name and of its value, if each row holds one metric.
    pair: Option<(usize, usize)>,
}

fn pair_columns(names: &[String]) -> Option<(usize, usize)> {
    let column = |list| names.iter().position(|name| names::is_listed(list, name));
    // `name` may be the run's, beside a `metric`.
    column("tag metric").or_else(|| column(names::NAME_KEYS)).zip(column("value"))
}

/// The state of reading the tables of one file.
#[derive(Default)]
pub struct Delimited {
    table: Option<Table>,
    /// Why the table cannot be read with certainty.
    pub problem: Option<String>,
    /// The columns that the last row left empty.
    pub blanks: Vec<String>,
}

fn is_number(cell: &str) -> bool {
    number(cell.trim_start_matches('\'').trim_end_matches('%'), true).is_some()
        || cell.starts_with('#') && cell.ends_with('!')
}

/// The fields of a row, by the names in its header.
pub fn row_fields(
    names: &[String],
    row: &[impl AsRef<str>],
    comma_is_decimal: bool,
    line: &str,
    vocabulary: &Vocabulary,
) -> Vec<Field> {
    let field = |(name, cell): (&String, &str)| {
        let mut field = vocabulary.cell(name, cell, comma_is_decimal, line)?;
        field.is_measured = field.quantity.doubt.is_none() || vocabulary.meaning(name).is_known;
        Some(field)
    };
    let named =
        names.iter().zip(row.iter().map(AsRef::as_ref)).filter(|(name, _)| !name.is_empty());
    let mut fields: Vec<Field> = named.filter_map(field).collect();
    let mut values = std::collections::HashMap::new();
    for field in &mut fields {
        let first = *values.entry(field.name.clone()).or_insert(field.quantity.value);
        if first != field.quantity.value {
            field.quantity.doubt = Some(REPEATED_COLUMN);
        }
    }
    fields
}

impl Delimited {
    /// Reads a header, which is a line with a metric's name as a cell, or a row that is a name and a value.
    pub fn read_header(&mut self, line: &str, vocabulary: &Vocabulary) -> Option<Vec<Field>> {
        let delimiter =
            DELIMITERS.into_iter().find(|delimiter| line.as_bytes().contains(delimiter));
        let names = cells(line, delimiter.unwrap_or(b';'));
        let is_known = |name: &String| {
            name.split_whitespace().nth(4).is_none() && !name.contains("  ") && {
                let meaning = vocabulary.meaning(name);
                meaning.is_named || meaning.is_known && !name.contains([':', '=', '.'])
            }
        };
        let pair = pair_columns(&names);
        match &names[..] {
            [name, value] if is_number(value) && is_known(name) => {
                Some(vocabulary.cell(name, value, true, line).into_iter().collect())
            }
            _ if names.iter().any(|name| number(name, true).is_some_and(f64::is_finite)) => None,
            // A line of several words with no delimiter is a sentence, or the header of aligned columns.
            [name] if name.contains(' ') && !vocabulary.meaning(name).is_named => None,
            _ if pair.is_some() || names.iter().any(is_known) => {
                let delimiter = delimiter.unwrap_or(b';');
                self.table = Some(Table { delimiter, names, starts_with_number: false, pair });
                Some(Vec::new())
            }
            _ => None,
        }
    }

    /// `None` if the line is not a row. `is_whole` is false for a last line with no ending.
    pub fn read_row(
        &mut self,
        line: &str,
        is_whole: bool,
        vocabulary: &Vocabulary,
    ) -> Option<Vec<Field>> {
        let table = self.table.as_mut()?;
        let width = table.names.len();
        let row = cells(line, table.delimiter);
        let starts_with_number = row.first().is_some_and(|first| is_number(first));
        let used = row.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        if used > width && starts_with_number {
            self.problem.get_or_insert(format!(
                "the row `{}` has {used} cells under a header of {width}; decimal commas need semicolons between the cells",
                text::excerpt(line),
            ));
            return Some(Vec::new());
        }
        let has_number = row.iter().any(|cell| is_number(cell));
        // Skip a row of totals, and a last row that is incomplete.
        let is_footer = table.starts_with_number
            && !starts_with_number
            && row.first().is_some_and(|first| !first.is_empty());
        if is_footer || used > width || !is_whole && row.len() < width {
            let is_skipped = if is_footer {
                row.len() == width && has_number
            } else {
                !is_whole && starts_with_number
            };
            return is_skipped.then(Vec::new);
        }
        if let Some((name, value)) = table.pair {
            let name = row.get(name)?;
            table.names[value].clone_from(name);
        }
        let mut fields = row_fields(&table.names, &row, true, line, vocabulary);
        if !has_number && fields.iter().all(|field| field.quantity.doubt.is_some()) {
            return None;
        }
        table.starts_with_number |= starts_with_number;
        let blanks = table.names.iter().zip(&row).filter(|(_, cell)| is_blank(cell));
        self.blanks = blanks.map(|(name, _)| shortened(name).into()).collect();
        if let Some(stage) = row.iter().find_map(|cell| names::held_out_stage(cell)) {
            fields.iter_mut().for_each(|field| field.stage = stage.into());
        }
        let group = table
            .names
            .iter()
            .zip(&row)
            .find(|(name, cell)| names::is_listed(groups::GROUP_KEYS, name) && !is_blank(cell));
        if let Some((name, cell)) = group {
            groups::assign(
                &if is_number(cell) { format!("{name} {cell}") } else { cell.clone() },
                &mut fields,
                vocabulary,
            );
        }
        Some(fields)
    }
}
