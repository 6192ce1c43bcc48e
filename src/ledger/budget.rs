//! Turns a run's caps into the times at which a pod's job is stopped and the pod is terminated.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Attempt, Caps, PodState, Run};
use crate::protocol::{Limits, TrafficBudget};
use crate::util::time::{LONGEST, secs, show_duration};
use crate::util::{Cause, Exit, Failure, Time, Usd};

/// How long after a pod's last use its provider may stop it. A stop wipes the disk, so it must never come first.
const STOP_TIME_GAP: RangeInclusive<Duration> = secs(60)..=secs(300);
const USUAL_STOP_TIME_GAP: Duration = secs(120);

/// What a pod has cost, or can still cost if nothing on this machine terminates it early.
fn committed(attempt: &Attempt, now: Time) -> Usd {
    let cost = match attempt.state() {
        PodState::Closed => attempt.cost(now),
        PodState::Unconfirmed => attempt.rate.over(attempt.boot_deadline.since(attempt.started_at)),
        _ => attempt.cost(attempt.due().max(now)),
    };
    cost + attempt.reserve()
}

/// When this pod has spent what the other pods, at the cost that `cost_of` gives them, leave of the cap.
///
/// Its own traffic is left out. The agent counts that, and brings the limits forward by itself.
fn cost_cap_given(run: &Run, attempt: &Attempt, cost_of: impl Fn(&Attempt) -> Usd) -> Option<Time> {
    let others = run.attempts.iter().filter(|other| other.number != attempt.number);
    let left = run.caps.max_cost? - others.map(cost_of).sum() - attempt.fixed_cost();
    Some(match attempt.price_change {
        Some(change) => change
            .earliest_cap
            .max(change.since + (left - change.cost_before).lasts(attempt.rate)?.min(LONGEST)),
        None => attempt.started_at + attempt.queued + left.lasts(attempt.rate)?.min(LONGEST),
    })
}

fn cost_cap_at(run: &Run, attempt: &Attempt, now: Time) -> Option<Time> {
    cost_cap_given(run, attempt, |other| committed(other, now))
}

fn reserve(run: &Run, attempt: &Attempt) -> Duration {
    run.caps.save_time.min(run.caps.span_at(attempt.rate) / 4)
}

fn time_cap_at(run: &Run, attempt: &Attempt) -> Time {
    let others = run
        .attempts
        .iter()
        .filter(|other| other.number != attempt.number && other.booted_at.is_some());
    let queued = others.chain([attempt]).map(|attempt| attempt.queued).sum::<Duration>();
    let own =
        run.attempts.first().unwrap_or(attempt).started_at + run.caps.max_time.unwrap_or(LONGEST);
    let of_series = run.series.as_ref().and_then(|series| series.ends_at);
    of_series.map_or(own, |end| end.min(own)) + queued
}

/// When this pod's job must be stopped, and when the pod must be terminated.
///
/// Some time is reserved before the cap. Half of it is for the job after SIGTERM, three eighths for
/// saving outputs, and one eighth for a provider that is slow to terminate.
pub fn limits(run: &Run, attempt: &Attempt, now: Time) -> Limits {
    let cost_cap = cost_cap_at(run, attempt, now);
    let cap_at = cost_cap.into_iter().fold(time_cap_at(run, attempt), Time::min);
    let inherited = run.series.as_ref().and_then(|series| series.inherited);
    if let Some(inherited) =
        inherited.filter(|inherited| inherited.deadline <= cap_at && attempt.kept_until.is_none())
    {
        return inherited;
    }
    let reserve = reserve(run, attempt);
    let cap_at = attempt
        .stop_time
        .map_or(cap_at, |stop| cap_at.min(stop - *STOP_TIME_GAP.start() + reserve / 8));
    let deadline = cap_at - reserve / 8;
    Limits {
        stop_at: cap_at - reserve,
        grace: Duration::from_millis(reserve.as_millis() as u64 / 2),
        deadline: attempt.kept_until.map_or(deadline, |kept| kept.min(deadline)),
        held: attempt.kept_until.is_some(),
        traffic: attempt.candidate.host.as_ref().zip(cost_cap).map(|(host, cap_at)| {
            TrafficBudget {
                price: host.traffic,
                paid: attempt.paid_traffic,
                usd_per_hour: attempt.rate,
                cap_at,
            }
        }),
    }
}

