//! Finds commands of several lines in which a failed line would go unnoticed.
//!
//! A job's command runs under `sh -c` with no `-e`, so only its last line decides whether the job succeeded.

use super::shell::{self, End, SimpleCommand, Word};

/// Commands that almost never fail, or whose failure does not matter.
const SAFE_COMMANDS: [&str; 13] = [
    "echo", "printf", "export", "unset", "set", "true", ":", "pwd", "date", "ls", "trap", "umask",
    "sleep",
];
/// Keywords after which the next word is a command.
const BEFORE_COMMAND: [&str; 4] = ["then", "else", "do", "{"];
/// Keywords that start a condition or the header of a block, whose failure is not an error.
const STARTS_HEADER: [&str; 6] = ["if", "elif", "while", "until", "for", "case"];
/// Keywords that end a part of a block. The line before one may be the last that runs.
const ENDS_PART: [&str; 8] = ["then", "else", "elif", "fi", "do", "done", "esac", "}"];

/// Whether some line can fail, and the shell would then go on to the next line.
pub fn ignores_a_failed_line(text: &str) -> bool {
    let mut commands = shell::parse(text);
    commands.retain(|command| !command.is_substituted);
    // A statement is a chain of commands, such as `a && b | c`. It may continue over several lines.
    let statements: Vec<&[SimpleCommand]> = commands
        .split_inclusive(|command| matches!(command.end, End::Next | End::Background))
        .collect();
    statements
        .windows(2)
        .take_while(|pair| !pair[0].iter().any(sets_error_option))
        .any(|pair| can_fail(pair[0]) && is_followed_on_new_line(pair[0], pair[1], text))
}

fn words_of(statement: &[SimpleCommand]) -> impl DoubleEndedIterator<Item = &Word> {
    statement.iter().flat_map(|command| &command.words)
}

/// The program and its arguments, without the keywords and assignments before them.
fn own_words(command: &SimpleCommand) -> impl Iterator<Item = &str> {
    let words = command.words.iter().map(|word| word.text.as_str());
    words.skip_while(|word| BEFORE_COMMAND.contains(word) || word.contains('='))
}

/// `set +e` counts too, because it shows that the user has thought about errors.
fn sets_error_option(command: &SimpleCommand) -> bool {
    let mut words = own_words(command);
    words.next() == Some("set")
        && words.any(|word| word == "errexit" || word.starts_with(['-', '+']) && word.contains('e'))
}

fn can_fail(statement: &[SimpleCommand]) -> bool {
    let is_handled = statement.iter().any(|command| {
        matches!(command.end, End::Or | End::Background)
            || own_words(command).next().is_some_and(|word| STARTS_HEADER.contains(&word))
    });
    let is_risky = |command: &SimpleCommand| match own_words(command).next() {
        None => false,
        // The name of a function that is being defined, or a pattern of a `case`.
        Some(_) if matches!(command.end, End::OpenParen | End::CloseParen) => false,
        Some("cat") => command.here_document.is_none(),
        Some(program) => !SAFE_COMMANDS.contains(&program) && !ENDS_PART.contains(&program),
    };
    !is_handled && statement.iter().any(is_risky)
}

/// Whether `next` starts on a later line, and runs without looking at the exit status of `statement`.
fn is_followed_on_new_line(
    statement: &[SimpleCommand],
    next: &[SimpleCommand],
    text: &str,
) -> bool {
    let Some(last) = words_of(statement).next_back() else { return false };
    let Some(first) = words_of(next).next() else { return false };
    let between = text.get(last.span.end..first.span.start).unwrap_or_default();
    between.replace("\\\n", "").contains('\n')
        && !ENDS_PART.contains(&first.text.as_str())
        && next[0].end != End::CloseParen
        && !words_of(next).any(|word| word.text.contains("$?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_can_fail_before_another_line_is_found() {
        for text in [
            "python prepare.py\npython train.py",
            "cd src;\n\n# train\nA=1 python train.py",
            "a && b\nc",
            "./train\necho done",
            "set -ux\na\nb",
            "set -o pipefail\na\nb",
            "a\nset -e\nb",
            "python - <<END\nprint(1)\nEND\nb",
            "for n in 1 2; do\n  a\n  b\ndone",
        ] {
            assert!(ignores_a_failed_line(text), "{text}");
        }
    }

    #[test]
    fn one_statement_and_handled_failures_are_not_reported() {
        for text in [
            "",
            "a; b",
            "a\n\n# the end\n",
            "set -e\na\nb",
            "# a job\nset -eu\na\nb",
            "export A=1\nset -x -o errexit; a\nb",
            "set +e\na\nb",
            "a \\\n  --flag \\\n  value",
            "a; \\\nb",
            "a &&\n  b &&\n  c",
            "a \\\n  && b",
            "a |\n  b",
            "python -c 'import a\nimport b'",
            "python -c \"\nimport a\nimport b\n\"",
            "bash -c '\na\nb\n'",
            "bash -e <<'END'\na\nb\nEND",
            "cat >t.py <<END\nimport a\nimport b\nEND\npython t.py",
            "export A=1\nB=$(c\nd)\necho start\na",
            "a || exit 1\nb || true\nc",
            "server &\nclient",
            "a\nexit $?",
            "if a\nthen\n  b\nelse\n  c\nfi",
            "case $A in\n  1) a;;\n  2) b;;\nesac",
            "f() {\n  a\n}\nf",
        ] {
            assert!(!ignores_a_failed_line(text), "{text}");
        }
    }
}
