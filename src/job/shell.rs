//! Splits shell text into simple commands. It runs nothing, and expands nothing.

use std::iter::Peekable;
use std::ops::Range;
use std::str::CharIndices;

/// Deeper command substitutions are left as text.
const MAX_NESTING: usize = 32;

/// One word of a command: a program's name or an argument.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Word {
    /// The word without its quotes.
    pub text: String,
    /// Where the word is in the parsed text, in bytes, with its quotes.
    pub span: Range<usize>,
    /// False if the shell would expand it.
    pub is_literal: bool,
}

/// The operator that ends a command.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum End {
    /// `;` or a new line.
    #[default]
    Next,
    And,
    Or,
    Pipe,
    Background,
    OpenParen,
    CloseParen,
}

/// One program with its arguments, which POSIX calls a simple command.
#[derive(Clone, Debug, Default)]
pub struct SimpleCommand {
    /// The command's words, without its redirections.
    pub words: Vec<Word>,
    pub end: End,
    /// True if the command is inside `$(…)`.
    pub is_substituted: bool,
    pub here_document: Option<String>,
    /// The files that its output is redirected to.
    pub outputs: Vec<Word>,
    pub has_open_quote: bool,
}

/// Splits text into its commands. Those inside `$(…)` come before the command that holds them.
pub fn parse(text: &str) -> Vec<SimpleCommand> {
    let mut parser = Parser {
        text,
        chars: text.char_indices().peekable(),
        commands: Vec::new(),
        has_open_quote: false,
    };
    parser.list(0);
    parser.commands
}

struct Parser<'a> {
    text: &'a str,
    chars: Peekable<CharIndices<'a>>,
    commands: Vec<SimpleCommand>,
    has_open_quote: bool,
}

