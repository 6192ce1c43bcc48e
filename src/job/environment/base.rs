//! What a job finds on its pod before anything is installed, and which Python it can have there.

use super::Environment;
use super::image_choice::PYTORCH_TOOL;
use super::packages::pythons_allowed_by;
use crate::catalog::{Catalog, Image};
use crate::cuda::Version;
use crate::inspect::python::source::Certainty;
use crate::job::software::SeenImage;
use crate::resolve::Package;

pub const PYTORCH_LAYER: &str = "pytorch";
pub const TORCH_PACKAGES: [&str; 3] = ["torch", "torchvision", "torchaudio"];

/// The system that a job runs on, which decides how much we know about what is installed there.
#[derive(Clone, Copy)]
pub enum Base<'a> {
    /// A catalog image that is still to be chosen.
    Default,
    /// A catalog image that the user named.
    Catalog(&'a Image),
    /// The user's own image or machine.
    Unknown(Option<&'a SeenImage>),
}

impl<'a> Base<'a> {
    pub fn of(named: Option<&'a SeenImage>, is_own_machine: bool, catalog: &'a Catalog) -> Self {
        let Some(seen) = named else {
            return if is_own_machine { Self::Unknown(None) } else { Self::Default };
        };
        let name = seen.facts.name.split('@').next();
        let known = catalog.images.images.iter().find(|image| Some(&*image.name) == name);
        known.map_or(Self::Unknown(named), Self::Catalog)
    }
}

/// The packages that a layer of the catalog's images has.
pub fn packages_of_layer(layer: &str, catalog: &Catalog) -> Vec<Package> {
    let pins = catalog.python.layers.get(layer).into_iter().flat_map(|layer| layer.packages.iter());
    pins.filter_map(|pin| pin.split_once("=="))
        .map(|(name, version)| Package::new(name, version))
        .collect()
}

pub fn image_python(catalog: &Catalog) -> Version {
    catalog.python.layers.values().find_map(|layer| layer.python).unwrap_or(Version::new(3, 12))
}

impl Environment {
    pub(super) fn requires_python(&self) -> Option<&pep440_rs::VersionSpecifiers> {
        let of_project =
            self.project.as_ref().and_then(|project| project.facts.requires_python.as_ref());
        self.list
            .as_ref()
            .and_then(|list| list.python.as_ref())
            .or(of_project.filter(|_| self.starts_python()))
    }

    pub(super) fn starts_python(&self) -> bool {
        !self.trace.python.is_empty()
            || self
                .trace
                .tools
                .keys()
                .any(|tool| tool.starts_with("python") || tool.starts_with("pip"))
    }

    /// The Python versions that the job could run with, the preferred one first.
    pub(super) fn pythons(&self, asked: Option<Version>, base: Base) -> Vec<Version> {
        let implied = match (self.list.as_ref().and_then(|list| list.conda.as_ref()), base) {
            (Some(conda), _) => conda.python(),
            (None, Base::Unknown(image)) if !self.is_isolated() => {
                image.and_then(|image| image.facts.python)
            }
            _ => self.pinned_python,
        };
        let mut allowed = pythons_allowed_by(self.requires_python());
        if matches!(base, Base::Unknown(_)) && !self.is_isolated() {
            // Another Python would not see the packages that are there.
            allowed.truncate(1);
        }
        asked.or(implied).map_or(allowed, |python| vec![python])
    }

    /// True if the job uses one of the modules of a PyTorch image, and does not install torch by itself.
    pub(super) fn needs_torch(&self) -> bool {
        let least =
            if self.lists().is_empty() { Certainty::Optional } else { Certainty::Conditional };
        let is_imported = |module: &&str| {
            self.imports.external.get(*module).is_some_and(|import| import.certainty >= least)
        };
        let is_used =
            TORCH_PACKAGES.iter().any(is_imported) || self.trace.tools.contains_key(PYTORCH_TOOL);
        is_used
            && !self.trace.has_own_environment
            && !self.trace.installs_torch()
            && !self.is_isolated()
    }
}
