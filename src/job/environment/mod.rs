//! What a job needs on its pod besides a GPU: tools, a Python and packages, and how each is provided.
//!
//! [`Environment::read`] follows the job's commands and imports through its files. `survey` then resolves the packages,
//! and `check` reports what the pod would lack. A *list* is a requirements file of any kind, or the `packages` setting.

mod base;
mod builds;
mod check;
mod cmake;
mod files;
mod image_choice;
mod imports;
mod install_plan;
pub mod install_settings;
mod micromamba;
mod mistakes;
mod packages;
mod shell_state;
mod steps;
mod survey;
#[cfg(test)]
mod tests;
mod trace;
mod tracer;

use std::collections::BTreeMap;
use std::path::Path;

pub use check::is_provided_by;
pub use files::Files;
pub use image_choice::PYTORCH_TOOL;
pub use imports::Imports;
pub use trace::Trace;

use super::gitignored::is_ignored;
use super::programs::UploadPlan;
use crate::catalog::Catalog;
use crate::cuda::Version;
use crate::inspect::python::project::{Project, is_installable, pinned_python};
use crate::inspect::python::source::Certainty;
use crate::inspect::requirements::{Kind, Requirements};
use crate::protocol::Install;
use crate::util::{Cause, Exit, Failure, Result};
use shell_state::Shell;
use tracer::Tracer;

/// The usual names of requirements files, from the one that pins versions most exactly to the least.
pub const LIST_NAMES: [&str; 5] =
    ["uv.lock", "requirements.txt", "environment.yml", "environment.yaml", "pyproject.toml"];

/// What can be learned about a job's environment from its files alone.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    pub trace: Trace,
    pub imports: Imports,
    /// The file that the `requirements` setting names.
    pub list: Option<Requirements>,
    /// The `packages` setting.
    pub packages: Option<Requirements>,
    pub project: Option<LocalProject>,
    /// The version in the project's .python-version.
    pub pinned_python: Option<Version>,
    /// A requirements file that is in the job's folder, but that the job does not name.
    pub unnamed_list: Option<&'static str>,
    /// Files that the job starts or imports, and that .gitignore keeps out of the uploads.
    pub ignored_code: Vec<(String, Certainty)>,
    /// Files that a build or a `source` needs and that are not uploaded, each with whether it exists on this machine.
    pub missing_inputs: Vec<(String, bool)>,
}

/// The user's own Python project: a folder with a pyproject.toml or a setup.py.
#[derive(Clone, Debug)]
pub struct LocalProject {
    /// The project's place on the pod.
    pub folder: String,
    pub facts: Project,
    pub is_uploaded: bool,
}

/// The parts of a job that decide its environment.
pub struct JobParts<'a> {
    pub install: &'a Install,
    /// The trial and the command.
    pub commands: Vec<&'a str>,
    pub env: &'a BTreeMap<String, String>,
    /// The requirements file's place on the pod, and its content.
    pub list: Option<(String, Requirements)>,
    /// The local folder that the paths in the commands start from.
    pub base: &'a Path,
    /// The local folder that the paths in `packages` start from.
    pub packages_base: &'a Path,
    pub force: bool,
}

/// Finds what `setup` and then the commands start, and what their Python code imports.
pub fn follow(
    setup: Option<&str>,
    commands: &[&str],
    env: &BTreeMap<String, String>,
    volume: Option<&Path>,
    project: Option<&LocalProject>,
    files: &Files,
    catalog: &Catalog,
) -> (Trace, Imports) {
    let no_commands = BTreeMap::new();
    let own_commands = project.map_or(&no_commands, |project| &project.facts.scripts);
    let trace = Trace {
        may_install: env.contains_key("PATH"),
        sets_python_path: env.contains_key("PYTHONPATH"),
        ..Trace::default()
    };
    let mut tracer = Tracer {
        files,
        catalog,
        commands: own_commands,
        volume,
        trace,
        has_written: false,
        sets_library_path: false,
        has_made_folder: false,
    };
    if let Some(setup) = setup {
        tracer.follow(setup, Shell { stops_at_error: true, is_bash: true, ..Shell::new(env) });
    }
    for command in commands {
        tracer.follow(command, Shell::new(env));
    }
    let imports = imports::follow(
        &tracer.trace.python,
        project.map(|project| &*project.folder),
        files,
        &catalog.python,
    );
    (tracer.trace, imports)
}

impl LocalProject {
    pub fn find(folder: &str, files: &Files) -> Option<Self> {
        let file =
            |name: &str| files::join(folder, name).filter(|place| files.file(place).is_some());
        let main_file = file("pyproject.toml").or_else(|| file("setup.py"))?;
        Some(Self {
            facts: Project::read(files.file(&main_file)?.parent()?)?,
            // A pyproject.toml is also uploaded alone, as a list of requirements.
            is_uploaded: files.is_uploaded(&main_file) && files.has_uploaded_sources(folder),
            folder: folder.into(),
        })
    }
}

