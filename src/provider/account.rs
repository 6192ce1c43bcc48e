//! The address and key of an account.

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use crate::util::sha256_hex;

/// The addresses of a provider. Stored with each run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The API's URL. For the user's own machines, the name of the site.
    pub api: String,
    /// The URL of a pod's port, with `{pod}` and `{port}` to fill in. Empty if there is no proxy.
    pub proxy: String,
}

/// An endpoint and its key. The key is empty for the user's own machines.
#[derive(Clone)]
pub struct Account {
    pub endpoint: Endpoint,
    pub key: SecretString,
}

impl Account {
    /// A short hash that tells two keys apart in the ledger. It is far too short to recover a key from.
    pub fn fingerprint(&self) -> String {
        sha256_hex(format!("gpudeploy {}", self.key.expose_secret()))[..8].to_owned()
    }
}
