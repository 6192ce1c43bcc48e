//! The last free checks. They find problems that would otherwise appear only when a pod is billing.

use secrecy::ExposeSecret;

use super::{Local, inputs};
use crate::catalog::Cloud;
use crate::job::Job;
use crate::ledger::Run;
use crate::provider::Site;
use crate::resolve::Candidate;
use crate::transfer::store;
use crate::util::redact::{SHORTEST_SEARCHED_SECRET, SHORTEST_SECRET};
use crate::util::{Cause, Exit, Failure, OrFail, Result, Usd, text};

/// The most that the run can cost on this candidate. With no cost cap, a market bills traffic on top.
pub fn most_cost(run: &Run, candidate: &Candidate) -> Usd {
    let rate = run.job.rate(candidate);
    run.caps
        .max_time
        .map(|time| rate.over(time) + candidate.fixed_cost(rate))
        .into_iter()
        .chain(run.caps.max_cost)
        .min()
        .unwrap_or_default()
}

/// Runs the checks, and returns their warnings.
pub async fn check(
    run: &Run,
    local: &dyn Local,
    candidates: &[Candidate],
    balances: &[(Site, Usd)],
) -> Result<Vec<String>> {
    let mut warnings = check_secrets(run, local)?;
    for (site, balance) in balances {
        let first = candidates.iter().find(|candidate| run.job.target.site_of(candidate) == site);
        match first.map(|first| check_balance(run, *balance, first)) {
            // The other cloud can still run the job.
            Some(Err(failure)) if !run.job.target.others.is_empty() => {
                warnings.push(failure.message)
            }
            checked => warnings.extend(checked.transpose()?.flatten()),
        }
    }
    let has_outputs = !run.job.on_pod.output_names().is_empty();
    if has_outputs {
        let nearest =
            run.outputs_dir.ancestors().find(|folder| folder.exists()).unwrap_or(&run.outputs_dir);
        tempfile::tempfile_in(nearest).or_fail(
            format_args!("outputs cannot be written in {}", nearest.display()),
            "choose another --into",
        )?;
    }
    check_input_keys(run)?;
    if run.job.bucket.is_some() {
        warnings.extend(check_bucket(run, local, candidates.first()).await?);
    } else if let Err(unreadable) = local.store()
        && has_outputs
    {
        warnings.push(format!("{}: {}", unreadable.message, unreadable.next));
    }
    local.agent()?;
    Ok(warnings)
}

/// Encryption does not keep a host from reading its own containers.
pub fn warning_of_strangers(job: &Job, has_registry_login: bool) -> Option<String> {
    let market = job.target.market().filter(|_| job.wanted.clouds.contains(&Cloud::Community))?;
    let mut credentials = job.credentials();
    credentials.extend(has_registry_login.then_some("the registry's login"));
    Some(format!(
        "--cloud allows {}'s community hosts, whose owners can read {}; with --cloud secure, only data centres get them",
        market.title(),
        text::join(["the job's files"].into_iter().chain(credentials), " and ")
    ))
}

/// The pod fetches its inputs once it has booted.
fn check_input_keys(run: &Run) -> Result<()> {
    let needed_until =
        run.created_at + run.job.wait_for_stock.unwrap_or_default() + run.job.boot_timeout;
    for input in &run.job.on_pod.inputs {
        if let Some(expiry) =
            inputs::access(input, &run.job.private)?.1.filter(|expiry| *expiry < needed_until)
        {
            let message = format!(
                "the credentials for the input {} expire at {expiry}, perhaps before the pod has booted",
                input.path
            );
            return Err(Failure::new(
                Exit::BadInput,
                Cause::InputUnusable,
                message,
                "log in again",
            ));
        }
    }
    Ok(())
}

/// Returns a warning if the credit may run out before the run's cap.
fn check_balance(run: &Run, balance: Usd, candidate: &Candidate) -> Result<Option<String>> {
    let site = run.job.target.site_of(candidate);
    let provider = site.title();
    if balance < candidate.usd_per_hour
        && site.cloud().is_some_and(|cloud| cloud.needs_hour_of_credit)
    {
        let message = format!(
            "the account has {balance}, and {provider} wants an hour's worth, {}, to rent {}",
            candidate.usd_per_hour, candidate.gpu
        );
        return Err(Failure::new(
            Exit::BadInput,
            Cause::NoFunds,
            message,
            "add credit to the account",
        ));
    }
    let most = most_cost(run, candidate);
    let at_zero = if site.capabilities().is_market { "stops" } else { "wipes" };
    Ok((balance < most).then(|| {
        format!("your {provider} account has {balance}, less than the {most} that this run may cost; at zero {provider} {at_zero} the pod")
    }))
}

