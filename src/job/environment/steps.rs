//! Walks through shell text, and tracks its folder, its variables, and which commands are sure to run.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::files::{join, parent};
use super::shell_state::Shell;
use crate::job::shell::{self, End, SimpleCommand, Word};

const OPENS_BLOCK: [&str; 7] = ["if", "while", "until", "for", "case", "select", "{"];
const CLOSES_BLOCK: [&str; 4] = ["fi", "done", "esac", "}"];
/// The word after one of these, and after its options, is the command.
const PREFIXES: [&str; 17] = [
    "if", "while", "until", "{", "then", "elif", "else", "do", "!", "env", "exec", "time", "nohup",
    "nice", "timeout", "stdbuf", "export",
];
/// Commands that test a condition. A command that follows one with `&&` may be meant not to run.
const TESTS: [&str; 7] = ["[", "[[", "test", "command", "which", "type", "grep"];
/// Commands that often end a script, and that do none of its real work.
const FINAL_REPORTS: [&str; 5] = ["echo", "date", "ls", "exit", "printf"];

/// The most items that are read from one line of a bash array.
const MAX_ITEMS: usize = 1000;

/// One command that a shell starts.
#[derive(Clone)]
pub struct Step {
    /// The program and its arguments. `None` is a word whose value is unknown.
    pub words: Vec<Option<String>>,
    /// The variables that it sets.
    pub assigned: Vec<String>,
    pub here_document: Option<String>,
    /// The files that its output is redirected to.
    pub outputs: Vec<String>,
    pub has_open_quote: bool,
    pub shell: Shell,
    /// True if it runs whenever the job does, and its failure is not handled.
    pub is_certain: bool,
    /// True if the job does no useful work after this command fails.
    pub is_fatal: bool,
    /// True if it calls a function that the script defines.
    pub is_function: bool,
    /// True if it runs in the background, and the shell exits right after starting it.
    pub is_abandoned: bool,
    /// True if the script or command that it is part of redirects output to a file.
    pub redirects: bool,
}

impl Step {
    /// The arguments that this step gives to the script `path`, if all of them are known.
    pub fn arguments_of(&self, path: &str) -> Option<Vec<String>> {
        let at = self.words.iter().position(|word| word.as_deref() == Some(path))?;
        // A file that is sourced with none sees those of its caller.
        if at + 1 == self.words.len() && matches!(self.words[0].as_deref(), Some("." | "source")) {
            return self.shell.arguments.clone();
        }
        self.words[at + 1..].iter().cloned().collect()
    }

    /// The shell that this step starts.
    pub fn child(&self) -> Shell {
        Shell {
            is_conditional: !self.is_certain,
            may_fail: !self.is_fatal,
            stops_at_error: false,
            arguments: None,
            depth: self.shell.depth + 1,
            ..self.shell.clone()
        }
    }
}

fn first_word(command: &SimpleCommand) -> &str {
    command.words.first().map_or("", |word| &word.text)
}