/// The latest time at which the pod could still be needed, under the present caps.
pub fn needed_until(run: &Run, attempt: &Attempt, now: Time) -> Time {
    let cost_cap = cost_cap_given(run, attempt, |other| other.cost(now));
    let own =
        cost_cap.into_iter().fold(time_cap_at(run, attempt), Time::min) - reserve(run, attempt) / 8;
    let of_series = run.series.as_ref().and_then(|series| series.caps_left).map(|caps| {
        let by_cost = attempt.started_at + Caps { max_time: None, ..caps }.span_at(attempt.rate);
        by_cost.min(run.created_at + caps.max_time.unwrap_or(LONGEST))
    });
    of_series.map_or(own, |end| end.max(own))
}

/// The provider's stop time for a pod that is needed until then, in whole seconds.
pub fn stop_time_after(needed_until: Time) -> Time {
    Time::from_secs((needed_until + USUAL_STOP_TIME_GAP).secs())
}

pub fn is_safe_stop_time(stop_time: Time, deadline: Time) -> bool {
    stop_time.since(deadline) >= *STOP_TIME_GAP.start()
}

/// Whether it is safe, and not needlessly late.
pub fn is_good_stop_time(stop_time: Time, needed_until: Time) -> bool {
    STOP_TIME_GAP.contains(&stop_time.since(needed_until))
}

/// The words that explain why a cost cap came sooner than the hourly price suggests.
fn share_of_traffic(run: &Run) -> String {
    let sum = |cost: fn(&Attempt) -> Usd| {
        Some(run.attempts.iter().map(cost).sum::<Usd>()).filter(|sum| *sum > Usd::ZERO)
    };
    let seen = sum(Attempt::traffic_cost).map(|cost| format!(", with {cost} for traffic"));
    let unseen = sum(Attempt::unseen_traffic_cost).map(|cost| {
        format!(", and up to {cost} for traffic that could not be read from a lost pod")
    });
    let reserved = run.attempts.iter().any(Attempt::has_reached_cap_by_traffic).then(|| {
        "; the rest was reserved for more traffic at that rate, for saving, and for the minutes billed after the pod's end".into()
    });
    seen.into_iter().chain(unseen).chain(reserved).collect()
}

