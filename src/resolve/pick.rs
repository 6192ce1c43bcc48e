//! Orders candidates by what the job would cost on them, or by its measured time.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Candidate, PodRequirements};
use crate::util::Usd;

/// What candidates are ordered by: the value of `--pick`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Pick {
    /// The lowest cost of a whole run
    Cost,
    /// The shortest run
    Speed,
    /// The lowest price per hour
    Price,
}

/// What validations of this job found, by the GPU's name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Measured {
    pub seconds: BTreeMap<String, f64>,
    /// GPUs on which the job failed, or its results were worse.
    pub failed: Vec<String>,
    /// If the job file requires validation, the only GPUs that the job may run on.
    pub cleared: Option<Vec<String>>,
    pub notes: Vec<String>,
}

/// Sorts candidates that are already in order of price. Returns notes for the user about the new order.
pub(super) fn order(candidates: &mut [Candidate], wanted: &PodRequirements) -> Vec<String> {
    let PodRequirements { pick, measured, expected, .. } = wanted;
    for candidate in candidates.iter_mut() {
        candidate.measured_seconds = measured.seconds.get(&candidate.gpu).copied();
        candidate.cost_per_run_usd = candidate
            .measured_seconds
            .map(|seconds| Usd::from_dollars(candidate.usd_per_hour.dollars() * seconds / 3600.0));
        let time = candidate
            .measured_seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        candidate.expected_cost_usd =
            Some(candidate.expected_cost(time.unwrap_or(expected.time), expected));
    }
    let figure = |candidate: &Candidate| match pick.unwrap_or(Pick::Cost) {
        Pick::Cost => {
            candidate.measured_seconds.and(candidate.expected_cost_usd).map(|cost| cost.0)
        }
        Pick::Speed => candidate.measured_seconds.map(|seconds| (seconds * 1000.0) as i64),
        Pick::Price => None,
    };
    let has_failed = |candidate: &Candidate| measured.failed.contains(&candidate.gpu);
    if *pick != Some(Pick::Price) {
        candidates.sort_by_key(|candidate| candidate.expected_cost(expected.time, expected));
    }
    candidates
        .sort_by_key(|candidate| (has_failed(candidate), figure(candidate).unwrap_or(i64::MAX)));
    let has_figures = candidates.iter().any(|candidate| candidate.measured_seconds.is_some());
    let mut notes = if has_figures { measured.notes.clone() } else { Vec::new() };
    if !has_figures && pick.is_some_and(|pick| pick != Pick::Price) {
        notes.push("this job has not been measured on these GPUs, so they are in order of price; `gpudeploy choose` measures it".into());
    }
    notes.extend(candidates.iter().filter(|candidate| has_failed(candidate)).map(|candidate| {
        format!("the job failed when it was measured on {}, which is tried last", candidate.gpu)
    }));
    notes
}
