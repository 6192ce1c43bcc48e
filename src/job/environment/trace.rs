//! The tools, scripts and Python programs that a job's commands start, as `tracer` finds them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::mistakes::Mistake;
use crate::inspect::requirement_line::Line;

/// What a Python process is told to run.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    /// A file, by its place.
    Script(String),
    /// A module, as in `python -m`.
    Module(String),
    /// Source text, from `python -c` or a here-document.
    Code(String),
    /// The module behind one of the project's own commands.
    Command(String),
}

/// One start of Python by the job's commands.
#[derive(Clone, Debug, PartialEq)]
pub struct PythonStart {
    pub target: Target,
    /// The current folder when Python starts.
    pub folder: String,
    /// The folders of PYTHONPATH that are inside the job's folder.
    pub search_path: Vec<String>,
    /// True if it always runs, and in the environment that we planned.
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
    pub argument_paths: BTreeSet<String>,
    /// Files that a build or a `source` cannot start without.
    pub inputs: BTreeSet<String>,
    pub mistakes: Vec<Mistake>,
    /// The most GPUs that a step asks for, and the words that ask for them.
    pub gpus: Option<(u32, String)>,
    /// A CUDA toolkit that a Makefile names by its path.
    pub toolkit_path: Option<String>,
    /// The arguments of commands that install packages.
    pub installed: Vec<String>,
    /// True if Python runs in an environment that the job creates or activates by itself.
    pub has_own_environment: bool,
    /// Some step may have installed a tool or a package.
    pub may_install: bool,
    pub sets_python_path: bool,
    /// Some step may have written a module or a script before another uses it.
    pub may_write_code: bool,
    /// The targets that nvcc is always told to compile for, such as `sm_90`.
    pub nvcc_targets: Vec<String>,
    /// Those of builds that also have unknown ones, and so rule out no GPU.
    pub some_nvcc_targets: Vec<String>,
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
