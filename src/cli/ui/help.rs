//! `--help` by task and with examples, and what else is made from the one definition of the commands.

use std::path::Path;

use clap::{Command, CommandFactory};
use serde_json::json;

use super::output::Output;
use crate::cli::Cli;
use crate::util::{OrFail, Result};

/// Each task's commands, as an example of each. An example's first word is its command.
const TASKS: [(&str, &[&str]); 7] = [
    (
        "Run a job",
        &[
            "run --gpu-type L40S --command './train --epochs 10' --output model.bin --max-cost 5",
            "plan --command ./train --min-vram 24",
            "init my-project",
            "sweep --param lr=1e-4,3e-4 --parallel 2 --max-cost 10 --metric loss:lower",
            "export kubernetes --tag trainer:1",
        ],
    ),
    (
        "Come back to a run",
        &[
            "ps --all",
            "logs last -f",
            "attach last",
            "exec last -- nvidia-smi",
            "pull last --into results",
            "monitor last",
        ],
    ),
    (
        "Know before paying",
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
        "Size the work",
        &[
            "tune --gpu-type L4 --into .",
            "matrix",
            "fit Qwen/Qwen2.5-7B-Instruct --users 4",
            "bench http://localhost:8000",
        ],
    ),
    (
        "Mind the money",
        &["cost --by day", "extend last --max-cost 20", "down --all", "gc --dry-run"],
    ),
    ("Set up", &["selftest --max-cost 0.25", "completions bash", "bug-report last --into ."]),
];

const FIRST_STEPS: &str = "\
`run` may be left out, and `gpudeploy COMMAND --help` has an example of each command:
  gpudeploy --command './train --epochs 10' --output model.bin --max-cost 5
  gpudeploy --gpu-type L40S       rent one, validate it, and end it
  gpudeploy job.toml --rehearse   try a job for free, on a simulator";

fn name_in(example: &str) -> &str {
    example.split(' ').next().unwrap_or(example)
}

pub fn command() -> Command {
    let (mut command, mut listing) = (Cli::command(), String::new());
    let styles = command.get_styles().clone();
    let (header, literal) = (styles.get_header(), styles.get_literal());
    for (task, examples) in TASKS {
        listing += &format!("{header}{task}:{header:#}\n");
        for example in examples {
            let name = name_in(example);
            // Not every platform has every command.
            let Some(own) = command.find_subcommand(name) else { continue };
            let about = own.get_about().map(ToString::to_string);
            listing += &format!("  {literal}{name:12}{literal:#} {}\n", about.unwrap_or_default());
            command = command.mut_subcommand(name, |own| {
                own.after_help(format!("Example:\n  gpudeploy {example}"))
            });
        }
        listing += "\n";
    }
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{listing}{header}Options:{header:#}\n{{options}}{{after-help}}"
    );
    command.help_template(template).after_help(FIRST_STEPS)
}

#[derive(clap::Args)]
pub struct CompletionArgs {
    shell: clap_complete::Shell,
}

pub fn completions(args: CompletionArgs) -> Output {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command(), "gpudeploy", &mut script);
    let script = String::from_utf8_lossy(&script);
    Output::new(json!({ "script": script }), script)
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
        if let Err(error) = command().try_get_matches_from(crate::cli::with_default_command(words))
        {
            panic!("{line}: {error}");
        }
    }

    #[test]
    fn every_command_is_under_one_task_with_an_example_that_parses() {
        let (cli, examples) = (Cli::command(), TASKS.iter().flat_map(|(_, examples)| *examples));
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
}
