//! Wraps lines between words to fit a terminal. Output to a pipe or a file is left as it is.

use console::Term;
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

/// Wraps each line by itself, and indents what follows a break. Paths, flags and image names are never split.
pub fn to_width(text: &str, width: Option<usize>, indent: usize) -> String {
    let Some(width) = width else { return text.into() };
    // A deep indent leaves no room on a narrow terminal.
    let indent = " ".repeat(if indent * 2 > width { INDENT } else { indent });
    let options = Options::new(width)
        .subsequent_indent(&indent)
        .break_words(false)
        .word_separator(WordSeparator::AsciiSpace)
        .word_splitter(WordSplitter::NoHyphenation);
    text.split('\n').map(|line| textwrap::fill(line, &options)).collect::<Vec<_>>().join("\n")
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
}
