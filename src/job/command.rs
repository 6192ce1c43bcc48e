//! Reads just enough of a shell command to see what it starts, and fills in its parameters.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::shell::{self, Word};
use crate::util::text;

/// Words that come before the real command, and run it.
const WRAPPERS: [&str; 15] = [
    "env", "exec", "time", "nohup", "nice", "timeout", "stdbuf", "command", "then", "else", "do",
    "if", "while", "!", "{",
];
const INTERPRETERS: [&str; 9] =
    ["python", "sh", "bash", "perl", "node", "julia", "Rscript", "torchrun", "ruby"];
/// Commands that cannot have created a program.
pub const HARMLESS: [&str; 10] =
    ["cd", "export", "set", "echo", "mkdir", "chmod", "nvidia-smi", "true", "ls", "pwd"];

/// A program or script that a command starts.
#[derive(Debug, PartialEq)]
pub struct Started {
    pub word: Word,
    /// True if the file is given to an interpreter, and is not executed directly.
    pub is_script: bool,
    /// The shell's current folder at that point. It is absolute, or relative to the job's folder.
    pub folder: PathBuf,
    /// True if no earlier part of the command could have created the file.
    pub must_exist: bool,
}

/// The programs and scripts that a command starts, in order.
pub fn started(command: &str) -> Vec<Started> {
    let mut found = Vec::new();
    let mut folder = PathBuf::new();
    let mut must_exist = true;
    for words in simple_commands(command) {
        let is_prefix = |word: &Word| {
            let text = &word.text;
            let is_assignment = text.split_once('=').is_some_and(|(name, _)| !name.contains('/'));
            let is_number = text.trim_end_matches(['s', 'm', 'h', 'd']).parse::<f64>().is_ok();
            WRAPPERS.contains(&text.as_str()) || is_assignment || is_number || text.starts_with('-')
        };
        let mut words = words.into_iter().skip_while(is_prefix);
        let Some(program) = words.next() else { continue };
        if program.text == "cd" {
            match words.next().filter(|target| target.is_literal) {
                Some(target) => folder.push(target.text),
                // The folder is unknown from here on, so later paths cannot be resolved.
                None => break,
            }
            continue;
        }
        let name = program
            .text
            .rsplit('/')
            .next()
            .unwrap_or_default()
            .trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let arguments = words.take_while(|word| !["-c", "-m", "-e"].contains(&word.text.as_str()));
        let mut scripts = arguments.filter(|word| {
            !word.text.starts_with('-')
                && word.text.contains(['.', '/'])
                && !word.text.contains(':')
        });
        let script = scripts.next().filter(|script| {
            INTERPRETERS.contains(&name) && !script.text.starts_with(|c: char| c.is_ascii_digit())
        });
        let is_harmless = HARMLESS.contains(&program.text.as_str());
        for (word, is_script) in
            [(program, false)].into_iter().chain(script.map(|script| (script, true)))
        {
            if word.is_literal {
                found.push(Started { word, is_script, folder: folder.clone(), must_exist });
            }
        }
        must_exist &= is_harmless && !command.contains('>');
    }
    found
}

/// The literal words that follow each program, with the values of `--name=value`.
pub fn arguments(command: &str) -> Vec<String> {
    let words = simple_commands(command).into_iter().flat_map(|words| words.into_iter().skip(1));
    let value = |word: Word| {
        word.text
            .rsplit('=')
            .next()
            .filter(|value| word.is_literal && !["", ".", ".."].contains(value))
            .map(String::from)
    };
    words.filter_map(value).collect()
}

fn simple_commands(command: &str) -> Vec<Vec<Word>> {
    shell::parse(command).into_iter().map(|simple| simple.words).collect()
}

