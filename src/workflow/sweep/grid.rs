//! The pure part of a sweep: its grid, and how its one cap is shared among its pods.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::ledger::Run;
use crate::util::{Failure, Result, Time, Usd};

const MOST_TRIALS: usize = 10_000;
/// A trial is started only with this much more room than the longest so far has needed.
const MARGIN: f64 = 1.25;

pub type Params = BTreeMap<String, String>;

/// Every combination, the last name changing fastest. `\,` is a comma within a value.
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
        Some(..=MOST_TRIALS) => {
            Ok(axes.iter().fold(vec![Params::new()], |trials, (name, values)| {
                let with = |trial: &Params, value: &String| {
                    trial.clone().into_iter().chain([((*name).clone(), value.clone())]).collect()
                };
                trials
                    .iter()
                    .flat_map(|trial| values.iter().map(|value| with(trial, value)))
                    .collect()
            }))
        }
        _ => Err(Failure::input(
            format!("the grid has more than the limit of {MOST_TRIALS} trials"),
            "list fewer values",
        )),
    }
}

/// What the trials that have finished say of the next.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// From a pod's create to its agent's arrival.
    pub boot: Duration,
    /// The longest trial, with its stages.
    pub trial: Duration,
    pub rate: Usd,
}

impl Pace {
    pub fn learn(&mut self, run: &Run) {
        let Some((attempt, armed, end)) =
            run.finished().and_then(|attempt| Some((attempt, attempt.booted_at()?, attempt.end?)))
        else {
            return;
        };
        self.boot = self.boot.max(armed.since(attempt.started_at));
        self.trial = self.trial.max(end.at.since(armed)).max(end.took);
        self.rate = self.rate.max(attempt.rate);
    }

    pub fn fits_before(&self, stop_at: Time, now: Time) -> bool {
        now + self.trial.mul_f64(MARGIN) < stop_at
    }

    /// The least that a new pod needs to finish one trial. Up to a quarter of a cap is kept for saving.
    pub fn least_span(&self) -> Duration {
        (self.boot + self.trial).mul_f64(MARGIN / 0.75)
    }

    /// The cost and the time of these trials, on so many pods.
    pub fn forecast(&self, trials: usize, pods: usize) -> (Usd, Duration) {
        let billed = self.trial * trials as u32 + self.boot * pods.saturating_sub(1) as u32;
        (self.rate.over(billed), self.boot + self.trial * trials.div_ceil(pods.max(1)) as u32)
    }
}

/// What a run has cost, or may yet cost with every process here dead.
fn held(run: &Run, now: Time) -> Usd {
    let spent = run.cost(now);
    if run.is_open() { spent.max(run.caps.max_cost.unwrap_or_default()) } else { spent }
}

/// The cap of the next pod, when `wanted` more are to be rented; `None` if what is left would not finish a trial.
pub fn share(cap: Usd, runs: &[Run], wanted: usize, pace: &Pace, now: Time) -> Option<Usd> {
    let (free, least) =
        (cap - runs.iter().map(|run| held(run, now)).sum(), pace.rate.over(pace.least_span()));
    (free > least).then(|| Usd(free.0 / wanted.max(1) as i64).max(least).max(Usd(1)))
}

#[cfg(test)]
mod tests {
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
        let trials = grid(&lists(&[("lr", "1, 2"), ("dims", r"8\,8"), ("lr", "3")])).unwrap();
        assert_eq!(
            trials
                .iter()
                .map(|trial| format!("{}/{}", trial["lr"], trial["dims"]))
                .collect::<Vec<_>>(),
            ["1/8,8", "2/8,8", "3/8,8"]
        );
        let many = crate::util::text::join(0..101, ",");
        for bad in [&[("a", "1,1")][..], &[("a", "1,")], &[], &[("a", &many), ("b", &many)]] {
            assert!(grid(&lists(bad)).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn the_shares_of_open_pods_never_add_up_to_more_than_the_cap() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..500 {
            let (cap, pods) = (Usd(random.i64(1..20_000_000)), random.usize(1..20));
            let pace = Pace {
                boot: secs(random.u64(..600)),
                trial: secs(random.u64(1..3000)),
                rate: Usd(1_000_000),
            };
            let mut runs: Vec<Run> = Vec::new();
            while let Some(share) =
                share(cap, &runs, pods - runs.len(), &pace, Time(0)).filter(|_| runs.len() < pods)
            {
                assert!(share >= pace.rate.over(pace.boot + pace.trial));
                runs.push(Run {
                    caps: Caps { max_cost: Some(share), ..Caps::default() },
                    ..Run::default()
                });
            }
            assert!(runs.iter().filter_map(|run| run.caps.max_cost).sum::<Usd>() <= cap);
            assert_eq!(runs.is_empty(), cap <= pace.rate.over(pace.least_span()));
        }
    }
}
