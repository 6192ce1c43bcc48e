//! Tables that fit the terminal. A cell wraps between words, so an id, a path or an image name is never split.

use comfy_table::{Table, presets};
use console::{Term, measure_text_width};

use super::wrap;

/// The spaces between two columns.
const GAP: u16 = 2;

/// Lays out a table for stdout, with its header in capitals.
pub fn table<'a>(
    header: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> String {
    let mut cells: Vec<Vec<String>> = vec![header.into_iter().map(str::to_uppercase).collect()];
    for row in rows {
        cells.push(row.into_iter().map(|cell| cell.replace(char::is_control, " ")).collect());
    }
    layout(cells, wrap::width_of(&Term::stdout()))
}

fn layout(mut rows: Vec<Vec<String>>, width: Option<usize>) -> String {
    if let Some(width) = width {
        let widths = column_widths(&rows, width);
        if widths.iter().map(|width| width + usize::from(GAP)).sum::<usize>()
            > width + usize::from(GAP)
        {
            return as_list(&rows, width);
        }
        for row in &mut rows {
            for (cell, width) in row.iter_mut().zip(&widths) {
                *cell = wrap::to_width(cell, Some(*width), 0);
            }
        }
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, GAP));
    }
    table.trim_fmt()
}

/// For a table that cannot fit: one paragraph for each row, with each value after its heading.
fn as_list(rows: &[Vec<String>], width: usize) -> String {
    let paragraph = |row: &Vec<String>| {
        let cells = rows[0].iter().zip(row).filter(|(_, cell)| !["", "-"].contains(&cell.as_str()));
        let labelled: Vec<String> =
            cells.map(|(heading, cell)| format!("{}: {cell}", heading.to_lowercase())).collect();
        wrap::to_width(&labelled.join(", "), Some(width), 2)
    };
    rows[1..].iter().map(paragraph).collect::<Vec<_>>().join("\n")
}

/// Narrows the widest columns until the table fits, but none below its longest word.
///
/// comfy-table can fit a table by itself, but it splits words to do so.
fn column_widths(rows: &[Vec<String>], total: usize) -> Vec<usize> {
    let count = rows.iter().map(Vec::len).max().unwrap_or(0);
    let mut widths = vec![0; count];
    let mut longest_words = vec![0; count];
    for (index, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[index] = measure_text_width(cell).max(widths[index]);
        let word_widths = cell.split(' ').map(measure_text_width);
        longest_words[index] = word_widths.fold(longest_words[index], usize::max);
    }
    let gaps = usize::from(GAP) * count.saturating_sub(1);
    while widths.iter().sum::<usize>() + gaps > total {
        let can_shrink = (0..count).filter(|index| widths[*index] > longest_words[*index]);
        let Some(widest) = can_shrink.max_by_key(|index| widths[*index]) else { break };
        widths[widest] -= 1;
    }
    widths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_fits_by_wrapping_between_words() {
        const IMAGE: &str = "runpod/base:1.0.2-cuda1290-ubuntu2404";
        const REASON: &str = "the program has no code for this GPU";
        let rows = || [["IMAGE", "WHY"], [IMAGE, REASON]].map(|row| row.map(String::from).to_vec());

        let fitted = layout(rows().to_vec(), Some(50));
        assert!(fitted.lines().all(|line| line.len() <= 50), "{fitted}");
        assert!(fitted.contains(IMAGE), "{fitted}");
        let listed = layout(rows().to_vec(), Some(40));
        assert_eq!(
            listed,
            format!("image:\n  {IMAGE},\n  why: the program has no code for this\n  GPU")
        );
        assert!(layout(rows().to_vec(), None).contains(&format!("{IMAGE}  {REASON}")));
    }
}
