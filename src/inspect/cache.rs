//! What an archive holds, kept under its content's identity. Any fault only means that it is read again.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::util::home::write_private;

/// Raised whenever an entry gains a field, since an older entry would read as if the field were empty.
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
