//! Writes the scripts that install a job's system and Python packages on a pod or in an image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::Job;
use super::programs::{normalize, reader};
use crate::catalog::Catalog;
use crate::inspect::requirement_line::Role;
use crate::inspect::requirements::{Kind, Requirements};
use crate::inspect::uv::INDEX_STRATEGY;
use crate::util::{OrFail, Result, text};

const SCRIPT: &str = include_str!("install.sh");
const INSTALLER: &str = include_str!("install.py");
const APT_SCRIPT: &str = include_str!("apt.sh");
/// The exit code of install.py when the Python version that the job asks for is not available.
pub const NO_SUCH_PYTHON: i32 = 3;
/// uv expands this in a list of requirements, and install.sh sets it.
const JOB_FOLDER: &str = "${GPUDEPLOY_JOB_FOLDER}";

/// The kind of system that a script runs on.
#[derive(Clone, Copy)]
pub enum Mode {
    /// A container, which we may change.
    Image,
    /// The user's own machine.
    Shared,
}

impl Mode {
    pub fn of(job: &Job) -> Self {
        if job.capabilities().runs_image { Self::Image } else { Self::Shared }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Image => "image",
            Self::Shared => "shared",
        }
    }
}

/// The script that installs the job's system packages. `None` if it has none.
pub fn apt_script(job: &Job, mode: Mode) -> Option<String> {
    let names = &job.on_pod.install.apt;
    if names.is_empty() {
        return None;
    }
    let names = text::join(names.iter().map(|name| text::quote(name)), " ");
    Some(format!("set -- {} {names}\n{APT_SCRIPT}", mode.word()))
}

/// The place of a path that a list at `list_place` names, unless it is outside the job's folder.
pub fn place_beside(list_place: &str, path: &Path) -> Option<PathBuf> {
    Some(normalize(&Path::new(list_place).with_file_name("").join(path)))
        .filter(|place| !place.starts_with("..") && !place.has_root())
}

/// The script that installs the job's Python and packages. `None` if it needs neither.
/// `defaults` are variables for building packages, which the job's own variables override.
/// The requirements file is read again here, so that a login in one of its lines is never stored with the run.
pub fn python_script(
    job: &Job,
    mode: Mode,
    mut defaults: BTreeMap<String, String>,
    catalog: &Catalog,
) -> Result<Option<String>> {
    let install = &job.on_pod.install;
    let place = job.on_pod.requirements.as_deref();
    if !job.on_pod.has_python_environment() {
        return Ok(None);
    }
    let read = |place| {
        Requirements::read(
            &reader(&job.uploads).source_of(place).or_fail(place, "rename the file")?,
        )
    };
    let list = place.map(read).transpose()?;
    let packages = Requirements::of_packages(&install.packages, Path::new(JOB_FOLDER));
    let lines = InstallLines::new(list.as_ref(), place.unwrap_or_default(), &packages);
    if list.iter().chain([&packages]).any(Requirements::has_extra_index) {
        defaults.insert("UV_INDEX_STRATEGY".into(), INDEX_STRATEGY.into());
    }
    let conda = list.as_ref().and_then(|list| list.conda.as_ref());
    let local_packages = list.iter().flat_map(|list| &list.local_packages);
    let is_uploaded = |path: &Path| {
        place_beside(place.unwrap_or_default(), path).is_some()
            && list.as_ref().is_some_and(|list| list.folder().join(path).exists())
    };
    let needs_python = !lines.extra.is_empty() || install.project.is_some();
    let conda_file =
        conda.map(|conda| conda.without_pip(install.pythons.first().copied(), needs_python));
    let options = json!({
        "kind": lines.kind.map(|kind| format!("{kind:?}").to_lowercase()),
        "list": place,
        "lines": lines.extra,
        "sources": lines.sources,
        "plain": lines.plain,
        "skipped": local_packages.filter(|(_, path)| !is_uploaded(path)).map(|(name, _)| name).collect::<Vec<_>>(),
        "pythons": install.pythons,
        "project": install.project,
        "image": install.image,
        "build_tools": catalog.python.build_tools.iter().collect::<Vec<_>>(),
        "variables": conda.map(|conda| &conda.variables),
        "defaults": defaults,
    });
    let inputs = [
        ("mode", mode.word()),
        ("installs", &job.on_pod.installs_python().to_string()),
        ("options", &options.to_string()),
        ("conda_file", &conda_file.unwrap_or_default()),
        ("installer", INSTALLER),
    ];
    let header: String =
        inputs.iter().map(|(name, value)| format!("{name}={}\n", text::quote(value))).collect();
    Ok(Some(header + SCRIPT))
}

/// A job's requirement lines, in the groups that install.py takes. Their paths are those of the pod.
struct InstallLines {
    /// The kind of the requirements file. `None` if there is none, or if its lines are in `extra` instead.
    kind: Option<Kind>,
    /// The lines to install in addition to the requirements file.
    extra: Vec<String>,
    /// The packages that are built from a folder or a repository.
    sources: Vec<String>,
    /// The other lines, which are installed first if the build of a source fails. Empty if there are no sources.
    plain: Vec<String>,
}

impl InstallLines {
    fn new(list: Option<&Requirements>, list_place: &str, packages: &Requirements) -> Self {
        let list_folder = Path::new(JOB_FOLDER).join(Path::new(list_place).with_file_name(""));
        let lines_of = |list: &Requirements, folder: &Path| -> Vec<(Role, String)> {
            list.lines.iter().map(|line| (line.role, line.written(folder))).collect()
        };
        let select = |lines: &[(Role, String)], test: &dyn Fn(Role) -> bool| -> Vec<String> {
            lines.iter().filter(|(role, _)| test(*role)).map(|(_, line)| line.clone()).collect()
        };
        let kind = list.map(|list| list.kind);
        let is_project = kind == Some(Kind::Project);
        let listed = list.map(|list| lines_of(list, &list_folder)).unwrap_or_default();
        let added = lines_of(packages, Path::new(JOB_FOLDER));
        let all = if is_project { added.clone() } else { [&listed[..], &added].concat() };

        let sources = select(&all, &|role| role == Role::Source);
        let mut plain = Vec::new();
        if !sources.is_empty() {
            plain = select(&all, &|role| role != Role::Source);
            if is_project {
                plain.extend(select(&listed, &|role| role == Role::Package));
            }
        }
        let is_rewritten = list.is_some_and(|list| list.has_moved_paths && list.kind == Kind::Text);
        let extra = if kind == Some(Kind::Conda) || is_rewritten { all } else { added };
        Self {
            kind: kind.filter(|_| !is_rewritten),
            extra: extra.into_iter().map(|(_, line)| line).collect(),
            sources,
            plain,
        }
    }
}
