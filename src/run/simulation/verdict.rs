//! What must hold after every schedule, judged by the simulated Runpod's own records and not by ours.

use std::time::Duration;

use super::World;
use super::laptop::RUN;
use super::pods::OUTPUT;
use crate::ledger::State;
use crate::protocol::log::Decoder;
use crate::provider::PodName;
use crate::provider::simulated::{PodKey, SimPod};
use crate::run::Local;
use crate::transfer::memory::Memory;
use crate::util::time::secs;
use crate::util::{Cause, Time, Usd, lock};

const ALLOWED: Duration = secs(10);

/// With this machine off or offline, these leave a pod to `gc`, or terminate it late.
pub const GAPS: [&str; 4] = [
    "the pod's key is refused",
    "the container never starts",
    "there is no agent, and the image has no tool for the timer",
    "the agent is not armed yet, and the price or the pod's clock is not as assumed",
];

/// Why nothing on the pod could be counted on to terminate it in time.
fn gap(world: &World, pod: &SimPod) -> Option<&'static str> {
    let schedule = &world.schedule;
    let has_wrong_assumptions =
        schedule.scenario.price_factor != Some(1.0) || schedule.pod_skew_s < 0;
    let applies = [
        schedule.scenario.pod_key == PodKey::Refused,
        pod.started_at.is_none()
            || pod
                .ended_at
                .is_some_and(|end| pod.started_at.is_some_and(|start| end.since(start) < ALLOWED)),
        !world.pods.has_agent(&pod.id) && !schedule.image_has_tools,
        !world.pods.is_armed(&pod.id) && has_wrong_assumptions,
    ];
    GAPS.into_iter().zip(applies).find(|(_, applies)| *applies).map(|(gap, _)| gap)
}

/// Whether nothing on the user's machine could reach the provider for some of the time from `from` to `to`.
fn was_away(world: &World, from: Time, to: Time) -> bool {
    // A client that has detached, or has left a create for the guardian to watch, has exited.
    let run = world.laptop.ledger.get(RUN).unwrap();
    let has_left = run.detached
        || run.attempts.iter().any(|attempt| attempt.fault == Some(Cause::CreateUnanswered));
    let is_dead = world.guardian_killed.is_some_and(|at| at < to)
        && (has_left || world.client_killed.is_some_and(|at| at < to));
    is_dead || world.outages.iter().any(|&(down, up)| down < to && from < up + ALLOWED)
}

/// What went wrong with the caps and with billing, and the known gaps that explain any overspending.
pub fn money(world: &World) -> (Vec<String>, Vec<&'static str>) {
    let pods = world.all_pods();
    let now = world.cloud.clock.now();
    let caps = world.laptop.ledger.get(RUN).unwrap().caps;
    let Some(first) = pods.first() else { return Default::default() };
    let spent: Usd = pods.iter().map(|pod| pod.cost(now)).sum();
    let over_cost =
        caps.max_cost.and_then(|cap| (spent - cap).lasts(first.usd_per_hour)).unwrap_or_default();
    let past_time = |pod: &SimPod| {
        Some(
            pod.ended_at
                .unwrap_or(now)
                .since(pod.created_at.max(first.created_at + caps.max_time?)),
        )
    };
    let over = over_cost.max(pods.iter().filter_map(past_time).sum());
    if over <= ALLOWED && !world.is_billing() {
        return Default::default();
    }
    let excuse = |pod: &SimPod| {
        gap(world, pod).filter(|_| was_away(world, pod.created_at, pod.ended_at.unwrap_or(now)))
    };
    let leaked = pods.iter().find(|pod| pod.ended_at.is_none() && excuse(pod).is_none());
    match (leaked, pods.iter().find_map(excuse)) {
        (Some(pod), _) => (vec![format!("pod {} leaked", pod.id)], Vec::new()),
        (None, Some(gap)) => (Vec::new(), vec![gap]),
        (None, None) => (vec![format!("a cap was passed by {over:?} of billing")], Vec::new()),
    }
}

pub fn wrongly_terminated(pod: &SimPod, now: Time) -> Option<String> {
    let is_overdue = PodName::parse(&pod.name).unwrap().deadline <= now + secs(2);
    (pod.is_running() && !is_overdue)
        .then(|| format!("gc terminated pod {}, which was working and not overdue", pod.id))
}

/// Whether an attempt's log has each step exactly once.
fn is_log_complete(world: &World, number: u32) -> bool {
    let mut text = Vec::new();
    Decoder::default().catch_up(&world.laptop.log(number), |_, data| text.extend_from_slice(data));
    let steps: Vec<u32> =
        String::from_utf8(text).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    steps.windows(2).all(|pair| pair[1] == pair[0] + 1)
}

/// What went wrong with the job and its results.
pub fn results(world: &World, pulled: &Memory) -> Vec<String> {
    let schedule = &world.schedule;
    let run = world.laptop.ledger.get(RUN).unwrap();
    let executions = lock(&world.pods.executions).clone();
    let is_final = |files: &Memory| files.content(OUTPUT).is_some_and(|model| model == "final");
    let stored = world
        .pods
        .store
        .content("outputs/model")
        .filter(|_| world.pods.store.content("result.json").is_some());
    let finished = executions.last().and_then(|last| {
        Some((last.exited_at?, world.all_pods().into_iter().find(|pod| pod.id == last.pod)?))
    });
    let was_abandoned = world.handle.interrupts.borrow().stops > 1;
    // A job that finished had somewhere to put its output, unless its pod was taken from it or nobody came for it.
    let must_have_output = finished.is_some_and(|(at, pod)| {
        !world.was_pod_disturbed
            && !was_abandoned
            && (schedule.has_store || !was_away(world, at, pod.ended_at.unwrap_or(at) + ALLOWED))
    });
    let checks = [
        (executions.len() > 1 && !schedule.can_resume, "the job ran twice"),
        (
            executions.iter().any(|execution| execution.overlapped),
            "the job ran on two pods at once",
        ),
        (
            executions.iter().any(|execution| execution.followed_a_saved_end),
            "the job ran again after it had ended",
        ),
        (
            executions.len() > 1 && !world.was_pod_disturbed,
            "the job ran again though no host was lost",
        ),
        (
            stored.is_some() && pulled.content(OUTPUT) != stored,
            "an output in the store could not be pulled",
        ),
        (must_have_output && !is_final(pulled), "the output of a finished job was lost"),
        (
            run.state == State::Succeeded && !is_final(pulled),
            "the run succeeded without its output",
        ),
        (
            run.state == State::Succeeded && schedule.exit_code != 0,
            "a failed job was called a success",
        ),
        (run.state == State::Running, "the run never ended"),
        (
            !(1..=run.attempts.len() as u32).all(|number| is_log_complete(world, number)),
            "a line of the log was lost or repeated",
        ),
    ];
    checks
        .into_iter()
        .filter(|(is_broken, _)| *is_broken)
        .map(|(_, fault)| fault.to_owned())
        .collect()
}
