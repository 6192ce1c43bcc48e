//! Container images, and what each provides.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::cuda::{Version, covers_version, library_stem};

/// For each library, the newest symbol version with each prefix, such as `GLIBCXX_`.
type SymbolVersions = BTreeMap<String, Vec<String>>;

/// A container image that gpudeploy can choose.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Image {
    pub name: String,
    pub cuda: Version,
    pub glibc: Version,
    pub layers: Vec<String>,
    /// The image is chosen only if the GPU's hosts can start no other suitable image.
    #[serde(default)]
    pub last_resort: bool,
}

impl Image {
    pub fn has_development_tools(&self) -> bool {
        self.layers.iter().any(|layer| layer.ends_with("tools"))
    }
}

/// A Linux distribution's release. An image is matched to one by its glibc.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct System {
    pub name: String,
    pub glibc: Version,
    /// An image to suggest for a program that needs this system.
    pub example: Option<String>,
    #[serde(default)]
    versions: SymbolVersions,
}

/// The contents of `images.toml`: the images, and the libraries and programs that each has.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Images {
    pub source: String,
    pub images: Vec<Image>,
    glibc_libraries: Vec<String>,
    standard_loaders: Vec<String>,
    layers: BTreeMap<String, Vec<String>>,
    /// The gigabytes that a layer adds to a pull, by the start of its name.
    pull_gb: BTreeMap<String, f64>,
    unlisted: BTreeMap<String, Vec<String>>,
    on_every_system: SymbolVersions,
    systems: Vec<System>,
}

impl Images {
    /// Finds an image by name. A digest (`@sha256:…`) after the name is ignored.
    pub fn find(&self, name: &str) -> Option<&Image> {
        self.images.iter().find(|image| Some(&*image.name) == name.split('@').next())
    }

    /// A high estimate of the bytes that a pull of this image downloads.
    pub fn pull_bytes(&self, name: &str) -> u64 {
        let of_layer = |layer: &str| {
            self.pull_gb
                .iter()
                .find(|(start, _)| layer.starts_with(*start))
                .map_or(0.0, |(_, gb)| *gb)
        };
        let of_image = |image: &Image| image.layers.iter().map(|layer| of_layer(layer)).sum();
        (self.find(name).map_or_else(|| of_layer("unknown"), of_image) * 1e9) as u64
    }

    /// The image's libraries, by soname, and its programs.
    pub fn contents(&self, image: &Image) -> impl Iterator<Item = &String> {
        image.layers.iter().filter_map(|layer| self.layers.get(layer)).flatten()
    }

    pub fn provides(&self, image: &Image, name: &str) -> bool {
        self.contents(image).any(|provided| provided == name)
    }

    pub fn any_provides(&self, name: &str) -> bool {
        self.images.iter().any(|image| self.provides(image, name))
    }

    pub fn any_provides_a_version_of(&self, library: &str) -> bool {
        self.versions_of(library).next().is_some()
    }

    /// The sonames under which the images have a library, such as `libcublas.so.12` for `libcublas`.
    pub fn versions_of(&self, library: &str) -> impl Iterator<Item = &String> {
        let stem = library_stem(library);
        let is_version = move |name: &&String| {
            name.strip_prefix(stem).is_some_and(|rest| rest.starts_with(".so"))
        };
        self.layers.values().flatten().filter(is_version)
    }

    /// Whether the image may have a library that its layers do not list.
    pub fn may_provide(&self, image: &Image, library: &str) -> bool {
        let starts = image.layers.iter().filter_map(|layer| self.unlisted.get(layer));
        starts.flatten().any(|start| library.starts_with(start))
    }

    /// The images that have these programs. A program that no image has is ignored.
    pub fn with_tools<'a>(&'a self, tools: &[String]) -> impl Iterator<Item = &'a Image> + use<'a> {
        let tools: Vec<String> =
            tools.iter().filter(|tool| self.any_provides(tool)).cloned().collect();
        self.images.iter().filter(move |image| tools.iter().all(|tool| self.provides(image, tool)))
    }

    /// Whether the image's copy of a library has a symbol version. True where that is not known.
    pub fn has_version(&self, image: &Image, library: &str, version: &str) -> bool {
        let system = self.systems.iter().find(|system| system.glibc == image.glibc);
        let newest = system.and_then(|system| system.versions.get(library));
        newest.is_none_or(|newest| covers_version(newest, version))
    }

    /// Whether any machine that runs CUDA has this library with these symbol versions.
    pub fn is_on_every_system(&self, library: &str, versions: &[String]) -> bool {
        let newest = self.on_every_system.get(library);
        newest.is_some_and(|newest| versions.iter().all(|version| covers_version(newest, version)))
    }

    pub fn is_part_of_glibc(&self, library: &str) -> bool {
        self.glibc_libraries.iter().any(|start| library.starts_with(start))
    }

    pub fn is_standard_loader(&self, path: &str) -> bool {
        self.standard_loaders.iter().any(|standard| standard == path)
    }

    pub fn systems(&self) -> &[System] {
        &self.systems
    }
}

#[cfg(test)]
mod tests {
    use crate::catalog::Catalog;

    #[test]
    fn every_image_has_known_layers_and_a_known_system() {
        let images = &Catalog::built_in().images;
        for image in &images.images {
            let is_known = |layer| images.layers.contains_key(layer);
            assert!(image.layers.iter().all(is_known), "{}", image.name);
            assert!(!images.has_version(image, "libstdc++.so.6", "GLIBCXX_9.0"), "{}", image.name);
        }
    }
}
