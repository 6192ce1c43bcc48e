//! A cache of inspection results, keyed by the archive's content. After any cache error, the archive is just read again.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::util::home::write_private;

/// Increase this when an entry gains a field. Otherwise an older entry would be read as if the field were empty.
const FORMAT: u32 = 2;

pub fn file(cache: &Path, kind: &str, identity: &str) -> PathBuf {
    let key = blake3::hash(format!("{} {FORMAT} {identity}", env!("CARGO_PKG_VERSION")).as_bytes());
    cache.join(kind).join(key.to_hex().as_str())
}

pub fn load<T: DeserializeOwned>(file: &Path) -> Option<T> {
    serde_json::from_slice(&std::fs::read(file).ok()?).ok()
}

pub fn store(file: &Path, found: &impl Serialize) {
    let _ = serde_json::to_vec(found).map(|json| write_private(file, &json));
}
