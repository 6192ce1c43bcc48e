//! Raises the caps of a live run: in the pod's name first, then the ledger, and last the agent.

use std::time::Duration;

use super::RunHandle;
use crate::ledger::{Caps, Run, State, budget};
use crate::util::time::{secs, show_duration};
use crate::util::{Cause, Failure, Result, Usd};

/// The new caps are totals. A cap can be raised only if the run already has it.
fn raised(caps: Caps, max_cost: Option<Usd>, max_time: Option<Duration>) -> Result<Caps> {
    let refuse = |flag: &str, now: Option<String>| {
        let message = now.map_or(format!("the run has no --{flag} to raise"), |now| {
            format!("--{flag} is already {now}")
        });
        Err(Failure::input(
            message,
            "give the new total, which must be higher; `gpudeploy down` stops a run early",
        ))
    };
    if max_cost.is_some() && (caps.max_cost.is_none() || max_cost < caps.max_cost) {
        return refuse("max-cost", caps.max_cost.map(|cap| cap.to_string()));
    }
    if max_time.is_some() && (caps.max_time.is_none() || max_time < caps.max_time) {
        return refuse("max-time", caps.max_time.map(show_duration));
    }
    Ok(Caps { max_cost: max_cost.or(caps.max_cost), max_time: max_time.or(caps.max_time), ..caps })
}

pub async fn extend(
    handle: &RunHandle,
    max_cost: Option<Usd>,
    max_time: Option<Duration>,
) -> Result<()> {
    let run = handle.refresh();
    let now = handle.now();
    if run.state != State::Running {
        return Err(Failure::input(
            format!("run {} is over", run.id),
            "start a new run with a higher cap",
        ));
    }
    if run.is_in_sweep() {
        return Err(Failure::input(
            format!("run {} shares the cap of its sweep", run.id),
            "run the sweep again with a higher cap; it resumes",
        ));
    }
    let caps = raised(run.caps, max_cost, max_time)?;
    let live =
        run.last_pod().filter(|attempt| attempt.is_live() && !attempt.is_marked_for_termination());
    let Some((attempt, pod)) = live.and_then(|attempt| Some((attempt, handle.connect(attempt)?)))
    else {
        return handle.commit(|run| run.caps = caps);
    };
    if now >= attempt.limits.stop_at {
        return Err(Failure::input(
            "the job has already been told to stop for its cap",
            "start a new run from its checkpoint",
        ));
    }
    let limits = budget::limits(&Run { caps, ..Run::clone(&run) }, attempt, now);
    if let Some(expiry) = run.store_expires.filter(|expiry| *expiry < limits.deadline) {
        return Err(Failure::input(
            format!("the bucket's credentials expire at {expiry}, before the new deadline"),
            "extend by less",
        ));
    }
    let name = run.pod_name(attempt.number, limits.deadline);
    handle.provider.set_deadline(&pod.id, &name).await?;
    handle.commit(|run| {
        run.caps = caps;
        let attempt = run.attempt_mut(attempt.number);
        attempt.limits = limits;
        attempt.named_deadline = name.deadline;
    })?;
    if attempt.has_booted()
        && tokio::time::timeout(secs(45), pod.link.arm(limits)).await != Ok(Ok(()))
    {
        let message = "the pod's agent could not be reached, so it still holds the old deadline";
        return Err(Failure::provider(
            Cause::AgentUnreachable,
            message,
            "run the same command again; the run's supervisor keeps trying too",
        ));
    }
    Ok(())
}