fn exits_with_error(command: &SimpleCommand) -> bool {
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
        // An inherited value is outside the job's folder.
        Some("PYTHONPATH") => {
            Some(shell.variables.get("PYTHONPATH").cloned().unwrap_or_else(|| "/".into()))
        }
        Some(name) if name.starts_with(|c: char| c.is_ascii_digit()) => {
            let index = name.parse::<usize>().ok().filter(|_| name.len() == 1)?.checked_sub(1)?;
            let given = shell.arguments.as_ref()?.get(index).map(String::as_str);
            let value = given.or(found.get(2).map(|default| default.as_str()))?;
            (!value.is_empty()).then(|| value.into())
        }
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
    commands: &[SimpleCommand],
    index: usize,
    last_work: usize,
    stops_at_error: bool,
) -> (bool, bool) {
    let is_chained = |command: &SimpleCommand| {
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

/// The commands that `shell` starts when it runs this text.
pub fn steps(text: &str, shell: Shell) -> Vec<Step> {
    let commands = shell::parse(text);
    let does_work = |command: &SimpleCommand| {
        !command.words.is_empty()
            && !command.is_substituted
            && !FINAL_REPORTS.contains(&first_word(command))
    };
    let mut walker = Walker {
        commands: &commands,
        last_work: commands.iter().rposition(does_work).unwrap_or_default(),
        redirects: text.contains('>'),
        shell,
        ..Walker::default()
    };
    for (index, command) in commands.iter().enumerate() {
        if !walker.read_array(command) {
            walker.read_command(command, index);
            walker.apply_operator(command);
        }
    }
    walker.steps
}

/// The state of a walk through one shell text.
#[derive(Default)]
struct Walker<'a> {
    commands: &'a [SimpleCommand],
    /// The index of the last command that does real work.
    last_work: usize,
    redirects: bool,
    shell: Shell,
    steps: Vec<Step>,
    /// The names of the functions that have been defined.
    functions: Vec<String>,
    /// For each open `(`, the state to return to at its `)`.
    outer_shells: Vec<Shell>,
    /// The number of open blocks, such as `if` and `for`.
    open_blocks: usize,
    /// The name of the bash array whose items are being read.
    open_array: Option<String>,
    /// True if the next command runs only after a test succeeds, or after a command fails.
    is_guarded: bool,
}

impl Walker<'_> {
    /// Reads a part of `NAME=(…)` or `NAME+=(…)`. Returns false if the command is something else.
    fn read_array(&mut self, command: &SimpleCommand) -> bool {
        if let Some(name) = self.open_array.clone() {
            if command.is_substituted {
                self.shell.arrays.entry(name).or_default();
                return true;
            }
            // An item that is added under a condition is not known to be there.
            let is_sure = self.open_blocks == 0 && !self.is_guarded;
            let value = |word| expand(word, &self.shell).filter(|_| is_sure);
            let items: Vec<_> = command.words.iter().take(MAX_ITEMS).map(value).collect();
            self.shell.arrays.entry(name).or_default().extend(items);
            if command.end == End::CloseParen {
                self.open_array = None;
            }
            return true;
        }
        let name = command.words.last().and_then(|word| word.text.strip_suffix('='));
        let Some(name) = name.filter(|_| command.end == End::OpenParen) else { return false };
        if !name.ends_with('+') {
            self.shell.arrays.remove(name);
        }
        self.open_array = Some(name.trim_end_matches('+').into());
        true
    }

    fn read_command(&mut self, command: &SimpleCommand, index: usize) {
        let first = first_word(command);
        let keywords = command.words.iter().take_while(|word| {
            PREFIXES.contains(&&*word.text)
                || OPENS_BLOCK.contains(&&*word.text)
                || word.text == "function"
                || first == "function"
        });
        self.open_blocks += keywords.filter(|word| OPENS_BLOCK.contains(&&*word.text)).count();
        if CLOSES_BLOCK.contains(&first) {
            self.open_blocks = self.open_blocks.saturating_sub(1);
        }
        let defines_function =
            first == "function" || command.end == End::OpenParen && command.words.len() == 1;
        let is_case_pattern = command.end == End::CloseParen
            && self.outer_shells.is_empty()
            && !command.is_substituted;
        let is_syntax = ["for", "case", "select"].contains(&first) || CLOSES_BLOCK.contains(&first);
        if defines_function {
            // In its body, `$1` is the function's own.
            self.shell.arguments = None;
            self.functions.extend(command.words.iter().map(|word| word.text.clone()));
        } else if !is_case_pattern && !is_syntax {
            self.add_step(command, index);
        }
    }

    fn add_step(&mut self, command: &SimpleCommand, index: usize) {
        let is_sure = self.open_blocks == 0 && !self.is_guarded && !command.is_substituted;
        let mut own = self.shell.clone();
        let (assigned, words) = apply_assignments(&command.words, &mut own, is_sure);
        let program = words.first().cloned().flatten().unwrap_or_default();
        let (is_handled, is_fatal) =
            after_failure(self.commands, index, self.last_work, self.shell.stops_at_error);
        // A command inside `$(…)` has a shell of its own.
        if !command.is_substituted {
            if words.is_empty() {
                self.shell = own.clone();
            } else {
                apply_builtin(&mut self.shell, &program, &words, is_sure);
            }
        }
        self.steps.push(Step {
            is_abandoned: index == self.last_work
                && command.end == End::Background
                && !own.may_fail,
            is_function: self.functions.contains(&program),
            is_certain: is_sure && !is_handled && !own.is_conditional,
            is_fatal: is_fatal && !own.may_fail,
            here_document: command.here_document.clone(),
            outputs: command.outputs.iter().filter_map(|word| expand(word, &own)).collect(),
            has_open_quote: command.has_open_quote,
            shell: own,
            words,
            assigned,
            redirects: self.redirects,
        });
    }

    /// Applies the operator that ends a command to the commands after it.
    fn apply_operator(&mut self, command: &SimpleCommand) {
        if command.is_substituted {
            return;
        }
        self.is_guarded = match command.end {
            End::Or => true,
            End::And => self.is_guarded || TESTS.contains(&first_word(command)),
            End::Pipe | End::OpenParen => self.is_guarded,
            _ => false,
        };
        if command.end == End::OpenParen {
            self.outer_shells.push(self.shell.clone());
        } else if command.end == End::CloseParen
            && let Some(outer) = self.outer_shells.pop()
        {
            self.shell = outer;
        }
    }
}

/// Applies a command that changes the shell itself, such as `cd`. `is_sure` is true if the command always runs.
fn apply_builtin(shell: &mut Shell, program: &str, words: &[Option<String>], is_sure: bool) {
    match program {
        "cd" | "pushd" | "popd" => {
            let target = words.iter().skip(1).find(|word| word.as_deref() != Some("--"));
            shell.folder = target
                .and_then(Option::as_deref)
                .filter(|target| is_sure && *target != "-")
                .and_then(|target| shell.place_of(target));
            // Relative paths in variables were relative to the old folder, so they become unknown.
            for value in shell.variables.values_mut() {
                if value.starts_with("./") || value == "." {
                    *value = "$".into();
                }
            }
        }
        "shift" => shell.arguments = None,
        "set" => {
            let is_option =
                |word: &str| word != "--" && word.starts_with(['-', '+']) || word == "pipefail";
            if !words[1..].iter().all(|word| word.as_deref().is_some_and(is_option)) {
                shell.arguments = None;
            }
            let is_error_flag = |word: &&String| word.starts_with(['-', '+']) && word.contains('e');
            if let Some(flag) = words.iter().flatten().find(is_error_flag) {
                shell.stops_at_error = flag.starts_with('-');
            }
        }
        "exit" | "return" => {
            let is_error = words.get(1).is_some_and(|code| code.as_deref() != Some("0"));
            shell.is_conditional |= !is_error;
        }
        _ => {}
    }
}

/// Applies the assignments before a command to `shell`. Returns their names, and the command's own words.
fn apply_assignments(
    words: &[Word],
    shell: &mut Shell,
    is_sure: bool,
) -> (Vec<String>, Vec<Option<String>>) {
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
