//! What is known, before renting, about the shared libraries that a job's pod will have.

use crate::catalog::{Catalog, Image};
use crate::cuda::{Binary, Version};
use crate::resolve::has_library;

/// The libraries that a pod will have, as the catalog images that the job could still get.
/// Each library that the image must provide removes the images that lack it.
pub struct PodLibraries<'a> {
    catalog: &'a Catalog,
    /// Empty for an image or a machine whose contents we do not know.
    images: Vec<&'a Image>,
}

impl<'a> PodLibraries<'a> {
    pub fn unknown(catalog: &'a Catalog) -> Self {
        Self { catalog, images: Vec::new() }
    }

    /// `image` is the one that the user named, and `tools` are the programs that the job starts.
    pub fn new(image: Option<&str>, tools: &[String], catalog: &'a Catalog) -> Self {
        let all = &catalog.images;
        let images = match image {
            Some(name) => all.find(name).into_iter().collect(),
            None => all.with_tools(tools).collect(),
        };
        Self { catalog, images }
    }

    pub fn is_known(&self) -> bool {
        !self.images.is_empty()
    }

    /// Whether the pod has this library, new enough for `user`, whichever image it gets.
    pub fn always_has(&self, name: &str, user: &Binary) -> bool {
        if self.is_known() {
            self.images.iter().all(|image| has_library(image, name, user, self.catalog))
        } else {
            self.catalog.images.is_on_every_system(name, user.versions_of(name))
        }
    }

    /// Whether some image has this library, new enough for `user`.
    pub fn can_have(&self, name: &str, user: &Binary) -> bool {
        self.images.iter().any(|image| has_library(image, name, user, self.catalog))
    }

    /// Whether some image has this library, in any version.
    pub fn lists(&self, name: &str) -> bool {
        self.images.iter().any(|image| self.catalog.images.provides(image, name))
    }

    /// A symbol version that `user` needs of a library which the images have only in older versions.
    pub fn version_lacking<'b>(&self, name: &str, user: &'b Binary) -> Option<&'b String> {
        let all = &self.catalog.images;
        let is_lacking = |version: &&String| {
            let mut with_it = self.images.iter().filter(|image| all.provides(image, name));
            !with_it.any(|image| all.has_version(image, name, version))
        };
        user.versions_of(name).iter().find(is_lacking).filter(|_| self.lists(name))
    }

    /// Whether the images may have this library after all. The catalog lists only those that an image is sure to have.
    pub fn may_have_unlisted(&self, name: &str) -> bool {
        self.images.iter().all(|image| self.catalog.images.may_provide(image, name))
    }

    pub fn newest_glibc(&self) -> Option<Version> {
        self.images.iter().map(|image| image.glibc).max()
    }

    pub fn can_load(&self, binary: &Binary) -> bool {
        self.newest_glibc().is_none_or(|newest| binary.glibc <= Some(newest))
    }

    /// Keeps the images that can load this file.
    pub fn require_glibc_of(&mut self, binary: &Binary) {
        self.images.retain(|image| binary.glibc <= Some(image.glibc));
    }

    /// Keeps the images that have this library, or that can load our copy of it.
    pub fn require(&mut self, name: &str, user: &Binary, copy: Option<&Binary>) {
        self.images.retain(|image| {
            has_library(image, name, user, self.catalog)
                || copy.is_some_and(|copy| copy.glibc <= Some(image.glibc))
        });
    }
}
