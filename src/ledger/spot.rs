//! What a run saved by bidding.

use std::time::Duration;

use serde::Serialize;

use super::{Attempt, Run};
use crate::util::time::show_duration;
use crate::util::{Cause, Time, Usd, text};

/// The `spot` object of a run's report.
#[derive(Debug, Serialize)]
pub struct SpotSaving {
    times_outbid: usize,
    /// The time that the job ran after its last saved checkpoint, on pods that were then outbid.
    lost_seconds: f64,
    /// What the work that was kept would have cost on demand. `None` if that GPU had no such price.
    on_demand_usd: Option<Usd>,
    /// Below zero if bidding cost more.
    saved_usd: Option<Usd>,
}

fn is_outbid(attempt: &Attempt) -> bool {
    attempt.fault == Some(Cause::Outbid)
}

/// How long the job ran on an outbid pod up to its last saved checkpoint, and how long after it.
fn kept_and_lost(attempt: &Attempt, now: Time) -> (Duration, Duration) {
    let Some(start) = attempt.job_started_at() else { return Default::default() };
    let end = attempt.closed_at().unwrap_or(now).max(start);
    let saved_at = attempt.checkpointed_at.unwrap_or(start).clamp(start, end);
    (saved_at.since(start), end.since(saved_at))
}

impl Run {
    /// `None` for a run that did not rent by a bid.
    pub fn spot_saving(&self, now: Time) -> Option<SpotSaving> {
        let pods = || self.attempts.iter().filter(|attempt| attempt.pod.is_some());
        pods().find(|attempt| attempt.candidate.is_bid())?;
        // On demand, an outbid pod's boot, lost work, traffic and end would not have been paid for.
        let on_demand = |attempt: &Attempt| {
            let candidate = &attempt.candidate;
            let rate =
                if candidate.is_bid() { candidate.on_demand_usd_per_hour? } else { attempt.rate };
            let after_end = candidate.host.as_ref().map(|host| host.billed_after_end());
            Some(match is_outbid(attempt) {
                true => rate.over(kept_and_lost(attempt, now).0),
                false => {
                    attempt.cost(now)
                        + (rate - attempt.rate)
                            .over(attempt.billed_for(now) + after_end.unwrap_or_default())
                }
            })
        };
        let on_demand_usd: Option<Usd> = pods().map(on_demand).sum();
        let outbid = || pods().filter(|attempt| is_outbid(attempt));
        Some(SpotSaving {
            times_outbid: outbid().count(),
            lost_seconds: outbid()
                .map(|attempt| kept_and_lost(attempt, now).1)
                .sum::<Duration>()
                .as_secs_f64(),
            on_demand_usd,
            saved_usd: on_demand_usd.map(|cost| cost - self.cost(now)),
        })
    }
}

impl SpotSaving {
    pub fn summary(&self) -> String {
        let losses = match self.times_outbid {
            0 => "It was never outbid".into(),
            times => format!(
                "It was outbid {}, which lost {} of work",
                text::plural(times, "time"),
                show_duration(Duration::from_secs_f64(self.lost_seconds))
            ),
        };
        match self.on_demand_usd.zip(self.saved_usd) {
            Some((cost, saved)) if saved >= Usd::ZERO => format!(
                "bidding saved {saved} of the {cost} that the job costs on demand. {losses}"
            ),
            Some((cost, saved)) => format!(
                "bidding cost {} more than the {cost} that the job costs on demand. {losses}",
                Usd::ZERO - saved
            ),
            None => format!(
                "this GPU was not for rent on demand, so there is no price to compare. {losses}"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::HostTerms;
    use crate::ledger::candidate;

    #[test]
    fn the_saving_is_what_is_left_after_the_lost_work_and_the_second_boot() {
        let minute = |count: i64| Time::from_secs(count * 60);
        let bid = |number, start, end| {
            let mut pod = candidate("L4", &[]);
            pod.host = Some(HostTerms { is_bid: true, ..HostTerms::default() });
            pod.on_demand_usd_per_hour = Some(Usd::from_dollars(6.0));
            let mut attempt = Attempt::new(number, pod, Usd::from_dollars(3.0), 1, minute(start));
            attempt.pod = Some("p".into());
            attempt.mark_job_started(minute(start + 5));
            attempt.close(minute(end));
            attempt
        };
        let outbid = Attempt {
            fault: Some(Cause::Outbid),
            checkpointed_at: Some(minute(45)),
            ..bid(1, 0, 60)
        };
        let run = Run { attempts: vec![outbid, bid(2, 60, 80)], ..Run::default() };
        // 80 minutes at $3/h, against 40 + 20 minutes at $6/h.
        assert_eq!(
            run.spot_saving(minute(99)).unwrap().summary(),
            "bidding saved $2.00 of the $6.00 that the job costs on demand. It was outbid 1 time, which lost 15m of work"
        );
    }
}
