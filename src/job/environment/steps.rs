//! Walks shell text as a shell would: its folder, its variables, and which commands are sure to run.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::files::{join, parent};
use super::trace::Shell;
use crate::job::shell::{self, End, Simple, Word};

const OPENS_BLOCK: [&str; 7] = ["if", "while", "until", "for", "case", "select", "{"];
const CLOSES_BLOCK: [&str; 4] = ["fi", "done", "esac", "}"];
/// The word after one of these, and after its options, is the command.
const PREFIXES: [&str; 17] = [
    "if", "while", "until", "{", "then", "elif", "else", "do", "!", "env", "exec", "time", "nohup",
    "nice", "timeout", "stdbuf", "export",
];
/// What follows these with `&&` may be meant not to run.
const TESTS: [&str; 7] = ["[", "[[", "test", "command", "which", "type", "grep"];
/// A script that ends with these has done its work before them.
const CLOSING_REMARKS: [&str; 5] = ["echo", "date", "ls", "exit", "printf"];

const MAX_ITEMS: usize = 1000;

/// One command that a shell starts.
#[derive(Clone)]
pub struct Step {
    /// The program and its arguments. `None` is a word whose value cannot be told.
    pub words: Vec<Option<String>>,
    /// The variables that it sets.
    pub assigned: Vec<String>,
    pub here_document: Option<String>,
    /// The files that its output is redirected to.
    pub outputs: Vec<String>,
    pub has_open_quote: bool,
    pub shell: Shell,
    /// It runs whenever the job does, and its failure is not handled.
    pub is_certain: bool,
    /// The job does no useful work after it fails.
    pub is_fatal: bool,
    pub is_function: bool,
    /// It runs in the background, and the shell exits right after starting it.
    pub is_abandoned: bool,
    /// The text that it is part of writes to files.
    pub redirects: bool,
}

impl Step {
    /// The shell that this step starts.
    pub fn child(&self) -> Shell {
        Shell {
            is_conditional: !self.is_certain,
            may_fail: !self.is_fatal,
            stops_at_error: false,
            depth: self.shell.depth + 1,
            ..self.shell.clone()
        }
    }
}

fn first_word(command: &Simple) -> &str {
    command.words.first().map_or("", |word| &word.text)
}

fn exits_with_error(command: &Simple) -> bool {
    first_word(command) == "exit" && command.words.get(1).is_some_and(|code| code.text != "0")
}

/// The word's value, with the variables that are known, and with the usual ways to name a script's folder.
fn expand(word: &Word, shell: &Shell) -> Option<String> {
    static EXPANSION: LazyLock<Regex> = LazyLock::new(|| {
        let own_folder = r#"\$\( *(?:cd (?:-- )?"?\$\( *)?dirname [^)]*\$\{?(?:0|BASH_SOURCE)[^)]*\)(?:([/.]*)"?[^()]*pwd[^()]*\))?"#;
        let variable = r"\$\{([[:word:]]+)(?::?-([^${}]*))?\}|\$([[:word:]]+)|\$\(pwd\)";
        Regex::new(&format!("{variable}|{own_folder}")).expect("the pattern is fixed")
    });
    if word.is_literal {
        return Some(word.text.clone());
    }
    let to_top = || {
        shell
            .folder
            .as_ref()
            .map(|folder| "../".repeat(folder.split('/').filter(|part| !part.is_empty()).count()))
    };
    let value = |found: &Captures| match found.get(1).or(found.get(3)).map(|name| name.as_str()) {
        Some("PWD") => Some(".".to_owned()),
        // Whatever was there before is outside the job's folder.
        Some("PYTHONPATH") => {
            Some(shell.variables.get("PYTHONPATH").cloned().unwrap_or_else(|| "/".into()))
        }
        // An argument may replace its default.
        Some(name) if name.starts_with(|c: char| c.is_ascii_digit()) => None,
        Some(name) => shell
            .variables
            .get(name)
            .cloned()
            .or(found.get(2).map(|default| default.as_str().into())),
        None if &found[0] == "$(pwd)" => Some(".".to_owned()),
        None => {
            let up = found.get(4).map_or("", |up| up.as_str());
            Some(format!("./{}{}{up}", to_top()?, join(parent(shell.script.as_ref()?), ".")?))
        }
    };
    let text = EXPANSION
        .replace_all(&word.text, |found: &Captures| value(found).unwrap_or_else(|| "$".into()));
    // A value with spaces may be split into several words.
    (!text.contains(['$', '`', '*', '?', '~', ' ']) && text.len() < 4096).then(|| text.into_owned())
}

