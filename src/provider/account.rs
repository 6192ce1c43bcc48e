//! The address and key of an account.

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use crate::util::{Failure, Result, env_var, sha256_hex};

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

/// The address in this variable, or else the default. It may have `{pod}` and `{port}` to fill in.
pub(super) fn url_from(variable: &str, default: &str) -> Result<String> {
    let url = env_var(variable).unwrap_or_else(|| default.into()).trim_end_matches('/').to_owned();
    let uri = url.replace("{pod}", "pod").replace("{port}", "1").parse::<http::Uri>();
    match uri.is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https"))) {
        true => Ok(url),
        false => Err(Failure::input(
            format!("{variable} is not an http or https address"),
            format!("unset it to use {default}"),
        )),
    }
}

/// Refuses a key that could not be sent in a header, without showing it.
pub(super) fn checked_key(key: String, cloud: &str) -> Result<SecretString> {
    match key.bytes().all(|byte| byte.is_ascii_graphic()) {
        true => Ok(key.into()),
        false => Err(Failure::input(
            format!("the {cloud} key contains a space or an unusual character"),
            format!("copy it again from {cloud}'s console"),
        )),
    }
}
