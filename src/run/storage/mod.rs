//! Where a run's store is, and the credentials with which this machine and the pod reach it.

mod aws_cli;
mod profile;
pub mod record;

use self::profile::Profile;
use crate::transfer::{Bucket, S3};
use crate::util::{Failure, OrFail, Result, Time, debug_log, env_var};

/// Under the volume's root, each run has a folder of its own here.
const VOLUME_FOLDER: &str = "gpudeploy";

pub fn folder_on_volume(run: &str) -> String {
    format!("{VOLUME_FOLDER}/{run}")
}

/// The name of a run's results folder on a disk that this machine shares with the job. It is beside the pods' folders.
pub fn folder_of_results(run: &str) -> String {
    format!("{run}-results")
}

/// A key for a bucket. It has no `Debug`, and is never stored.
#[derive(Clone, Default)]
struct Credentials {
    key_id: String,
    secret: String,
    session_token: Option<String>,
    expiry: Option<Time>,
}

impl Credentials {
    fn mask(&self) {
        for secret in [&self.key_id, &self.secret].into_iter().chain(&self.session_token) {
            debug_log::mask(secret);
        }
    }
}

/// The run's place in `s3://BUCKET/PREFIX`, and when its credentials expire, if that is known.
///
/// For a profile that needs the AWS CLI, the first call blocks while that runs.
pub fn bucket(url: &str, run: &str) -> Result<(Bucket, Option<Time>)> {
    let (name, prefix) = Bucket::parse_url(url)?;
    locate(name, &format!("{prefix}/{run}"), true)
}

pub fn has_credentials() -> bool {
    Profile::chosen().is_ok_and(|profile| credentials(&profile).is_ok())
}

/// A prefix in a bucket. Without `needs_key`, it is read as anyone could read it.
pub fn locate(name: &str, prefix: &str, needs_key: bool) -> Result<(Bucket, Option<Time>)> {
    let profile = Profile::chosen()?;
    let Credentials { key_id, secret, session_token, expiry } =
        if needs_key { credentials(&profile)? } else { Credentials::default() };
    let setting = |variables: [&str; 2], key: &str| {
        variables.into_iter().find_map(env_var).or_else(|| profile.get(key))
    };
    let bucket = Bucket {
        name: name.into(),
        prefix: prefix.into(),
        region: setting(["AWS_REGION", "AWS_DEFAULT_REGION"], "region")
            .unwrap_or_else(|| "us-east-1".into()),
        endpoint: setting(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url")
            .or_else(|| env_var("AWS_ENDPOINT")),
        key_id,
        secret,
        session_token,
    };
    Ok((bucket, expiry))
}

/// Opens the run's place in a bucket. If its credentials expire during a transfer, it gets new ones.
pub fn open_bucket(url: &str, run: &str) -> Result<S3> {
    let (first, _) = bucket(url, run)?;
    let url = url.to_owned();
    let run = run.to_owned();
    let store = S3::open_renewing(&first, move || Some(bucket(&url, &run).ok()?.0));
    store.or_fail("the store cannot be used", "check its region and endpoint")
}

/// Hides the stored key from the debug log. It never runs the AWS CLI, so that terminating a pod never waits for it.
pub fn mask_stored_key() {
    if let Some(credentials) = Profile::chosen().ok().as_ref().and_then(stored_credentials) {
        credentials.mask();
    }
}

fn credentials(profile: &Profile) -> Result<Credentials> {
    let credentials = if profile.needs_cli() && env_var("AWS_ACCESS_KEY_ID").is_none() {
        aws_cli::credentials(&profile.name)?
    } else {
        stored_credentials(profile).ok_or_else(|| {
            Failure::input(
                "there are no credentials for the bucket",
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set AWS_PROFILE to a profile in ~/.aws",
            )
        })?
    };
    credentials.mask();
    Ok(credentials)
}

/// The key in the environment, or else the one in the profile.
fn stored_credentials(profile: &Profile) -> Option<Credentials> {
    let from_env = env_var("AWS_ACCESS_KEY_ID").is_some();
    let value =
        |variable: &str, key: &str| if from_env { env_var(variable) } else { profile.get(key) };
    let expiry = value("AWS_CREDENTIAL_EXPIRATION", "expiration")
        .or_else(|| value("AWS_SESSION_EXPIRATION", "x_security_token_expires"));
    Some(Credentials {
        key_id: value("AWS_ACCESS_KEY_ID", "aws_access_key_id")?,
        secret: value("AWS_SECRET_ACCESS_KEY", "aws_secret_access_key")?,
        session_token: value("AWS_SESSION_TOKEN", "aws_session_token"),
        expiry: expiry.as_deref().and_then(Time::parse),
    })
}
