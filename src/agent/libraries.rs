//! Puts the shared libraries that were uploaded with a job on its search path.
//!
//! The path gains two folders of links. A library is linked only if the pod's own is absent or too
//! old, so an uploaded copy never hides one that would have worked.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::environment::{Environment, LIBRARY_PATH};
use super::{probe, program};
use crate::cuda::{Binary, Version};
use crate::inspect;
use crate::inspect::loader::{Loader, Object};
use crate::protocol::{Job, Libraries};
use crate::util::os;

/// The folder of links to where the pod's own libraries would be. Until the job installs such a library itself, its
/// link is broken and the loader skips it.
const INSTALLED_LATER: &str = "installed";
/// The folder of links to the uploaded copies.
const SENT: &str = "sent";
const SYSTEM_FOLDERS: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64"];

/// The input of the probe that makes the links. That probe runs in the job's folder and environment.
#[derive(Serialize, Deserialize)]
pub(super) struct LinkRequest {
    libraries: Libraries,
    folder: PathBuf,
    /// Other nodes share the folder, and may need links that this one does not.
    keeps_links: bool,
}

/// Each run has its own folder, so that a reused pod has no links of the previous job on its path.
fn links_folder(job: &Job, root: &Path) -> PathBuf {
    std::path::absolute(root).unwrap_or_else(|_| root.into()).join(format!("libraries-{}", job.run))
}

/// Called once, when the job's environment is put together.
pub fn extend_path(environment: &mut Environment, job: &Job, root: &Path) {
    if job.libraries.is_empty() {
        return;
    }
    let folder = links_folder(job, root);
    // An empty entry would mean the current folder.
    let before = environment.get(OsStr::new(LIBRARY_PATH)).filter(|path| !path.is_empty());
    let others = before
        .into_iter()
        .flat_map(std::env::split_paths)
        .filter(|other| !other.starts_with(&folder));
    let ours = [INSTALLED_LATER, SENT].map(|name| folder.join(name));
    if let Ok(path) = std::env::join_paths(ours.into_iter().chain(others)) {
        environment.insert(LIBRARY_PATH.into(), path);
    }
}

/// Called after uploads, `apt` and `setup`, just before the `program` stage looks at the files.
/// It may be called earlier too. If it fails, that stage reports the library that is missing.
pub async fn choose(environment: &Environment, job: &Job, root: &Path, work: &Path) {
    if job.libraries.is_empty() {
        return;
    }
    let request = LinkRequest {
        libraries: job.libraries.clone(),
        folder: links_folder(job, root),
        keeps_links: job.nodes > 1,
    };
    let _ = probe::link_libraries(request, environment, work).await;
}

/// Makes the links that the job's programs need.
pub(super) fn link(request: &LinkRequest) -> std::io::Result<()> {
    let LinkRequest { libraries, folder, keeps_links } = request;
    if !keeps_links && folder.exists() {
        std::fs::remove_dir_all(folder)?;
    }
    [INSTALLED_LATER, SENT]
        .iter()
        .try_for_each(|name| std::fs::create_dir_all(folder.join(name)))?;
    let mut path = Loader::own_library_path();
    path.retain(|other| !other.starts_with(folder));
    path.extend(libraries.own_folders.iter().map(PathBuf::from));
    let loader = Loader::new(path);
    let linker = Linker { libraries, copies: &libraries.copies, folder, loader: &loader };
    for path in libraries.programs.iter().map(Path::new) {
        linker.follow(path, inspect::linking(path))?;
    }
    let mut copies = libraries.uploads.clone();
    copies.extend(libraries.copies.clone());
    let linker = Linker { copies: &copies, ..linker };
    for path in libraries.pod_programs.iter().filter_map(|path| program::locate(path)) {
        // Read whole, for the names of the libraries that it opens.
        linker.follow(&path, inspect::file(&path).ok())?;
    }
    Ok(())
}

struct Linker<'a> {
    libraries: &'a Libraries,
    copies: &'a BTreeMap<String, String>,
    folder: &'a Path,
    loader: &'a Loader,
}

