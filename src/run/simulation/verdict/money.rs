//! No pod leaks, and no cap is passed. A known gap excuses only the pod that it applies to.

use std::time::Duration;

use super::{ALLOWED, was_away};
use crate::ledger::{Attempt, Run};
use crate::provider::PodName;
use crate::provider::rehearsal::SimPod;
use crate::provider::simulated::PodKey;
use crate::run::simulation::world::World;
use crate::util::time::secs;
use crate::util::{Time, Usd};

/// With this machine off or offline, these leave a pod to its stop time or to `gc`, or terminate it late.
pub const REASONS: [&str; 6] = [
    "the pod's key is refused",
    "the container never starts",
    "there is no agent, and the image has no tool for the timer",
    "the agent is not armed yet, and the price or the pod's clock is not as assumed",
    "the price rises",
    "the pod is outbid, and so runs no timer",
];

/// A pod that was not terminated in time, for a known reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gap {
    pub has_stop_time: bool,
    pub is_left_to_gc: bool,
    pub reason: &'static str,
}

/// Why nothing on the pod could be counted on to terminate it in time.
fn excuse(world: &World, pod: &SimPod) -> Option<&'static str> {
    let schedule = &world.schedule;
    let end = pod.ended_at.unwrap_or(world.cloud.clock.now());
    let has_wrong_assumptions =
        schedule.scenario.price_factor != Some(1.0) || schedule.pod_skew_s < 0;
    let applies = [
        schedule.scenario.pod_key == PodKey::Refused,
        pod.started_at.is_none_or(|start| end.since(start) < ALLOWED),
        !world.pods.has_agent(&pod.id) && !schedule.image_has_tools,
        !world.pods.is_armed(&pod.id) && has_wrong_assumptions,
        pod.repriced.is_some(),
        world.outbid.contains(&pod.id),
    ];
    let reason = REASONS.into_iter().zip(applies).find(|(_, applies)| *applies)?.0;
    // A stopped client that has not started the job cannot tell the pod of a price either.
    let was_unseen =
        reason == REASONS[4] && super::overlaps(&world.client_stops, pod.created_at, end);
    (was_away(world, pod.created_at, end) || was_unseen).then_some(reason)
}

/// The pods that share a pair of caps, and those caps.
struct Budget {
    pods: Vec<SimPod>,
    max_cost: Option<Usd>,
    /// For each pod, when its time is up.
    ends: Vec<Option<Time>>,
}

fn budget(world: &World, runs: &[Run]) -> Budget {
    let pods = world.all_pods();
    let run_of = |pod: &SimPod| {
        let named = PodName::parse(&pod.name).unwrap().run;
        runs.iter().find(|run| run.id == named).unwrap()
    };
    let caps = world.schedule.caps;
    if world.schedule.kind.is_series() {
        let end = caps.max_time.zip(pods.first()).map(|(time, first)| first.created_at + time);
        return Budget { ends: vec![end; pods.len()], max_cost: caps.max_cost, pods };
    }
    let end_of = |pod: &SimPod| {
        let run = run_of(pod);
        let first_pod = pods.iter().find(|other| run_of(other).id == run.id)?;
        Some(
            first_pod
                .created_at
                .max(run.attempts.first().map_or(run.created_at, |first| first.started_at))
                + run.caps.max_time?,
        )
    };
    Budget {
        ends: pods.iter().map(end_of).collect(),
        max_cost: runs.iter().map(|run| run.caps.max_cost).sum(),
        pods,
    }
}

/// What a pod may cost beyond the cap after its price rose: until that is seen, and then while the job saves.
fn allowance_for_price(world: &World, pod: &SimPod, runs: &[Run]) -> Usd {
    let until_seen = secs(if runs[0].is_in_sweep() { 300 } else { 60 });
    let to_save = runs[0]
        .caps
        .span_at(Usd::from_dollars(1.0))
        .max(world.schedule.caps.span_at(Usd::from_dollars(1.0)))
        / 4;
    pod.repriced.map_or(Usd::ZERO, |_| pod.usd_per_hour.over(until_seen + to_save))
}

