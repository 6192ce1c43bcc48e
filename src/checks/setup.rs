//! Guesses whether a job's command changes its own environment. The checks run earlier, so they cannot see such changes.

/// Tools that run a program in their own environment, or load one, when given one of `ENTER_SUBCOMMANDS`.
const ENVIRONMENT_MANAGERS: [&str; 11] = [
    "conda",
    "hatch",
    "mamba",
    "micromamba",
    "module",
    "pdm",
    "pipenv",
    "pixi",
    "poetry",
    "spack",
    "uv",
];
const ENTER_SUBCOMMANDS: [&str; 4] = ["run", "sync", "load", "add"];
/// The word after one of these starts another command.
const BEFORE_A_COMMAND: [&str; 8] = ["{", "then", "else", "do", "-c", "-lc", "-ec", "-xc"];

pub fn may_bring_libraries(command: &str) -> bool {
    command.contains("LD_LIBRARY_PATH") || steps(command).any(|step| step.sets_up())
}

pub fn may_bring_python(command: &str) -> bool {
    command.contains("/bin/python") || steps(command).any(|step| step.sets_up())
}

/// Most installs leave the image's torch as it is, and so do most files that are sourced.
pub fn may_replace_torch(command: &str) -> bool {
    let may_be_torch = |word: &&str| {
        ["-r", "--requirement"].contains(word) || word.contains("torch") || word.contains("vllm")
    };
    steps(command).any(|step| {
        step.enters_an_environment() || step.installs() && step.0.iter().any(may_be_torch)
    })
}

/// Whether the words of one simple command activate an environment, or run something in one.
pub fn enters_an_environment(words: &[&str]) -> bool {
    Step(words.to_vec()).enters_an_environment()
}

/// The words of one simple command. Quotes are removed, so that the argument of `bash -c` is read too.
struct Step<'a>(Vec<&'a str>);

fn steps(command: &str) -> impl Iterator<Item = Step<'_>> {
    command.split(['&', ';', '|', '(', '\n']).map(|step| {
        Step(step.split_whitespace().map(|word| word.trim_matches(['"', '\'', ')'])).collect())
    })
}

impl Step<'_> {
    fn sets_up(&self) -> bool {
        self.installs() || self.sources_a_file() || self.enters_an_environment()
    }

    fn installs(&self) -> bool {
        self.0.contains(&"install")
    }

    fn sources_a_file(&self) -> bool {
        let later = self.0.windows(2).filter(|pair| BEFORE_A_COMMAND.contains(&pair[0]));
        let mut commands = self.0.first().into_iter().chain(later.map(|pair| &pair[1]));
        commands.any(|word| [".", "source"].contains(word))
    }

    fn enters_an_environment(&self) -> bool {
        let names = || self.0.iter().filter_map(|word| word.rsplit('/').next());
        names().any(|name| ["activate", "uvx"].contains(&name))
            || names()
                .skip_while(|name| !ENVIRONMENT_MANAGERS.contains(name))
                .any(|name| ENTER_SUBCOMMANDS.contains(&name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_sets_itself_up_is_known_by_its_words() {
        // Libraries, Python, torch.
        let cases = [
            (". ./env.sh && ./train", [true, true, false]),
            ("cd app; source env.sh; python train.py", [true, true, false]),
            ("bash -c '. /opt/env.sh && ./train'", [true, true, false]),
            ("if [ -f e ]; then . ./e; fi; ./train", [true, true, false]),
            ("(. venv/bin/activate && python train.py)", [true, true, true]),
            ("conda activate ml && python train.py", [true, true, true]),
            ("/opt/conda/bin/conda run -n ml ./train", [true, true, true]),
            ("uv --quiet run train.py", [true, true, true]),
            ("poetry run python train.py", [true, true, true]),
            ("pixi run train", [true, true, true]),
            ("module load cuda/12.4 && ./train", [true, true, true]),
            ("pip install peft && python torch_job.py", [true, true, false]),
            ("pip install \"torch==2.5.1\" && python train.py", [true, true, true]),
            ("pip install -r list.txt; python train.py", [true, true, true]),
            ("LD_LIBRARY_PATH=lib ./train", [true, false, false]),
            ("/opt/venv/bin/python train.py", [false, true, false]),
            ("python train.py --format yuv --source clips --activate-cache", [false; 3]),
            ("cp -r . out && ./train run --no-install x", [false; 3]),
            ("", [false; 3]),
        ];
        for (command, expected) in cases {
            let found = [may_bring_libraries, may_bring_python, may_replace_torch]
                .map(|question| question(command));
            assert_eq!(found, expected, "{command}");
        }
    }
}