impl Linker<'_> {
    /// Follows one program's dependencies, as the loader would.
    fn follow(&self, program: &Path, binary: Option<Binary>) -> std::io::Result<()> {
        let mut queue: VecDeque<Object> =
            binary.map(|binary| object(binary, program, None)).into_iter().collect();
        let mut loaded: HashMap<String, PathBuf> = HashMap::new();
        while let Some(dependent) = queue.pop_front() {
            let opened = self.libraries.opened.get(dependent.binary.name()).into_iter().flatten();
            let names = dependent.binary.needs.iter().chain(&dependent.binary.opens).chain(opened);
            for name in names.filter(|name| !name.contains('/')) {
                let found = || self.loader.find(name, &dependent).map(|found| found.path);
                let own = loaded.get(name).cloned().or_else(found);
                let path = match self.copy_to_use(name, own.as_deref(), &dependent) {
                    Some(copy) => Some(self.make_links(name, copy, own.is_none())?),
                    None => own,
                };
                if let Some(path) = path.filter(|path| loaded.get(name) != Some(path)) {
                    queue.extend(
                        inspect::linking(&path)
                            .map(|binary| object(binary, &path, Some(&dependent))),
                    );
                    loaded.insert(name.clone(), path);
                }
            }
        }
        Ok(())
    }

    /// Returns our copy if it should be used. `own` is the file that the loader would take without it.
    fn copy_to_use(&self, name: &str, own: Option<&Path>, dependent: &Object) -> Option<&Path> {
        let copy = Path::new(self.copies.get(name)?);
        if inspect::linking(copy)?.glibc > self.glibc_for(dependent) {
            return None;
        }
        let Some(own) = own else { return Some(copy) };
        let is_same_file = own.canonicalize().ok()? == copy.canonicalize().ok()?;
        (!is_same_file && is_too_old(own, copy, name, dependent)?).then_some(copy)
    }

    fn glibc_for(&self, dependent: &Object) -> Option<Version> {
        let libc = inspect::linking(&self.loader.find("libc.so.6", dependent)?.path)?;
        let versions = libc.defined_versions.iter();
        versions.filter_map(|version| version.strip_prefix("GLIBC_")?.parse().ok()).max()
    }

    /// Returns the path by which the loader will find the copy.
    fn make_links(&self, name: &str, copy: &Path, is_absent: bool) -> std::io::Result<PathBuf> {
        let link = |target: &Path, link: &Path| match os::symlink(target, link) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(()),
            other => other,
        };
        let later = self.folder.join(INSTALLED_LATER).join(name);
        let system = SYSTEM_FOLDERS.iter().map(Path::new).find(|folder| folder.is_dir());
        if let Some(system) = system.filter(|_| is_absent) {
            link(&system.join(name), &later)?;
        }
        let sent = self.folder.join(SENT).join(name);
        link(&std::path::absolute(copy)?, &sent)?;
        Ok(sent)
    }
}

fn object(binary: Binary, path: &Path, dependent: Option<&Object>) -> Object {
    Object::new(binary, path, None, dependent, Path::new("."))
}

/// Whether the pod's library lacks a symbol version, or a symbol, that `dependent` would get from our copy.
fn is_too_old(own: &Path, copy: &Path, name: &str, dependent: &Object) -> Option<bool> {
    let versions = dependent.binary.versions_of(name);
    if !inspect::linking(own)?.has_versions(versions) {
        return Some(inspect::linking(copy)?.has_versions(versions));
    }
    // Many libraries add functions without versioning them.
    let own = inspect::symbols(own)?.exported;
    let copy = inspect::symbols(copy)?.exported;
    let imported = inspect::symbols(&dependent.source)?.imported;
    Some(imported.iter().any(|symbol| copy.contains(symbol) && !own.contains(symbol)))
}

impl Libraries {
    /// A shell command that makes the links and exports the path, for a container with no agent.
    pub fn shell_command(&self) -> Option<String> {
        let folder = "/tmp/gpudeploy-libraries";
        let request =
            LinkRequest { libraries: self.clone(), folder: folder.into(), keeps_links: false };
        let path = format!(
            "{folder}/{INSTALLED_LATER}:{folder}/{SENT}${{{LIBRARY_PATH}:+:${LIBRARY_PATH}}}"
        );
        (!self.is_empty()).then(|| {
            format!("{} && export {LIBRARY_PATH}=\"{path}\"", probe::link_command(request))
        })
    }
}
