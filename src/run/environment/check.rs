//! Compares what a job starts and imports with what its pod will have.

use std::collections::BTreeSet;

use super::Environment;
use super::imports::External;
use crate::agent::protocol::Install;
use crate::basics::{Exit, Failure, text};
use crate::catalog::{Catalog, Image};
use crate::cuda::Version;
use crate::inspect::python::source::Certainty;

/// A message names this many things, and counts the rest.
const MAX_NAMED: usize = 8;

/// What the pod's Python will have.
#[derive(Debug, Default)]
pub struct Supply {
    pub python: Option<Version>,
    /// Installed packages, by their normalised names.
    pub packages: BTreeSet<String>,
    /// Top-level modules that the image or a wheel is known to have.
    pub modules: BTreeSet<String>,
    /// Modules that the image has by accident.
    pub incidental: BTreeSet<String>,
    /// Nothing else will be there.
    pub is_complete: bool,
}

/// A need that nothing is known to meet.
#[derive(Debug)]
pub struct Gap {
    pub failure: Failure,
    /// The job cannot succeed, so it is refused. Otherwise it gets a warning.
    pub is_certain: bool,
}

fn gap(cause: &str, is_certain: bool, message: String, next: String) -> Gap {
    Gap { failure: Failure::new(Exit::BadInput, cause, message, next), is_certain }
}

fn some_of(names: impl IntoIterator<Item = String>) -> String {
    let names: Vec<String> = names.into_iter().collect();
    let more = names.len().saturating_sub(MAX_NAMED);
    let rest = if more > 0 { format!(" and {more} more") } else { String::new() };
    text::join(names.iter().take(MAX_NAMED), ", ") + &rest
}