/// What went wrong with the caps and with billing, and the known gap that explains any overspending.
pub fn money(world: &World) -> (Vec<String>, Vec<Gap>) {
    let runs: Vec<Run> = world.laptop.folders().iter().map(|folder| folder.run()).collect();
    let now = world.cloud.clock.now();
    let Budget { pods, max_cost, ends } = budget(world, &runs);
    let Some(rate) = pods.iter().map(|pod| pod.usd_per_hour).max() else {
        return Default::default();
    };
    let has_stop_time = world.schedule.honours_stop_time();
    let attempts: Vec<&Attempt> = runs.iter().flat_map(|run| &run.attempts).collect();

    // How long past the caps the pods billed, if each pod with an excuse counts only for what was planned for it.
    let overrun = |is_excused: &dyn Fn(&SimPod) -> bool, allowance: &dyn Fn(&SimPod) -> Usd| {
        let cost = |pod: &SimPod| {
            let own = attempts.iter().filter(|attempt| attempt.pod.as_ref() == Some(&pod.id));
            let planned = own.map(|attempt| {
                attempt.cost(now).min(attempt.rate.over(attempt.due().since(attempt.started_at)))
            });
            if is_excused(pod) {
                pod.cost(now).min(planned.sum())
            } else {
                pod.cost(now) - allowance(pod)
            }
        };
        let spent: Usd = pods.iter().map(cost).sum();
        let over_cost = max_cost
            .filter(|_| !pods.iter().all(is_excused))
            .and_then(|cap| (spent - cap).lasts(rate));
        let past_time = |(pod, end): (&SimPod, &Option<Time>)| {
            // A create can take effect after the cap, and nothing can end a pod that the API does not show yet.
            let hidden_ms =
                world.schedule.market.as_ref().map_or(0, |market| market.scenario.hidden_ms);
            let shown_at = pod.created_at + Duration::from_millis(hidden_ms);
            let from = if pod.created_at > (*end)? { shown_at } else { (*end)? };
            Some(pod.ended_at.unwrap_or(now).since(from))
        };
        let over_time: Duration =
            pods.iter().zip(&ends).filter(|(pod, _)| !is_excused(pod)).filter_map(past_time).sum();
        over_time.max(over_cost.unwrap_or_default())
    };
    let mut faults = Vec::new();
    for pod in &pods {
        let deadline = PodName::parse(&pod.name).unwrap().deadline;
        let is_recorded = attempts
            .iter()
            .any(|attempt| attempt.pod.as_ref() == Some(&pod.id) && attempt.has_started_job());
        let is_called_gone = attempts.iter().any(|attempt| {
            attempt.pod.as_ref() == Some(&pod.id)
                && !attempt.is_open()
                && attempt.reused_by.is_none()
        });
        if pod.ended_at.is_none() && is_called_gone {
            faults.push(format!("pod {} is recorded as gone, and still bills", pod.id));
        } else if pod.ended_at.is_none() && (has_stop_time || excuse(world, pod).is_none()) {
            faults.push(format!("pod {} leaked", pod.id));
        } else if pod.ended_by == Some("stop-time")
            && is_recorded
            && pod.ended_at < Some(deadline + secs(58))
        {
            faults.push(format!("pod {} reached its stop time while it could be needed", pod.id));
        }
    }
    let over =
        overrun(&|pod| excuse(world, pod).is_some(), &|pod| allowance_for_price(world, pod, &runs));
    if over > ALLOWED {
        faults.push(format!("a cap was passed by {over:?} of billing"));
    }
    let is_left_to_gc = world.is_billing();
    let late_first = pods.iter().filter(|pod| pod.ended_at.is_none()).chain(&pods);
    let reason = late_first
        .filter_map(|pod| excuse(world, pod))
        .next()
        .filter(|_| is_left_to_gc || overrun(&|_| false, &|_| Usd::ZERO) > ALLOWED);
    (
        faults,
        reason.map(|reason| Gap { has_stop_time, is_left_to_gc, reason }).into_iter().collect(),
    )
}

pub fn wrongly_terminated(pod: &SimPod, now: Time) -> Option<String> {
    let is_overdue = PodName::parse(&pod.name).unwrap().deadline <= now + secs(2);
    (pod.is_running() && !is_overdue)
        .then(|| format!("gc terminated pod {}, which was working and not overdue", pod.id))
}
