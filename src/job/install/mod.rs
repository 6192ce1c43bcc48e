//! Writes the scripts that install a job's system and Python packages on a pod or in an image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::Job;
use super::programs::{reader, tidy};
use crate::catalog::Catalog;
use crate::inspect::requirement_line::Role;
use crate::inspect::requirements::{Kind, Requirements};
use crate::inspect::uv::INDEX_STRATEGY;
use crate::util::{OrFail, Result, text};

const SCRIPT: &str = include_str!("install.sh");
const INSTALLER: &str = include_str!("install.py");
const APT_SCRIPT: &str = include_str!("apt.sh");
/// install.py exits with this when the Python that the job asks for cannot be had.
pub const NO_SUCH_PYTHON: i32 = 3;
/// uv expands this in a list of requirements, and install.sh sets it.
const JOB_FOLDER: &str = "${GPUDEPLOY_JOB_FOLDER}";

/// Whose system a script runs on.
#[derive(Clone, Copy)]
pub enum Mode {
    /// A container, which is ours to change.
    Image,
    /// The user's own machine.
    Shared,
}

impl Mode {
    pub fn of(job: &Job) -> Self {
        if job.capabilities().runs_image { Self::Image } else { Self::Shared }
    }

    fn word(self) -> &'static str {
        ["image", "shared"][self as usize]
    }
}

pub fn apt_script(job: &Job, mode: Mode) -> Option<String> {
    let names = &job.on_pod.install.apt;
    let names = Some(text::join(names.iter().map(|name| text::quote(name)), " "))
        .filter(|_| !names.is_empty())?;
    Some(format!("set -- {} {names}\n{APT_SCRIPT}", mode.word()))
}

/// The place of a path that a list at `list_place` names, unless it is outside the job's folder.
pub fn place_beside(list_place: &str, path: &Path) -> Option<PathBuf> {
    Some(tidy(&Path::new(list_place).with_file_name("").join(path)))
        .filter(|place| !place.starts_with("..") && !place.has_root())
}

/// `defaults` are variables for building packages, which the job's own override.
/// The list is read again here so that a login in one of its lines is never stored with the run.
pub fn python_script(
    job: &Job,
    mode: Mode,
    mut defaults: BTreeMap<String, String>,
    catalog: &Catalog,
) -> Result<Option<String>> {
    let (install, place) = (&job.on_pod.install, job.on_pod.requirements.as_deref());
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
    let list_folder =
        Path::new(JOB_FOLDER).join(Path::new(place.unwrap_or_default()).with_file_name(""));
    let lines_of = |list: &Requirements, folder: &Path| -> Vec<(Role, String)> {
        list.lines.iter().map(|line| (line.role, line.written(folder))).collect()
    };
    let kind = list.as_ref().map(|list| list.kind);
    let listed = list
        .iter()
        .filter(|list| list.kind != Kind::Project)
        .flat_map(|list| lines_of(list, &list_folder));
    let added = lines_of(&packages, Path::new(JOB_FOLDER));
    let all: Vec<(Role, String)> = listed.chain(added.clone()).collect();
    let select = |lines: &[(Role, String)], test: &dyn Fn(Role) -> bool| -> Vec<String> {
        lines.iter().filter(|(role, _)| test(*role)).map(|(_, line)| line.clone()).collect()
    };
    let sources = select(&all, &|role| role == Role::Source);
    let mut plain = select(&all, &|role| role != Role::Source && !sources.is_empty());
    if let Some(list) =
        list.as_ref().filter(|list| list.kind == Kind::Project && !sources.is_empty())
    {
        plain.extend(select(&lines_of(list, &list_folder), &|role| role == Role::Package));
    }
    let is_rewritten =
        list.as_ref().is_some_and(|list| list.has_moved_paths && list.kind == Kind::Text);
    let lines =
        select(if kind == Some(Kind::Conda) || is_rewritten { &all } else { &added }, &|_| true);
    if list.iter().chain([&packages]).any(Requirements::has_extra_index) {
        defaults.insert("UV_INDEX_STRATEGY".into(), INDEX_STRATEGY.into());
    }
    let conda = list.as_ref().and_then(|list| list.conda.as_ref());
    let local_packages = list.iter().flat_map(|list| &list.local_packages);
    let is_sent = |path: &Path| {
        place_beside(place.unwrap_or_default(), path).is_some()
            && list.as_ref().is_some_and(|list| list.folder().join(path).exists())
    };
    let needs_python = !lines.is_empty() || install.project.is_some();
    let conda_file =
        conda.map(|conda| conda.without_pip(install.pythons.first().copied(), needs_python));
    let options = json!({
        "kind": kind.filter(|_| !is_rewritten).map(|kind| format!("{kind:?}").to_lowercase()),
        "list": place,
        "lines": lines,
        "sources": sources,
        "plain": plain,
        "skipped": local_packages.filter(|(_, path)| !is_sent(path)).map(|(name, _)| name).collect::<Vec<_>>(),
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
