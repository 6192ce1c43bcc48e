//! Follows a shell command, and the scripts that it starts, to the tools and Python programs that it runs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use super::builds;
use super::files::{Files, join, parent};
use super::mistakes::{self, Mistake};
use super::steps::{Step, steps};
use crate::catalog::Catalog;
use crate::checks::setup::enters_an_environment;
use crate::inspect::requirement_line::Line;
use crate::job::command::HARMLESS;
use crate::util::text;

/// Scripts that start scripts are followed this deep, and to this many in all.
const MAX_DEPTH: usize = 8;
const MAX_SCRIPTS: usize = 256;

const SHELLS: [&str; 4] = ["sh", "bash", "dash", "zsh"];
/// They start the Python script among their arguments.
const LAUNCHERS: [&str; 3] = ["torchrun", "accelerate", "deepspeed"];
const LAUNCHER_MODULES: [&str; 6] = [
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
    "deepspeed.launcher.runner",
    "cProfile",
    "pdb",
];
/// They start the command among their arguments.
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
/// They may put a program or a module anywhere.
const MAY_INSTALL: [&str; 12] =
    ["make", "cmake", "git", "tar", "unzip", "cp", "mv", "ln", "dpkg", "eval", "alias", "rsync"];

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Script(String),
    Module(String),
    Code(String),
    /// The module behind one of the project's own commands.
    Command(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct PythonStart {
    pub target: Target,
    pub folder: String,
    /// The folders of PYTHONPATH that are among the job's own.
    pub search_path: Vec<String>,
    /// It always runs, in the environment that we planned.
    pub is_certain: bool,
}

/// What a job's commands start. Places are relative to the job's folder.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// Programs started by name, and whether the job is certain to fail without each.
    pub tools: BTreeMap<String, bool>,
    pub python: Vec<PythonStart>,
    /// Shell scripts that were read, and compiled programs that they may start.
    pub scripts: BTreeSet<String>,
    /// Compiled programs that a script always starts.
    pub programs: BTreeSet<String>,
    /// Files that a script always starts, and that do not exist.
    pub absent: Vec<String>,
    /// The paths among the arguments inside scripts, which may be files that the job reads.
    pub named: BTreeSet<String>,
    /// Files that a build or a `source` cannot start without.
    pub inputs: BTreeSet<String>,
    pub mistakes: Vec<Mistake>,
    /// How many GPUs some step asks for, and the words by which it does.
    pub gpus: Option<(u32, String)>,
    /// A CUDA toolkit that a Makefile names by its path.
    pub toolkit_path: Option<String>,
    /// The arguments of commands that install packages.
    pub installed: Vec<String>,
    /// Python runs in an environment that the job makes or enters by itself.
    pub has_own_environment: bool,
    /// Some step may have installed a tool or a package.
    pub may_install: bool,
    pub sets_python_path: bool,
    /// Some step may have written a module or a script before another uses it.
    pub may_write_code: bool,
    /// The targets that nvcc is always told to compile for, such as `sm_90`.
    pub nvcc_targets: Vec<String>,
}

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

impl Trace {
    /// The packages that the job's own commands install, by their normalised names.
    pub fn installed_names(&self) -> BTreeSet<String> {
        self.installed.iter().filter_map(|word| Line::parse(word, Path::new(""))?.name).collect()
    }

    pub fn installs_torch(&self) -> bool {
        let names = self.installed_names();
        ["torch", "torchvision", "torchaudio", "vllm", "xformers", "unsloth"]
            .iter()
            .any(|name| names.contains(*name))
    }
}

/// Where a shell is, and what it inherits.
#[derive(Clone, Default)]
pub struct Shell {
    /// `None` once it cannot be told.
    pub folder: Option<String>,
    pub variables: BTreeMap<String, String>,
    pub arrays: BTreeMap<String, Vec<Option<String>>>,
    pub search_path: Vec<String>,
    /// The script that it runs.
    pub script: Option<String>,
    pub is_conditional: bool,
    pub may_fail: bool,
    pub stops_at_error: bool,
    /// Otherwise it is `sh`, which on the catalog's images is dash.
    pub is_bash: bool,
    pub depth: usize,
}

