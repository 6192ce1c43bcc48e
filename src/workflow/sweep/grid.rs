//! The pure part of a sweep: its grid, and how its one cap is shared among its pods.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::ledger::{Attempt, Run};
use crate::util::{Failure, Result, Time, Usd};

const MAX_COMBINATIONS: usize = 10_000;
/// A combination starts only if its pod has this many times the longest run so far left.
const MARGIN: f64 = 1.25;

/// One combination: the value of each parameter, by name.
pub type Params = BTreeMap<String, String>;

/// Lists every combination. The last parameter changes fastest. `\,` is a comma within a value.
pub fn grid(lists: &[(String, String)]) -> Result<Vec<Params>> {
    let mut axes: Vec<(&String, Vec<String>)> = Vec::new();
    for (name, list) in lists {
        let index = axes.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
            axes.push((name, Vec::new()));
            axes.len() - 1
        });
        for value in
            list.replace("\\,", "\0").split(',').map(|value| value.trim().replace('\0', ","))
        {
            if value.is_empty() || axes[index].1.contains(&value) {
                return Err(Failure::input(
                    format!("--param {name} has an empty or repeated value"),
                    "list each value once, with commas between",
                ));
            }
            axes[index].1.push(value);
        }
    }
    match axes.iter().try_fold(1_usize, |count, (_, values)| count.checked_mul(values.len())) {
        _ if axes.is_empty() => Err(Failure::input(
            "there is nothing to sweep",
            "add --param NAME=A,B, and {NAME} in the command",
        )),
        Some(..=MAX_COMBINATIONS) => {
            Ok(axes.iter().fold(vec![Params::new()], |combinations, (name, values)| {
                let with = |combination: &Params, value: &String| {
                    combination
                        .clone()
                        .into_iter()
                        .chain([((*name).clone(), value.clone())])
                        .collect()
                };
                combinations
                    .iter()
                    .flat_map(|combination| values.iter().map(|value| with(combination, value)))
                    .collect()
            }))
        }
        _ => Err(Failure::input(
            format!("the grid has more than the limit of {MAX_COMBINATIONS} combinations"),
            "list fewer values",
        )),
    }
}

/// The worst time and price of the combinations so far, which predict those of the next one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// The longest time from creating a pod until its agent answered.
    pub boot: Duration,
    /// The longest time for one combination, including its stages.
    pub longest_run: Duration,
    /// The highest price per hour.
    pub rate: Usd,
}

impl Pace {
    pub fn learn(&mut self, run: &Run) {
        let Some((attempt, booted, end)) =
            run.finished().and_then(|attempt| Some((attempt, attempt.booted_at()?, attempt.end?)))
        else {
            return;
        };
        self.boot = self.boot.max(booted.since(attempt.started_at));
        self.longest_run = self.longest_run.max(end.at.since(booted)).max(end.took);
        self.rate = self.rate.max(attempt.rate);
    }

    pub fn fits_before(&self, stop_at: Time, now: Time) -> bool {
        now + self.longest_run.mul_f64(MARGIN) < stop_at
    }

    /// The least time that a new pod needs for one combination. Up to a quarter of a cap is reserved for saving outputs.
    pub fn min_pod_time(&self) -> Duration {
        (self.boot + self.longest_run).mul_f64(MARGIN / 0.75)
    }

    /// The cost and the time of running this many combinations on this many pods.
    pub fn forecast(&self, combinations: usize, pods: usize) -> (Usd, Duration) {
        let billed =
            self.longest_run * combinations as u32 + self.boot * pods.saturating_sub(1) as u32;
        (
            self.rate.over(billed),
            self.boot + self.longest_run * combinations.div_ceil(pods.max(1)) as u32,
        )
    }
}

/// What a run has cost, or may still cost if every process on this machine dies.
fn reserved_cost(run: &Run, now: Time) -> Usd {
    let spent = run.cost(now) + run.attempts.iter().map(Attempt::reserve).sum();
    if run.is_open() { spent.max(run.caps.max_cost.unwrap_or_default()) } else { spent }
}

/// The cap of the next pod, when `wanted` more pods are to be rented. `None` if too little is left for one combination.
pub fn share(cap: Usd, runs: &[Run], wanted: usize, pace: &Pace, now: Time) -> Option<Usd> {
    let free = cap - runs.iter().map(|run| reserved_cost(run, now)).sum();
    let least = pace.rate.over(pace.min_pod_time());
    (free > least).then(|| Usd(free.0 / wanted.max(1) as i64).max(least).max(Usd(1)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::Config;

    use super::*;
    use crate::ledger::Caps;
    use crate::util::time::secs;

    #[test]
    fn a_grid_is_every_combination_once() {
        let lists = |pairs: &[(&str, &str)]| {
            pairs
                .iter()
                .map(|(name, list)| (name.to_string(), list.to_string()))
                .collect::<Vec<_>>()
        };
        let combinations = grid(&lists(&[("lr", "1, 2"), ("dims", r"8\,8"), ("lr", "3")])).unwrap();
        assert_eq!(
            combinations
                .iter()
                .map(|combination| format!("{}/{}", combination["lr"], combination["dims"]))
                .collect::<Vec<_>>(),
            ["1/8,8", "2/8,8", "3/8,8"]
        );
        let many = crate::util::text::join(0..101, ",");
        for bad in [&[("a", "1,1")][..], &[("a", "1,")], &[], &[("a", &many), ("b", &many)]] {
            assert!(grid(&lists(bad)).is_err(), "{bad:?}");
        }
    }

    proptest! {
        #![proptest_config(Config { cases: 500, ..crate::util::property_config() })]

        #[test]
        fn the_shares_of_open_pods_never_add_up_to_more_than_the_cap(
            cap in (1..20_000_000_i64).prop_map(Usd),
            pods in 1..20_usize,
            boot in (0..600_u64).prop_map(secs),
            longest_run in (1..3000_u64).prop_map(secs),
        ) {
            let pace = Pace { boot, longest_run, rate: Usd(1_000_000) };
            let mut runs: Vec<Run> = Vec::new();
            while runs.len() < pods {
                let Some(share) = share(cap, &runs, pods - runs.len(), &pace, Time(0)) else {
                    break;
                };
                prop_assert!(share >= pace.rate.over(boot + longest_run));
                let caps = Caps { max_cost: Some(share), ..Caps::default() };
                runs.push(Run { caps, ..Run::default() });
            }
            prop_assert!(runs.iter().filter_map(|run| run.caps.max_cost).sum::<Usd>() <= cap);
            prop_assert_eq!(runs.is_empty(), cap <= pace.rate.over(pace.min_pod_time()));
        }
    }
}
