//! Finds out, before anything is rented, what software a job's image and Python packages put on the pod.

use super::prepare::Prepared;
use crate::catalog::Catalog;
use crate::cuda::Binary;
use crate::inspect::layers;
use crate::inspect::registry::{self, PLATFORM, RegistryError};
use crate::provider::OnMessage;
use crate::resolve::{ImageFacts, Package};
use crate::util::{Cause, Exit, Failure, Home, Result, text};

/// Looks up a job's image and resolves its Python packages.
pub struct Survey<'a> {
    pub home: &'a Home,
    pub catalog: &'a Catalog,
    /// Download layers and wheels to read their GPU code. Otherwise the code is inferred from names and versions.
    pub deep: bool,
    pub offline: bool,
    pub note: &'a dyn Fn(&str),
    pub warn: OnMessage<'a>,
}

/// What is known about a container image that the user named.
pub struct SeenImage {
    pub facts: ImageFacts,
    /// The registry's answer. `None` if the registry was not asked, or did not answer.
    pub found: Option<registry::Image>,
    /// The GPU code in its layers, if they were read.
    pub code: Option<Vec<Binary>>,
}

fn image_failure(name: &str, error: &RegistryError) -> Failure {
    let (exit, cause, next) = match error {
        RegistryError::BadName(_) => {
            (Exit::BadInput, Cause::BadInput, "write it as REPOSITORY:TAG, in lower case")
        }
        RegistryError::Missing => {
            (Exit::BadInput, Cause::ImagePullFailed, "check its name and tag")
        }
        RegistryError::Denied => (
            Exit::BadInput,
            Cause::ImagePullFailed,
            "check its name; for a private one, run `docker login`, and give the cloud a login with --registry-auth",
        ),
        RegistryError::Unreachable(_) => {
            (Exit::Provider, Cause::RegistryUnreachable, "check the network, and try again")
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
    /// The reason why a cloud could not start this image, if there is one.
    fn refusal(&self, has_login: bool) -> Option<Failure> {
        let name = &self.facts.name;
        let found = self.found.as_ref()?;
        if found.platform != PLATFORM {
            let message = format!(
                "the image {name} is only for {}, and rented hosts are {PLATFORM}",
                found.platforms.join(", ")
            );
            let next = format!("build it with `docker build --platform {PLATFORM}`");
            return Some(Failure::new(
                Exit::NothingToRent,
                Cause::WrongCpuArchitecture,
                message,
                next,
            ));
        }
        (found.is_private && !has_login).then(|| {
            let next = "name a login with --registry-auth: one that is stored in Runpod's settings, or for Vast.ai a variable that holds USER:TOKEN";
            Failure::new(
                Exit::BadInput,
                Cause::ImagePullFailed,
                format!("the image {name} is private, and the cloud has no login for it"),
                next,
            )
        })
    }

    /// The image with its digest in its name, so that every pod of a run gets exactly the image that was checked.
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
    /// Pins the job's image, and adds the GPU code of the image and the packages to the code that decides the plan.
    pub async fn complete(&self, prepared: &mut Prepared) -> Result<()> {
        let site = prepared.job.target.site.clone();
        let runs_image = site.capabilities().runs_image;
        let wanted = &mut prepared.job.wanted;
        let has_login = prepared.registry_auth.is_some();
        let needs_asking =
            !has_login && !self.offline && runs_image && prepared.job.target.others.is_empty();
        let is_delegated = match wanted.image.as_ref().filter(|_| needs_asking) {
            Some(image) => site.backend.may_pull_without_login(&image.name, self.warn).await,
            None => false,
        };
        let has_login = has_login || is_delegated;
        let is_tolerated = |error: &RegistryError| match error {
            RegistryError::BadName(_) => false,
            RegistryError::Unreachable(_) => true,
            RegistryError::Denied => has_login || wanted.force,
            RegistryError::Missing => wanted.force,
        };
        let image = match wanted.image.as_ref().filter(|_| runs_image) {
            Some(named) => Some(self.image(&named.name, is_tolerated).await?),
            None => None,
        };
        if let Some(refusal) =
            image.as_ref().and_then(|image| image.refusal(has_login)).filter(|_| !wanted.force)
        {
            return Err(refusal);
        }
        match &image {
            // The provider matches a delegation by the image's name and tag.
            Some(image) if is_delegated => wanted.image = Some(image.facts.clone()),
            Some(image) => wanted.image = Some(image.pinned()),
            None if wanted.image.is_some() => (self.note)(&format!(
                "the image is not used on {site}: the job runs on the machine itself"
            )),
            None => {}
        }
        self.complete_environment(prepared, image.as_ref()).await
    }

    /// Looks up an image. An error that `is_tolerated` accepts becomes a warning, and the facts then come from the name.
    pub async fn image(
        &self,
        name: &str,
        is_tolerated: impl Fn(&RegistryError) -> bool,
    ) -> Result<SeenImage> {
        let mut seen = SeenImage { facts: ImageFacts::from_name(name), found: None, code: None };
        if self.offline {
            return Ok(seen);
        }
        let found = match registry::look_up(name).await {
            Ok(found) => found,
            Err(error) if is_tolerated(&error) => {
                (self.warn)(&format!(
                    "the image {name} is judged by its name alone, and not pinned: {error}"
                ));
                return Ok(seen);
            }
            Err(error) => return Err(image_failure(name, &error)),
        };
        seen.facts = seen.facts.with_config(&found.env, &found.history);
        seen.facts.pull_bytes = Some(found.size_bytes);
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
            seen.facts.torch = torch.map(|(_, version)| Package::new("torch", version));
            seen.facts.python = python.or(seen.facts.python);
            seen.code = Some(contents.binaries);
        }
        Ok(SeenImage { found: Some(found), ..seen })
    }
}
