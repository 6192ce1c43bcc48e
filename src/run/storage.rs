//! The credentials with which this machine, and the pod, reach a run's store.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::provider::Mount;
use crate::transfer::Bucket;
use crate::util::{Failure, Result, Time, env_var, text};

/// Under the volume's root, each run has a folder of its own here.
const VOLUME_FOLDER: &str = "gpudeploy";
const VOLUME_KEY_ID: &str = "RUNPOD_S3_ACCESS_KEY_ID";
const VOLUME_SECRET: &str = "RUNPOD_S3_SECRET_ACCESS_KEY";

pub fn folder_on_volume(run: &str) -> String {
    format!("{VOLUME_FOLDER}/{run}")
}

/// On a disk that this machine shares with the job, beside the pods' own folders.
pub fn folder_of_results(run: &str) -> String {
    format!("{run}-results")
}

/// The run's place in `s3://BUCKET/PREFIX`, and when its credentials expire if they say.
pub fn bucket(url: &str, run: &str) -> Result<(Bucket, Option<Time>)> {
    let path = url.trim().strip_prefix("s3://").unwrap_or_default();
    let (name, prefix) = path.split_once('/').unwrap_or((path, ""));
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) {
        return Err(Failure::input("--store is not a bucket", "write it as s3://BUCKET/PREFIX"));
    }
    let profile = profile()?;
    let from_env = env_var("AWS_ACCESS_KEY_ID").is_some();
    let credential = |variable: &str, key: &str| {
        if from_env { env_var(variable) } else { profile.get(key).cloned() }
    };
    let (key_id, secret) = credential("AWS_ACCESS_KEY_ID", "aws_access_key_id").zip(credential("AWS_SECRET_ACCESS_KEY", "aws_secret_access_key")).ok_or_else(|| {
        Failure::input("there are no credentials for the bucket", "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or keep them in ~/.aws/credentials")
    })?;
    let setting = |variables: [&str; 2], key: &str| {
        variables.into_iter().find_map(env_var).or_else(|| profile.get(key).cloned())
    };
    let bucket = Bucket {
        name: name.into(),
        prefix: format!("{prefix}/{run}"),
        region: setting(["AWS_REGION", "AWS_DEFAULT_REGION"], "region")
            .unwrap_or_else(|| "us-east-1".into()),
        endpoint: setting(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url")
            .or_else(|| env_var("AWS_ENDPOINT")),
        key_id,
        secret,
        session_token: credential("AWS_SESSION_TOKEN", "aws_session_token"),
    };
    let expiry = credential("AWS_CREDENTIAL_EXPIRATION", "expiration")
        .or_else(|| credential("AWS_SESSION_EXPIRATION", "x_security_token_expires"));
    Ok((bucket, expiry.as_deref().and_then(Time::parse)))
}

/// The settings of the chosen profile in the AWS command line's two files.
fn profile() -> Result<HashMap<String, String>> {
    let (wanted, mut settings) =
        (env_var("AWS_PROFILE").unwrap_or_else(|| "default".into()), HashMap::new());
    for (variable, usual) in
        [("AWS_CONFIG_FILE", ".aws/config"), ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")]
    {
        let path =
            env_var(variable).map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(usual)));
        let Some(path) = path.filter(|path| path.is_file()) else { continue };
        let mut is_wanted = false;
        for line in text::read(&path)?.lines().map(str::trim) {
            if let Some(section) = line.strip_prefix('[').and_then(|rest| rest.split(']').next()) {
                is_wanted = section.trim().trim_start_matches("profile ") == wanted;
            } else if let Some((key, value)) = line.split_once('=').filter(|_| is_wanted) {
                settings.insert(key.trim().to_lowercase(), value.trim().to_owned());
            }
        }
    }
    Ok(settings)
}

/// A network volume, through Runpod's S3 API.
pub fn volume_as_bucket(
    mount: &Mount,
    data_center: &str,
    run: &str,
    offered_in: &[String],
) -> Result<Bucket> {
    let folder = format!("{}/{}", mount.path, folder_on_volume(run));
    if !offered_in.iter().any(|center| center == data_center) {
        let message = format!(
            "{data_center} has no S3 API, so with the pod gone the volume cannot be read from here"
        );
        return Err(Failure::input(
            message,
            format!("add --store, or read {folder} from another pod"),
        ));
    }
    let (key_id, secret) = env_var(VOLUME_KEY_ID).zip(env_var(VOLUME_SECRET)).ok_or_else(|| {
        let next = format!(
            "make an S3 API key in Runpod's console, and set {VOLUME_KEY_ID} and {VOLUME_SECRET}"
        );
        Failure::input("with the pod gone, reading the volume takes Runpod's separate S3 key", next)
    })?;
    let endpoint = env_var("GPUDEPLOY_RUNPOD_S3_URL")
        .unwrap_or_else(|| format!("https://s3api-{}.runpod.io", data_center.to_lowercase()));
    Ok(Bucket {
        name: mount.volume.clone(),
        prefix: folder_on_volume(run),
        region: data_center.into(),
        endpoint: Some(endpoint),
        key_id,
        secret,
        session_token: None,
    })
}
