//! Checks a job's inputs before renting, and gathers what the pod needs to read them.

use futures_util::future::join_all;

use super::{Client, storage};
use crate::inspect::model::{hub_address, hub_token};
use crate::job::addresses::PrivateUrls;
use crate::job::prepare::Prepared;
use crate::transfer::inputs::{Access, Address, Input, InputError, Remote};
use crate::util::time::secs;
use crate::util::{Cause, Exit, Failure, Result, Time, debug_log};

const TRIES: u32 = 3;

fn unusable(input: &Input, problem: &str, next: &str) -> Failure {
    Failure::new(
        Exit::BadInput,
        Cause::InputUnusable,
        format!("the input {} ({}) {problem}", input.path, input.url),
        next,
    )
}

/// What is needed to read an input, and when its credentials expire, if that is known.
pub fn access(input: &Input, private: &PrivateUrls) -> Result<(Access, Option<Time>)> {
    let address =
        Address::parse(&input.url).map_err(|why| unusable(input, &why, "correct the URL"))?;
    let mut access = Access::default();
    let mut expiry = None;
    match address {
        Address::Bucket { name, key } => {
            let bucket;
            (bucket, expiry) = storage::locate(&name, key.trim_end_matches('/'), input.needs_key)?;
            access.bucket = Some(bucket);
        }
        Address::Hub(_) => {
            access.url = hub_address();
            access.token =
                hub_token().filter(|_| input.needs_key).inspect(|token| debug_log::mask(token));
        }
        Address::Web if input.has_secret => {
            let next = format!("give it again with --input {}=URL", input.path);
            let url = private.inputs.get(&input.path);
            access.url = url.cloned().ok_or_else(|| {
                unusable(input, "had a query string or a login, which was not recorded", &next)
            })?;
        }
        Address::Web => access.url.clone_from(&input.url),
    }
    Ok((access, expiry))
}

async fn open(input: &Input, private: &PrivateUrls) -> Result<Result<Remote, InputError>> {
    let (access, expiry) = access(input, private)?;
    if let Some(expiry) = expiry.filter(|expiry| *expiry < crate::util::Clock::system().now()) {
        return Err(unusable(
            input,
            &format!("cannot be read, since the credentials expired at {expiry}"),
            "log in again",
        ));
    }
    for _ in 1..TRIES {
        match Remote::open(input, &access).await {
            Err(InputError::Unreachable(_)) => tokio::time::sleep(secs(1) / 2).await,
            opened => return Ok(opened),
        }
    }
    Ok(Remote::open(input, &access).await)
}

/// A key is sent to the pod only for an input that cannot be read without it.
async fn open_with_least_access(
    input: &mut Input,
    private: &PrivateUrls,
) -> Result<Result<Remote, InputError>> {
    let has_key = match Address::parse(&input.url) {
        Ok(Address::Hub(_)) => hub_token().is_some(),
        Ok(Address::Bucket { .. }) => true,
        _ => false,
    };
    input.needs_key = false;
    match open(input, private).await? {
        // Hugging Face and some buckets say of a private name that it does not exist.
        Err(InputError::Forbidden(_) | InputError::Missing(_) | InputError::Unusable(_))
            if has_key =>
        {
            input.needs_key = true;
            open(input, private).await
        }
        opened => Ok(opened),
    }
}

fn refusal(input: &Input, error: &InputError) -> Failure {
    let address = Address::parse(&input.url).unwrap_or(Address::Web);
    let allow = match address {
        Address::Hub(_) => "check its name, accept its terms on Hugging Face, and set HF_TOKEN",
        Address::Bucket { .. } => {
            "check that the AWS credentials are current, and allow s3:GetObject and s3:ListBucket"
        }
        Address::Web => "check the URL; a signed one may have expired",
    };
    match error {
        InputError::Missing(why) => {
            unusable(input, &format!("does not exist: {why}"), "correct the URL")
        }
        InputError::Forbidden(why) => unusable(input, &format!("may not be read: {why}"), allow),
        InputError::Unreachable(why) => unusable(
            input,
            &format!("cannot be reached: {why}"),
            "check the URL and the network; if only the pod can reach it, add --force",
        ),
        InputError::Unusable(why) => {
            unusable(input, &format!("cannot be used: {why}"), "correct the URL")
        }
    }
}

async fn check_one(
    client: &Client,
    input: &mut Input,
    private: &PrivateUrls,
    force: bool,
) -> Result<()> {
    input.is_checked = true;
    let remote = match open_with_least_access(input, private).await? {
        Ok(remote) => remote,
        Err(error @ InputError::Unreachable(_)) if force => {
            client.warn(&format!(
                "{}; it is left to the pod, and --disk does not allow for it",
                refusal(input, &error).message
            ));
            input.needs_key = storage::has_credentials() || !input.url.starts_with("s3:");
            return Ok(());
        }
        Err(error) => return Err(refusal(input, &error)),
    };
    let fingerprint = remote.fingerprint();
    if !input.fingerprint.is_empty() && input.fingerprint != fingerprint {
        client.warn(&format!("the input {} has changed since the earlier run", input.path));
    }
    (input.files, input.bytes, input.fingerprint) =
        (remote.entries.len(), remote.bytes(), fingerprint);
    input.revision = remote.revision;
    Ok(())
}

/// Opens each input that has not been checked, pins it, and sizes the disk for them all.
pub async fn check(client: &Client, prepared: &mut Prepared) -> Result<()> {
    let job = &mut prepared.job;
    let unchecked = job.on_pod.inputs.iter_mut().filter(|input| !input.is_checked);
    let checks: Vec<_> =
        unchecked.map(|input| check_one(client, input, &job.private, job.wanted.force)).collect();
    if checks.is_empty() {
        return Ok(());
    }
    join_all(checks).await.into_iter().collect::<Result<()>>()?;
    prepared.size_disk(&client.catalog)
}
