//! Ranks the GPUs of a choice by what a run costs on each.

use serde::Serialize;

use super::race::{Estimate, Progress, Stop};
use crate::catalog::FaultOf;
use crate::ledger::Run;
use crate::util::{Cause, Exit, Failure, Time, Usd};

/// What became of one GPU, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    Measured,
    /// It was stopped without an estimate, since it had already cost more than another. Its figures are lower bounds.
    Beaten,
    /// No pod was had, its host was at fault, or a cap came first.
    #[default]
    NotMeasured,
    /// The job failed on it.
    Failed,
}

/// One GPU of the ranking.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Ranked {
    pub gpu: String,
    pub status: Standing,
    pub seconds: Option<f64>,
    pub cost_per_run_usd: Option<Usd>,
    pub usd_per_hour: Option<Usd>,
    pub steps_per_second: Option<f64>,
    pub detail: String,
    pub run: Option<String>,
    /// What measuring it cost.
    pub cost_usd: Usd,
    /// What the `smoke` stage found slow on its pod. Its time then says little about its type.
    pub slow_host: Option<String>,
    #[serde(skip)]
    pub failure: Option<Failure>,
}

impl Ranked {
    pub fn unavailable(gpu: &str, failure: Failure) -> Self {
        Self {
            gpu: gpu.into(),
            detail: failure.message.clone(),
            failure: Some(failure),
            ..Self::default()
        }
    }

    /// For a job that exited with code 0 after this line of an error.
    pub fn ending_in(self, line: &str) -> Self {
        let detail = format!("it exited with code 0, but its output ends in an error: {line}");
        let failure =
            Failure::new(Exit::Failed, Cause::UserError, &detail, "`gpudeploy logs RUN` shows it");
        Self { status: Standing::Failed, detail, failure: Some(failure), ..self }
    }

    pub fn of_run(
        gpu: &str,
        run: &Run,
        job: &Progress,
        estimate: Estimate,
        stop: Option<Stop>,
        now: Time,
    ) -> Self {
        let failure = run.outcome();
        let is_beaten = matches!(stop, Some(Stop::BeatenBy(_))) && !job.is_finished;
        let (status, detail) = match (estimate, &job.pace, &failure) {
            (Estimate::Steady(seconds), Some(pace), _) => {
                let steps =
                    if job.is_finished { pace.done } else { (seconds * pace.per_second).round() };
                let rest = seconds - steps / pace.per_second;
                let rest = if job.is_finished && rest > 0.5 {
                    format!(", and {rest:.1} s after them")
                } else {
                    String::new()
                };
                (
                    Standing::Measured,
                    format!(
                        "{steps} {}s at a steady {:.3} a second{rest}",
                        pace.unit, pace.per_second
                    ),
                )
            }
            (Estimate::Whole(_), ..) if job.is_finished => {
                (Standing::Measured, "from its start to its end".into())
            }
            (Estimate::Whole(_), ..) => {
                (Standing::Measured, "its time so far, and its remaining steps".into())
            }
            _ if is_beaten && job.seconds > 0.0 => {
                (Standing::Beaten, "it would have taken longer still".into())
            }
            (.., Some(failure))
                if failure.exit == Exit::Failed && run.fault_of != Some(FaultOf::Host) =>
            {
                (Standing::Failed, failure.message.clone())
            }
            _ => (
                Standing::NotMeasured,
                failure.as_ref().map(|failure| failure.message.clone()).unwrap_or_default(),
            ),
        };
        let seconds =
            (status <= Standing::Beaten).then(|| (estimate.seconds() * 1000.0).round() / 1000.0);
        Self {
            gpu: gpu.into(),
            status,
            seconds,
            cost_per_run_usd: seconds
                .map(|seconds| Usd::from_dollars(job.usd_per_hour.dollars() * seconds / 3600.0)),
            usd_per_hour: run.last_pod().map(|_| job.usd_per_hour),
            steps_per_second: job.pace.as_ref().map(|pace| pace.per_second),
            detail: if is_beaten {
                format!("stopped, since it could not win; {detail}")
            } else {
                detail
            },
            run: Some(run.id.clone()),
            cost_usd: run.cost(now),
            slow_host: run.slow_host().cloned(),
            failure,
        }
    }
}

/// Cheapest first, and then those with no figure.
pub fn sort(ranking: &mut [Ranked]) {
    ranking.sort_by_key(|ranked| {
        (ranked.status.max(Standing::Beaten), ranked.cost_per_run_usd, ranked.status)
    });
}
