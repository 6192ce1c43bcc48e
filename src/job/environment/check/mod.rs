//! Compares what a job starts and imports with what its pod will have.

mod image;
mod imports;
mod tools;

use std::collections::BTreeSet;

pub use self::image::against_image;
pub use self::imports::imports;
pub use self::tools::tools;
use super::Environment;
use super::imports::External;
use super::mistakes::Scope;
use crate::catalog::Catalog;
use crate::cuda::Version;
use crate::inspect::python::source::Certainty;
use crate::protocol::Install;
use crate::util::{Cause, Exit, Failure, text};

/// A message names at most this many things, and counts the rest.
const MAX_NAMED: usize = 8;

/// What the pod's Python will have.
#[derive(Debug, Default)]
pub struct PodPython {
    pub python: Option<Version>,
    /// Installed packages, by their normalised names.
    pub packages: BTreeSet<String>,
    /// Top-level modules that the image or a wheel is known to have.
    pub modules: BTreeSet<String>,
    /// Modules that the image has only because another package depends on them.
    pub incidental: BTreeSet<String>,
    /// True if the pod will have nothing but what is listed here.
    pub is_complete: bool,
    /// True if some packages are built on the pod, so that their modules are unknown.
    pub has_unread_packages: bool,
}

/// Something that the job needs and may not get, or another mistake in the job.
#[derive(Debug)]
pub struct Problem {
    pub failure: Failure,
    /// True if the job cannot succeed, and so is refused. Otherwise the job gets a warning.
    pub is_certain: bool,
}

fn problem(cause: Cause, is_certain: bool, message: String, next: String) -> Problem {
    Problem { failure: Failure::new(Exit::BadInput, cause, message, next), is_certain }
}

/// Joins the first few names, and says how many more there are.
fn abbreviated_list(names: impl IntoIterator<Item = String>) -> String {
    let names: Vec<String> = names.into_iter().collect();
    let more = names.len().saturating_sub(MAX_NAMED);
    let rest = if more > 0 { format!(" and {more} more") } else { String::new() };
    text::join(names.iter().take(MAX_NAMED), ", ") + &rest
}

/// The line of a job file that adds `names` to a list.
fn job_file_line(
    key: &str,
    existing: &[String],
    names: impl IntoIterator<Item = String>,
) -> String {
    let mut all = existing.to_vec();
    for name in names {
        if !all.contains(&name) {
            all.push(name);
        }
    }
    format!("{key} = {}", toml::Value::from(all))
}

/// Whether a package is known by its name alone to provide a module.
pub fn is_provided_by(module: &str, packages: &BTreeSet<String>, catalog: &Catalog) -> bool {
    let name = module.to_lowercase().replace('_', "-");
    let usual = [format!("python-{name}"), format!("{name}-python"), format!("py{name}"), name];
    usual
        .into_iter()
        .chain(catalog.python.packages_of(module))
        .any(|package| packages.contains(&package))
}

impl PodPython {
    pub fn has(&self, module: &str, catalog: &Catalog) -> bool {
        let is_standard = catalog.python.is_standard(module)
            && self
                .python
                .is_none_or(|python| catalog.python.version_with(module, python).is_none());
        // Every environment that we make gets pip.
        is_standard
            || module == "pip"
            || self.modules.contains(module)
            || is_provided_by(module, &self.packages, catalog)
    }
}

/// The imports that nothing is known to provide.
pub fn unmet<'a>(
    job: &'a Environment,
    pod_python: &PodPython,
    catalog: &Catalog,
) -> Vec<&'a External> {
    let installed_by_job = job.trace.installed_names();
    let is_unmet = |import: &&External| {
        import.certainty > Certainty::Optional
            && !pod_python.has(&import.module, catalog)
            && !is_provided_by(&import.module, &installed_by_job, catalog)
    };
    job.imports.external.values().filter(is_unmet).collect()
}