impl Environment {
    /// Reads the job's files. Also adds the scripts, modules and programs that the job uses to `upload_plan`.
    pub fn read(parts: JobParts, upload_plan: &mut UploadPlan, catalog: &Catalog) -> Result<Self> {
        let specs = &parts.install.packages;
        let packages =
            (!specs.is_empty()).then(|| Requirements::of_packages(specs, parts.packages_base));
        if let Some(packages) = &packages {
            upload_plan.upload_included_files(packages, "packages")?;
        }
        if parts.list.as_ref().is_some_and(|(_, list)| list.kind == Kind::Conda) {
            micromamba::upload(upload_plan, parts.base, parts.force)?;
        }
        let listing = upload_plan.list()?;
        let files = Files::new(&upload_plan.uploads, &listing, parts.base);
        let project_folder = match &parts.list {
            Some((place, list)) if matches!(list.kind, Kind::Project | Kind::Lock) => {
                files::parent(place)
            }
            _ => "",
        };
        let project = LocalProject::find(project_folder, &files);
        let (trace, imports) = follow(
            parts.install.setup.as_deref(),
            &parts.commands,
            parts.env,
            upload_plan.volume.as_deref(),
            project.as_ref(),
            &files,
            catalog,
        );

        let ignored_code = upload_code(&trace, &imports, &files, upload_plan)?;
        upload_programs(&trace, &files, parts.base, upload_plan)?;
        let missing_inputs = missing_inputs(&trace, &files, upload_plan);

        let list = parts.list.map(|(_, list)| list);
        list.iter().chain(&packages).try_for_each(check_sources)?;
        let pinned =
            list.iter().map(Requirements::folder).chain([parts.base]).find_map(pinned_python);
        let is_usable = |name: &&str| {
            parts.base.join(name).is_file() && Requirements::read(&parts.base.join(name)).is_ok()
        };
        let uses_python =
            !trace.python.is_empty() || trace.tools.keys().any(|tool| tool.starts_with("python"));
        Ok(Self {
            pinned_python: pinned.filter(|_| uses_python || list.is_some() || packages.is_some()),
            unnamed_list: LIST_NAMES
                .into_iter()
                .filter(|_| list.is_none() && uses_python)
                .find(is_usable),
            packages,
            trace,
            imports,
            list,
            project,
            ignored_code,
            missing_inputs,
        })
    }

    pub fn lists(&self) -> Vec<&Requirements> {
        self.list.iter().chain(&self.packages).collect()
    }

    /// Whether the job is sure to start the Python that we set up. That Python's packages then count as part of its program.
    pub fn always_starts_python(&self) -> bool {
        !self.trace.has_own_environment && self.trace.python.iter().any(|start| start.is_certain)
    }

    fn changes_search_path(&self) -> bool {
        self.imports.changes_path || self.trace.sets_python_path
    }

    fn is_conda(&self) -> bool {
        self.list.as_ref().is_some_and(|list| list.kind == Kind::Conda)
    }

    fn has_project_as_list(&self) -> bool {
        self.list.as_ref().is_some_and(|list| matches!(list.kind, Kind::Project | Kind::Lock))
    }

    /// Whether the packages go into an environment of their own, which does not see the image's packages.
    fn is_isolated(&self) -> bool {
        self.list.as_ref().is_some_and(|list| matches!(list.kind, Kind::Lock | Kind::Conda))
    }
}

/// Uploads the scripts and modules that the job uses. Returns those that .gitignore keeps out.
fn upload_code(
    trace: &Trace,
    imports: &Imports,
    files: &Files,
    upload_plan: &mut UploadPlan,
) -> Result<Vec<(String, Certainty)>> {
    let scripts = trace
        .scripts
        .iter()
        .filter_map(|place| Some((place, files.file(place)?, Certainty::Conditional)));
    let modules = imports
        .local
        .iter()
        .map(|(place, (source, certainty))| (place, source.clone(), *certainty));
    let mut ignored_code = Vec::new();
    for (place, source, certainty) in
        scripts.chain(modules).filter(|(place, ..)| !files.is_uploaded(place))
    {
        if is_ignored(&source) {
            ignored_code.push((place.clone(), certainty));
        } else {
            upload_plan.add_upload(place.clone(), source)?;
        }
    }
    Ok(ignored_code)
}

/// Uploads and inspects the compiled programs that the job's scripts always start.
fn upload_programs(
    trace: &Trace,
    files: &Files,
    base: &Path,
    upload_plan: &mut UploadPlan,
) -> Result<()> {
    for (place, source) in
        trace.programs.iter().filter_map(|place| Some((place, files.file(place)?)))
    {
        if !upload_plan.is_built_by_setup(place, base) {
            upload_plan.add_upload(place.clone(), source.clone())?;
            upload_plan.add_program(place, &source)?;
        }
    }
    Ok(())
}

fn missing_inputs(trace: &Trace, files: &Files, upload_plan: &UploadPlan) -> Vec<(String, bool)> {
    let is_missing = |place: &&String| {
        !files.is_uploaded(place) && !upload_plan.uploads.iter().any(|(sent, _)| sent == *place)
    };
    trace
        .inputs
        .iter()
        .filter(is_missing)
        .map(|place| (place.clone(), files.file(place).is_some()))
        .collect()
}

/// Refuses a local package that cannot be installed. It is most often a git submodule that was never fetched.
fn check_sources(list: &Requirements) -> Result<()> {
    for path in list.sources().filter_map(|line| line.path.as_ref()) {
        let folder = list.folder().join(path);
        if folder.is_dir() && !is_installable(&folder) {
            return Err(Failure::new(
                Exit::BadInput,
                Cause::BadRequirements,
                format!(
                    "the requirements install {}, which has no pyproject.toml or setup.py",
                    path.display()
                ),
                "check the path; for a git submodule, run `git submodule update --init --recursive`",
            ));
        }
    }
    Ok(())
}
