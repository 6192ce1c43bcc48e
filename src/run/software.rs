//! What a job's image and Python packages bring to the pod, found out before anything is rented.

use std::path::Path;

use super::prepare::Prepared;
use crate::basics::{Exit, Failure, Home, Result, text};
use crate::catalog::Catalog;
use crate::cuda::{Binary, Version};
use crate::inspect::registry::{self, PLATFORM, RegistryError};
use crate::inspect::requirements::{Kind, Requirements};
use crate::inspect::uv::{Unresolved, Uv};
use crate::inspect::{self, layers};
use crate::resolve::builds::of_packages;
use crate::resolve::{ImageFacts, Package};
use crate::validate::setup::may_replace_torch;

/// That of the catalog's images first.
const PYTHONS: [u32; 7] = [12, 13, 11, 10, 14, 9, 15];

pub struct Survey<'a> {
    pub home: &'a Home,
    pub catalog: &'a Catalog,
    /// Read the real code of layers and wheels, and not what they are called.
    pub deep: bool,
    pub offline: bool,
    pub note: &'a dyn Fn(&str),
    pub warn: &'a dyn Fn(&str),
}

pub struct SeenImage {
    pub facts: ImageFacts,
    /// `None` where the registry was not asked, or did not answer.
    pub found: Option<registry::Image>,
    /// The GPU code in its layers, if they were read.
    pub code: Option<Vec<Binary>>,
}

fn image_failure(name: &str, error: &RegistryError) -> Failure {
    let (exit, cause, next) = match error {
        RegistryError::BadName(_) => {
            (Exit::BadInput, "bad-input", "write it as REPOSITORY:TAG, in lower case")
        }
        RegistryError::Missing => (Exit::BadInput, "image-pull-failed", "check its name and tag"),
        RegistryError::Denied => (
            Exit::BadInput,
            "image-pull-failed",
            "check its name; for a private one, run `docker login`, and give Runpod a login with --registry-auth",
        ),
        RegistryError::Unreachable(_) => {
            (Exit::Provider, "registry-unreachable", "check the network, and try again")
        }
    };
    Failure::new(
        exit,
        cause,
        format!("the image {} cannot be used: {error}", text::excerpt(name)),
        next,
    )
}

impl SeenImage {
    /// Why Runpod could not start it.
    fn refusal(&self, has_login: bool) -> Option<Failure> {
        let (name, found) = (&self.facts.name, self.found.as_ref()?);
        if found.platform != PLATFORM {
            let message = format!(
                "the image {name} is only for {}, and Runpod's hosts are {PLATFORM}",
                found.platforms.join(", ")
            );
            let next = format!("build it with `docker build --platform {PLATFORM}`");
            return Some(Failure::new(
                Exit::NothingToRent,
                "wrong-cpu-architecture",
                message,
                next,
            ));
        }
        (found.is_private && !has_login).then(|| {
            let next = "store a login in Runpod's settings, and name it with --registry-auth";
            Failure::new(
                Exit::BadInput,
                "image-pull-failed",
                format!("the image {name} is private, and Runpod has no login for it"),
                next,
            )
        })
    }

    /// So that every pod of a run gets the very image that was judged.
    fn pinned(&self) -> ImageFacts {
        match self.found.as_ref().filter(|_| !self.facts.name.contains('@')) {
            Some(found) => ImageFacts {
                name: format!("{}@{}", self.facts.name, found.digest),
                ..self.facts.clone()
            },
            None => self.facts.clone(),
        }
    }
}

