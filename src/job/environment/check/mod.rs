//! Compares what a job starts and imports with what its pod will have.

use std::collections::BTreeSet;

use super::Environment;
use super::imports::External;
use crate::catalog::{Catalog, Image};
use crate::cuda::Version;
use crate::inspect::python::source::Certainty;
use crate::protocol::Install;
use crate::util::Cause;
use crate::util::{Exit, Failure, text};

/// A message names this many things, and counts the rest.
const MAX_NAMED: usize = 8;

/// CUDA 12 dropped everything older.
const OLDEST_TARGET: Version = Version::new(5, 0);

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
    /// Every package is known, but not the modules of those that are built on the pod.
    pub has_unread_packages: bool,
}

/// A need that nothing is known to meet.
#[derive(Debug)]
pub struct Gap {
    pub failure: Failure,
    /// The job cannot succeed, so it is refused. Otherwise it gets a warning.
    pub is_certain: bool,
}

fn gap(cause: Cause, is_certain: bool, message: String, next: String) -> Gap {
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
        let could_be_generated = (job.trace.may_write_code || supply.has_unread_packages)
            && catalog.python.packages_of(&import.module).is_empty();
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
        if let Some((module, folder)) =
            imports.iter().find_map(|import| Some((&import.module, import.own_folder.as_ref()?)))
        {
            return format!(
                "{module} is one of the job's own modules, outside the script's folder: set env = {{ PYTHONPATH = \"{folder}\" }}, or start the script with `python -m`"
            );
        }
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
        gaps.push(gap(Cause::MissingPackage, true, message, fix(&certain)));
    }
    if !possible.is_empty() {
        let message =
            format!("the job may import {}, which may not be on the pod", listed(&possible));
        gaps.push(gap(
            Cause::MissingPackage,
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
        gaps.push(gap(Cause::MissingPackage, false, message, fix(&incidental)));
    }
    // A conditional import of such a module is how code supports several versions.
    for import in standard.into_iter().filter(|import| import.certainty == Certainty::Certain) {
        let Some(python) = supply.python else { break };
        let other = catalog.python.version_with(&import.module, python).unwrap_or(python);
        let message =
            format!("the job imports {}, which Python {python} does not have", listed(&[import]));
        gaps.push(gap(
            Cause::MissingPackage,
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
                Cause::MissingTool,
                false,
                message,
                "install it with `apt`, `packages` or `setup`".into(),
            ));
        };
        let message = format!("the job starts `{tool}`, and nothing installs it");
        Some(gap(Cause::MissingTool, !could_be_installed && install.apt.is_empty(), message, next))
    };
    needed.filter_map(gap_of).collect()
}

pub fn mistakes(job: &Environment, is_default_image: bool) -> Vec<Gap> {
    let is_decided = !job.changes_search_path() && !job.trace.may_write_code;
    let of_imports = job.imports.mistakes.iter().filter(|_| is_decided);
    let in_shell = job
        .trace
        .mistakes
        .iter()
        .chain(of_imports)
        .filter(|mistake| is_default_image || !mistake.is_for_default_images);
    let in_shell = in_shell.map(|mistake| {
        gap(Cause::BadInput, mistake.is_certain, mistake.message.clone(), mistake.next.clone())
    });
    let in_python = job.imports.invalid.iter().map(|place| {
        gap(
            Cause::BadInput,
            false,
            format!("{place} is not valid Python 3"),
            format!("`python3 -m py_compile {}` shows why", text::quote(place)),
        )
    });
    in_shell.take(MAX_NAMED).chain(in_python.take(MAX_NAMED)).collect()
}