/// Mistakes in the job's shell text and Python code.
pub fn mistakes(job: &Environment, is_default_image: bool) -> Vec<Problem> {
    let is_decided = !job.changes_search_path() && !job.trace.may_write_code;
    let of_imports = job.imports.mistakes.iter().filter(|_| is_decided);
    let in_shell = job
        .trace
        .mistakes
        .iter()
        .chain(of_imports)
        .filter(|mistake| is_default_image || mistake.scope != Scope::DefaultImages);
    let in_shell = in_shell.map(|mistake| {
        let is_certain =
            mistake.is_certain && (is_default_image || mistake.scope == Scope::Everywhere);
        problem(Cause::BadInput, is_certain, mistake.message.clone(), mistake.next.clone())
    });
    let in_python = job.imports.invalid.iter().map(|place| {
        problem(
            Cause::BadInput,
            false,
            format!("{place} is not valid Python 3"),
            format!("`python3 -m py_compile {}` shows why", text::quote(place)),
        )
    });
    in_shell.take(MAX_NAMED).chain(in_python.take(MAX_NAMED)).collect()
}

/// A warning for a job that expects more GPUs than it rents.
pub fn gpus(job: &Environment, rented: u32) -> Option<Problem> {
    let (count, words) = job.trace.gpus.as_ref().filter(|(count, _)| *count > rented)?;
    let message = format!(
        "the job has {}, and its pod has {}",
        text::excerpt(words),
        text::plural(rented as usize, "GPU")
    );
    Some(problem(
        Cause::BadInput,
        false,
        message,
        format!("change that, or pass --gpu-count {count}"),
    ))
}

/// Files of the job itself that will not be on the pod.
pub fn own_files(job: &Environment, install: &Install) -> Vec<Problem> {
    let absent = job.trace.absent.iter().map(|place| {
        problem(
            Cause::FileNotFound,
            install.project.is_none(),
            format!("the job starts {place}, and there is no such file"),
            "check the path, or build it first".into(),
        )
    });
    let ignored =
        job.ignored_code.iter().filter(|(_, certainty)| *certainty > Certainty::Optional).map(
            |(place, certainty)| {
                let could_be_written = job.trace.may_write_code
                    || install.project.is_some()
                    || job.lists().iter().any(|list| list.sources().next().is_some());
                let message =
                    format!("the job uses {place}, which .gitignore keeps out of the uploads");
                let next = format!("add {} to `upload`", toml::Value::from(place.as_str()));
                problem(
                    Cause::FileNotFound,
                    *certainty == Certainty::Certain && !could_be_written,
                    message,
                    next,
                )
            },
        );
    let inputs = job.missing_inputs.iter().map(|(place, is_here)| {
        let (state, next) = match is_here {
            _ if place.ends_with("/activate") => ("is not uploaded", "leave out the activation, and list the packages under `requirements` or `packages`"),
            true => ("is not uploaded", "add \".\" to `upload`, or pass --upload ."),
            false => ("does not exist", "check the path"),
        };
        problem(Cause::FileNotFound, install.project.is_none(), format!("the job needs {place}, which {state}"), next.into())
    });
    absent.chain(ignored).chain(inputs).collect()
}

/// Whether the job needs its own project to be installed. Fails if it does, and the project is not uploaded.
pub fn project(
    job: &Environment,
    pod_python: &PodPython,
    catalog: &Catalog,
) -> Result<bool, Problem> {
    let Some(project) = &job.project else { return Ok(false) };
    let command =
        job.trace.tools.iter().find(|(tool, _)| project.facts.scripts.contains_key(*tool));
    let import = job
        .imports
        .from_project
        .values()
        .filter(|import| !pod_python.has(&import.module, catalog))
        .max_by_key(|import| import.certainty);
    let (cause, is_certain, what) = match (command, import) {
        (Some((tool, is_needed)), _) => {
            (Cause::MissingTool, *is_needed, format!("starts `{tool}`"))
        }
        (None, Some(import)) if import.certainty > Certainty::Optional => (
            Cause::MissingPackage,
            import.certainty == Certainty::Certain,
            format!("imports {} ({})", import.module, import.location),
        ),
        _ => return Ok(false),
    };
    if project.is_uploaded {
        return Ok(true);
    }
    let folder = if project.folder.is_empty() { "." } else { &project.folder };
    let message =
        format!("the job {what}, which is part of this project, and the project is not uploaded");
    let next = format!(
        "add {} to `upload`, and the project is installed on the pod",
        toml::Value::from(folder)
    );
    Err(problem(
        cause,
        is_certain && pod_python.is_complete && !job.changes_search_path(),
        message,
        next,
    ))
}
