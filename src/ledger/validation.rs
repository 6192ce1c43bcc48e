//! The record of a validation, which tries moving a job to another GPU.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::checks::Status;
use crate::compare::{Advice, Comparison, Recommendation, Side, Verdict};
use crate::job::identity::Identity;
use crate::resolve::Compatibility;
use crate::util::{Time, Usd};

/// The record of one validation. Stored as JSON, so a field may be added but never renamed or removed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Validation {
    pub id: String,
    pub name: Option<String>,
    pub created_at: Time,
    pub simulated: bool,
    pub job_file: Option<PathBuf>,
    pub identity: Identity,
    pub command: String,
    pub gpu_count: u32,
    pub baseline_gpu_count: Option<u32>,
    pub phases: Vec<Phase>,
    pub baseline: Option<Side>,
    /// Best first: those that pass, by their cost per run.
    pub ranking: Vec<RankedGpu>,
    pub cost_usd: Usd,
    pub runs_per_year: u32,
    pub adopted: Option<Adoption>,
    /// What a reader might assume that the validation showed, and it did not.
    pub not_checked: Vec<String>,
}

/// One step of a validation on one GPU, and its result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    pub gpu: String,
    pub status: Status,
    pub seconds: f64,
    pub cost_usd: Usd,
    pub detail: String,
    pub runs: Vec<String>,
}

/// A candidate GPU, and how it compares with the baseline.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RankedGpu {
    pub gpu: String,
    /// The job itself failed on this GPU. False if the pod failed or a cap was reached.
    pub has_broken: bool,
    pub compatibility: Compatibility,
    /// What the `smoke` stage found slow on this GPU's pod, or on the baseline's. Times then show nothing.
    pub slow_host: Option<String>,
    #[serde(flatten)]
    pub comparison: Comparison,
}

/// How `adopt` changed the job file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Adoption {
    pub gpu: String,
    /// The value that `gpu.type` had, as it was written.
    pub before: Option<String>,
    pub at: Time,
}

/// What moving to the best GPU saves, compared with the cost of the validation.
#[derive(Debug, Serialize)]
pub struct Payback {
    pub runs_per_year: u32,
    pub yearly_saving_usd: Usd,
    /// The number of runs that pays for the validation. `None` if nothing is saved.
    pub after_runs: Option<u64>,
}

impl RankedGpu {
    pub fn recommendation(&self) -> Recommendation {
        match self.slow_host.as_ref().filter(|_| self.comparison.verdict != Verdict::Fail) {
            Some(why) => Recommendation {
                advice: Advice::Undecided,
                reason: format!(
                    "a pod was slower than its GPU should be ({why}); validate again with --remeasure"
                ),
            },
            None => Recommendation::of(&self.comparison),
        }
    }
}

impl Phase {
    /// A phase that rented nothing.
    pub fn free(name: &str, gpu: &str, status: Status, detail: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            gpu: gpu.into(),
            status,
            seconds: 0.0,
            cost_usd: Usd::ZERO,
            detail: detail.into(),
            runs: Vec::new(),
        }
    }
}

impl Validation {
    pub fn rank(&mut self) {
        self.ranking.sort_by_key(|ranked| {
            let comparison = &ranked.comparison;
            let saving = comparison.run_saving_pct.map(|saving| (-saving * 1e6) as i64);
            (
                comparison.verdict,
                ranked.recommendation().advice != Advice::Move,
                saving
                    .or(comparison.candidate.cost_per_run_usd.map(|cost| cost.0))
                    .unwrap_or(i64::MAX),
            )
        });
    }

    pub fn passing(&self) -> impl Iterator<Item = &RankedGpu> {
        self.ranking.iter().filter(|ranked| ranked.comparison.verdict == Verdict::Pass)
    }

    pub fn payback(&self) -> Option<Payback> {
        let saving = self.ranking.first()?.comparison.run_saving_usd?;
        let after_runs =
            (saving > Usd::ZERO).then(|| (self.cost_usd.0.max(0) as u64).div_ceil(saving.0 as u64));
        Some(Payback {
            runs_per_year: self.runs_per_year,
            yearly_saving_usd: saving * self.runs_per_year,
            after_runs,
        })
    }
}
