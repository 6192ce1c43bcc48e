//! Follows a shell command, and the scripts that it starts, to the tools and Python programs that it runs.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use super::files::{Files, join, parent};
use super::shell_state::Shell;
use super::steps::{Step, steps};
use super::trace::{PythonStart, Target, Trace};
use super::{builds, mistakes};
use crate::catalog::Catalog;
use crate::checks::setup::enters_an_environment;
use crate::job::command::HARMLESS;
use crate::util::text;

/// Limits on scripts that start other scripts: how deep they are followed, and how many in all.
const MAX_DEPTH: usize = 8;
const MAX_SCRIPTS: usize = 256;

const SHELLS: [&str; 4] = ["sh", "bash", "dash", "zsh"];
/// Programs that start the Python script among their arguments.
const LAUNCHERS: [&str; 3] = ["torchrun", "accelerate", "deepspeed"];
const LAUNCHER_MODULES: [&str; 6] = [
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
    "deepspeed.launcher.runner",
    "cProfile",
    "pdb",
];
/// Programs that start the command among their arguments.
const STARTERS: [&str; 11] = [
    "mpirun",
    "mpiexec",
    "srun",
    "nsys",
    "ncu",
    "sudo",
    "taskset",
    "numactl",
    "xargs",
    "xvfb-run",
    "horovodrun",
];
/// Commands that may put a program or a module anywhere.
const MAY_INSTALL: [&str; 12] =
    ["make", "cmake", "git", "tar", "unzip", "cp", "mv", "ln", "dpkg", "eval", "alias", "rsync"];

/// Builds a [`Trace`], one shell command at a time.
pub struct Tracer<'a> {
    pub files: &'a Files,
    pub catalog: &'a Catalog,
    /// The project's own commands, each with its module.
    pub commands: &'a BTreeMap<String, String>,
    /// Where the job's network volume is mounted.
    pub volume: Option<&'a Path>,
    pub trace: Trace,
    /// Some step so far may have written a file.
    pub has_written: bool,
    /// Some step so far has set LD_LIBRARY_PATH.
    pub sets_library_path: bool,
    pub has_made_folder: bool,
}

fn is_python(name: &str) -> bool {
    name.strip_prefix("python")
        .is_some_and(|rest| rest.chars().all(|c| c.is_ascii_digit() || c == '.'))
}

