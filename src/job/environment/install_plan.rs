//! Decides what the pod's installer does besides installing the job's lists.

use super::Environment;
use super::base::image_python;
use super::check::{self, PodPython, Problem};
use super::image_choice::PYTORCH_TOOL;
use super::packages::{Installed, pythons_allowed_by};
use crate::catalog::Catalog;
use crate::inspect::python::source::Certainty;
use crate::protocol::{ImagePython, Install, OwnProject};
use crate::resolve::Package;

/// Decides whether the job's own project is installed.
pub fn plan_project(
    job: &Environment,
    install: &mut Install,
    pod_python: &PodPython,
    catalog: &Catalog,
) -> Option<Problem> {
    let project = job.project.as_ref()?;
    let is_this_folder = |path: &std::path::PathBuf| {
        path.components().all(|part| {
            matches!(part, std::path::Component::CurDir | std::path::Component::ParentDir)
        })
    };
    let is_listed = job
        .lists()
        .iter()
        .flat_map(|list| list.sources())
        .filter_map(|line| line.path.as_ref())
        .any(is_this_folder);
    if is_listed
        || job.trace.has_own_environment
        || job.trace.installed.iter().any(|word| word == "." || word.starts_with(".["))
    {
        return None;
    }
    let is_needed = match check::project(job, pod_python, catalog) {
        Ok(is_needed) => is_needed,
        Err(problem) => return Some(problem),
    };
    let is_the_list = job.has_project_as_list();
    if is_needed || is_the_list && project.is_uploaded && project.facts.is_package {
        install.project = Some(OwnProject { folder: project.folder.clone(), is_needed });
    }
    None
}

/// Records which Python a catalog image must supply, and what a rehearsal may take from this machine in its place.
pub fn plan_python(
    job: &Environment,
    install: &mut Install,
    installed: &Installed,
    pod_python: &PodPython,
    image_packages: &[Package],
    catalog: &Catalog,
) {
    let is_conda = job.is_conda();
    let uses_python =
        job.starts_python() && !job.trace.has_own_environment || !job.lists().is_empty();
    if is_conda || !uses_python && install.pythons.is_empty() {
        return;
    }
    if installed.python != image_python(catalog) || job.pinned_python == Some(installed.python) {
        install.pythons = vec![installed.python];
    } else if install.pythons.is_empty() && job.requires_python().is_some() {
        install.pythons = pythons_allowed_by(job.requires_python());
    }
    let imported = |module: &&String| {
        job.imports
            .external
            .get(*module)
            .is_some_and(|import| import.certainty > Certainty::Optional)
    };
    let of_layers = catalog.python.layers.values().flat_map(|layer| layer.modules.iter());
    let modules: Vec<String> = of_layers
        .filter(|module| pod_python.modules.contains(*module))
        .map(String::from)
        .chain(pod_python.incidental.iter().filter(imported).cloned())
        .collect();
    let requirement = |module: &String| {
        let name = catalog.python.requirement_for(module);
        let pin = image_packages.iter().find(|package| package.name == name);
        (module.clone(), pin.map_or(name, |pin| format!("{}=={}", pin.name, pin.release())))
    };
    let is_needed = |module: &&String| {
        (imported(module) || *module == "torch" && job.trace.tools.contains_key(PYTORCH_TOOL))
            && !check::is_provided_by(module, &installed.names, catalog)
    };
    install.image = Some(ImagePython {
        needed: modules.iter().filter(is_needed).map(requirement).collect(),
        modules,
    });
}
