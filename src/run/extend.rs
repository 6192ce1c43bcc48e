//! Raises the caps of a live run: at the provider first, then in the ledger, and last the agent.

use std::ops::Add;
use std::time::Duration;

use super::{ConnectedPod, RunHandle};
use crate::ledger::{Caps, Run, State, budget};
use crate::protocol::Ending;
use crate::util::time::{LONGEST, secs, show_duration};
use crate::util::{Cause, Failure, Result, Usd};

/// A new cap, as the user gave it.
#[derive(Clone, Copy)]
pub enum Raise<T> {
    To(T),
    By(T),
}

impl<T: Add<Output = T> + Default> Raise<T> {
    fn total(self, cap: Option<T>) -> T {
        match self {
            Self::To(total) => total,
            Self::By(more) => cap.unwrap_or_default() + more,
        }
    }
}

/// A cap can be raised only if the run already has it.
fn raised(
    caps: Caps,
    max_cost: Option<Raise<Usd>>,
    max_time: Option<Raise<Duration>>,
) -> Result<Caps> {
    let max_cost = max_cost.map(|raise| raise.total(caps.max_cost));
    let max_time = max_time.map(|raise| raise.total(caps.max_time).min(LONGEST));
    let refuse = |flag: &str, now: Option<String>| {
        let Some(now) = now else {
            let message = format!("the run has no --{flag} to raise");
            return Err(Failure::input(
                message,
                "raise its other cap, which is the one that ends it",
            ));
        };
        Err(Failure::input(
            format!("--{flag} is already {now}"),
            "give a higher total, or an amount to add with a + before it; `gpudeploy down` stops a run early",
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
    max_cost: Option<Raise<Usd>>,
    max_time: Option<Raise<Duration>>,
) -> Result<()> {
    let run = handle.refresh();
    if run.state != State::Running && run.kept_for_outputs().is_none() {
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
    match live.and_then(|attempt| handle.connect(attempt)) {
        Some(pod) => extend_pod(handle, &run, caps, &pod).await,
        None => handle.commit(|run| run.raise_caps(caps)),
    }
}

async fn extend_pod(handle: &RunHandle, run: &Run, caps: Caps, pod: &ConnectedPod) -> Result<()> {
    let now = handle.now();
    let mut extended = run.clone();
    extended.raise_caps(caps);
    let mut attempt = run.attempt(pod.number).clone();
    let stop_time = attempt.stop_time.take();
    let limits = budget::limits(&extended, &attempt, now);
    if let Some(expiry) = run.store_expires.filter(|expiry| *expiry < limits.deadline) {
        return Err(Failure::input(
            format!("the bucket's credentials expire at {expiry}, before the new deadline"),
            "extend by less",
        ));
    }
    if let Some(current) = stop_time {
        attempt.stop_time =
            Some(match caps == run.caps && budget::is_safe_stop_time(current, limits.deadline) {
                true => current,
                false => {
                    handle
                        .move_stop_time(
                            (&attempt.candidate, &pod.id),
                            current,
                            budget::needed_until(&extended, &attempt, now),
                        )
                        .await?
                }
            });
    }
    let name = run.pod_name(attempt.number, limits.deadline);
    handle.provider(pod.number).set_deadline(&pod.id, &name).await?;
    handle.commit(|run| {
        run.raise_caps(caps);
        let stored = run.attempt_mut(attempt.number);
        stored.limits = limits;
        stored.named_deadline = name.deadline;
        stored.stop_time = attempt.stop_time;
    })?;
    if now >= attempt.limits.stop_at && attempt.end.is_none_or(|end| end.why == Ending::Capped) {
        handle.warn("the job has already been told to stop for its cap, so the added time is only for saving its outputs");
    }
    if attempt.has_booted()
        && tokio::time::timeout(secs(45), pod.link.arm(limits)).await != Ok(Ok(()))
    {
        let message = "the pod's agent could not be reached, so it still holds the old deadline";
        return Err(Failure::provider(
            Cause::AgentUnreachable,
            message,
            "the caps are raised, and the run's supervisor keeps trying to tell the agent",
        ));
    }
    Ok(())
}
