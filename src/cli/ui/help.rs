//! `--help` with commands grouped by task, shell completions and man pages. All come from the clap definitions.

use std::path::Path;

use clap::{Command, CommandFactory};
use serde_json::json;

use super::output::Output;
use crate::cli::Cli;
use crate::util::{OrFail, Result};

/// Each task, with one example for each of its commands. An example starts with the command's name.
const TASKS: [(&str, &[&str]); 8] = [
    (
        "Run a job",
        &[
            "run --command './train --epochs 10' --output model.bin --max-cost 5",
            "plan --command ./train --min-vram 24",
            "init my-project",
            "sweep --param lr=1e-4,3e-4 --max-cost 10 --metric loss:lower",
            "export kubernetes --tag trainer:1",
        ],
    ),
    (
        "Return to a run",
        &[
            "ps --all",
            "show last",
            "logs last -f",
            "attach last",
            "exec last -- nvidia-smi",
            "pull last --into results",
            "monitor last",
            "rerun last --param lr=3e-4",
        ],
    ),
    (
        "Work on a pod",
        &[
            "dev --gpu-type L4 --upload .",
            "shell last",
            "sync last --watch",
            "forward last 8888",
            "ssh-config last",
        ],
    ),
    (
        "Check before you pay",
        &[
            "gpus H100",
            "inspect ./train",
            "check ./train --gpu-type H100 --driver 535",
            "doctor ./train",
            "diagnose train.log",
        ],
    ),
    (
        "Move to another GPU",
        &[
            "validate --from A6000 --to L40S",
            "compare --baseline old.log --candidate new.log",
            "adopt",
            "rollback",
        ],
    ),
    (
        "Choose GPUs and settings",
        &[
            "choose --trial './train --steps 200' --max-cost 1",
            "tune --gpu-type L4 --into .",
            "matrix",
            "fit Qwen/Qwen2.5-7B-Instruct --users 4",
            "bench http://localhost:8000",
        ],
    ),
    (
        "Control costs",
        &["cost --by day", "extend last --max-cost 20", "down --all", "gc --dry-run"],
    ),
    (
        "Set up and report problems",
        &["selftest --max-cost 0.25", "completions bash", "bug-report last --into ."],
    ),
];

const FIRST_STEPS: &str = "\
`gpudeploy COMMAND --help` has an example. The word `run` may be left out:
  gpudeploy --command './train --epochs 10' --output model.bin --max-cost 5
  gpudeploy --gpu-type L40S       rent one, check it, and terminate it
  gpudeploy job.toml --rehearse   try a job for free, on a simulator";

fn name_in(example: &str) -> &str {
    example.split(' ').next().unwrap_or(example)
}

/// The clap command, with the task listing and the examples added.
pub fn command() -> Command {
    let mut command = Cli::command();
    let mut listing = String::new();
    let styles = command.get_styles().clone();
    let header = styles.get_header();
    let literal = styles.get_literal();
    for (task, examples) in TASKS {
        listing += &format!("{header}{task}:{header:#}\n");
        for example in examples {
            let name = name_in(example);
            // Not every platform has every command.
            let Some(subcommand) = command.find_subcommand(name) else { continue };
            let about = subcommand.get_about().map(ToString::to_string);
            listing += &format!("  {literal}{name:12}{literal:#} {}\n", about.unwrap_or_default());
            command = command.mut_subcommand(name, |subcommand| {
                subcommand.after_help(format!("Example:\n  gpudeploy {example}"))
            });
        }
        listing += "\n";
    }
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{listing}{header}Options:{header:#}\n{{options}}{{after-help}}"
    );
    command.help_template(template).after_help(FIRST_STEPS)
}

/// The arguments of `completions`.
#[derive(clap::Args)]
pub struct CompletionArgs {
    /// The shell to print the completion script for
    shell: clap_complete::Shell,
}

pub fn completions(args: CompletionArgs) -> Output {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command(), "gpudeploy", &mut script);
    let script = String::from_utf8_lossy(&script);
    Output::verbatim(json!({ "script": script }), script)
}

pub fn write_man_pages(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command(), folder))
        .or_fail(folder.display(), "name a folder that you can write")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) {
        let words = shlex::split(line).unwrap().into_iter().map(Into::into).collect();
        if let Err(error) =
            command().try_get_matches_from(crate::cli::default_command::with_default_command(words))
        {
            panic!("{line}: {error}");
        }
    }

    #[test]
    fn every_command_is_under_one_task_with_an_example_that_parses() {
        let cli = Cli::command();
        let examples = TASKS.iter().flat_map(|(_, examples)| *examples);
        examples.clone().for_each(|example| parse(&format!("gpudeploy {example}")));
        let mut listed: Vec<&str> = examples.map(|example| name_in(example)).collect();
        let mut commands: Vec<&str> = cli
            .get_subcommands()
            .filter(|command| !command.is_hide_set())
            .map(Command::get_name)
            .collect();
        listed.sort();
        commands.sort();
        assert_eq!(listed, commands);
    }

    #[test]
    fn every_help_page_fits_80_columns() {
        let mut root = command();
        root.build();
        let visible = root.get_subcommands().filter(|command| !command.is_hide_set());
        for mut page in visible.chain([&root]).cloned() {
            let help = format!("{}\n{}", page.render_help(), page.render_long_help());
            for line in help.lines() {
                assert!(line.chars().count() <= 80, "{}: {line}", page.get_name());
            }
        }
    }

    #[test]
    fn every_argument_says_what_it_is() {
        for command in Cli::command().get_subcommands().filter(|command| !command.is_hide_set()) {
            for arg in command.get_arguments().filter(|arg| !arg.is_hide_set()) {
                let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
                let is_described = !help.is_empty() && !help.starts_with("[default");
                assert!(is_described, "{} {}", command.get_name(), arg.get_id());
            }
        }
    }
}
