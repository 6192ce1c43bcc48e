//! The credentials with which this machine, and the pod, reach a run's store.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::transfer::Bucket;
use crate::util::{Failure, Result, Time, env_var, text};

/// Under the volume's root, each run has a folder of its own here.
const VOLUME_FOLDER: &str = "gpudeploy";

pub fn folder_on_volume(run: &str) -> String {
    format!("{VOLUME_FOLDER}/{run}")
}

/// On a disk that this machine shares with the job, beside the pods' own folders.
pub fn folder_of_results(run: &str) -> String {
    format!("{run}-results")
}

/// The run's place in `s3://BUCKET/PREFIX`, and when its credentials expire if they say.
pub fn bucket(url: &str, run: &str) -> Result<(Bucket, Option<Time>)> {
    let (name, prefix) = Bucket::parse_url(url)?;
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
