//! Counts a pod's traffic where that is billed, and brings its limits forward by what the traffic costs.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::life::{Agent, Memory};
use crate::catalog::Traffic;
use crate::protocol::{Limits, Metered};
use crate::util::time::{LONGEST, secs};
use crate::util::{Time, Usd, lock};

const SAMPLE_EVERY: Duration = Duration::from_millis(500);
/// The count is saved when it has grown by this much, so a restart forgets at most that.
const SAVE_STEP: Usd = Usd(1000);
const SAVE_STEP_BYTES: u64 = 100 << 20;

/// Traffic can cost a hundred times the rent, so each step also leaves room for this much of it at the present rate.
const BEFORE_STOP: Duration = secs(12);
const BEFORE_KILL: Duration = secs(5);
const BEFORE_END: Duration = secs(2);

/// When the cost cap, with traffic, has the job stopped and killed, and the pod terminated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cuts {
    pub stop_at: Time,
    pub kill_at: Time,
    pub deadline: Time,
}

impl Default for Cuts {
    fn default() -> Self {
        let never = Time(i64::MAX);
        Self { stop_at: never, kill_at: never, deadline: never }
    }
}

/// What the agent knows of its pod's traffic.
#[derive(Default)]
pub struct Meter {
    pub reading: Option<Metered>,
    pub cuts: Cuts,
}

impl Meter {
    /// For a new budget. The next sample sets the cuts again.
    pub fn start_over(&mut self) {
        self.cuts = Cuts::default();
        self.reading = self.reading.map(|reading| Metered { has_reached_cap: false, ..reading });
    }
}

/// `recent` is the traffic of the last `span`, and `to_save` the bytes that must still leave the pod. Killing the job
/// usually ends its traffic, so the rate ends the pod, with its outputs, only if it goes on after the job `was_killed`.
fn cuts(
    limits: Limits,
    total: Traffic,
    (recent, span): (Traffic, Duration),
    to_save: u64,
    was_killed: bool,
) -> Cuts {
    let Some(budget) = limits.traffic else { return Cuts::default() };
    let spent = budget.price.of(total - budget.paid);
    let saving = budget.price.of(Traffic::outward(to_save));
    let per_second = budget.price.of(recent).dollars() / span.max(SAMPLE_EVERY).as_secs_f64();
    let cut = |reserve: Duration, kept: Usd, ahead: Duration| {
        let cost = spent + kept + Usd::from_dollars(per_second * ahead.as_secs_f64());
        budget.cap_at - reserve - cost.lasts(budget.usd_per_hour).unwrap_or_default().min(LONGEST)
    };
    Cuts {
        stop_at: cut(limits.grace * 2, saving, BEFORE_STOP),
        kill_at: cut(limits.grace, saving, BEFORE_KILL),
        deadline: cut(limits.grace / 4, Usd::ZERO, BEFORE_END * was_killed.into()),
    }
}

/// Adds up all interfaces but loopback, from the text of `/proc/net/dev`.
pub fn parse_counters(text: &str) -> Traffic {
    let of_line = |line: &str| {
        let (_, counters) = line.split_once(':').filter(|(name, _)| name.trim() != "lo")?;
        let column = |index| counters.split_whitespace().nth(index)?.parse().ok();
        Some(Traffic { bytes_in: column(0)?, bytes_out: column(8)? })
    };
    text.lines().filter_map(of_line).fold(Traffic::default(), |sum, traffic| sum + traffic)
}

