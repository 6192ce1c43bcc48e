//! A job's inputs: files that the pod fetches from a bucket, from Hugging Face or from a web server.
//!
//! The client opens each input before renting, to see that it can be read. The agent opens it again, and fetches it.

mod address;
mod bucket;
mod fetch;
mod hub;
mod web;

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::address::{Address, HubRepository, without_secrets};
use super::{Bucket, Digest, Entry, Tree, names};
use crate::util::text;

const MOST_FILES: usize = 2_000_000;

/// An input, as it is recorded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Input {
    /// Where it goes, within the job's folder.
    pub path: String,
    /// With no query string and no login.
    pub url: String,
    /// The real URL has one of those.
    pub has_secret: bool,
    /// The commit that a Hugging Face input is pinned to.
    pub revision: Option<String>,
    /// It cannot be read without the user's Hugging Face token or AWS credentials.
    pub needs_key: bool,
    pub files: usize,
    pub bytes: u64,
    /// A digest of its files' names, sizes and versions.
    pub fingerprint: String,
    /// This process has opened it.
    #[serde(skip)]
    pub is_checked: bool,
}

/// What is needed to read one input. It holds secrets, so it has no `Debug` and is never stored.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Access {
    /// The whole URL of a file on a web server, or the address of Hugging Face.
    pub url: String,
    pub token: Option<String>,
    pub bucket: Option<Bucket>,
}

/// Why an input cannot be opened. The text holds no secret.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InputError {
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Unusable(String),
}

/// An input that has been opened and listed.
pub struct Remote {
    pub entries: Vec<Entry>,
    /// The start of the entries' names that is left out in the job's folder. `None` for a single file.
    folder: Option<String>,
    pub revision: Option<String>,
    /// The SHA-256 of each file for which the source gives one.
    sha256: HashMap<String, String>,
    /// False if the source tells only sizes, so that a copy can never be trusted to be current.
    has_versions: bool,
    source: Source,
}

enum Source {
    Ranges(Arc<dyn Tree>),
    /// One file on a server that can send it only from its start.
    Whole(web::Server, String),
}

/// An entry whose time stands for its version, so that a disk's usual test finds a stale copy. Volumes keep only whole seconds.
fn entry(path: String, size: u64, version: &str) -> Entry {
    const YEAR_2000: i64 = 946_684_800;
    let hash = blake3::hash(version.as_bytes());
    let seconds =
        u32::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes")) >> 3;
    Entry {
        path,
        size,
        mode: 0o755,
        modified_ns: (YEAR_2000 + i64::from(seconds)) * 1_000_000_000,
        ..Entry::default()
    }
}

fn check_name(name: &str) -> Result<(), InputError> {
    let refusal = |_| {
        InputError::Unusable(format!(
            "the name `{}` in it could lead outside its folder",
            text::excerpt(name)
        ))
    };
    names::to_path(name).map(drop).map_err(refusal)
}

impl Remote {
    /// Lists the input's files, and reads a byte of the largest.
    pub async fn open(input: &Input, access: &Access) -> Result<Self, InputError> {
        let remote = match Address::parse(&input.url).map_err(InputError::Unusable)? {
            Address::Bucket { .. } => bucket::open(access, input.url.ends_with('/')).await?,
            Address::Hub(repository) => {
                hub::open(&repository, input.revision.as_deref(), access).await?
            }
            Address::Web => web::open(&access.url).await?,
        };
        remote.entries.iter().try_for_each(|entry| check_name(&entry.path)).map(|()| remote)
    }

    pub fn bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.size).sum()
    }

    pub fn fingerprint(&self) -> String {
        let mut versions: Vec<_> = self.entries.iter().map(Entry::version).collect();
        versions.sort_unstable();
        Digest::of(serde_json::json!(versions).to_string().as_bytes()).to_string()[..16].into()
    }

    /// Where an entry goes in the job's folder. A single file goes into `path` if that ends in `/`, and otherwise is `path`.
    pub fn place_of(&self, entry: &Entry, path: &str) -> String {
        let name = match &self.folder {
            Some(folder) => entry.path.strip_prefix(folder).unwrap_or(&entry.path),
            None if path.ends_with('/') => entry.path.rsplit('/').next().unwrap_or_default(),
            None => return path.into(),
        };
        format!("{}/{name}", path.trim_end_matches('/'))
    }
}
