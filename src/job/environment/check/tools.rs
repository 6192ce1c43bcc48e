//! Finds the programs that a job starts by name and that its pod will not have.

use super::{PodPython, Problem, job_file_line, problem};
use crate::catalog::{Catalog, Image};
use crate::job::environment::Environment;
use crate::protocol::Install;
use crate::util::Cause;

/// Of all the images that the job may get, `image` must be one that has the most of its tools.
pub fn tools(
    job: &Environment,
    install: &Install,
    image: &Image,
    pod_python: &PodPython,
    catalog: &Catalog,
) -> Vec<Problem> {
    let installs_python = !job.lists().is_empty() || !install.pythons.is_empty();
    let check = ToolCheck { job, install, image, pod_python, catalog, installs_python };
    let missing =
        job.trace.tools.iter().filter(|(tool, is_needed)| **is_needed && !check.is_provided(tool));
    missing.filter_map(|(tool, _)| check.explain_missing(tool)).collect()
}

/// Everything that could provide a tool.
struct ToolCheck<'a> {
    job: &'a Environment,
    install: &'a Install,
    image: &'a Image,
    pod_python: &'a PodPython,
    catalog: &'a Catalog,
    installs_python: bool,
}

impl ToolCheck<'_> {
    fn is_provided(&self, tool: &str) -> bool {
        let Self { job, install, image, pod_python, catalog, installs_python } = *self;
        let comes_with_python =
            tool.starts_with("python") || tool.starts_with("pip") || tool == "uv";
        catalog.tools.basic.has(tool)
            || catalog.images.provides(image, tool)
            || installs_python && comes_with_python
            || catalog
                .tools
                .python
                .get(tool)
                .is_some_and(|package| pod_python.packages.contains(package))
            || catalog.tools.apt.get(tool).is_some_and(|package| install.apt.contains(package))
            || install.apt.iter().any(|package| package == tool)
            || pod_python.packages.contains(tool)
            || job.project.as_ref().is_some_and(|project| project.facts.scripts.contains_key(tool))
            || tool == "micromamba" && job.is_conda()
    }

    /// `None` for an unknown tool that one of the job's packages may install.
    fn explain_missing(&self, tool: &str) -> Option<Problem> {
        let Self { job, install, image, pod_python, catalog, installs_python } = *self;
        let (next, could_be_installed) = if let Some(package) = catalog.tools.python.get(tool) {
            let line = job_file_line("packages", &install.packages, [package.clone()]);
            let next = format!("in the job file, set {line}; or pass --package {package}");
            (next, !pod_python.is_complete)
        } else if let Some(package) = catalog.tools.apt.get(tool) {
            let line = job_file_line("apt", &install.apt, [package.clone()]);
            let next = format!("in the job file, set {line}; or pass --apt {package}");
            (next, job.is_isolated() && !pod_python.is_complete)
        } else if let Some(fix) = catalog.tools.other_fix(tool) {
            (fix.to_owned(), job.is_conda())
        } else if catalog.images.any_provides(tool) {
            let next = format!(
                "{} does not have it: name another --image, or install it with --apt",
                image.name
            );
            (next, installs_python)
        } else if installs_python || !install.apt.is_empty() {
            // Any package may install a command of any name.
            return None;
        } else {
            let message = format!("the job starts `{tool}`, which the image is not known to have");
            let next = "install it with `apt`, `packages` or `setup`".into();
            return Some(problem(Cause::MissingTool, false, message, next));
        };
        let message = format!("the job starts `{tool}`, and nothing installs it");
        Some(problem(
            Cause::MissingTool,
            !could_be_installed && install.apt.is_empty(),
            message,
            next,
        ))
    }
}
