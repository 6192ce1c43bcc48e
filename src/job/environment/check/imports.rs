//! Finds the modules that a job imports and that its pod will not have.

use super::{PodPython, Problem, abbreviated_list, job_file_line, problem, unmet};
use crate::catalog::Catalog;
use crate::inspect::python::source::Certainty;
use crate::job::environment::Environment;
use crate::job::environment::imports::External;
use crate::protocol::Install;
use crate::util::Cause;

pub fn imports(
    job: &Environment,
    install: &Install,
    pod_python: &PodPython,
    catalog: &Catalog,
) -> Vec<Problem> {
    if job.trace.has_own_environment {
        return Vec::new();
    }
    let is_decided = pod_python.is_complete && !job.changes_search_path() && !job.imports.installs;
    let is_certain = |import: &&External| {
        // An earlier step may generate a module, but not a well-known package.
        let could_be_generated = (job.trace.may_write_code || pod_python.has_unread_packages)
            && catalog.python.packages_of(&import.module).is_empty();
        is_decided && import.certainty == Certainty::Certain && !could_be_generated
    };
    let (incidental, missing): (Vec<&External>, Vec<_>) = unmet(job, pod_python, catalog)
        .into_iter()
        .partition(|import| pod_python.incidental.contains(&import.module));
    let (standard, missing): (Vec<&External>, Vec<_>) = missing.into_iter().partition(|import| {
        catalog.python.is_standard(&import.module)
            && catalog.python.packages_of(&import.module).is_empty()
    });
    let (certain, possible): (Vec<&External>, Vec<_>) = missing.into_iter().partition(is_certain);

    let fix = |imports: &[&External]| how_to_provide(imports, job, install, catalog);
    let mut problems = Vec::new();
    if !certain.is_empty() {
        let them = if certain.len() == 1 { "it" } else { "them" };
        let message = format!("the job imports {}, and nothing installs {them}", listed(&certain));
        problems.push(problem(Cause::MissingPackage, true, message, fix(&certain)));
    }
    if !possible.is_empty() {
        let message =
            format!("the job may import {}, which may not be on the pod", listed(&possible));
        let next = format!("if it does, {}", fix(&possible));
        problems.push(problem(Cause::MissingPackage, false, message, next));
    }
    if !incidental.is_empty() {
        let message = format!(
            "the job imports {}, which the image has only as another package's dependency",
            listed(&incidental)
        );
        problems.push(problem(Cause::MissingPackage, false, message, fix(&incidental)));
    }
    // Code that supports several Python versions imports such modules under a condition, so those are not reported.
    for import in standard.into_iter().filter(|import| import.certainty == Certainty::Certain) {
        let Some(python) = pod_python.python else { break };
        let other = catalog.python.version_with(&import.module, python).unwrap_or(python);
        let message =
            format!("the job imports {}, which Python {python} does not have", listed(&[import]));
        let next = format!("in the job file, set python = \"{other}\"");
        problems.push(problem(Cause::MissingPackage, is_decided, message, next));
    }
    problems
}

/// The modules, each with where it is imported.
fn listed(imports: &[&External]) -> String {
    abbreviated_list(
        imports.iter().map(|import| format!("{} ({})", import.module, import.location)),
    )
}

/// The next step for a user whose job lacks these modules.
fn how_to_provide(
    imports: &[&External],
    job: &Environment,
    install: &Install,
    catalog: &Catalog,
) -> String {
    if let Some((module, folder)) =
        imports.iter().find_map(|import| Some((&import.module, import.own_folder.as_ref()?)))
    {
        return format!(
            "{module} is one of the job's own modules, outside the script's folder: set env = {{ PYTHONPATH = \"{folder}\" }}, or start the script with `python -m`"
        );
    }
    let names = imports.iter().map(|import| catalog.python.requirement_for(&import.module));
    let line = job_file_line("packages", &install.packages, names);
    let is_guess =
        imports.iter().any(|import| catalog.python.packages_of(&import.module).is_empty());
    let caution = if is_guess {
        " (check the names: a package's name may differ from its module's name)"
    } else {
        ""
    };
    match job.unnamed_list {
        Some(list) => format!("in the job file, set requirements = \"{list}\", or {line}{caution}"),
        None => format!("in the job file, set {line}{caution}; or pass each with --package"),
    }
}
