//! Reads a container image through its registry's API, with the user's Docker credentials.

use std::collections::BTreeMap;

use docker_credential::DockerCredential;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as OciError, OciErrorCode};
use oci_client::manifest::{OciDescriptor, OciImageIndex, OciManifest};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use serde::Serialize;
use serde_json::Value;

use crate::util::failure::chain;
use crate::util::http::USER_AGENT;
use crate::util::time::secs;
use crate::util::{env_var, text};

/// Names a registry to use instead of every registry that is not on this machine.
const MIRROR_VARIABLE: &str = "GPUDEPLOY_REGISTRY_MIRROR";
const LARGEST_CONFIG: i64 = 16 << 20;
/// These two replies can mean a private image, but also a firewall or a failing server.
const NO_TOKEN: &str = "it gave no token";
const FORBIDDEN: &str = "it answered 403";
/// The platform of every Runpod host.
pub const PLATFORM: &str = "linux/amd64";

/// Why an image could not be read from its registry.
#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error("it is not an image's name: {0}")]
    BadName(String),
    #[error("its registry has no such image or tag")]
    Missing,
    /// A login is needed. Registries give the same reply for an image that does not exist.
    #[error("it needs a login that this machine does not have, or does not exist")]
    Denied,
    #[error("its registry could not be asked: {0}")]
    Unreachable(String),
}

impl From<OciError> for RegistryError {
    fn from(error: OciError) -> Self {
        use OciErrorCode::{Denied, ManifestUnknown, NameUnknown, NotFound, Unauthorized};
        let refuses = |words: &str| {
            let words = words.to_lowercase();
            ["denied", "unauthorized", "authentication", "authorization", "incorrect"]
                .iter()
                .any(|word| words.contains(word))
                || words.split(|c: char| !c.is_alphanumeric()).any(|word| word == "401")
        };
        match &error {
            OciError::UnauthorizedError { .. } => Self::Denied,
            OciError::AuthenticationFailure(words) if refuses(words) => Self::Denied,
            // Do not show the token server's message, since it could contain the login.
            OciError::AuthenticationFailure(_) => Self::Unreachable(NO_TOKEN.into()),
            OciError::RegistryError { envelope, .. } => {
                match envelope.errors.first().map(|first| &first.code) {
                    Some(ManifestUnknown | NameUnknown | NotFound) => Self::Missing,
                    Some(Unauthorized | Denied) => Self::Denied,
                    _ => Self::Unreachable(text::excerpt(&envelope.to_string())),
                }
            }
            OciError::ServerError { code: 403, .. } => Self::Unreachable(FORBIDDEN.into()),
            OciError::ServerError { code, .. } => Self::Unreachable(format!("it answered {code}")),
            other => Self::Unreachable(text::excerpt(&chain(other))),
        }
    }
}

/// A container image's manifest and configuration.
#[derive(Serialize)]
pub struct Image {
    pub digest: String,
    /// The platform of the manifest that was read: [`PLATFORM`], if the image has it.
    pub platform: String,
    pub platforms: Vec<String>,
    /// The compressed size, which is what a pull downloads.
    pub size_bytes: u64,
    pub user: String,
    /// The image could be read only with the user's login.
    pub is_private: bool,
    /// The environment variables. They may contain secrets, so only selected ones are ever shown.
    #[serde(skip)]
    pub env: BTreeMap<String, String>,
    #[serde(skip)]
    pub history: String,
    #[serde(skip)]
    pub layers: Vec<OciDescriptor>,
    #[serde(skip)]
    source: (Client, Reference),
}

/// Looks up an image. It tries without a login first, since that is how Runpod will pull it.
pub async fn look_up(name: &str) -> Result<Image, RegistryError> {
    let mut reference: Reference =
        name.parse().map_err(|error| RegistryError::BadName(chain(&error)))?;
    if let Some(mirror) = env_var(MIRROR_VARIABLE).filter(|_| !is_loopback(reference.registry())) {
        reference.set_mirror_registry(mirror);
    }
    let read_as = async |auth: RegistryAuth| {
        let limited = tokio::time::timeout(secs(20), read(&reference, &auth)).await;
        limited.unwrap_or_else(|_| Err(RegistryError::Unreachable("no answer within 20 s".into())))
    };
    match read_as(RegistryAuth::Anonymous).await {
        Err(RegistryError::Denied) => {
            let login = login(reference.resolve_registry()).ok_or(RegistryError::Denied)?;
            Ok(Image { is_private: true, ..read_as(login).await? })
        }
        Err(RegistryError::Unreachable(why)) if [NO_TOKEN, FORBIDDEN].contains(&why.as_str()) => {
            let Some(login) = login(reference.resolve_registry()) else {
                return Err(RegistryError::Unreachable(why));
            };
            let image = read_as(login).await?;
            // The first reply may have been a temporary error.
            Ok(Image { is_private: read_as(RegistryAuth::Anonymous).await.is_err(), ..image })
        }
        other => other,
    }
}

fn is_loopback(registry: &str) -> bool {
    ["localhost", "127.0.0.1"].contains(&registry.split(':').next().unwrap_or_default())
}