/// The failure of a run that reached a cap. It names the cap that comes first.
pub fn capped(run: &Run, attempt: &Attempt, now: Time) -> Failure {
    let (cause, cap) = match (run.caps.max_cost, cost_cap_at(run, attempt, now)) {
        (Some(cap), Some(at))
            if at <= time_cap_at(run, attempt) || attempt.has_reached_cap_by_traffic() =>
        {
            (Cause::MaxCost, format!("{cap}{}", share_of_traffic(run)))
        }
        _ => (Cause::MaxTime, show_duration(run.caps.max_time.unwrap_or(LONGEST))),
    };
    let next = format!("raise --{cause}; `gpudeploy extend` does that while a job runs");
    Failure::new(Exit::Capped, cause, format!("the run reached its cap of {cap}"), next)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    use crate::ledger::Series;
    use crate::ledger::candidate;
    use crate::util::property_config;

    fn attempt(number: u32, dollars_per_hour: f64, start_s: i64) -> Attempt {
        Attempt::new(
            number,
            candidate("L4", &[]),
            Usd::from_dollars(dollars_per_hour),
            1,
            Time::from_secs(start_s),
        )
    }

    fn seconds(run: &Run, attempt: &Attempt) -> (i64, u64, i64, String) {
        let limits = limits(run, attempt, attempt.started_at);
        (
            limits.stop_at.secs(),
            limits.grace.as_secs(),
            limits.deadline.secs(),
            capped(run, attempt, attempt.started_at).cause.to_string(),
        )
    }

    #[test]
    fn the_earlier_cap_applies_and_at_most_a_quarter_is_reserved() {
        let run = |cost: Option<f64>, time: Option<u64>| Run {
            caps: Caps {
                max_cost: cost.map(Usd::from_dollars),
                max_time: time.map(secs),
                save_time: secs(240),
            },
            ..Run::default()
        };
        let pod = attempt(1, 3.0, 0);
        assert_eq!(seconds(&run(Some(5.0), None), &pod), (5760, 120, 5970, "max-cost".into()));
        assert_eq!(
            seconds(&run(Some(5.0), Some(3600)), &pod),
            (3360, 120, 3570, "max-time".into())
        );
        assert_eq!(seconds(&run(None, Some(64)), &pod), (48, 8, 62, "max-time".into()));
    }

    #[test]
    fn earlier_pods_and_unanswered_creates_count_against_the_cap() {
        let failed = Attempt {
            pod: Some("a".into()),
            closed_at: Some(Time::from_secs(3600)),
            ..attempt(1, 1.0, 0)
        };
        let unanswered = Attempt { boot_deadline: Time::from_secs(5400), ..attempt(2, 2.0, 3600) };
        let caps =
            Caps { max_cost: Some(Usd::from_dollars(3.0)), max_time: None, save_time: secs(0) };
        let mut run = Run { caps, attempts: vec![failed, unanswered], ..Run::default() };
        let third = attempt(3, 1.0, 4000);
        assert_eq!(seconds(&run, &third).2, 4000 + 3600);
        run.attempt_mut(2).closed_at = Some(Time::from_secs(4200));
        assert_eq!(seconds(&run, &third).2, 4000 + 7200);
        run.caps.max_time = Some(secs(5000));
        assert_eq!(seconds(&run, &third).2, 5000);
    }

    #[test]
    fn a_run_that_waited_for_its_pod_ends_with_its_series_unless_it_is_extended() {
        let caps = Caps { max_cost: None, max_time: Some(secs(1000)), save_time: secs(0) };
        let series = Series { ends_at: Some(Time::from_secs(1000)), ..Series::default() };
        let mut run = Run { caps, series: Some(series), ..Run::default() };
        let late = attempt(1, 1.0, 400);
        assert_eq!(seconds(&run, &late).2, 1000);
        run.raise_caps(Caps { max_time: Some(secs(1500)), ..caps });
        assert_eq!(seconds(&run, &late).2, 1900);
    }

    #[test]
    fn a_higher_price_counts_from_when_it_began_and_leaves_time_to_save() {
        let caps =
            Caps { max_cost: Some(Usd::from_dollars(2.0)), max_time: None, save_time: secs(240) };
        let run = Run { caps, ..Run::default() };
        let at = Time::from_secs;
        let deadline_after_rise = |dollars: f64| {
            let mut pod = Attempt { pod: Some("p".into()), ..attempt(1, 1.0, 0) };
            pod.limits = limits(&run, &pod, at(0));
            pod.change_rate(Usd::from_dollars(dollars), at(3600), at(3660));
            limits(&run, &pod, at(3660)).deadline.secs()
        };
        assert_eq!(deadline_after_rise(2.0), 3600 + 1800 - 30);
        assert!((3660 + 180..=3660 + 210).contains(&deadline_after_rise(100.0)));
    }

    #[test]
    fn no_deadline_comes_within_a_minute_of_the_providers_stop_time() {
        let caps = Caps { max_cost: None, max_time: Some(secs(3600)), save_time: secs(240) };
        let mut run = Run { caps, ..Run::default() };
        let mut pod = attempt(1, 1.0, 0);
        pod.stop_time = Some(stop_time_after(needed_until(&run, &pod, Time(0))));
        assert_eq!((seconds(&run, &pod).2, pod.stop_time.unwrap().secs()), (3570, 3690));
        run.caps.max_time = Some(secs(7200));
        assert_eq!(seconds(&run, &pod).2, 3630);
    }

    proptest! {
        #![proptest_config(property_config())]

        /// Each pod is billed at its own rate, and lasts for some percentage of the time that it was given.
        #[test]
        fn no_deadline_lets_the_run_pass_a_cap(
            max_cost in 10_000..100_000_000_i64,
            max_time in prop::option::of(1..200_000_u64),
            save_time in 0..600_u64,
            pods in prop::collection::vec((0.05..40.0_f64, 0..=100_u32), 1..5),
        ) {
            let caps = Caps {
                max_cost: Some(Usd(max_cost)),
                max_time: max_time.map(secs),
                save_time: secs(save_time),
            };
            let mut run = Run { caps, ..Run::default() };
            let mut now = Time(0);
            for (number, (rate, percent_used)) in (1..).zip(pods) {
                let pod = Some("p".into());
                let mut attempt = Attempt { pod, started_at: now, ..attempt(number, rate, 0) };
                let Limits { stop_at, grace, deadline, .. } = limits(&run, &attempt, now);
                prop_assert!(stop_at + grace <= deadline);
                prop_assert!(run.cost(now) + attempt.cost(deadline) <= Usd(max_cost));
                prop_assert!(deadline <= Time(0) + caps.max_time.unwrap_or(LONGEST));
                now = now + deadline.since(now) * percent_used / 100;
                attempt.close(now);
                run.attempts.push(attempt);
            }
        }
    }
}
