//! The arguments that tell `inspect` and `check` what to read.

use std::path::PathBuf;

use super::Context;
use crate::cuda::{Binary, Format};
use crate::inspect::registry::RegistryError;
use crate::inspect::requirements::Requirements;
use crate::job::software::SeenImage;
use crate::util::Result;
use crate::util::os::slashed;

/// The files, image and requirements to read. At least one must be given.
#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("source").required(true).multiple(true)))]
pub struct Sources {
    /// The files to read: executables, libraries, objects, archives, cubins, fat binaries, PTX, wheels or folders
    #[arg(group = "source")]
    paths: Vec<PathBuf>,
    /// A container image, read from its registry with your Docker credentials
    #[arg(long, value_name = "REF", group = "source")]
    image: Option<String>,
    /// A requirements.txt, pyproject.toml or uv.lock, as it would be installed
    #[arg(long, value_name = "FILE", group = "source")]
    requirements: Option<PathBuf>,
    /// Download the image's layers and the requirements' wheels, and read their real code
    #[arg(long, visible_alias = "layers")]
    deep: bool,
}

impl Sources {
    /// Whether the user named this file, as opposed to a folder or program through which it was found.
    pub fn names(&self, binary: &Binary) -> bool {
        binary.format == Format::Described
            || self.paths.iter().any(|path| slashed(path) == binary.path)
    }

    pub async fn read(&self, context: &Context) -> Result<(Vec<Binary>, Option<SeenImage>)> {
        let requirements = self.requirements.as_deref().map(Requirements::read).transpose()?;
        let mut binaries = context.inspect(&self.paths)?;
        context
            .survey(self.deep, false, async |survey| {
                let image = match &self.image {
                    Some(name) => Some(
                        survey
                            .image(name.trim(), |error| {
                                matches!(error, RegistryError::Unreachable(_))
                            })
                            .await?,
                    ),
                    None => None,
                };
                binaries.extend(survey.code(image.as_ref(), requirements.as_ref()).await?);
                Ok((binaries, image))
            })
            .await
    }
}
