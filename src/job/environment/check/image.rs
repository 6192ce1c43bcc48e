//! Finds builds, packages and Python versions that cannot work on a job's catalog image.

use super::{PodPython, Problem, problem};
use crate::catalog::{Catalog, Image};
use crate::cuda::Version;
use crate::inspect::requirement_line::Line;
use crate::job::environment::Environment;
use crate::util::{Cause, text};

/// The oldest compute capability that CUDA 12 compiles for.
const OLDEST_TARGET: Version = Version::new(5, 0);

pub fn against_image(
    job: &Environment,
    image: &Image,
    pod_python: &PodPython,
    has_volume: bool,
    catalog: &Catalog,
) -> Vec<Problem> {
    let mut problems = Vec::new();
    problems.extend(unsupported_nvcc_target(job, image));
    problems.extend(wrong_toolkit_path(job));
    problems.extend(missing_conda(job, catalog));
    problems.extend(wrong_python(job, pod_python, catalog));
    for line in job.lists().iter().flat_map(|list| &list.lines) {
        problems.extend(uninstallable_package(line, has_volume, catalog));
    }
    problems
}

fn unsupported_nvcc_target(job: &Environment, image: &Image) -> Option<Problem> {
    if job.is_conda() || image.cuda.major < 12 {
        return None;
    }
    let target =
        job.trace.nvcc_targets.iter().chain(&job.trace.some_nvcc_targets).find(|target| {
            let number = target.rsplit('_').next().and_then(|number| number.parse().ok());
            number.map(Version::from_arch).is_some_and(|capability| capability < OLDEST_TARGET)
        })?;
    let message = format!(
        "the job compiles for {target}, which the image's nvcc {} no longer supports",
        image.cuda
    );
    let next = "compile for sm_$CUDAARCHS in `setup`; in a Makefile, write sm_$(CUDAARCHS); in CMakeLists.txt, remove the target";
    Some(problem(Cause::BadInput, true, message, next.into()))
}

fn wrong_toolkit_path(job: &Environment) -> Option<Problem> {
    let path = job.trace.toolkit_path.as_ref()?;
    let message =
        format!("the Makefile names {path}, and the image has its toolkit in /usr/local/cuda");
    let next = "change the path there, or override it on make's command line";
    Some(problem(Cause::MissingTool, false, message, next.into()))
}

/// Covers a `conda` that may not run. `tools` reports one that is certain to run.
fn missing_conda(job: &Environment, catalog: &Catalog) -> Option<Problem> {
    let tools = &job.trace.tools;
    let may_download_conda = tools.contains_key("curl") || tools.contains_key("wget");
    if tools.get("conda") != Some(&false) || !job.trace.has_own_environment || may_download_conda {
        return None;
    }
    let message = "the job starts `conda`, which the image does not have";
    let fix = catalog.tools.other_fix("conda").unwrap_or_default();
    Some(problem(Cause::MissingTool, false, message.into(), fix.into()))
}

/// A command such as `python3.10`, when the packages are installed for another version.
fn wrong_python(job: &Environment, pod_python: &PodPython, catalog: &Catalog) -> Option<Problem> {
    let has_packages =
        job.imports.external.keys().any(|module| !catalog.python.is_standard(module));
    if !has_packages || job.trace.may_install {
        return None;
    }
    let installed_for = pod_python.python?;
    let mut versions = job.trace.tools.keys().filter_map(|tool| tool.strip_prefix("python"));
    let version = versions.find(|version| {
        version.contains('.')
            && version.parse::<Version>().is_ok_and(|started| started != installed_for)
    })?;
    let message = format!(
        "the job starts python{version}, and its packages are installed for another Python"
    );
    let next = format!("in the job file, set python = \"{version}\"");
    Some(problem(Cause::MissingPackage, false, message, next))
}

fn uninstallable_package(line: &Line, has_volume: bool, catalog: &Catalog) -> Option<Problem> {
    let name = line.name.as_deref().unwrap_or_default();
    if let Some(real) = catalog.python.placeholders.get(name).filter(|_| line.is_any_version()) {
        let message = format!("the package `{name}` is a placeholder that refuses to install");
        return Some(problem(Cause::BadRequirements, true, message, format!("write `{real}`")));
    }
    let path = line.absolute_path().filter(|_| !has_volume)?;
    let message = format!(
        "the requirements take {name} from {}, which is not on the pod",
        text::excerpt(path)
    );
    let next = "name the package and its version, or a path inside the job's folder; in conda, `pip list --format=freeze` writes a list without such paths";
    Some(problem(Cause::BadRequirements, !line.has_marker(), message, next.into()))
}
