//! Known builds of Python packages.

use std::collections::BTreeMap;

use pep440_rs::{Version as Release, VersionSpecifiers};
use serde::Deserialize;

use super::Names;
use crate::cuda::Version;

/// Some releases of a Python package, with the CUDA releases and GPU targets that they were built for.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Build {
    pub package: String,
    versions: VersionSpecifiers,
    pub cuda: Vec<Version>,
    usual: Option<VersionSpecifiers>,
    pub targets: String,
    pub install: Option<String>,
    pub image: Option<String>,
}

/// The libraries that some releases of a package need from the image.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LibraryNeeds {
    pub package: String,
    pub versions: VersionSpecifiers,
    pub cuda: Version,
    pub libraries: Names,
}

/// Two packages that can be installed together, but do not work together.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conflict {
    pub package: String,
    pub versions: VersionSpecifiers,
    pub other: String,
    pub other_versions: VersionSpecifiers,
    /// The requirement to add.
    pub fix: String,
}

/// The oldest GPU that a package supports.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Floor {
    pub names: Names,
    pub versions: VersionSpecifiers,
    pub capability: Version,
}

/// The contents of `builds.toml`, which explains each field.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Builds {
    pub source: String,
    builds: Vec<Build>,
    pub needs: Vec<LibraryNeeds>,
    pub conflicts: Vec<Conflict>,
    pub floors: Vec<Floor>,
    pub libraries: BTreeMap<String, String>,
}

impl Builds {
    pub fn of(&self, package: &str) -> impl DoubleEndedIterator<Item = &Build> {
        self.builds.iter().filter(move |build| build.package == package)
    }

    /// The CUDA release of the build on PyPI.
    pub fn usual_cuda(&self, package: &str, release: &Release) -> Option<Version> {
        let is_usual =
            |build: &&Build| build.usual.as_ref().is_some_and(|usual| usual.contains(release));
        self.of(package).rfind(is_usual)?.cuda.first().copied()
    }

    pub fn find(&self, package: &str, release: &Release, cuda: Version) -> Option<&Build> {
        self.of(package)
            .rfind(|build| build.versions.contains(release) && build.cuda.contains(&cuda))
    }
}