/// Replaces each `{name}` with its value. With `for_shell`, the value is quoted so that it stays within one
/// shell word, whichever quotes are around it.
pub fn fill(template: &str, params: &BTreeMap<String, String>, for_shell: bool) -> String {
    let mut filled = String::new();
    let mut rest = template;
    let mut quote = None;
    while let Some(c) = rest.chars().next() {
        let named = rest
            .strip_prefix('{')
            .and_then(|rest| rest.split_once('}'))
            .filter(|_| !filled.ends_with('$'));
        if let Some((value, after)) =
            named.and_then(|(name, after)| Some((params.get(name)?, after)))
        {
            let quoted = text::quote(value);
            filled += &match quote {
                _ if quoted == *value || !for_shell => value.clone(),
                Some(open) => format!("{open}{quoted}{open}"),
                None => quoted,
            };
            rest = after;
            continue;
        }
        let is_escape = for_shell && c == '\\' && quote != Some('\'');
        let taken =
            rest.char_indices().nth(1 + usize::from(is_escape)).map_or(rest.len(), |(end, _)| end);
        quote = match quote {
            None if c == '\'' || c == '"' => Some(c),
            other => other.filter(|open| *open != c),
        };
        filled += &rest[..taken];
        rest = &rest[taken..];
    }
    filled
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::Config;

    use super::*;

    #[test]
    fn programs_are_found_behind_wrappers_quotes_and_operators() {
        // `?` marks one that the command may create first.
        let cases = [
            ("./train --epochs 1", "./train"),
            ("A=1 env -i timeout 5m './my train' >out 2>&1", "./my train"),
            ("cd bin && ./a | tee log", "bin/./a bin/tee?"),
            ("make && ./built", "make ./built?"),
            ("python3.12 -u fit.py data.csv", "python3.12 fit.py"),
            ("python -m pkg.main x.py", "python"),
            ("torchrun --nproc 2 --rdzv host.x:1 \\\n  t.py", "torchrun t.py"),
            ("$PROGRAM; echo './no' # ./nor", "echo?"),
            ("cat <<END\n./text\nEND", "cat"),
            ("echo hi >./made; ./made", "echo ./made?"),
        ];
        for (command, expected) in cases {
            let show = |found: &Started| {
                format!(
                    "{}{}",
                    found.folder.join(&found.word.text).display(),
                    if found.must_exist { "" } else { "?" }
                )
            };
            assert_eq!(
                started(command).iter().map(show).collect::<Vec<_>>().join(" "),
                expected,
                "{command}"
            );
        }
    }

    #[test]
    fn a_parameter_reaches_the_program_unchanged_inside_any_quotes() {
        for value in ["100", "", "a b", "it's", "\"$(echo no)\"", "`no`\n\\"] {
            let params = BTreeMap::from([("v".to_owned(), value.to_owned())]);
            let command =
                fill(r#"printf '%s|' {v} '<{v}>' "<{v}>" \'{v} {other} "${v}""#, &params, true);
            let printed =
                std::process::Command::new("sh").args(["-c", &command]).output().unwrap().stdout;
            assert_eq!(
                String::from_utf8(printed).unwrap(),
                format!("{value}|<{value}>|<{value}>|'{value}|{{other}}||")
            );
        }
    }

    fn parameter_value() -> impl Strategy<Value = String> {
        const SPECIAL: &[char] =
            &[' ', '\n', '\'', '"', '\\', '$', '`', '(', ';', '|', '>', '#', '*', '{', '}', 'v'];
        let character = prop_oneof![prop::sample::select(SPECIAL), any::<char>()];
        prop::collection::vec(character, 0..12).prop_map(String::from_iter)
    }

    proptest! {
        #![proptest_config(Config { cases: 256, ..crate::util::property_config() })]

        #[test]
        fn any_value_stays_one_literal_shell_word(value in parameter_value()) {
            let params = BTreeMap::from([("v".to_owned(), value.clone())]);
            let filled = fill(r#"run a{v} 'b {v}' "c {v}" end"#, &params, true);
            let commands = simple_commands(&filled);
            prop_assert_eq!(commands.len(), 1);
            prop_assert!(commands[0].iter().all(|word| word.is_literal));
            let words: Vec<String> = commands[0].iter().map(|word| word.text.clone()).collect();
            let filled_words = ["a", "b ", "c "].map(|start| start.to_owned() + &value);
            prop_assert_eq!(words.len(), 5);
            prop_assert_eq!(&words[1..4], &filled_words[..]);
        }
    }
}