impl Parser<'_> {
    fn position(&mut self) -> usize {
        self.chars.peek().map_or(self.text.len(), |(at, _)| *at)
    }

    fn take(&mut self, wanted: char) -> bool {
        self.chars.next_if(|(_, c)| *c == wanted).is_some()
    }

    fn skip_while(&mut self, test: impl Fn(char) -> bool) {
        while self.chars.next_if(|(_, c)| test(*c)).is_some() {}
    }

    /// Reads to the end of the text or, inside a substitution, to its closing parenthesis.
    fn list(&mut self, nesting: usize) {
        let new = || SimpleCommand { is_substituted: nesting > 0, ..SimpleCommand::default() };
        let mut command = new();
        let mut open_parens = 0_usize;
        // Here-documents start after the line that names them.
        let mut delimiter: Option<String> = None;
        let mut documents: Vec<(usize, String)> = Vec::new();
        loop {
            self.skip_while(|c| c != '\n' && c.is_whitespace());
            let next = self.chars.peek().map(|(_, c)| *c);
            let end = match next {
                Some('#') => {
                    self.skip_while(|c| c != '\n');
                    continue;
                }
                Some('<' | '>') => {
                    delimiter = self.redirection(nesting, &mut command).or(delimiter);
                    continue;
                }
                Some(c) if !";&|()\n".contains(c) => {
                    let word = self.word(nesting);
                    let is_descriptor = word.text.parse::<u8>().is_ok()
                        && self.text[word.span.end..].starts_with(['<', '>']);
                    if !word.text.is_empty() && !is_descriptor {
                        command.words.push(word);
                    }
                    continue;
                }
                _ => match self.operator() {
                    Some(end) => end,
                    None => continue,
                },
            };
            let closes_substitution = end == End::CloseParen && open_parens == 0 && nesting > 0;
            match end {
                End::OpenParen => open_parens += 1,
                End::CloseParen => open_parens = open_parens.saturating_sub(1),
                _ => {}
            }
            if !command.words.is_empty() || end != End::Next {
                documents.extend(delimiter.take().map(|word| (self.commands.len(), word)));
                self.commands.push(SimpleCommand {
                    end,
                    has_open_quote: self.has_open_quote,
                    ..std::mem::replace(&mut command, new())
                });
            }
            if next == Some('\n') {
                for (index, delimiter) in std::mem::take(&mut documents) {
                    self.commands[index].here_document = Some(self.here_document(&delimiter));
                }
            }
            if next.is_none() || closes_substitution {
                return;
            }
        }
    }

    /// Reads the operator that ends a command. `None` for the `&` of `&>`, which starts a redirection.
    fn operator(&mut self) -> Option<End> {
        Some(match self.chars.next().map(|(_, c)| c) {
            Some('&') if self.chars.peek().is_some_and(|(_, c)| *c == '>') => return None,
            Some('&') if self.take('&') => End::And,
            Some('&') => End::Background,
            Some('|') if self.take('|') => End::Or,
            Some('|') => {
                self.take('&');
                End::Pipe
            }
            Some('(') => End::OpenParen,
            Some(')') => End::CloseParen,
            _ => End::Next,
        })
    }

    /// Skips one redirection. Returns its delimiter if it starts a here-document.
    fn redirection(&mut self, nesting: usize, command: &mut SimpleCommand) -> Option<String> {
        let start = self.position();
        self.skip_while(|c| "<>".contains(c));
        let is_document = &self.text[start..self.position()] == "<<";
        // The rest of `>&`, `>|` or `<<-`.
        _ = self.take('&') || self.take('|') || is_document && self.take('-');
        self.skip_while(|c| c == ' ' || c == '\t');
        let target = self.word(nesting);
        if self.text[start..].starts_with('>') {
            command.outputs.push(target.clone());
        }
        is_document.then_some(target.text)
    }

    fn here_document(&mut self, delimiter: &str) -> String {
        let start = self.position();
        loop {
            let line_start = self.position();
            self.skip_while(|c| c != '\n');
            let is_last = self.text[line_start..self.position()].trim() == delimiter;
            if !self.take('\n') || is_last {
                return self.text[start..line_start].to_owned();
            }
        }
    }

    fn word(&mut self, nesting: usize) -> Word {
        let start = self.position();
        let mut word = Word { is_literal: true, ..Word::default() };
        let mut quote = None;
        let ends_word = |c: char| c.is_whitespace() || ";&|()<>".contains(c);
        while let Some((at, c)) = self.chars.next_if(|(_, c)| quote.is_some() || !ends_word(*c)) {
            match (quote, c) {
                (None, '\'' | '"') => quote = Some(c),
                (Some(open), _) if open == c => quote = None,
                (Some('\''), _) => word.text.push(c),
                (_, '\\') => match self.chars.next().map(|(_, escaped)| escaped) {
                    None | Some('\n') => {}
                    Some(escaped) if quote.is_some() && !"$`\"\\".contains(escaped) => {
                        word.text.extend(['\\', escaped])
                    }
                    Some(escaped) => word.text.push(escaped),
                },
                (_, '$') if nesting < MAX_NESTING && self.take('(') => {
                    self.list(nesting + 1);
                    word.text += &self.text[at..self.position()];
                    word.is_literal = false;
                }
                _ => {
                    word.is_literal &= !("$`".contains(c) || quote.is_none() && "*?~".contains(c));
                    word.text.push(c);
                }
            }
        }
        self.has_open_quote |= quote.is_some();
        word.span = start..self.position();
        word
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::Config;

    use super::*;

    #[test]
    fn commands_are_split_at_operators_and_keep_their_words() {
        let cases = [
            ("a 'b c' && d || e | f & g", "a,b c And; d Or; e Pipe; f Background; g Next"),
            ("a >out 2>&1 b &>log; c", "a,b Next; c Next"),
            ("a --n $(b | c) --m d", "b Pipe; c CloseParen; a,--n,$(b | c),--m,d Next"),
            ("cd \"$(dirname \"$0\")\"", "dirname,$0 CloseParen; cd,$(dirname \"$0\") Next"),
            ("a <<'E' | b\nnot run\nE\nc # no", "a Pipe; b Next; c Next"),
            ("a \\\n  b\n\n", "a,b Next"),
            ("a \"x\\ny\" 'unclosed", "a,x\\ny,unclosed Next"),
        ];
        for (text, expected) in cases {
            let show = |command: &SimpleCommand| {
                let words: Vec<&str> = command.words.iter().map(|word| &*word.text).collect();
                format!("{} {:?}", words.join(","), command.end)
            };
            assert_eq!(parse(text).iter().map(show).collect::<Vec<_>>().join("; "), expected);
        }
        assert_eq!(
            parse("python - <<E\nimport a\nE")[0].here_document.as_deref(),
            Some("import a\n")
        );
    }

    #[test]
    fn very_deep_substitutions_do_not_overflow_the_stack() {
        assert!(has_valid_spans(&"$(".repeat(100_000)));
    }

    fn has_valid_spans(text: &str) -> bool {
        let mut words = parse(text).into_iter().flat_map(|command| command.words);
        words.all(|word| text.get(word.span).is_some_and(|part| !part.is_empty()))
    }

    const SYNTAX: &[&str] =
        &["a", "é", " ", "\n", "'", "\"", "\\", "$(", ")", "(", "<<", ">", "&", "|", "#", ";"];

    proptest! {
        #![proptest_config(Config { cases: 1000, ..crate::util::property_config() })]

        #[test]
        fn any_shell_syntax_is_split_into_spans_that_lie_inside_it(
            pieces in prop::collection::vec(prop::sample::select(SYNTAX), 0..24),
        ) {
            prop_assert!(has_valid_spans(&pieces.concat()));
        }

        #[test]
        fn any_characters_are_parsed_without_a_panic(
            characters in prop::collection::vec(any::<char>(), 0..24),
        ) {
            prop_assert!(has_valid_spans(&String::from_iter(characters)));
        }
    }
}
