//! Where a model's files are: in a folder, or on Hugging Face.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::size::servers::Origin;
use crate::util::failure::chain;
use crate::util::http::Network;
use crate::util::time::secs;
use crate::util::{Cause, Failure, OrFail, Result, env_var, text};

const HUB: &str = "https://huggingface.co";

/// The place that a model's files are read from.
pub enum Source {
    Folder(PathBuf),
    /// A Hugging Face repository, as OWNER/NAME. `base` is the URL of its files.
    Hub {
        client: reqwest::Client,
        base: String,
        repository: String,
        revision: String,
    },
}

impl Source {
    /// Parses a path or a Hugging Face name. Also returns the file's name, if `named` is a single file.
    pub fn find(named: &str) -> Result<(Self, Option<String>)> {
        let path = Path::new(named);
        if path.is_dir() {
            return Ok((Self::Folder(path.into()), None));
        } else if path.is_file() {
            return Ok((
                Self::Folder(path.with_file_name("")),
                path.file_name().map(|name| name.to_string_lossy().into_owned()),
            ));
        }
        let rest = [&format!("{HUB}/"), "hf://", "hf.co/"]
            .iter()
            .find_map(|start| named.strip_prefix(start))
            .unwrap_or(named);
        let parts: Vec<&str> =
            rest.split('?').next().unwrap_or_default().trim_end_matches('/').split('/').collect();
        let is_name = |part: &&str| {
            !part.is_empty()
                && !part.starts_with('.')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-@".contains(c))
        };
        let is_file = |part: &str| {
            [".gguf", ".json", ".safetensors"].iter().any(|ending| part.ends_with(ending))
        };
        let (owner, repository, revision, file) = match parts[..] {
            [owner, repository, "blob" | "resolve" | "tree", revision, ref file @ ..]
                if parts.iter().all(is_name) =>
            {
                (owner, repository, revision, file)
            }
            [owner, repository, ref file @ ..]
                if parts.iter().all(is_name) && !is_file(repository) =>
            {
                let (repository, revision) =
                    repository.split_once('@').unwrap_or((repository, "main"));
                (owner, repository, revision, file)
            }
            _ => {
                return Err(Failure::input(
                    format!("there is no file or folder {}", text::excerpt(named)),
                    "check the path, or name a model on Hugging Face as OWNER/NAME",
                ));
            }
        };
        let hub = hub_address();
        let base = format!("{}/{owner}/{repository}/resolve/{revision}", hub.trim_end_matches('/'));
        Ok((
            Self::Hub {
                client: Network::following_redirects()?.0,
                base,
                repository: format!("{owner}/{repository}"),
                revision: revision.into(),
            },
            Some(file.join("/")).filter(|file| !file.is_empty()),
        ))
    }

    /// Where a server finds the model. `gguf` is the name of its file, if it is in that format.
    pub fn origin(&self, gguf: Option<&str>) -> Origin {
        match self {
            Self::Folder(folder) => {
                // Ollama starts a relative path at the Modelfile, which may be written anywhere.
                let path = Path::new(".").join(folder).join(gguf.unwrap_or_default());
                let path: PathBuf =
                    std::path::absolute(&path).unwrap_or(path).components().collect();
                Origin::Local { path: path.display().to_string(), is_gguf: gguf.is_some() }
            }
            Self::Hub { repository, revision, .. } => Origin::Hub {
                repository: repository.clone(),
                revision: Some(revision.clone()).filter(|revision| revision != "main"),
                gguf: gguf.map(String::from),
            },
        }
    }

    /// Reads at most `max_bytes` from the start of a file. `None` if there is no such file.
    pub async fn read(&self, name: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let mut start = Vec::new();
        let (client, base) = match self {
            Self::Hub { client, base, .. } => (client, base),
            Self::Folder(folder) if !folder.join(name).is_file() => return Ok(None),
            Self::Folder(folder) => {
                let read = std::fs::File::open(folder.join(name))
                    .and_then(|file| file.take(max_bytes).read_to_end(&mut start));
                return read
                    .or_fail(format_args!("could not read {name}"), "check its permissions")
                    .map(|_| Some(start));
            }
        };
        let unreachable = |why: String| {
            Failure::provider(
                Cause::HubUnreachable,
                format!("could not download {name} from Hugging Face: {why}"),
                "check the network, or name a local copy",
            )
        };
        let broken = |error: reqwest::Error| unreachable(chain(&error.without_url()));
        let mut request = client
            .get(format!("{base}/{name}"))
            .header("range", format!("bytes=0-{}", max_bytes - 1))
            .timeout(secs(180));
        if let Some(token) = hub_token() {
            request = request.bearer_auth(token);
        }
        let mut reply = request.send().await.map_err(broken)?;
        match reply.status().as_u16() {
            200 | 206 => {}
            404 => return Ok(None),
            401 | 403 => {
                return Err(Failure::input(
                    "Hugging Face refuses that model: it is gated, private, or does not exist",
                    "check its name, accept its terms, and set HF_TOKEN",
                ));
            }
            status => return Err(unreachable(format!("it answered {status}"))),
        }
        // A server may ignore the range, so stop reading once there is enough.
        while (start.len() as u64) < max_bytes
            && let Some(part) = reply.chunk().await.map_err(broken)?
        {
            start.extend(part);
        }
        start.truncate(max_bytes as usize);
        Ok(Some(start))
    }
}

pub fn hub_address() -> String {
    env_var("HF_ENDPOINT").unwrap_or_else(|| HUB.into())
}

pub fn hub_token() -> Option<String> {
    let home = env_var("HF_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(dirs::home_dir()?.join(".cache/huggingface")));
    env_var("HF_TOKEN").or_else(|| Some(text::read(&home?.join("token")).ok()?.trim().to_owned()))
}
