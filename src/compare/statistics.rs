//! Whether a candidate is within a limit of its baseline, given their noise.

use statrs::distribution::{ContinuousCDF, StudentsT};

use super::Verdict;
use super::metric::Better;

/// The highest probability that a candidate which is exactly at its limit passes.
pub const FALSE_PASS_RATE: f64 = 0.05;

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn variance(values: &[f64]) -> Option<f64> {
    let center = mean(values);
    (values.len() > 1).then(|| {
        values.iter().map(|value| (value - center).powi(2)).sum::<f64>() / (values.len() - 1) as f64
    })
}

/// A one-sided equivalence test, since a better candidate never fails. A metric that should stay the same must pass
/// one on each side. Returns the verdict and, with repeats, the p-value of "the candidate is at the limit or worse".
///
/// The statistic is Welch's. The degrees of freedom are the smaller side's, because Welch's formula passes
/// too often with few runs. A side with one run is assumed to be as noisy as the other.
pub fn judge(
    baseline: &[f64],
    candidate: &[f64],
    better: Better,
    within_pct: f64,
) -> (Verdict, Option<f64>) {
    if better == Better::Same {
        let [above, below] =
            [Better::Lower, Better::Higher].map(|way| judge(baseline, candidate, way, within_pct));
        return (above.0.max(below.0), above.1.into_iter().chain(below.1).reduce(f64::max));
    }
    let worse = if better == Better::Lower { 1.0 } else { -1.0 };
    let scale = 1.0 + worse * mean(baseline).signum() * within_pct / 100.0;
    let excess = worse * (mean(candidate) - scale * mean(baseline));
    let of_baseline = variance(baseline);
    let of_candidate = variance(candidate);
    let share = |own: Option<f64>, other: Option<f64>, count: usize| {
        own.or(other).unwrap_or_default() / count as f64
    };
    let error = (share(of_candidate, of_baseline, candidate.len())
        + scale.powi(2) * share(of_baseline, of_candidate, baseline.len()))
    .sqrt();
    let runs =
        [baseline.len(), candidate.len()].into_iter().filter(|count| *count > 1).min().unwrap_or(1);
    // Rounding must not turn exactly 5% into more.
    let rounding = mean(baseline).abs() * 1e-12;
    let Some(noise) = StudentsT::new(0.0, 1.0, runs as f64 - 1.0)
        .ok()
        .filter(|_| error > rounding && (excess / error).is_finite())
    else {
        return (if excess <= rounding { Verdict::Pass } else { Verdict::Fail }, None);
    };
    let p = noise.cdf(excess / error);
    let verdict = match p {
        _ if p < FALSE_PASS_RATE => Verdict::Pass,
        _ if p > 1.0 - FALSE_PASS_RATE => Verdict::Fail,
        _ => Verdict::Inconclusive,
    };
    (verdict, Some(p))
}