/// Returns a warning if the key lacks a right that this job can do without.
async fn check_bucket(
    run: &Run,
    local: &dyn Local,
    candidate: Option<&Candidate>,
) -> Result<Option<String>> {
    let longest = run.caps.span_at(candidate.map_or(Usd::ZERO, |candidate| candidate.usd_per_hour));
    let deadline = run.created_at + longest + run.job.wait_for_stock.unwrap_or_default();
    if let Some(expiry) = run.store_expires.filter(|expiry| *expiry < deadline) {
        let message = format!(
            "the bucket's credentials expire at {expiry}, and the run may last until {deadline}"
        );
        let next = "use longer-lived credentials (for a role, raise `duration_seconds` in its profile), or lower --max-time";
        return Err(Failure::input(message, next));
    }
    let Some(bucket) = local.store()? else { return Ok(None) };
    let unusable = |message: String, next: &str| {
        Failure::new(Exit::BadInput, Cause::StoreUnusable, message, next)
    };
    let check_settings = "check its name, credentials, region and endpoint";
    store::check_access(&*bucket).await.map_err(|error| {
        unusable(format!("the bucket cannot be written: {error}"), check_settings)
    })?;
    // Saving a checkpoint starts by reading an index that is not there yet. To a key that may not list the bucket, AWS
    // answers that with 403 and not 404.
    let Err(error) = bucket.get("missing-file-test").await else { return Ok(None) };
    let (problem, next) = if error.to_string().contains("403 Forbidden") {
        ("the bucket's key lacks s3:ListBucket".into(), "allow s3:ListBucket on the bucket")
    } else {
        (format!("the bucket does not report a missing file as missing ({error})"), check_settings)
    };
    if run.job.can_resume() {
        return Err(unusable(format!("{problem}, so no checkpoint could be saved"), next));
    }
    Ok(Some(format!("{problem}, so `pull` will report an error until results are saved; {next}")))
}

fn check_secrets(run: &Run, local: &dyn Local) -> Result<Vec<String>> {
    let secrets = local.secrets()?;
    let job = &run.job.on_pod;
    let install = || job.install.setup.iter().chain(&job.install.packages);
    let recorded = || job.env.values().chain(&job.command).chain(&job.trial).chain(&run.name);
    let is_in_job = |key: &str| {
        key.len() >= SHORTEST_SEARCHED_SECRET
            && recorded()
                .chain(install())
                .chain(secrets.env.values())
                .any(|text| text.contains(key))
    };
    // A rehearsal's pod is on this machine.
    let keys = if run.is_rehearsal { Vec::new() } else { run.job.target.guarded_keys() };
    if keys.iter().any(|key| is_in_job(key.expose_secret())) {
        return Err(Failure::input(
            "the job holds the account key",
            "take it out; the account key never goes to the pod",
        ));
    }
    let mut warnings = Vec::new();
    // On the user's own machines, any key may go anywhere.
    let others = run.job.target.other_keys();
    for (cloud, key) in
        others.iter().filter(|_| run.job.capabilities().is_rented && !run.is_rehearsal)
    {
        let (cloud, key) = (cloud.title(), key.expose_secret());
        if key.len() >= SHORTEST_SEARCHED_SECRET && recorded().any(|text| text.contains(key)) {
            return Err(Failure::input(
                format!("your {cloud} key is in the command or in --env, which are recorded"),
                "take it out; if the job needs it, pass it with --secret",
            ));
        }
    }
    for (name, value) in &secrets.env {
        if value.len() >= SHORTEST_SEARCHED_SECRET && recorded().any(|text| text.contains(value)) {
            let next = format!(
                "write ${name} in single quotes, so that the pod's shell expands it and not this one"
            );
            return Err(Failure::input(
                format!("the value of {name} is in the command or in --env, which are recorded"),
                next,
            ));
        } else if value.trim().len() < SHORTEST_SECRET {
            warnings.push(format!("{name} is too short to be masked in the log"));
        }
    }
    if secrets.bucket.is_some_and(|bucket| bucket.session_token.is_some())
        && run.store_expires.is_none()
    {
        warnings.push("the bucket's credentials are temporary and do not say when they expire; results saved later than that are lost".into());
    }
    Ok(warnings)
}
