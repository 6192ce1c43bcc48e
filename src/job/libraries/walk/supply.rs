//! Decides where one shared library comes from.

use std::path::Path;

use super::{LARGE_LIBRARY_BYTES, Reason, Request, Sharing, Usage, Walk, file_size, is_inside_job};
use crate::cuda::{COPIES_FOLDER, library_stem};
use crate::job::programs::normalize;
use crate::util::Result;
use crate::util::os::slashed;

impl Walk<'_> {
    /// Decides where one library comes from: the job's own files, this machine, or the pod's image.
    pub(super) fn supply(&mut self, request: Request) -> Result<()> {
        let name = request.name;
        let user = &request.user.object.binary;
        let images = &self.catalog.images;
        let toolkits = &self.catalog.toolkits;
        if name.contains('/') {
            return self.supply_by_path(request);
        }
        if images.is_part_of_glibc(name) || toolkits.is_driver_library(name) {
            return Ok(());
        }
        let is_from_nvidia = toolkits.is_nvidia_library(name);
        // A library that we upload must get its own parts, and not those of the image's release.
        let is_part = is_from_nvidia && name.starts_with(library_stem(user.name()));
        let is_left_to_image = is_from_nvidia && !is_part && self.can_leave_to_image(request);
        if is_left_to_image && !request.is_required() {
            return Ok(());
        }
        if let Some((place, source)) = self.find_in_job_folder(request) {
            let is_large_addition =
                !self.job.uploads.contains_key(&place) && file_size(&source) > LARGE_LIBRARY_BYTES;
            if request.usage == Usage::Unnamed && is_large_addition {
                return Ok(());
            }
            return self.add_library(request, place, &source, false);
        }
        if self.libraries.iter().any(|library| library.name == name) {
            return Ok(());
        }
        // On the search path, a library that a wheel may also have would hide the wheel's own.
        let may_hide_wheel_library = self.job.runs_python && request.usage == Usage::Unnamed;
        let is_system_library =
            || self.loader.find(name, &request.user.object).is_some_and(|found| found.is_system);
        if may_hide_wheel_library && (is_from_nvidia || !is_system_library()) {
            return Ok(());
        }
        if let Some((place, source)) = self.find_among_uploads(request) {
            return self.add_library(request, place, &source, false);
        }
        if self.pod.always_has(name, user) && !is_part {
            return Ok(());
        }
        // A job that replaces the search path would not find our copy.
        let prefers_image = self.job.search_path.is_replaced && self.pod.can_have(name, user);
        if is_left_to_image || prefers_image {
            self.rely_on_image(request);
            return Ok(());
        }
        self.supply_from_this_machine(request)
    }

    /// Uses this machine's copy. If there is none that can be used, relies on the image or reports the library.
    fn supply_from_this_machine(&mut self, request: Request) -> Result<()> {
        let name = request.name;
        let (found, copy) = match self.find_copy(request) {
            Ok(usable) => usable,
            Err(reason) => {
                if !self.rely_on_image(request) {
                    self.record_missing(request, reason);
                }
                return Ok(());
            }
        };
        if request.is_required() {
            self.pod.require(name, &request.user.object.binary, Some(&copy));
        }
        let place = if self.is_read_in_place(&found) {
            slashed(&found.path)
        } else {
            format!("{COPIES_FOLDER}/{name}")
        };
        self.add_library(request, place, &found.path, found.is_system)
    }

    /// Leaves a library to the pod's image. Returns false if the image is unlikely to have it.
    fn rely_on_image(&mut self, request: Request) -> bool {
        let user = &request.user.object.binary;
        if !self.pod.can_have(request.name, user) {
            // An image that the user chose for a CUDA job is likely to have CUDA's libraries.
            return !self.pod.is_known() && self.catalog.images.any_provides(request.name);
        }
        if request.is_required() {
            self.pod.require(request.name, user, None);
        }
        true
    }

    /// Whether the image should provide one of NVIDIA's libraries. They are large, and a pod pulls an image much
    /// faster than we can upload.
    fn can_leave_to_image(&self, request: Request) -> bool {
        let name = request.name;
        let images = &self.catalog.images;
        if request.is_opened && name.ends_with(".so") && self.pod.is_known() {
            // Programs that try the name without a version try the others too.
            return images.any_provides_a_version_of(name);
        }
        if self.pod.is_known() {
            return self.pod.can_have(name, &request.user.object.binary);
        }
        self.job.sharing == Sharing::Nothing
            && library_stem(name) != "libcudart"
            && images.any_provides_a_version_of(name)
    }

    /// Handles a need such as `./libmine.so` or `/opt/libmine.so`, which the loader does not search for.
    fn supply_by_path(&mut self, request: Request) -> Result<()> {
        let place = slashed(&normalize(Path::new(request.name)));
        let source = self.job.uploads.get(&place).cloned();
        let source = source.unwrap_or_else(|| self.job.folder.join(request.name));
        if !is_inside_job(&place) {
            self.record_missing(request, Reason::FixedPath);
        } else if source.is_file() {
            self.add_library(request, place, &source, false)?;
        } else {
            self.record_missing(request, Reason::NotFound);
        }
        Ok(())
    }
}
