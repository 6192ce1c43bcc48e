//! Searches this machine for a copy of a shared library.

use std::path::{Path, PathBuf};

use super::{
    LARGE_LIBRARY_BYTES, Reason, Request, Sharing, Usage, Walk, file_size, is_inside_job,
    is_part_of_python,
};
use crate::cuda::{Binary, library_stem};
use crate::inspect;
use crate::inspect::loader::{Found, is_library_for};
use crate::job::programs::normalize;
use crate::util::Result;
use crate::util::os::slashed;

impl Walk<'_> {
    /// Searches the run paths and `LD_LIBRARY_PATH` entries that are relative to the job, and so work on the pod too.
    pub(super) fn find_in_job_folder(&self, request: Request) -> Option<(String, PathBuf)> {
        let user = &request.user.object;
        let on_path = self.job.search_path.relative.iter().map(|folder| {
            let place = Path::new(folder).join(request.name);
            (place.clone(), self.job.folder.join(place))
        });
        user.relative_paths(request.name).chain(on_path).find_map(|(place, source)| {
            let place = slashed(&normalize(&place));
            let source = self.job.uploads.get(&place).cloned().unwrap_or(source);
            let is_reachable = is_inside_job(&place) || place.starts_with('/');
            (is_reachable && is_library_for(&source, &user.binary)).then_some((place, source))
        })
    }

    /// Searches the uploads by file name, or else by soname: `libx.so.1.2` can serve as `libx.so.1`.
    pub(super) fn find_among_uploads(&self, request: Request) -> Option<(String, PathBuf)> {
        let name = request.name;
        let user = &request.user.object;
        let serves = |(place, source): &(&String, &PathBuf)| {
            let file = place.rsplit('/').next().unwrap_or_default();
            let has_soname = || inspect::linking(source).is_some_and(|file| file.name() == name);
            let may_be_it = || library_stem(file).starts_with(library_stem(name));
            (file == name || may_be_it() && has_soname()) && is_library_for(source, &user.binary)
        };
        let matches: Vec<_> = self.job.uploads.iter().filter(serves).collect();
        // Of several builds, take the one that the program uses on this machine.
        let used_here = (matches.len() > 1).then(|| self.loader.find(name, user)).flatten();
        let used_here = used_here.and_then(|found| found.path.canonicalize().ok());
        let best = matches.iter().find(|(_, source)| source.canonicalize().ok() == used_here);
        best.or(matches.first()).map(|&(place, source)| (place.clone(), source.clone()))
    }

    /// This machine's copy, or the reason why there is none that can be uploaded.
    pub(super) fn find_copy(&self, request: Request) -> Result<(Found, Binary), Reason> {
        let name = request.name;
        let user = &request.user.object;
        let absent = || match self.too_new_need(name, &user.binary) {
            Some(lacks) => Reason::TooOld { lacks },
            None if request.is_opened => Reason::OpenedAndNotFound,
            None => Reason::NotFound,
        };
        let (found, copy) = (self.loader.find(name, user).into_iter())
            .chain(self.find_nearby(request))
            .filter_map(|found| inspect::linking(&found.path).map(|copy| (found, copy)))
            .find(|(_, copy)| copy.has_versions(user.binary.versions_of(name)))
            .ok_or_else(absent)?;
        let path = normalize(&found.path);
        if self.job.runs_python && is_part_of_python(&path) {
            return Err(Reason::PartOfPythonPackage { copy: path });
        }
        if !self.pod.can_load(&copy)
            && let Some(needed) = copy.glibc
            && let Some(newest) = self.pod.newest_glibc()
        {
            return Err(Reason::CopyNeedsNewerGlibc { copy: path, needed, newest });
        }
        let is_part_of_library = request.usage == Usage::Opened && !request.user.is_root;
        let is_needed = self.pod.is_known() && (request.is_required() || is_part_of_library);
        let size = file_size(&found.path);
        if size > LARGE_LIBRARY_BYTES && !is_needed && !self.is_read_in_place(&found) {
            return Err(Reason::TooLarge { copy: path, size });
        }
        Ok((found, copy))
    }

    /// Searches the folders where a project keeps its own libraries when it relies on `LD_LIBRARY_PATH`.
    fn find_nearby(&self, request: Request) -> impl Iterator<Item = Found> {
        let user = &request.user.object;
        let beside = [".", "lib", "../lib"].map(|folder| user.source.with_file_name(folder));
        let in_project = [".", "lib"].map(|folder| self.job.folder.join(folder));
        (beside.into_iter().chain(in_project))
            .map(move |folder| folder.join(request.name))
            .filter(|path| is_library_for(path, &user.binary))
            .map(|path| Found { path, is_system: request.user.is_system })
    }

    /// A symbol version or CUDA release that `user` needs, and that no image's copy of this library has.
    fn too_new_need(&self, name: &str, user: &Binary) -> Option<String> {
        if library_stem(name) == "libcudart" && self.pod.lists(name) {
            let release = self.catalog.toolkits.runtime_needed_by(user)?;
            return Some(format!("functions of CUDA {release}"));
        }
        self.pod.version_lacking(name, user).cloned()
    }

    pub(super) fn is_read_in_place(&self, found: &Found) -> bool {
        match self.job.sharing {
            Sharing::Nothing => false,
            Sharing::UserFolders => !found.is_system && found.path.has_root(),
            Sharing::Everything => found.path.has_root(),
        }
    }
}
