//! Finds the addresses of Runpod's API and the user's key.

use std::path::Path;

use secrecy::SecretString;

use crate::provider::Endpoint;
use crate::provider::account::{checked_key, url_from};
use crate::util::{Failure, Result, env_var, text};

pub const URL_VARIABLE: &str = "GPUDEPLOY_RUNPOD_URL";
pub const KEY_VARIABLE: &str = "RUNPOD_API_KEY";
pub const API: &str = "https://api.runpod.io";
const PROXY: &str = "https://{pod}-{port}.proxy.runpod.net";

/// Runpod's addresses, unless this shell's environment overrides them.
pub fn endpoint() -> Result<Endpoint> {
    Ok(Endpoint {
        api: url_from(URL_VARIABLE, API)?,
        proxy: url_from("GPUDEPLOY_RUNPOD_PROXY", PROXY)?,
    })
}

/// Looks in the environment, and then in the settings of runpodctl and Runpod's Python SDK.
pub fn find_key() -> Result<Option<SecretString>> {
    let key = match (env_var(KEY_VARIABLE), dirs::home_dir()) {
        (Some(key), _) => Some(key),
        (None, Some(home)) => key_from_file(&home.join(".runpod/config.toml"))?,
        (None, None) => None,
    };
    key.map(|key| checked_key(key, "Runpod")).transpose()
}

fn key_from_file(path: &Path) -> Result<Option<String>> {
    if !path.exists() {
        return Ok(None);
    }
    // The parser's own message could quote the key.
    let unreadable = |_| {
        Failure::input(
            format!("{} is not valid TOML", path.display()),
            "correct it, or set RUNPOD_API_KEY",
        )
    };
    let settings: toml::Table = text::read(path)?.parse().map_err(unreadable)?;
    Ok(key_from_settings(&settings))
}

/// runpodctl writes the key at the top of the file, and the Python SDK under `[default]`.
/// Other profiles may belong to other accounts, so they are never used.
fn key_from_settings(settings: &toml::Table) -> Option<String> {
    let default_profile = settings.get("default").and_then(toml::Value::as_table);
    [Some(settings), default_profile]
        .into_iter()
        .flatten()
        .flatten()
        .filter(|(name, _)| name.replace('_', "").eq_ignore_ascii_case("apikey"))
        .filter_map(|(_, key)| Some(key.as_str()?.trim().to_owned()))
        .find(|key| !key.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_is_found_where_runpodctl_or_the_python_sdk_wrote_it() {
        let cases = [
            ("apikey = 'ctl'\napiurl = 'x'", Some("ctl")),
            ("[default]\napi_key = 'sdk'", Some("sdk")),
            ("apikey = ''\n[default]\napi_key = ' sdk '", Some("sdk")),
            ("apikey = 'ctl'\n[default]\napi_key = 'sdk'", Some("ctl")),
            ("[another]\napi_key = 'other'\n[default]\napi_key = 'sdk'", Some("sdk")),
            ("[another]\napi_key = 'other'", None),
            ("default = 1", None),
        ];
        for (file, expected) in cases {
            assert_eq!(key_from_settings(&file.parse().unwrap()).as_deref(), expected, "{file}");
        }
    }
}
