//! A validation plan, as the files under `validations/` write it.

use std::path::Path;

use serde::Deserialize;

use crate::util::typed::{Count, Money, Percent, Span};
use crate::util::{Failure, Result, text};

/// Phases that every validation has.
pub const RESOLVER: &str = "resolver";
pub const BASELINE: &str = "baseline";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub within: Option<Percent>,
    pub speed_within: Option<Percent>,
    pub min_saving: Option<Percent>,
    pub repeats: Option<Count>,
    pub runs_per_year: Option<u32>,
    #[serde(rename = "phase")]
    pub phases: Vec<Step>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub name: String,
    pub run: Option<Line>,
    pub max_time: Span,
    pub max_cost: Option<Money>,
    #[serde(default)]
    pub checks: Vec<Check>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Line {
    Smoke,
    Command,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    NoCudaError,
    Outputs,
    Metrics,
}

impl Step {
    pub fn measures(&self) -> bool {
        self.checks.contains(&Check::Metrics)
    }
}

impl Plan {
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
            .position(Step::measures)
            .is_some_and(|index| index + 1 == plan.phases.len());
        if !is_last_to_measure
            || plan.phases.last().is_some_and(|last| last.run != Some(Line::Command))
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
                "each phase needs a name of its own, of letters, digits and -",
                "rename it; `resolver` and `baseline` are taken",
            );
        }
        Ok(plan)
    }
}