impl Memory {
    /// Returns whether anything that waits for a limit must look again.
    fn add_reading(&mut self, total: Traffic, recent: (Traffic, Duration), now: Time) -> bool {
        let limits = self.state.limits.unwrap_or_default();
        let had_reached_cap = self.meter.reading.is_some_and(|reading| reading.has_reached_cap);
        // With a store, the client may download the outputs from the pod as well.
        let copies = if self.state.spec.store.is_some() { 2.1 } else { 1.1 };
        let to_save = (self.plan.bytes as f64 * copies) as u64;
        let new = cuts(limits, total, recent, to_save, self.meter.cuts.kill_at <= now);
        let old = std::mem::replace(&mut self.meter.cuts, new);
        self.meter.reading =
            Some(Metered { total, has_reached_cap: had_reached_cap || new.stop_at <= now });
        let is_near = |cut: fn(Cuts) -> Time| {
            let (old, new) = (cut(old), cut(new));
            old != new
                && old.min(new) <= now + SAMPLE_EVERY * 2
                && old.max(new) > now - SAMPLE_EVERY * 2
        };
        is_near(|cuts| cuts.stop_at)
            || is_near(|cuts| cuts.kill_at)
            || is_near(|cuts| cuts.deadline)
    }
}

impl Agent {
    /// Returns at once on a pod whose traffic is not billed.
    pub(super) async fn meter_traffic(&self) {
        let Some(mut counters) = self.machine.traffic() else { return };
        // The counters start again with the container, but not with this process.
        let saved = self.state().traffic;
        let mut total = counters + (saved - counters);
        let mut sampled_at = Instant::now();
        loop {
            let now_counted = self.machine.traffic().unwrap_or(counters);
            let recent = (now_counted - counters, sampled_at.elapsed());
            // A read that failed counts as nothing, and must not make the next one count twice.
            (total, counters, sampled_at) = (total + recent.0, counters + recent.0, Instant::now());
            let must_tell = {
                let mut memory = lock(&self.memory);
                let unsaved = total - memory.state.traffic;
                let budget = memory.state.limits.and_then(|limits| limits.traffic);
                memory.add_reading(total, recent, self.clock.now())
                    || budget.is_some_and(|budget| budget.price.of(unsaved) >= SAVE_STEP)
                    || unsaved.bytes_in + unsaved.bytes_out >= SAVE_STEP_BYTES
            };
            if must_tell {
                let _ = self.change(|memory| memory.state.traffic = total);
            }
            sleep(SAMPLE_EVERY).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::TrafficPrice;
    use crate::protocol::TrafficBudget;

    #[test]
    fn the_counters_of_every_interface_but_loopback_are_added() {
        let text = "Inter-|   Receive   |  Transmit\n face |bytes packets|bytes\n    lo: 900 1 0 0 0 0 0 0 900 1 0 0 0 0 0 0\n  eth0:12345678901 2 0 0 0 0 0 0 40 3 0 0 0 0 0 0\n  eth1: 9 2 0 0 0 0 0 0 2 3 0 0 0 0 0 0\n";
        assert_eq!(parse_counters(text), Traffic { bytes_in: 12_345_678_910, bytes_out: 42 });
    }

    #[test]
    fn traffic_takes_its_price_out_of_the_time_that_is_left() {
        // A gigabyte costs as much as a minute.
        let price = TrafficPrice { usd_per_gb_in: Usd(10_000), usd_per_gb_out: Usd(10_000) };
        let gb = |count: u64| Traffic::inward(count * 1_000_000_000);
        let budget = TrafficBudget {
            price,
            paid: gb(5),
            usd_per_hour: Usd(600_000),
            cap_at: Time::from_secs(3600),
        };
        let limits = Limits { grace: secs(120), traffic: Some(budget), ..Limits::default() };
        let times = |total, recent, to_save| {
            let cuts = cuts(limits, total, (recent, secs(1)), to_save, true);
            [cuts.stop_at, cuts.kill_at, cuts.deadline].map(Time::secs)
        };
        assert_eq!(times(gb(5), gb(0), 0), [3360, 3480, 3570]);
        assert_eq!(times(gb(15), gb(0), 0), [2760, 2880, 2970]);
        assert_eq!(times(gb(15), gb(0), 2_000_000_000), [2640, 2760, 2970]);
        assert_eq!(times(gb(15), gb(1), 0), [2040, 2580, 2850]);
        assert_eq!(cuts(limits, gb(15), (gb(1), secs(1)), 0, false).deadline.secs(), 2970);
    }
}
