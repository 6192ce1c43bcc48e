//! `run` may be left out, so the first word is a command, a job file or a mistake. This module tells them apart.

use std::ffi::OsString;
use std::path::Path;

use clap::{CommandFactory, Subcommand};

use super::{Cli, Command};
use crate::job::job_file::{JOB_FILE, read_job_file};
use crate::util::{Failure, text};

const GLOBAL_FLAGS: [&str; 3] = ["--json", "-v", "--verbose"];

/// The commands that the first release did not have.
const NEWER_COMMANDS: [&str; 9] =
    ["bug-report", "choose", "dev", "forward", "rerun", "shell", "show", "ssh-config", "sync"];

/// Our commands, and what other tools call them.
const KNOWN_AS: [(&str, &str); 7] = [
    ("down", "stop kill cancel terminate delete rm"),
    ("ps", "status list ls jobs queue"),
    ("pull", "download fetch get cp"),
    ("shell", "ssh connect"),
    ("attach", "wait follow"),
    ("run", "launch up start deploy apply"),
    ("gpus", "prices offers"),
];

/// The first argument that is not a global flag. `args` starts with the program's name.
fn first_word(args: &[OsString]) -> Option<&OsString> {
    args.iter().skip(1).find(|arg| !GLOBAL_FLAGS.iter().any(|flag| arg == flag))
}

fn is_command(word: &OsString) -> bool {
    ["help", "-h", "--help", "-V", "--version"].iter().any(|own| word == own)
        || word.to_str().is_some_and(Command::has_subcommand)
}

/// Whether a command line that starts with a newer command's name ran a job before that command existed.
fn names_a_job(word: &OsString, args: &[OsString]) -> bool {
    let path = Path::new(word);
    let as_run =
        || args.iter().take(1).cloned().chain(["run".into()]).chain(args.iter().skip(1).cloned());
    NEWER_COMMANDS.iter().any(|command| word == command)
        && (path.join(JOB_FILE).is_file() || path.is_file() && read_job_file(path).is_ok())
        && Cli::command().try_get_matches_from(as_run()).is_ok()
}

/// Inserts `run` if no command is named. With no arguments, that happens only where there is a job file.
pub fn with_default_command(mut args: Vec<OsString>) -> Vec<OsString> {
    let means_run = match first_word(&args) {
        Some(word) if names_a_job(word, &args) => {
            eprintln!(
                "note: `{0}` here is a job, so it is run; for the command of that name, leave this folder or name a job",
                word.display()
            );
            true
        }
        Some(word) => !is_command(word),
        None => Path::new(JOB_FILE).exists(),
    };
    if means_run {
        args.insert(1, "run".into());
    }
    args
}

/// The error for a command line whose first word is a mistaken command, as in `gpudeploy ssh last`.
pub fn unknown_first_word(args: &[OsString]) -> Option<Failure> {
    let word = first_word(args)?;
    if is_command(word) || word.to_string_lossy().starts_with('-') {
        return None;
    }
    unknown_command(Path::new(word))
}

/// The error for a word that was probably meant as a command, since no such file exists and it has no extension.
pub fn unknown_command(word: &Path) -> Option<Failure> {
    if word.exists() || word.extension().is_some() {
        return None;
    }
    let word = word.to_str()?;
    let next = match nearest_command(word) {
        _ if word.starts_with("python")
            || ["bash", "sh", "torchrun", "uv", "make"].contains(&word) =>
        {
            format!("to run it on a pod, write `gpudeploy --command '{word} ...'`")
        }
        Some(command) => format!("did you mean `gpudeploy {command}`?"),
        None => "see `gpudeploy --help`".into(),
    };
    let message = format!("`{word}` is not a command, and no job file or folder has that name");
    Some(Failure::input(message, next))
}

fn nearest_command(word: &str) -> Option<String> {
    let known = KNOWN_AS.iter().find(|(_, others)| others.split(' ').any(|other| other == word));
    if let Some((ours, _)) = known {
        return Some((*ours).into());
    }
    let cli = Cli::command();
    let names =
        cli.get_subcommands().filter(|command| !command.is_hide_set()).map(clap::Command::get_name);
    text::nearest(word, names, 1).pop().map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn suggestion(line: &str) -> Option<String> {
        let args: Vec<OsString> = line.split(' ').map(Into::into).collect();
        unknown_first_word(&args).map(|failure| failure.next)
    }

    #[test]
    fn a_mistaken_command_is_answered_with_ours() {
        let cases = [
            ("gpudeploy ssh last", "shell"),
            ("gpudeploy --json cancel last", "down"),
            ("gpudeploy wait last", "attach"),
            ("gpudeploy atach last", "attach"),
        ];
        assert!(suggestion("gpudeploy python a.py").unwrap().contains("--command 'python"));
        for (line, ours) in cases {
            assert_eq!(suggestion(line), Some(format!("did you mean `gpudeploy {ours}`?")));
        }
    }

    #[test]
    fn commands_flags_and_job_files_are_not_mistakes() {
        for line in
            ["gpudeploy down a b", "gpudeploy --bad", "gpudeploy job.toml x", "gpudeploy . x"]
        {
            assert_eq!(suggestion(line), None, "{line}");
        }
    }
}