impl Survey<'_> {
    /// Pins the job's image, and adds what it and the requirements bring to the program that is judged.
    pub async fn complete(&self, prepared: &mut Prepared) -> Result<()> {
        let (wanted, has_login) = (&mut prepared.job.wanted, prepared.registry_auth.is_some());
        let is_bearable = |error: &RegistryError| match error {
            RegistryError::BadName(_) => false,
            RegistryError::Unreachable(_) => true,
            RegistryError::Denied => has_login || wanted.force,
            RegistryError::Missing => wanted.force,
        };
        let image = match wanted.image.as_ref().filter(|_| prepared.job.own.is_none()) {
            Some(named) => Some(self.image(&named.name, is_bearable).await?),
            None => None,
        };
        if let Some(refusal) =
            image.as_ref().and_then(|image| image.refusal(has_login)).filter(|_| !wanted.force)
        {
            return Err(refusal);
        }
        match (&image, &prepared.job.own) {
            (Some(image), _) => wanted.image = Some(image.pinned()),
            (None, Some(terms)) if wanted.image.is_some() => (self.note)(&format!(
                "the image is not used on {}: the job runs on the machine itself",
                terms.site
            )),
            _ => {}
        }
        // A program that brings its own kernels does not use whatever else the image has.
        let is_self_contained =
            !prepared.job.on_pod.uses_python && prepared.binaries.iter().any(Binary::uses_cuda);
        let installs_its_own =
            prepared.job.on_pod.command.as_deref().is_some_and(may_replace_torch);
        let image = image.filter(|_| !is_self_contained && !installs_its_own);
        let code = self.code(image.as_ref(), prepared.requirements.as_ref()).await?;
        prepared.job.software = code.into_iter().map(Binary::condensed).collect();
        prepared.binaries.extend(prepared.job.software.clone());
        Ok(())
    }

    /// An error that `is_bearable` accepts is a warning, and leaves what the image's name says.
    pub async fn image(
        &self,
        name: &str,
        is_bearable: impl Fn(&RegistryError) -> bool,
    ) -> Result<SeenImage> {
        let mut seen = SeenImage { facts: ImageFacts::from_name(name), found: None, code: None };
        if self.offline {
            return Ok(seen);
        }
        let found = match registry::look_up(name).await {
            Ok(found) => found,
            Err(error) if is_bearable(&error) => {
                (self.warn)(&format!(
                    "the image {name} is judged by its name alone, and not pinned: {error}"
                ));
                return Ok(seen);
            }
            Err(error) => return Err(image_failure(name, &error)),
        };
        seen.facts = seen.facts.with_config(&found.env, &found.history);
        if self.deep {
            let progress =
                |number| (self.note)(&format!("reading layer {number} of {}", found.layers.len()));
            let contents = layers::read(&found, &self.home.cache, progress).await?;
            let torch = contents.packages.iter().find_map(|path| {
                path.strip_suffix(".dist-info")?
                    .rsplit_once("/torch-")
                    .filter(|(_, version)| version.starts_with(|c: char| c.is_ascii_digit()))
            });
            let python = torch.and_then(|(site, _)| {
                site.split_once("/python")?.1.split('/').next()?.parse().ok()
            });
            (seen.facts.torch, seen.facts.python) = (
                torch.map(|(_, version)| Package::new("torch", version)),
                python.or(seen.facts.python),
            );
            seen.code = Some(contents.binaries);
        }
        Ok(SeenImage { found: Some(found), ..seen })
    }

    /// The GPU code that a job would find: the image's, with the requirements installed over it.
    pub async fn code(
        &self,
        image: Option<&SeenImage>,
        requirements: Option<&Requirements>,
    ) -> Result<Vec<Binary>> {
        let is_exact =
            requirements.is_some_and(|requirements| Kind::of(&requirements.path) == Kind::Lock);
        // A lock is installed apart from whatever the image has.
        let image = image.filter(|_| !is_exact);
        let torch = image.and_then(|image| image.facts.torch.as_ref());
        let mut own = image
            .and_then(|image| image.code.clone())
            .unwrap_or_else(|| of_packages(torch.cloned().as_slice(), self.catalog));
        let Some(requirements) = requirements else { return Ok(own) };

        let python =
            image.and_then(|image| image.facts.python).unwrap_or_else(|| python_for(requirements));
        let uv = Uv { requirements, python, offline: self.offline, cache: &self.home.cache };
        let resolved = self.unless_not_here(
            &requirements.path,
            uv.resolve(torch).await,
            "only their exact pins are judged before renting",
        )?;
        let mut packages =
            resolved.as_ref().map_or(&requirements.pins, |resolved| &resolved.packages).clone();
        if let Some(built) = resolved
            .as_ref()
            .map(|resolved| &resolved.from_source)
            .filter(|built| !built.is_empty())
        {
            (self.note)(&format!(
                "built from source on the pod, and judged only there: {}",
                built.join(", ")
            ));
        }
        let wanted = packages.iter().find(|package| package.name == "torch");
        let names_a_build =
            requirements.pins.iter().any(|pin| pin.name == "torch" && pin.version.contains('+'));
        let is_kept = torch.zip(wanted).is_some_and(|(has, wanted)| {
            let release = |package: &Package| package.release().parse::<pep440_rs::Version>().ok();
            release(has) == release(wanted) && (has.version == wanted.version || !names_a_build)
        });
        if is_kept {
            packages
                .retain(|package| package.name != "torch" && !package.name.starts_with("nvidia-"));
        } else if let Some((has, wanted)) = torch.zip(wanted) {
            (self.note)(&format!(
                "the requirements replace the image's torch {} with {}",
                has.version, wanted.version
            ));
            own.retain(|binary| {
                !binary.path.starts_with("torch ") && !binary.path.contains("/torch/")
            });
        }
        if has_cpu_torch(&packages) {
            (self.warn)("the requirements install a torch for the CPU alone");
        }

        let downloaded = match resolved.filter(|_| self.deep) {
            Some(resolved) => {
                (self.note)("downloading the wheels");
                self.unless_not_here(
                    &requirements.path,
                    uv.download(&resolved, is_kept.then_some("torch")).await,
                    "their wheels are not read",
                )?
            }
            None => None,
        };
        match downloaded {
            Some(code) => own.extend(code),
            None => {
                own.extend(of_packages(&packages, self.catalog));
                let wheels = requirements
                    .companions
                    .iter()
                    .filter(|path| path.extension().is_some_and(|ending| ending == "whl"));
                for wheel in wheels {
                    own.extend(inspect::all(
                        &requirements.folder().join(wheel),
                        Some(&self.home.cache),
                    )?);
                }
            }
        }
        own.retain(Binary::uses_cuda);
        Ok(own)
    }

    fn unless_not_here<T>(
        &self,
        path: &Path,
        outcome: Result<T, Unresolved>,
        loss: &str,
    ) -> Result<Option<T>> {
        match outcome {
            Ok(found) => Ok(Some(found)),
            Err(Unresolved::NotHere(why)) => {
                (self.warn)(&format!(
                    "the requirements could not be resolved here, so {loss}: {why}"
                ));
                Ok(None)
            }
            Err(Unresolved::Impossible(why)) => {
                let message = format!("{} cannot be installed: {why}", path.display());
                Err(Failure::new(
                    Exit::BadInput,
                    "bad-requirements",
                    message,
                    "correct the package that is named",
                ))
            }
        }
    }
}

fn has_cpu_torch(packages: &[Package]) -> bool {
    packages.iter().any(|package| package.name == "torch" && package.version.ends_with("+cpu"))
}

fn python_for(requirements: &Requirements) -> Version {
    let is_allowed = |minor: &u32| {
        requirements.python.as_ref().is_none_or(|allowed| {
            allowed.contains(&pep440_rs::Version::new([3, u64::from(*minor), 99]))
        })
    };
    Version::new(3, PYTHONS.into_iter().find(is_allowed).unwrap_or(PYTHONS[0]))
}
