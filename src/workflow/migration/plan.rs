//! A validation plan, as the files under `validations/` write it.

use std::path::Path;

use serde::Deserialize;

use super::criteria::DEFAULT_LIMITS;
use crate::compare::Limits;
use crate::util::typed::{Count, Money, Percent, Span};
use crate::util::{Failure, Result, text};

/// The names of the two phases that every validation has, and that a plan cannot use.
pub const RESOLVER: &str = "resolver";
pub const BASELINE: &str = "baseline";

/// The phases of a validation, and the limits that a candidate must meet.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    /// How much worse a metric may be.
    pub within: Option<Percent>,
    /// How much slower the candidate may be.
    pub speed_within: Option<Percent>,
    pub min_saving: Option<Percent>,
    pub repeats: Option<Count>,
    pub runs_per_year: Option<u32>,
    #[serde(rename = "phase")]
    pub phases: Vec<PhaseSpec>,
}

/// One phase of a plan: what it runs, its caps and its checks.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PhaseSpec {
    pub name: String,
    /// `None` only checks the pod.
    pub run: Option<PhaseCommand>,
    pub max_time: Span,
    pub max_cost: Option<Money>,
    #[serde(default)]
    pub checks: Vec<Check>,
}

/// Which of the job's commands a phase runs.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PhaseCommand {
    /// The short trial command, which older plans call `smoke`.
    #[serde(alias = "smoke")]
    Trial,
    Command,
}

/// What a phase requires of its run, besides exit code 0.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    NoCudaError,
    Outputs,
    Metrics,
}

impl PhaseSpec {
    pub fn measures(&self) -> bool {
        self.checks.contains(&Check::Metrics)
    }
}

impl Plan {
    /// The plan's limits, with the default for each one that it does not set.
    pub fn limits(&self) -> Limits {
        let percent = |limit: &Option<Percent>| limit.as_ref().map(|limit| limit.0);
        Limits {
            quality_pct: percent(&self.within).unwrap_or(DEFAULT_LIMITS.quality_pct),
            speed_pct: percent(&self.speed_within).unwrap_or(DEFAULT_LIMITS.speed_pct),
            min_saving_pct: percent(&self.min_saving),
        }
    }

    /// Reads and checks a plan file. Without a path, returns the built-in plan.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return text::parse_toml(
                include_str!("../../../validations/migration.toml"),
                Path::new("migration.toml"),
            );
        };
        let plan: Self = text::parse_toml(&text::read(path)?, path)?;
        let refuse = |problem: &str, next| {
            Err(Failure::input(format!("{}: {problem}", path.display()), next))
        };
        let mut names = std::collections::HashSet::from([RESOLVER, BASELINE]);
        let is_last_to_measure = plan
            .phases
            .iter()
            .position(PhaseSpec::measures)
            .is_some_and(|index| index + 1 == plan.phases.len());
        if !is_last_to_measure
            || plan.phases.last().is_some_and(|last| last.run != Some(PhaseCommand::Command))
        {
            return refuse(
                "the last phase, and no other, must run the command and check metrics",
                "give it run = \"command\" and checks = [\"metrics\"]",
            );
        } else if !plan.phases.iter().all(|phase| {
            names.insert(&phase.name)
                && !phase.name.is_empty()
                && phase.name.chars().all(|c| c.is_alphanumeric() || c == '-')
        }) {
            return refuse(
                "each phase needs a name of its own, made of letters, digits and -",
                "rename it; `resolver` and `baseline` are taken",
            );
        }
        Ok(plan)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trial_command_has_two_names() {
        for name in ["smoke", "trial"] {
            let phase = format!("name = 'quick'\nrun = '{name}'\nmax_time = '1m'");
            assert_eq!(toml::from_str::<PhaseSpec>(&phase).unwrap().run, Some(PhaseCommand::Trial));
        }
    }
}