/// Whether a failure of the command at `index` is handled, and whether it ends the job's useful work.
fn after_failure(
    commands: &[Simple],
    index: usize,
    last_work: usize,
    stops_at_error: bool,
) -> (bool, bool) {
    let is_chained = |command: &Simple| {
        command.is_substituted
            || matches!(command.end, End::And | End::Pipe | End::CloseParen | End::OpenParen)
    };
    let end = index
        + commands[index..].iter().take(1000).take_while(|command| is_chained(command)).count();
    match commands.get(end).map(|command| command.end) {
        Some(End::Or) if commands.get(end + 1).is_some_and(exits_with_error) => (false, true),
        Some(End::Or | End::Background) => (true, false),
        _ => (false, stops_at_error && end == index || end >= last_work),
    }
}

pub fn steps(text: &str, mut shell: Shell) -> Vec<Step> {
    let commands = shell::parse(text);
    let last_work = commands
        .iter()
        .rposition(|command| {
            !command.words.is_empty()
                && !command.is_substituted
                && !CLOSING_REMARKS.contains(&first_word(command))
        })
        .unwrap_or_default();
    let redirects = text.contains('>');
    let mut found = Vec::new();
    let mut functions = Vec::new();
    let mut subshells = Vec::new();
    let mut blocks = 0_usize;
    let mut array: Option<String> = None;
    let mut is_guarded = false;
    for (index, command) in commands.iter().enumerate() {
        let first = first_word(command);
        let is_nested = command.is_substituted;
        let is_case_pattern = command.end == End::CloseParen && subshells.is_empty() && !is_nested;
        let names_function =
            first == "function" || command.end == End::OpenParen && command.words.len() == 1;
        if let Some(name) = &array {
            let items: Vec<Option<String>> = command
                .words
                .iter()
                .filter(|_| !is_nested)
                .map(|word| expand(word, &shell))
                .collect();
            // What is added under a condition is not known to be there.
            let is_sure = blocks == 0 && !is_guarded;
            shell
                .arrays
                .entry(name.clone())
                .or_default()
                .extend(items.into_iter().map(|item| item.filter(|_| is_sure)).take(MAX_ITEMS));
            array = array.filter(|_| is_nested || command.end != End::CloseParen);
            continue;
        } else if let Some(name) = command
            .words
            .last()
            .and_then(|word| word.text.strip_suffix('='))
            .filter(|_| command.end == End::OpenParen)
        {
            if !name.ends_with('+') {
                shell.arrays.remove(name);
            }
            array = Some(name.trim_end_matches('+').into());
            continue;
        }
        let keywords = command.words.iter().take_while(|word| {
            PREFIXES.contains(&&*word.text)
                || OPENS_BLOCK.contains(&&*word.text)
                || word.text == "function"
                || first == "function"
        });
        blocks += keywords.filter(|word| OPENS_BLOCK.contains(&&*word.text)).count();
        blocks = blocks.saturating_sub(usize::from(CLOSES_BLOCK.contains(&first)));
        let is_sure = blocks == 0 && !is_guarded && !is_nested;
        let is_syntax = ["for", "case", "select"].contains(&first) || CLOSES_BLOCK.contains(&first);
        if names_function {
            functions.extend(command.words.iter().map(|word| word.text.clone()));
        } else if !is_case_pattern && !is_syntax {
            let mut own = shell.clone();
            let (assigned, words) = split(&command.words, &mut own, is_sure);
            let program = words.first().cloned().flatten().unwrap_or_default();
            let (is_handled, is_fatal) =
                after_failure(&commands, index, last_work, shell.stops_at_error);
            match program.as_str() {
                _ if is_nested => {}
                _ if words.is_empty() => shell = own.clone(),
                "cd" | "pushd" | "popd" => {
                    let target = words
                        .iter()
                        .skip(1)
                        .find(|word| word.as_deref() != Some("--"))
                        .cloned()
                        .flatten();
                    shell.folder = target
                        .filter(|target| is_sure && target != "-")
                        .and_then(|target| shell.place_of(&target));
                    // Relative paths in variables were relative to the old folder.
                    let is_relative =
                        |value: &&mut String| value.starts_with("./") || *value == ".";
                    shell
                        .variables
                        .values_mut()
                        .filter(is_relative)
                        .for_each(|value| *value = "$".into());
                }
                "set" => {
                    let flag = words
                        .iter()
                        .flatten()
                        .find(|word| word.starts_with(['-', '+']) && word.contains('e'));
                    shell.stops_at_error =
                        flag.map_or(shell.stops_at_error, |flag| flag.starts_with('-'));
                }
                "exit" | "return" => {
                    let is_error = words.get(1).is_some_and(|code| code.as_deref() != Some("0"));
                    shell.is_conditional |= !is_error;
                }
                _ => {}
            }
            found.push(Step {
                is_abandoned: index == last_work && command.end == End::Background && !own.may_fail,
                is_function: functions.contains(&program),
                is_certain: is_sure && !is_handled && !own.is_conditional,
                is_fatal: is_fatal && !own.may_fail,
                here_document: command.here_document.clone(),
                outputs: command.outputs.iter().filter_map(|word| expand(word, &own)).collect(),
                has_open_quote: command.has_open_quote,
                shell: own,
                words,
                assigned,
                redirects,
            });
        }
        if !is_nested {
            is_guarded = match command.end {
                End::Or => true,
                End::And => is_guarded || TESTS.contains(&first),
                End::Pipe | End::OpenParen => is_guarded,
                _ => false,
            };
            match command.end {
                End::OpenParen => subshells.push(shell.clone()),
                End::CloseParen => shell = subshells.pop().unwrap_or(shell),
                _ => {}
            }
        }
    }
    found
}