fn login(registry: &str) -> Option<RegistryAuth> {
    // Docker stores the Docker Hub login under a URL, and every other login under the registry's host name.
    let servers = [registry.to_owned(), format!("https://{registry}/v1/")];
    let found = servers.iter().find_map(|server| {
        docker_credential::get_credential(server)
            .or_else(|_| docker_credential::get_podman_credential(server))
            .ok()
    });
    Some(match found? {
        DockerCredential::UsernamePassword(user, password) => RegistryAuth::Basic(user, password),
        DockerCredential::IdentityToken(token) => {
            RegistryAuth::Basic("00000000-0000-0000-0000-000000000000".into(), token)
        }
    })
}

async fn read(reference: &Reference, auth: &RegistryAuth) -> Result<Image, RegistryError> {
    let is_local = is_loopback(reference.resolve_registry());
    let client = Client::try_from(ClientConfig {
        protocol: if is_local { ClientProtocol::Http } else { ClientProtocol::Https },
        connect_timeout: Some(secs(5)),
        read_timeout: Some(secs(60)),
        user_agent: USER_AGENT,
        ..ClientConfig::default()
    })?;
    client.auth(reference, auth, RegistryOperation::Pull).await?;
    let (mut manifest, digest) = client.pull_manifest(reference, auth).await?;
    let mut platforms = Vec::new();
    if let OciManifest::ImageIndex(index) = &manifest {
        platforms = platforms_in(index).map(|(platform, _)| platform).collect();
        let chosen = choose_manifest(index, reference)?;
        manifest = client.pull_manifest(&chosen, auth).await?.0;
    }
    let manifest = match manifest {
        OciManifest::Image(manifest) if manifest.config.size <= LARGEST_CONFIG => manifest,
        _ => {
            return Err(RegistryError::Unreachable(
                "its indexes are nested, or its configuration is over 16 MiB".into(),
            ));
        }
    };
    let config = read_config(&client, reference, &manifest.config).await?;
    let string = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let items = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let variable = |pair: &Value| {
        pair.as_str()?.split_once('=').map(|(name, value)| (name.into(), value.into()))
    };
    let platform = format!("{}/{}", string(&config["os"]), string(&config["architecture"]));
    let user = string(&config["config"]["User"]);
    let layer_sizes = manifest.layers.iter().map(|layer| layer.size.max(0) as u64);
    let steps = items(&config["history"]);
    Ok(Image {
        digest,
        platforms: if platforms.is_empty() { vec![platform.clone()] } else { platforms },
        platform,
        size_bytes: layer_sizes.fold(0, u64::saturating_add),
        user: if user.is_empty() { "root".into() } else { user },
        is_private: false,
        env: items(&config["config"]["Env"]).iter().filter_map(variable).collect(),
        history: text::join(steps.iter().map(|step| string(&step["created_by"])), "\n"),
        layers: manifest.layers,
        source: (client, reference.clone()),
    })
}

/// Each platform of a multi-platform image, with the digest of its manifest.
fn platforms_in(index: &OciImageIndex) -> impl Iterator<Item = (String, &String)> {
    let named = index.manifests.iter().filter_map(|entry| {
        let platform = entry.platform.as_ref()?;
        Some((format!("{}/{}", platform.os, platform.architecture), &entry.digest))
    });
    // Attestations are listed as `unknown/unknown`.
    named.filter(|(platform, _)| !platform.starts_with("unknown"))
}

/// The manifest for [`PLATFORM`] if there is one, and otherwise the first.
fn choose_manifest(
    index: &OciImageIndex,
    reference: &Reference,
) -> Result<Reference, RegistryError> {
    let digest = platforms_in(index)
        .find(|(platform, _)| platform == PLATFORM)
        .or_else(|| platforms_in(index).next())
        .map(|(_, digest)| digest)
        .or(index.manifests.first().map(|entry| &entry.digest));
    let mut chosen = reference.clone_with_digest(digest.ok_or(RegistryError::Missing)?.clone());
    if reference.namespace().is_some() {
        chosen.set_mirror_registry(reference.resolve_registry().into());
    }
    Ok(chosen)
}

async fn read_config(
    client: &Client,
    reference: &Reference,
    descriptor: &OciDescriptor,
) -> Result<Value, RegistryError> {
    let mut config = Vec::new();
    let mut stream = client.pull_blob_stream(reference, descriptor).await?.stream;
    while config.len() as i64 <= LARGEST_CONFIG
        && let Some(part) = stream.try_next().await.map_err(OciError::from)?
    {
        config.extend(part);
    }
    Ok(serde_json::from_slice(&config).map_err(OciError::from)?)
}

impl Image {
    /// The stream ends in an error if the bytes do not match their digest.
    pub async fn open(
        &self,
        layer: &OciDescriptor,
    ) -> Result<BoxStream<'static, std::io::Result<bytes::Bytes>>, RegistryError> {
        Ok(self.source.0.pull_blob_stream(&self.source.1, layer).await?.stream)
    }
}