impl Shell {
    /// A shell in the job's folder, with the job's variables.
    pub fn new(env: &BTreeMap<String, String>) -> Self {
        let mut shell = Self { folder: Some(String::new()), ..Self::default() };
        env.iter().for_each(|(name, value)| shell.assign(name, Some(value)));
        shell
    }

    pub fn assign(&mut self, name: &str, value: Option<&str>) {
        // A `$` that is left in a word marks it as unknown.
        self.variables.insert(name.into(), value.unwrap_or("$").into());
        if name == "PYTHONPATH" {
            // With a value that cannot be read, the usual two are tried.
            let entries = value.unwrap_or(".:src").split(':');
            self.search_path = entries.filter_map(|entry| self.place_of(entry)).collect();
        }
    }

    pub fn place_of(&self, path: &str) -> Option<String> {
        join(self.folder.as_deref()?, path)
    }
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
            self.trace.mistakes.extend(
                mistakes::local_folder(&step, self.volume)
                    .filter(|_| !self.has_written && !self.has_made_folder),
            );
            self.trace.gpus = self.trace.gpus.take().max(mistakes::gpus_asked_by(&step));
            self.has_made_folder |=
                step.words.first().is_some_and(|word| word.as_deref() == Some("mkdir"));
            if step.shell.script.is_some() || step.shell.is_bash {
                let values =
                    step.words.iter().skip(1).flatten().filter_map(|word| word.rsplit('=').next());
                self.trace.named.extend(
                    values
                        .filter(|value| value.contains(['.', '/']))
                        .filter_map(|value| step.shell.place_of(value)),
                );
            }
            self.step(&step, &step.words);
        }
    }

    fn step(&mut self, step: &Step, words: &[Option<String>]) {
        let Some((program, arguments)) = words.split_first() else { return };
        let known: Vec<&str> = words.iter().flatten().map(String::as_str).collect();
        let Some(program) = program else {
            // As in `$PYTHON train.py`.
            self.trace.may_install = true;
            return self.launcher(step, arguments);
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
            let activated = first
                .filter(|_| [".", "source"].contains(&name))
                .and_then(|path| step.shell.place_of(path));
            self.trace.inputs.extend(
                activated.filter(|_| step.is_certain && step.is_fatal && !self.has_written),
            );
            self.trace.has_own_environment = true;
            self.trace.may_install = true;
            // Its script is still followed, so that it is uploaded with its modules.
            self.launcher(&Step { is_fatal: false, ..step.clone() }, arguments);
        } else if known.contains(&"install") {
            self.install(step, &known);
        } else if is_python(name) && is_on_path {
            self.python(step, arguments);
        } else if is_python(name) {
            self.trace.has_own_environment = true;
            self.trace.may_install = true;
            self.python(&Step { is_fatal: false, ..step.clone() }, arguments);
        } else if SHELLS.contains(&name) {
            let shell = Shell { is_bash: !["sh", "dash"].contains(&name), ..step.shell.clone() };
            self.shell(&Step { shell, ..step.clone() }, arguments);
        } else if [".", "source"].contains(&name) {
            self.file(step, first, true);
            self.trace.may_install = true;
        } else if !is_on_path {
            self.file(step, Some(program), false);
        } else if let Some(module) = self.commands.get(name) {
            self.start(step, Target::Command(module.clone()));
        } else if LAUNCHERS.contains(&name) {
            self.launcher(step, arguments);
        } else if STARTERS.contains(&name) {
            let is_command = |word: &Option<String>| {
                word.as_deref().is_some_and(|word| {
                    is_python(word)
                        || LAUNCHERS.contains(&word)
                        || SHELLS.contains(&word)
                        || word.starts_with("apt")
                })
            };
            let start = arguments.iter().position(is_command).unwrap_or(arguments.len());
            self.step(step, &arguments[start..]);
        } else {
            self.build(step, name, &known);
            let is_known = self.catalog.tools.basic.has(name)
                || self.catalog.tools.knows(name)
                || self.catalog.images.any_provides(name);
            self.trace.may_install |= MAY_INSTALL.contains(&name) || !is_known && !step.is_function;
        }
        self.has_written |= !HARMLESS.contains(&name) || step.redirects;
    }

    fn build(&mut self, step: &Step, name: &str, words: &[&str]) {
        let Some(build) = builds::read(step, name, words, self.files).filter(|_| step.is_certain)
        else {
            return;
        };
        self.trace
            .inputs
            .extend(build.inputs.into_iter().filter(|_| step.is_fatal && !self.has_written));
        self.trace.nvcc_targets.extend(build.targets);
        self.trace.toolkit_path = self.trace.toolkit_path.take().or(build.toolkit);
        // make may find its target up to date, so nothing in the recipe is certain.
        self.follow(&build.recipe, Shell { is_conditional: true, ..step.child() });
    }

    fn install(&mut self, step: &Step, words: &[&str]) {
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

    fn start(&mut self, step: &Step, target: Target) {
        let Some(folder) = step.shell.folder.clone() else { return };
        self.trace.may_write_code |= self.has_written;
        self.trace.python.push(PythonStart {
            target,
            folder,
            search_path: step.shell.search_path.clone(),
            is_certain: step.is_certain && !self.trace.may_install,
        });
    }

    fn python(&mut self, step: &Step, arguments: &[Option<String>]) {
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
                    return value.into_iter().for_each(|code| self.start(step, Target::Code(code)));
                }
                flag if flag.starts_with('-') && flag.ends_with('m') => {
                    let Some(module) = value else { return };
                    if LAUNCHER_MODULES.contains(&module.as_str()) {
                        self.launcher(step, &after[1..]);
                    }
                    return self.start(step, Target::Module(module));
                }
                flag if flag.starts_with('-') => {}
                script => return self.python_script(step, script),
            }
        }
        if let Some(code) = step.here_document.clone() {
            self.start(step, Target::Code(code));
        }
    }

    fn python_script(&mut self, step: &Step, path: &str) {
        match step.shell.place_of(path) {
            Some(place) if self.files.file(&place).is_some() => {
                self.start(step, Target::Script(place))
            }
            Some(place) if self.files.find(&place).is_some() => join(&place, "__main__.py")
                .into_iter()
                .for_each(|main| self.start(step, Target::Script(main))),
            place => self.unreadable(step, place),
        }
    }

    fn unreadable(&mut self, step: &Step, place: Option<String>) {
        // The job's own command has been checked already.
        if step.is_certain && step.is_fatal && !self.has_written && step.shell.depth > 0 {
            self.trace.absent.extend(place);
        }
        self.trace.may_install = true;
    }

    fn launcher(&mut self, step: &Step, arguments: &[Option<String>]) {
        let mut words = arguments.iter().flatten();
        let Some(found) = words.find(|word| {
            word.ends_with(".py") && !word.starts_with('-')
                || ["-m", "--module"].contains(&word.as_str())
        }) else {
            return;
        };
        if !found.starts_with('-') {
            return self.python_script(step, found);
        }
        // The flag may stand apart from the module, so any other word could be an option's value.
        if let Some(module) = words.next().filter(|word| !word.starts_with('-')) {
            self.start(step, Target::Module(module.clone()));
        }
    }

    fn shell(&mut self, step: &Step, arguments: &[Option<String>]) {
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
            Some(Some(script)) if !has_flag('c') => self.file(step, Some(script), true),
            _ => self.trace.may_install = true,
        }
    }

    /// A file of the job that is started, or handed to a shell.
    fn file(&mut self, step: &Step, path: Option<&str>, is_for_shell: bool) {
        let place = path.and_then(|path| step.shell.place_of(path));
        let Some((place, source)) =
            place.clone().zip(place.as_ref().and_then(|place| self.files.file(place)))
        else {
            return self.unreadable(step, place);
        };
        let mut start = Vec::new();
        let _ =
            std::fs::File::open(&source).and_then(|file| file.take(200).read_to_end(&mut start));
        let start = String::from_utf8_lossy(&start);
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
                self.step(&Step { shell, ..step.clone() }, &words);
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
                    self.follow(&text, Shell { script: Some(place), is_bash, ..step.child() })
                }
                Some(_) => {}
                None => self.trace.may_install = true,
            }
        }
    }
}
