//! The last free checks: whatever would otherwise show only once a pod is billing.

use super::Local;
use crate::ledger::Run;
use crate::resolve::Candidate;
use crate::transfer::store;
use crate::util::Cause;
use crate::util::redact::SHORTEST_SECRET;
use crate::util::{Exit, Failure, OrFail, Result, Usd};

/// A shorter secret may well occur in a command by chance.
const TELLING_LENGTH: usize = 8;

pub fn most_cost(run: &Run, candidate: &Candidate) -> Usd {
    let rate = candidate.usd_per_hour + run.job.disk_usd_per_hour;
    run.caps
        .max_time
        .map(|time| rate.over(time))
        .into_iter()
        .chain(run.caps.max_cost)
        .min()
        .unwrap_or_default()
}

/// Returns warnings.
pub async fn check(
    run: &Run,
    local: &dyn Local,
    key: &str,
    candidates: &[Candidate],
    balance: Option<Usd>,
) -> Result<Vec<String>> {
    let mut warnings = check_secrets(run, local, key)?;
    let provider = run.job.target.site.title();
    if let Some((balance, first)) = balance.zip(candidates.first()) {
        if balance < first.usd_per_hour {
            let message = format!(
                "the account has {balance}, and {provider} wants an hour's worth, {}, to rent {}",
                first.usd_per_hour, first.gpu
            );
            return Err(Failure::new(
                Exit::BadInput,
                Cause::NoFunds,
                message,
                "add credit to the account",
            ));
        } else if balance < most_cost(run, first) {
            warnings.push(format!("the account has {balance}, less than the {} that this run may cost; at zero {provider} wipes the pod", most_cost(run, first)));
        }
    }
    if !run.job.on_pod.output_names().is_empty() {
        let nearest =
            run.outputs_dir.ancestors().find(|folder| folder.exists()).unwrap_or(&run.outputs_dir);
        tempfile::tempfile_in(nearest).or_fail(
            format_args!("outputs cannot be written in {}", nearest.display()),
            "choose another --into",
        )?;
    }
    if run.job.bucket.is_some() {
        let longest =
            run.caps.span_at(candidates.first().map_or(Usd::ZERO, |first| first.usd_per_hour));
        let deadline = run.created_at + longest + run.job.wait_for_stock.unwrap_or_default();
        if let Some(expiry) = run.store_expires.filter(|expiry| *expiry < deadline) {
            let message = format!(
                "the bucket's credentials expire at {expiry}, and the run may last until {deadline}"
            );
            return Err(Failure::input(
                message,
                "use longer-lived credentials, or lower --max-time",
            ));
        }
        if let Some(bucket) = local.store()? {
            store::check_access(&*bucket).await.map_err(|error| {
                Failure::new(
                    Exit::BadInput,
                    Cause::StoreUnusable,
                    format!("the bucket cannot be written: {error}"),
                    "check its name, credentials, region and endpoint",
                )
            })?;
        }
    } else if let Err(unreadable) = local.store().map(drop).or_else(|failure| {
        if run.job.on_pod.output_names().is_empty() { Ok(()) } else { Err(failure) }
    }) {
        warnings.push(format!("{}: {}", unreadable.message, unreadable.next));
    }
    local.agent()?;
    Ok(warnings)
}

fn check_secrets(run: &Run, local: &dyn Local, key: &str) -> Result<Vec<String>> {
    let (secrets, job) = (local.secrets()?, &run.job.on_pod);
    let recorded = || job.env.values().chain(&job.command).chain(&job.trial).chain(&run.name);
    if key.len() >= TELLING_LENGTH
        && recorded().chain(secrets.env.values()).any(|text| text.contains(key))
    {
        return Err(Failure::input(
            "the job holds the account key",
            "take it out; the account key never goes to the pod",
        ));
    }
    let mut warnings = Vec::new();
    for (name, value) in &secrets.env {
        if value.len() >= TELLING_LENGTH && recorded().any(|text| text.contains(value)) {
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