impl Tracer<'_> {
    pub fn follow(&mut self, text: &str, shell: Shell) {
        for step in steps(text, shell) {
            let sets = |name: &str| step.assigned.iter().any(|assigned| assigned == name);
            self.trace.may_install |= sets("PATH");
            self.trace.sets_python_path |= sets("PYTHONPATH");
            self.sets_library_path |= sets("LD_LIBRARY_PATH");
            let could_exist = |folder: &str| {
                self.has_written || self.has_made_folder || self.files.will_have_folder(folder)
            };
            let mistake = mistakes::in_step(&step, could_exist);
            self.trace.mistakes.extend(mistake);
            if !self.has_written && !self.has_made_folder {
                self.trace.mistakes.extend(mistakes::local_folder(&step, self.volume));
            }
            self.trace.gpus = self.trace.gpus.take().max(mistakes::gpus_asked_by(&step));
            self.has_made_folder |=
                step.words.first().is_some_and(|word| word.as_deref() == Some("mkdir"));
            if step.shell.script.is_some() || step.shell.is_bash {
                let values =
                    step.words.iter().skip(1).flatten().filter_map(|word| word.rsplit('=').next());
                self.trace.argument_paths.extend(
                    values
                        .filter(|value| value.contains(['.', '/']))
                        .filter_map(|value| step.shell.place_of(value)),
                );
            }
            self.follow_step(&step, &step.words);
        }
    }

    /// Records one command. `words` is the step's words, or the part of them that a wrapper such as `sudo` runs.
    fn follow_step(&mut self, step: &Step, words: &[Option<String>]) {
        let Some((program, arguments)) = words.split_first() else { return };
        let known: Vec<&str> = words.iter().flatten().map(String::as_str).collect();
        let Some(program) = program else {
            // As in `$PYTHON train.py`.
            self.trace.may_install = true;
            return self.follow_launcher(step, arguments);
        };
        let name = program.rsplit('/').next().unwrap_or_default();
        let is_on_path = !program.contains('/')
            || ["/usr/bin", "/usr/local/bin", "/bin"].contains(&parent(program));
        if is_on_path && !step.is_function {
            let is_needed = step.is_certain && step.is_fatal && !self.trace.may_install;
            *self.trace.tools.entry(name.into()).or_default() |= is_needed;
        }
        let first = arguments.first().and_then(Option::as_deref);
        if enters_an_environment(&known) {
            self.enter_environment(step, name, arguments);
        } else if known.contains(&"install") {
            self.record_install(step, &known);
        } else if is_python(name) && is_on_path {
            self.follow_python(step, arguments);
        } else if is_python(name) {
            self.trace.has_own_environment = true;
            self.trace.may_install = true;
            self.follow_python(&Step { is_fatal: false, ..step.clone() }, arguments);
        } else if SHELLS.contains(&name) {
            let shell = Shell { is_bash: !["sh", "dash"].contains(&name), ..step.shell.clone() };
            self.follow_shell(&Step { shell, ..step.clone() }, arguments);
        } else if [".", "source"].contains(&name) {
            self.follow_file(step, first, true);
            self.trace.may_install = true;
        } else if !is_on_path {
            self.follow_file(step, Some(program), false);
        } else if let Some(module) = self.commands.get(name) {
            self.record_python_start(step, Target::Command(module.clone()));
        } else if LAUNCHERS.contains(&name) {
            self.follow_launcher(step, arguments);
        } else if STARTERS.contains(&name) {
            self.follow_wrapped_command(step, arguments);
        } else {
            self.follow_build(step, name, &known);
            let is_known = self.catalog.tools.basic.has(name)
                || self.catalog.tools.knows(name)
                || self.catalog.images.any_provides(name);
            self.trace.may_install |= MAY_INSTALL.contains(&name) || !is_known && !step.is_function;
        }
        self.has_written |= !HARMLESS.contains(&name) || step.redirects;
    }

    /// Follows a command that activates or creates a Python environment of the job's own.
    fn enter_environment(&mut self, step: &Step, name: &str, arguments: &[Option<String>]) {
        let first = arguments.first().and_then(Option::as_deref);
        let activated = first
            .filter(|_| [".", "source"].contains(&name))
            .and_then(|path| step.shell.place_of(path));
        self.trace
            .inputs
            .extend(activated.filter(|_| step.is_certain && step.is_fatal && !self.has_written));
        self.trace.has_own_environment = true;
        self.trace.may_install = true;
        // Its script is still followed, so that it is uploaded with its modules.
        self.follow_launcher(&Step { is_fatal: false, ..step.clone() }, arguments);
    }

    /// Follows the command that one of the `STARTERS` runs.
    fn follow_wrapped_command(&mut self, step: &Step, arguments: &[Option<String>]) {
        let is_command = |word: &Option<String>| {
            word.as_deref().is_some_and(|word| {
                is_python(word)
                    || LAUNCHERS.contains(&word)
                    || SHELLS.contains(&word)
                    || word.starts_with("apt")
            })
        };
        let start = arguments.iter().position(is_command).unwrap_or(arguments.len());
        self.follow_step(step, &arguments[start..]);
    }

    fn follow_build(&mut self, step: &Step, name: &str, words: &[&str]) {
        let Some(build) = builds::read(step, name, words, self.files).filter(|_| step.is_certain)
        else {
            return;
        };
        self.trace
            .inputs
            .extend(build.inputs.into_iter().filter(|_| step.is_fatal && !self.has_written));
        self.trace.nvcc_targets.extend(build.targets);
        self.trace.some_nvcc_targets.extend(build.some_targets);
        self.trace.toolkit_path = self.trace.toolkit_path.take().or(build.toolkit);
        // make may find its target up to date, so nothing in the recipe is certain.
        self.follow(&build.recipe, Shell { is_conditional: true, ..step.child() });
    }

    fn record_install(&mut self, step: &Step, words: &[&str]) {
        self.trace.may_install = true;
        self.trace.installed.extend(words.iter().map(|word| word.to_string()));
        for pair in words.windows(2).filter(|pair| ["-r", "--requirement"].contains(&pair[0])) {
            let file = step.shell.place_of(pair[1]).and_then(|place| self.files.file(&place));
            match file.and_then(|file| text::read(&file).ok()) {
                Some(list) => self.trace.installed.extend(list.lines().map(String::from)),
                None => self.trace.has_own_environment = true,
            }
        }
    }

    fn record_python_start(&mut self, step: &Step, target: Target) {
        let Some(folder) = step.shell.folder.clone() else { return };
        self.trace.may_write_code |= self.has_written;
        self.trace.python.push(PythonStart {
            target,
            folder,
            search_path: step.shell.search_path.clone(),
            is_certain: step.is_certain && !self.trace.may_install,
        });
    }

    fn follow_python(&mut self, step: &Step, arguments: &[Option<String>]) {
        let mut rest = arguments;
        while let Some((Some(word), after)) = rest.split_first() {
            let value = after.first().cloned().flatten();
            rest = after;
            match word.as_str() {
                "-W" | "-X" => rest = after.get(1..).unwrap_or_default(),
                "-" => break,
                flag if flag.starts_with("--") => {}
                flag if flag.starts_with("-W") || flag.starts_with("-X") => {}
                flag if flag.starts_with('-') && flag.ends_with('c') => {
                    if let Some(code) = value {
                        self.record_python_start(step, Target::Code(code));
                    }
                    return;
                }
                flag if flag.starts_with('-') && flag.ends_with('m') => {
                    let Some(module) = value else { return };
                    if LAUNCHER_MODULES.contains(&module.as_str()) {
                        self.follow_launcher(step, &after[1..]);
                    }
                    return self.record_python_start(step, Target::Module(module));
                }
                flag if flag.starts_with('-') => {}
                script => return self.follow_python_script(step, script),
            }
        }
        if let Some(code) = step.here_document.clone() {
            self.record_python_start(step, Target::Code(code));
        }
    }

    fn follow_python_script(&mut self, step: &Step, path: &str) {
        match step.shell.place_of(path) {
            Some(place) if self.files.file(&place).is_some() => {
                self.record_python_start(step, Target::Script(place))
            }
            Some(place) if self.files.find(&place).is_some() => {
                if let Some(main) = join(&place, "__main__.py") {
                    self.record_python_start(step, Target::Script(main));
                }
            }
            place => self.record_missing_file(step, place),
        }
    }

    /// Records a file that is started, but that we cannot find.
    fn record_missing_file(&mut self, step: &Step, place: Option<String>) {
        // The job's own command has been checked already.
        if step.is_certain && step.is_fatal && !self.has_written && step.shell.depth > 0 {
            self.trace.absent.extend(place);
        }
        self.trace.may_install = true;
    }

    fn follow_launcher(&mut self, step: &Step, arguments: &[Option<String>]) {
        let mut words = arguments.iter().flatten();
        let Some(found) = words.find(|word| {
            word.ends_with(".py") && !word.starts_with('-')
                || ["-m", "--module"].contains(&word.as_str())
        }) else {
            return;
        };
        if !found.starts_with('-') {
            return self.follow_python_script(step, found);
        }
        // Only the word right after the flag is taken as the module. A later word could be an option's value.
        if let Some(module) = words.next().filter(|word| !word.starts_with('-')) {
            self.record_python_start(step, Target::Module(module.clone()));
        }
    }

    fn follow_shell(&mut self, step: &Step, arguments: &[Option<String>]) {
        let is_flag = |word: &&Option<String>| {
            word.as_ref().is_some_and(|word| word.starts_with('-') || word == "pipefail")
        };
        let flags: Vec<&String> = arguments.iter().take_while(is_flag).flatten().collect();
        let has_flag = |letter| {
            flags.iter().any(|flag| {
                flag.starts_with('-') && !flag.starts_with("--") && flag.contains(letter)
            })
        };
        match arguments.get(flags.len()) {
            Some(Some(text)) if has_flag('c') && step.shell.depth < MAX_DEPTH => {
                self.follow(text, Shell { stops_at_error: has_flag('e'), ..step.child() })
            }
            Some(Some(script)) if !has_flag('c') => self.follow_file(step, Some(script), true),
            _ => self.trace.may_install = true,
        }
    }

    /// Follows a file of the job that is executed, or that is given to a shell.
    fn follow_file(&mut self, step: &Step, path: Option<&str>, is_for_shell: bool) {
        let place = path.and_then(|path| step.shell.place_of(path));
        let Some((place, source)) =
            place.clone().zip(place.as_ref().and_then(|place| self.files.file(place)))
        else {
            return self.record_missing_file(step, place);
        };
        let start = start_of(&source);
        let shebang =
            start.strip_prefix("#!").and_then(|rest| rest.lines().next()).filter(|_| !is_for_shell);
        let interpreter: Vec<&str> = shebang
            .iter()
            .flat_map(|line| line.split_whitespace())
            .filter(|word| !word.ends_with("/env") && *word != "-S")
            .collect();
        let is_shell = |word: &&str| SHELLS.contains(&word.rsplit('/').next().unwrap_or_default());
        if start.starts_with("\x7fELF") {
            if step.is_certain
                && !self.trace.may_install
                && !self.sets_library_path
                && step.shell.script.is_some()
            {
                self.trace.programs.insert(place);
            } else if step.shell.script.is_some() {
                self.trace.scripts.insert(place);
            }
        } else if !interpreter.first().is_none_or(is_shell) {
            let words: Vec<Option<String>> =
                interpreter.into_iter().chain(path).map(|word| Some(word.into())).collect();
            if step.shell.depth < MAX_DEPTH {
                let shell = Shell { depth: step.shell.depth + 1, ..step.shell.clone() };
                self.follow_step(&Step { shell, ..step.clone() }, &words);
            }
        } else {
            self.trace.mistakes.extend(mistakes::in_script(
                &place,
                &source,
                &start,
                step,
                is_for_shell,
            ));
            let is_bash = interpreter
                .first()
                .map_or(step.shell.is_bash, |shell| !shell.ends_with("/sh") && *shell != "sh");
            let is_within_limits =
                step.shell.depth < MAX_DEPTH && self.trace.scripts.len() < MAX_SCRIPTS;
            let is_new = self.trace.scripts.insert(place.clone());
            match text::read(&source).ok().filter(|_| is_within_limits) {
                Some(text) if is_new => {
                    let arguments = path.and_then(|path| step.arguments_of(path));
                    self.follow(
                        &text,
                        Shell { script: Some(place), is_bash, arguments, ..step.child() },
                    )
                }
                Some(_) => {}
                None => self.trace.may_install = true,
            }
        }
    }
}

/// Enough of a file to show its format or its `#!` line.
fn start_of(file: &std::path::Path) -> String {
    let mut start = Vec::new();
    let _ = std::fs::File::open(file).and_then(|file| file.take(200).read_to_end(&mut start));
    String::from_utf8_lossy(&start).into_owned()
}
