//! Adds up what runs cost, and how much of that was spent on booting and on bad hosts.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::{Attempt, Run};
use crate::util::{Time, Usd};

const DAY_MS: i64 = 86_400_000;

/// What the rows of a cost table are grouped by.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum By {
    Run,
    Gpu,
    Day,
}

/// The cost of one run, one GPU type or one day.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Row {
    pub key: String,
    pub name: Option<String>,
    /// Simulated spend is never added to real spend.
    pub simulated: bool,
    pub seconds: f64,
    pub cost_usd: Usd,
    /// Spent on good pods before their job began.
    pub boot_usd: Usd,
    /// Spent on pods that were abandoned before their job began.
    pub bad_hosts_usd: Usd,
    /// The part of the cost that is network traffic, on a cloud that bills for it.
    pub traffic_usd: Usd,
    /// The amount on the provider's own bill, once the provider reports it.
    pub billed_usd: Option<Usd>,
}

impl Row {
    /// The percentage of the cost that was spent on booting and on bad hosts.
    pub fn lost_pct(&self) -> f64 {
        if self.cost_usd > Usd::ZERO {
            (self.boot_usd + self.bad_hosts_usd).dollars() / self.cost_usd.dollars() * 100.0
        } else {
            0.0
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.seconds += other.seconds;
        self.cost_usd = self.cost_usd + other.cost_usd;
        self.boot_usd = self.boot_usd + other.boot_usd;
        self.bad_hosts_usd = self.bad_hosts_usd + other.bad_hosts_usd;
        self.traffic_usd = self.traffic_usd + other.traffic_usd;
        self.billed_usd =
            [self.billed_usd, other.billed_usd].into_iter().flatten().reduce(|a, b| a + b);
    }
}

/// The provider's charges, by pod and UTC day.
pub type Bill = HashMap<(String, String), Usd>;

/// Splits one pod's time and cost at each midnight UTC.
fn days(attempt: &Attempt, now: Time) -> Vec<(Time, Row)> {
    let end = attempt.billed_from() + attempt.billed_for(now);
    let is_bad = attempt.fault.is_some() && attempt.job_started_at.is_none();
    // A run with no command exists for its stages, so only the wait for its agent is lost.
    let booted = attempt.job_started_at.or(attempt.booted_at).unwrap_or(end);
    let starts = std::iter::successors(Some(attempt.billed_from()), |from| {
        Some(Time((from.0 / DAY_MS + 1) * DAY_MS))
    });
    let part = |from: Time| {
        let to = end.min(Time((from.0 / DAY_MS + 1) * DAY_MS));
        let on_last_day = |cost: Usd| if to == end { cost } else { Usd::ZERO };
        let cost_usd = attempt.rate.over(to.since(from)) + on_last_day(attempt.charges());
        let boot_usd =
            if is_bad { Usd::ZERO } else { attempt.rate.over(to.min(booted).since(from)) };
        let bad_hosts_usd = if is_bad { cost_usd } else { Usd::ZERO };
        (
            from,
            Row {
                seconds: to.since(from).as_secs_f64(),
                cost_usd,
                boot_usd,
                bad_hosts_usd,
                traffic_usd: on_last_day(attempt.traffic_cost()),
                ..Row::default()
            },
        )
    };
    starts.take_while(|from| *from < end).map(part).collect()
}

pub fn rows(runs: &[Run], by: By, bill: &Bill, now: Time) -> Vec<Row> {
    let parts = runs
        .iter()
        .flat_map(|run| &run.attempts[..])
        .flat_map(|attempt| days(attempt, now).into_iter().map(move |part| (attempt, part)));
    let mut seconds_on: HashMap<(Option<String>, String), f64> = HashMap::new();
    let charge_key = |attempt: &Attempt, day: Time| (attempt.pod.clone(), day.day());
    for (attempt, (day, part)) in parts {
        *seconds_on.entry(charge_key(attempt, day)).or_default() += part.seconds;
    }

    let mut rows: BTreeMap<(bool, Time, String), Row> = BTreeMap::new();
    for run in runs {
        for attempt in &run.attempts {
            for (day, mut part) in days(attempt, now) {
                // A reused pod has one charge and several runs, which share it by their time.
                let charge = charge_key(attempt, day);
                part.billed_usd =
                    charge.0.clone().and_then(|pod| bill.get(&(pod, day.day()))).map(|billed| {
                        Usd::from_dollars(billed.dollars() * part.seconds / seconds_on[&charge])
                    });
                let (order, key, name) = match by {
                    By::Run => (run.created_at, run.id.clone(), run.name.clone()),
                    By::Gpu => (Time(0), attempt.candidate.gpu.clone(), None),
                    By::Day => (Time(0), day.day(), None),
                };
                let empty =
                    Row { key: key.clone(), name, simulated: run.simulated, ..Row::default() };
                rows.entry((run.simulated, order, key)).or_insert(empty).add(&part);
            }
        }
    }
    rows.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::candidate;

    #[test]
    fn spend_is_split_by_day_and_loss_and_kept_apart_from_simulations() {
        let hour = |hours: i64| Time(hours * 3_600_000);
        let pod = |id: &str, gpu, from, to| Attempt {
            pod: Some(id.into()),
            closed_at: Some(hour(to)),
            ..Attempt::new(1, candidate(gpu, &[]), Usd::from_dollars(2.0), 1, hour(from))
        };
        let bad =
            Attempt { fault: Some(crate::util::Cause::WrongAnswer), ..pod("a", "L4", 20, 21) };
        let good = Attempt { job_started_at: Some(hour(23)), ..pod("b", "A40", 21, 26) };
        let runs = [
            Run { id: "real".into(), attempts: vec![bad, good], ..Run::default() },
            Run {
                id: "rehearsed".into(),
                simulated: true,
                attempts: vec![pod("c", "L4", 25, 26)],
                ..Run::default()
            },
        ];
        let bill = Bill::from([(("b".into(), "1970-01-01".into()), Usd::from_dollars(6.5))]);
        let table = |by| {
            let line = |row: Row| {
                format!(
                    "{} {} {} {} {:?} {}",
                    row.key,
                    row.cost_usd,
                    row.boot_usd,
                    row.bad_hosts_usd,
                    row.billed_usd.map(Usd::dollars),
                    row.simulated
                )
            };
            rows(&runs, by, &bill, hour(99)).into_iter().map(line).collect::<Vec<_>>()
        };
        assert_eq!(table(By::Run)[0], "real $12.00 $4.00 $2.00 Some(6.5) false");
        assert_eq!(rows(&runs, By::Run, &bill, hour(99))[0].lost_pct(), 50.0);
        assert_eq!(
            table(By::Day),
            [
                "1970-01-01 $8.00 $4.00 $2.00 Some(6.5) false",
                "1970-01-02 $4.00 $0.00 $0.00 None false",
                "1970-01-02 $2.00 $2.00 $0.00 None true"
            ]
        );
        assert_eq!(table(By::Gpu)[1], "L4 $2.00 $0.00 $2.00 None false");
    }
}