/// Applies the assignments before a command to `shell`. Returns their names, and the command's own words.
fn split(words: &[Word], shell: &mut Shell, is_sure: bool) -> (Vec<String>, Vec<Option<String>>) {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let mut assigned = Vec::new();
    let mut rest = words;
    let mut is_export = false;
    while let Some((word, after)) = rest.split_first() {
        let is_duration = word.text.trim_end_matches(['s', 'm', 'h', 'd']).parse::<f64>().is_ok();
        is_export |= word.text == "export";
        match word.text.split_once('=').filter(|(name, _)| is_name(name)) {
            Some((name, value)) => {
                let value = expand(&Word { text: value.into(), ..word.clone() }, shell);
                shell.assign(
                    name,
                    value
                        .as_deref()
                        .filter(|value| (is_sure || name == "PYTHONPATH") && !value.contains(' ')),
                );
                assigned.push(name.to_owned());
            }
            // `env -u NAME` takes a value.
            None if word.text == "-u" => {
                rest = after.get(1..).unwrap_or_default();
                continue;
            }
            None if is_export
                || is_duration
                || word.text.starts_with('-')
                || PREFIXES.contains(&&*word.text) => {}
            None => break,
        }
        rest = after;
    }
    let values = |word: &Word| {
        let array = word
            .text
            .strip_prefix("${")
            .and_then(|rest| rest.strip_suffix("[@]}"))
            .and_then(|name| shell.arrays.get(name));
        array.cloned().unwrap_or_else(|| vec![expand(word, shell)])
    };
    (assigned, rest.iter().flat_map(values).collect())
}
