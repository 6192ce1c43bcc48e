//! Reads a job's inputs and its `notify` address, and keeps what is secret in them apart from what is recorded.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Job;
use super::command::fill;
use super::programs::normalize;
use super::settings::Settings;
use crate::transfer::inputs::{Address, Input, without_secrets};
use crate::util::os::slashed;
use crate::util::{Failure, Result, debug_log, env_var, text};

const MOST_INPUTS: usize = 64;

/// The addresses that are secrets. They stay in memory, and reach the guardian in its environment.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PrivateUrls {
    pub notify: Option<String>,
    /// By the input's path.
    pub inputs: BTreeMap<String, String>,
}

impl std::fmt::Debug for PrivateUrls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("***")
    }
}

impl PrivateUrls {
    /// Those that a recorded job names as `$NAME`, if this process has the variables.
    pub fn from_variables(job: &Job) -> Self {
        let settings = serde_json::from_value(job.settings.clone()).ok();
        settings.and_then(|settings| read(&settings, &job.params).ok()).unwrap_or_default().1
    }

    pub fn all(&self) -> impl Iterator<Item = &String> {
        self.notify.iter().chain(self.inputs.values())
    }
}

/// `$NAME` stands for that variable, which keeps a secret address out of a job file.
fn expand(url: &str) -> Result<String> {
    let Some(name) = url.trim().strip_prefix('$') else { return Ok(url.trim().into()) };
    let name = name.trim_matches(['{', '}']);
    let unset = || {
        Failure::input(
            format!("the variable {} is not set", text::excerpt(name)),
            "export it, or write the URL itself",
        )
    };
    env_var(name).map(|url| url.trim().into()).ok_or_else(unset)
}

/// The path as it is on the pod. A final `/` is kept.
fn place(path: &str) -> Result<String> {
    let clean = normalize(Path::new(path.trim()));
    // With no PATH, the start of a URL stands here, and may be a secret.
    if path.is_empty() || path.contains("://") {
        return Err(Failure::input(
            "an input has no path",
            "write --input PATH=URL, as in --input data=s3://bucket/train",
        ));
    } else if clean.has_root()
        || clean.starts_with("..")
        || path.starts_with('~')
        || clean.as_os_str().is_empty()
    {
        let message =
            format!("the input path `{}` is not inside the job's folder", text::excerpt(path));
        return Err(Failure::input(message, "name a relative path, such as data"));
    }
    Ok(slashed(&clean) + if path.ends_with('/') { "/" } else { "" })
}

pub fn read(
    settings: &Settings,
    params: &BTreeMap<String, String>,
) -> Result<(Vec<Input>, PrivateUrls)> {
    let mut private = PrivateUrls {
        notify: settings.notify.as_deref().map(expand).transpose()?,
        ..PrivateUrls::default()
    };
    if private.notify.as_ref().is_some_and(|url| Address::parse(url) != Ok(Address::Web)) {
        return Err(Failure::input(
            "--notify is not a web address",
            "give one that starts with https:// or http://",
        ));
    }
    let mut inputs: Vec<Input> = Vec::new();
    for (path, url) in &settings.inputs {
        let (path, url) = (place(path)?, expand(&fill(url, params, false))?);
        Address::parse(&url).map_err(|why| {
            Failure::input(
                format!("the input {path}: {why}"),
                "correct the URL; a local file is an --upload",
            )
        })?;
        // A flag replaces the job file's input of the same path.
        inputs.retain(|other| Path::new(&other.path) != Path::new(&path));
        let public = without_secrets(&url);
        let has_secret = public != url;
        private.inputs.extend(has_secret.then(|| (path.clone(), url)));
        inputs.push(Input { path, url: public, has_secret, ..Input::default() });
    }
    if inputs.len() > MOST_INPUTS {
        return Err(Failure::input(
            format!("there are more than the limit of {MOST_INPUTS} inputs"),
            "name a prefix that holds several",
        ));
    }
    private.all().for_each(|url| debug_log::mask(url));
    Ok((inputs, private))
}

/// Whether the settings spell out an address that is a secret.
pub fn has_secret(settings: &Settings) -> bool {
    settings.notify.iter().any(|url| !url.trim().starts_with('$'))
        || settings.inputs.iter().any(|(_, url)| without_secrets(url.trim()) != url.trim())
}

/// The settings as they are recorded: with no secret address, unless it is only the name of a variable.
pub fn recordable(settings: &Settings) -> serde_json::Value {
    let mut public = settings.clone();
    public.notify.take_if(|url| !url.trim().starts_with('$'));
    public.inputs.iter_mut().for_each(|(_, url)| *url = without_secrets(url.trim()));
    let mut json = serde_json::json!(public);
    json.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
    json
}