/// Builds and packages that cannot work on `image`, and a Python that is not the job's.
pub fn against_image(
    job: &Environment,
    image: &Image,
    supply: &Supply,
    has_volume: bool,
    catalog: &Catalog,
) -> Vec<Gap> {
    let mut gaps = Vec::new();
    let is_dropped = |target: &&String| {
        let capability = target
            .rsplit('_')
            .next()
            .and_then(|number| number.parse().ok())
            .map(Version::from_arch);
        capability.is_some_and(|capability| capability < OLDEST_TARGET)
    };
    if let Some(target) = job
        .trace
        .nvcc_targets
        .iter()
        .find(is_dropped)
        .filter(|_| !job.is_conda() && image.cuda.major >= 12)
    {
        let message = format!(
            "the job compiles for {target}, which the image's nvcc {} no longer supports",
            image.cuda
        );
        gaps.push(gap(
            Cause::BadInput,
            true,
            message,
            "compile for sm_$CUDAARCHS in `setup`; in a Makefile, write sm_$(CUDAARCHS)".into(),
        ));
    }
    if let Some(path) = &job.trace.toolkit_path {
        let message =
            format!("the Makefile names {path}, and the image has its toolkit in /usr/local/cuda");
        gaps.push(gap(
            Cause::MissingTool,
            false,
            message,
            "change the path there, or override it on make's command line".into(),
        ));
    }
    let installs_conda =
        job.trace.tools.keys().any(|tool| ["curl", "wget"].contains(&tool.as_str()));
    if job.trace.tools.get("conda") == Some(&false)
        && job.trace.has_own_environment
        && !installs_conda
    {
        let fix = catalog.tools.other_fix("conda").unwrap_or_default();
        gaps.push(gap(
            Cause::MissingTool,
            false,
            "the job starts `conda`, which the image does not have".into(),
            fix.into(),
        ));
    }
    let is_other_python = |tool: &&String| {
        let version = tool
            .strip_prefix("python")
            .filter(|version| version.contains('.'))
            .and_then(|version| version.parse().ok());
        version.is_some() && supply.python.is_some() && version != supply.python
    };
    let has_packages =
        job.imports.external.keys().any(|module| !catalog.python.is_standard(module));
    if let Some(tool) = job
        .trace
        .tools
        .keys()
        .find(is_other_python)
        .filter(|_| has_packages && !job.trace.may_install)
    {
        let message =
            format!("the job starts {tool}, and its packages are installed for another Python");
        gaps.push(gap(
            Cause::MissingPackage,
            false,
            message,
            format!("in the job file, set python = \"{}\"", &tool["python".len()..]),
        ));
    }
    for line in job.lists().iter().flat_map(|list| &list.lines) {
        let name = line.name.as_deref().unwrap_or_default();
        if let Some(real) = catalog.python.placeholders.get(name).filter(|_| line.is_any_version())
        {
            gaps.push(gap(
                Cause::BadRequirements,
                true,
                format!("the package `{name}` is a placeholder that refuses to install"),
                format!("write `{real}`"),
            ));
        } else if let Some(path) = line.absolute_path().filter(|_| !has_volume) {
            let message = format!(
                "the requirements take {name} from {}, which is not on the pod",
                text::excerpt(path)
            );
            let next = "name the package and its version, or a path inside the job's folder; in conda, `pip list --format=freeze` writes a list without such paths";
            gaps.push(gap(Cause::BadRequirements, !line.has_marker(), message, next.into()));
        }
    }
    gaps
}

/// A warning for a job that expects more GPUs than it rents.
pub fn gpus(job: &Environment, rented: u32) -> Option<Gap> {
    let (count, words) = job.trace.gpus.as_ref().filter(|(count, _)| *count > rented)?;
    let message = format!(
        "the job has {}, and its pod has {}",
        text::excerpt(words),
        text::plural(rented as usize, "GPU")
    );
    Some(gap(Cause::BadInput, false, message, format!("change that, or pass --gpu-count {count}")))
}

/// Files of the job itself that will not be on the pod.
pub fn own_files(job: &Environment, install: &Install) -> Vec<Gap> {
    let absent = job.trace.absent.iter().map(|place| {
        gap(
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
                gap(
                    Cause::FileNotFound,
                    *certainty == Certainty::Certain && !could_be_written,
                    message,
                    next,
                )
            },
        );
    let inputs = job.missing_inputs.iter().map(|(place, is_here)| {
        let (problem, next) = match is_here {
            _ if place.ends_with("/activate") => ("is not uploaded", "leave out the activation, and list the packages under `requirements` or `packages`"),
            true => ("is not uploaded", "add \".\" to `upload`, or pass --upload ."),
            false => ("does not exist", "check the path"),
        };
        gap(Cause::FileNotFound, install.project.is_none(), format!("the job needs {place}, which {problem}"), next.into())
    });
    absent.chain(ignored).chain(inputs).collect()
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
        (Some((tool, is_needed)), _) => {
            (Cause::MissingTool, *is_needed, format!("starts `{tool}`"))
        }
        (None, Some(import)) if import.certainty > Certainty::Optional => (
            Cause::MissingPackage,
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
