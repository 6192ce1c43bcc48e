//! Gives each candidate of a validation its verdict, once all phases are over.

use super::criteria::Criteria;
use super::plan::{BASELINE, Check};
use super::runner::{MigrationRunner, Side};
use crate::compare::{Comparison, Sample, Verdict};
use crate::job::prepare::Prepared;
use crate::ledger::validation::RankedGpu;
use crate::util::{Cause, Exit, Failure, Result};

/// Adds each candidate's verdict to the record. Returns the GPUs that could not be compared, and why.
pub fn judge_candidates(
    runner: &mut MigrationRunner,
    criteria: &Criteria,
    candidates: &[Side],
    baseline: &Result<Vec<Sample>>,
) -> Vec<(String, Failure)> {
    let limits = runner.plan.limits();
    let slow_baseline = slow_baseline(runner);
    let mut failures = Vec::new();
    for side in candidates {
        let mut ranked = RankedGpu {
            gpu: side.gpu.clone(),
            compatibility: side.compatibility.clone(),
            slow_host: side.slow_host.clone().or(slow_baseline.clone()),
            ..RankedGpu::default()
        };
        match (&side.failure, baseline) {
            (None, Ok(baseline)) => {
                let mut comparison =
                    criteria.judge(baseline, &side.samples, runner.metrics, limits);
                if comparison.verdict == Verdict::Fail
                    && comparison.quality != Verdict::Fail
                    && side.slow_host.is_some()
                {
                    comparison.verdict = Verdict::Inconclusive;
                    comparison.reason += ", but its host was slow";
                }
                runner.record_comparison(side, &comparison);
                ranked.comparison = comparison;
            }
            (Some(failure), _) | (None, Err(failure)) => {
                let failure =
                    if side.has_bad_host { of_bad_host(failure) } else { failure.clone() };
                let is_against = counts_against_gpu(side, &failure);
                ranked.has_broken = is_against && failure.exit == Exit::Failed;
                ranked.comparison = Comparison {
                    verdict: if is_against { Verdict::Fail } else { Verdict::Inconclusive },
                    reason: failure.message.clone(),
                    simulated: runner.record.simulated,
                    ..Comparison::default()
                };
                failures.push((side.gpu.clone(), failure));
            }
        }
        runner.record.ranking.push(ranked);
    }
    failures
}

fn slow_baseline(runner: &MigrationRunner) -> Option<String> {
    let phase = runner.record.phases.iter().find(|phase| phase.name == BASELINE)?;
    let mut runs = runner.runs.iter().filter(|run| phase.runs.contains(&run.id));
    runs.find_map(|run| Some(format!("the baseline's {}", run.slow_host()?)))
}

fn of_bad_host(failure: &Failure) -> Failure {
    if failure.exit != Exit::Failed {
        return failure.clone();
    }
    Failure::new(
        Exit::Unsure,
        failure.cause.clone(),
        format!("the host was at fault, and not the type of GPU: {}", failure.message),
        "validate again, which rents another pod",
    )
}

/// The move fails only if the job failed, or cannot run on that GPU. Any other failure is inconclusive.
fn counts_against_gpu(side: &Side, failure: &Failure) -> bool {
    side.failure.is_some()
        && match failure.exit {
            Exit::Failed => true,
            Exit::Capped => side.is_too_slow && side.slow_host.is_none(),
            Exit::NothingToRent => ![Cause::OutOfStock, Cause::OverMaxPrice, Cause::NotOffered]
                .contains(&failure.cause),
            _ => false,
        }
}

/// What a reader might assume that the validation showed, and it did not.
pub fn not_checked(runner: &MigrationRunner, base: &Prepared) -> Vec<String> {
    let job = &base.job;
    let checks_outputs =
        runner.plan.phases.iter().any(|phase| phase.checks.contains(&Check::Outputs));
    let has_code = runner.record.ranking.iter().any(|ranked| ranked.compatibility.has_code());
    let gaps = [
        (runner.record.simulated, "Anything about real hardware: the pods were simulated."),
        (job.on_pod.outputs.is_empty(), "That the model is saved: the job names no --output."),
        (
            !job.on_pod.outputs.is_empty() && !checks_outputs,
            "That the outputs are written: no phase of the plan checks them.",
        ),
        (
            !job.on_pod.outputs.is_empty() && checks_outputs,
            "What the outputs contain: only that they were written, and are not empty.",
        ),
        (runner.repeats == 1, "How much runs vary: each side ran once. --repeats 3 measures it."),
        (
            !has_code,
            "Which CUDA version and driver the program needs: no compiled GPU code was found in it.",
        ),
        (job.mount.is_some(), "That the data on the volume was the same for both sides."),
        (
            true,
            "The cost of a pod's start, its disk and its downloads: the cost per run is that of the job's own time.",
        ),
    ];
    gaps.into_iter().filter(|(applies, _)| *applies).map(|(_, gap)| gap.into()).collect()
}
