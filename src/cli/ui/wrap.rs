//! Wraps lines between words to fit a terminal. Output to a pipe or a file is left as it is.

use console::{Term, measure_text_width};
use textwrap::{Options, WordSeparator, WordSplitter};

/// How far the later lines of a wrapped message are indented.
const INDENT: usize = 2;

/// The width of this stream, if it is a terminal.
pub fn width_of(stream: &Term) -> Option<usize> {
    stream.is_term().then(|| stream.size_checked()).flatten().map(|(_, columns)| columns.into())
}

pub fn stderr(text: &str) -> String {
    to_width(text, width_of(&Term::stderr()), INDENT)
}

pub fn stdout(text: &str) -> String {
    to_width(text, width_of(&Term::stdout()), INDENT)
}

/// `label` and then `text`, whose later lines are aligned under its first.
pub fn labelled(label: &str, text: &str, width: Option<usize>) -> String {
    to_width(&format!("{label}{text}"), width, measure_text_width(label.trim_start_matches(' ')))
}

/// Wraps each line by itself. Paths, flags and image names are never split.
///
/// What follows a break is indented by `indent` more than the line was.
pub fn to_width(text: &str, width: Option<usize>, indent: usize) -> String {
    let Some(width) = width else { return text.into() };
    // A deep indent leaves no room on a narrow terminal.
    let indent = if indent * 2 > width { INDENT } else { indent };
    let wrap_line = |line: &str| {
        if measure_text_width(line) <= width {
            return line.to_owned();
        }
        let words = line.trim_start_matches(' ');
        let first_indent = " ".repeat(line.len() - words.len());
        let later_indent = " ".repeat(first_indent.len() + indent);
        let options = Options::new(width)
            .initial_indent(&first_indent)
            .subsequent_indent(&later_indent)
            .break_words(false)
            .word_separator(WordSeparator::AsciiSpace)
            .word_splitter(WordSplitter::NoHyphenation);
        textwrap::fill(words, options)
    };
    text.split('\n').map(wrap_line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_break_between_words_and_only_on_a_terminal() {
        let text = "use --keep-on-failure with runpod/base:1.0.2-cuda1290\nnext";
        assert_eq!(
            to_width(text, Some(16), 2),
            "use\n  --keep-on-failure\n  with\n  runpod/base:1.0.2-cuda1290\nnext"
        );
        assert_eq!(to_width(text, None, 2), text);
    }

    #[test]
    fn labelled_text_stays_aligned_when_it_is_wrapped_again() {
        let once = labelled("  fix: ", "one two three four", Some(16));
        assert_eq!(once, "  fix: one two\n       three\n       four");
        assert_eq!(to_width(&once, Some(16), 2), once);
    }
}