/// The line of a job file that adds `names` to a list.
fn line_for(key: &str, existing: &[String], names: impl IntoIterator<Item = String>) -> String {
    let mut all = existing.to_vec();
    for name in names {
        all.extend((!all.contains(&name)).then_some(name));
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

impl Supply {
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
pub fn unmet<'a>(job: &'a Environment, supply: &Supply, catalog: &Catalog) -> Vec<&'a External> {
    let installed_by_job = job.trace.installed_names();
    let is_unmet = |import: &&External| {
        import.certainty > Certainty::Optional
            && !supply.has(&import.module, catalog)
            && !is_provided_by(&import.module, &installed_by_job, catalog)
    };
    job.imports.external.values().filter(is_unmet).collect()
}

pub fn imports(
    job: &Environment,
    install: &Install,
    supply: &Supply,
    catalog: &Catalog,
) -> Vec<Gap> {
    if job.trace.has_own_environment {
        return Vec::new();
    }
    let is_decided = supply.is_complete && !job.changes_search_path() && !job.imports.installs;
    let is_certain = |import: &&External| {
        // An earlier step may generate a module, but not a well-known package.
        let could_be_generated =
            job.trace.may_write_code && catalog.python.packages_of(&import.module).is_empty();
        is_decided && import.certainty == Certainty::Certain && !could_be_generated
    };
    let (incidental, missing): (Vec<&External>, Vec<_>) = unmet(job, supply, catalog)
        .into_iter()
        .partition(|import| supply.incidental.contains(&import.module));
    let (standard, missing): (Vec<&External>, Vec<_>) = missing.into_iter().partition(|import| {
        catalog.python.is_standard(&import.module)
            && catalog.python.packages_of(&import.module).is_empty()
    });
    let (certain, possible): (Vec<&External>, Vec<_>) = missing.into_iter().partition(is_certain);

    let listed = |imports: &[&External]| {
        some_of(imports.iter().map(|import| format!("{} ({})", import.module, import.site)))
    };
    let fix = |imports: &[&External]| {
        let names = imports.iter().map(|import| catalog.python.requirement_for(&import.module));
        let line = line_for("packages", &install.packages, names);
        let is_guess =
            imports.iter().any(|import| catalog.python.packages_of(&import.module).is_empty());
        let caution = if is_guess {
            " (check the names: a package's may differ from its module's)"
        } else {
            ""
        };
        match job.unnamed_list {
            Some(list) => {
                format!("in the job file, set requirements = \"{list}\", or {line}{caution}")
            }
            None => format!("in the job file, set {line}{caution}; or pass each with --package"),
        }
    };
    let mut gaps = Vec::new();
    if !certain.is_empty() {
        let them = if certain.len() == 1 { "it" } else { "them" };
        let message = format!("the job imports {}, and nothing installs {them}", listed(&certain));
        gaps.push(gap("missing-package", true, message, fix(&certain)));
    }
    if !possible.is_empty() {
        let message =
            format!("the job may import {}, which may not be on the pod", listed(&possible));
        gaps.push(gap(
            "missing-package",
            false,
            message,
            format!("if it does, {}", fix(&possible)),
        ));
    }
    if !incidental.is_empty() {
        let message = format!(
            "the job imports {}, which the image has only as another package's dependency",
            listed(&incidental)
        );
        gaps.push(gap("missing-package", false, message, fix(&incidental)));
    }
    // A conditional import of such a module is how code supports several versions.
    for import in standard.into_iter().filter(|import| import.certainty == Certainty::Certain) {
        let Some(python) = supply.python else { break };
        let other = catalog.python.version_with(&import.module, python).unwrap_or(python);
        let message =
            format!("the job imports {}, which Python {python} does not have", listed(&[import]));
        gaps.push(gap(
            "missing-package",
            is_decided,
            message,
            format!("in the job file, set python = \"{other}\""),
        ));
    }
    gaps
}

/// `image` is one that has as many of the job's tools as any image that it may get.
pub fn tools(
    job: &Environment,
    install: &Install,
    image: &Image,
    supply: &Supply,
    catalog: &Catalog,
) -> Vec<Gap> {
    let installs_python = !job.lists().is_empty() || !install.pythons.is_empty();
    let is_provided = |tool: &str| {
        catalog.tools.basic.has(tool)
            || catalog.images.provides(image, tool)
            || installs_python
                && (tool.starts_with("python") || tool.starts_with("pip") || tool == "uv")
            || catalog
                .tools
                .python
                .get(tool)
                .is_some_and(|package| supply.packages.contains(package))
            || catalog.tools.apt.get(tool).is_some_and(|package| install.apt.contains(package))
            || install.apt.iter().any(|package| package == tool)
            || supply.packages.contains(tool)
            || job.project.as_ref().is_some_and(|project| project.facts.scripts.contains_key(tool))
            || tool == "micromamba" && job.is_conda()
    };
    let needed =
        job.trace.tools.iter().filter(|(tool, is_needed)| **is_needed && !is_provided(tool));
    let gap_of = |(tool, _): (&String, &bool)| {
        let (next, could_be_installed) = if let Some(package) = catalog.tools.python.get(tool) {
            let line = line_for("packages", &install.packages, [package.clone()]);
            (
                format!("in the job file, set {line}; or pass --package {package}"),
                !supply.is_complete,
            )
        } else if let Some(package) = catalog.tools.apt.get(tool) {
            let line = line_for("apt", &install.apt, [package.clone()]);
            (
                format!("in the job file, set {line}; or pass --apt {package}"),
                job.is_isolated() && !supply.is_complete,
            )
        } else if let Some(fix) = catalog.tools.other_fix(tool) {
            (fix.to_owned(), job.is_conda())
        } else if catalog.images.any_provides(tool) {
            (
                format!(
                    "{} does not have it: name another --image, or install it with --apt",
                    image.name
                ),
                installs_python,
            )
        } else if installs_python || !install.apt.is_empty() {
            // Any package may install a command of any name.
            return None;
        } else {
            let message = format!("the job starts `{tool}`, which the image is not known to have");
            return Some(gap(
                "missing-tool",
                false,
                message,
                "install it with `apt`, `packages` or `setup`".into(),
            ));
        };
        let message = format!("the job starts `{tool}`, and nothing installs it");
        Some(gap("missing-tool", !could_be_installed && install.apt.is_empty(), message, next))
    };
    needed.filter_map(gap_of).collect()
}

pub fn mistakes(job: &Environment, has_dash: bool) -> Vec<Gap> {
    let in_shell = job.trace.mistakes.iter().filter(|mistake| has_dash || !mistake.is_about_dash);
    let in_shell = in_shell.map(|mistake| {
        gap("bad-input", mistake.is_certain, mistake.message.clone(), mistake.next.clone())
    });
    let in_python = job.imports.invalid.iter().map(|place| {
        gap(
            "bad-input",
            false,
            format!("{place} is not valid Python 3"),
            format!("`python3 -m py_compile {}` shows why", text::quote(place)),
        )
    });
    in_shell.take(MAX_NAMED).chain(in_python.take(MAX_NAMED)).collect()
}

/// Files of the job itself that will not be on the pod.
pub fn own_files(job: &Environment, install: &Install) -> Vec<Gap> {
    let absent = job.trace.absent.iter().map(|place| {
        gap(
            "file-not-found",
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
                gap(
                    "file-not-found",
                    *certainty == Certainty::Certain && !could_be_written,
                    message,
                    next,
                )
            },
        );
    absent.chain(ignored).collect()
}

/// Whether the job runs only with its own project installed. The gap is for a project that is not uploaded.
pub fn project(job: &Environment, supply: &Supply, catalog: &Catalog) -> Result<bool, Gap> {
    let Some(project) = &job.project else { return Ok(false) };
    let command =
        job.trace.tools.iter().find(|(tool, _)| project.facts.scripts.contains_key(*tool));
    let import = job
        .imports
        .from_project
        .values()
        .filter(|import| !supply.has(&import.module, catalog))
        .max_by_key(|import| import.certainty);
    let (cause, is_certain, what) = match (command, import) {
        (Some((tool, is_needed)), _) => ("missing-tool", *is_needed, format!("starts `{tool}`")),
        (None, Some(import)) if import.certainty > Certainty::Optional => (
            "missing-package",
            import.certainty == Certainty::Certain,
            format!("imports {} ({})", import.module, import.site),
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
    Err(gap(cause, is_certain && supply.is_complete && !job.changes_search_path(), message, next))
}
