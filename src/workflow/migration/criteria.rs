//! The limits and prices by which a candidate is compared with its baseline.

use crate::compare::{Comparison, Limits, Metric, Sample, compare};
use crate::util::Usd;

/// The limits that apply when neither a flag nor a plan sets them.
pub const DEFAULT_LIMITS: Limits =
    Limits { quality_pct: 5.0, speed_pct: 5.0, min_saving_pct: None };

/// The limits and prices that the user gave. Each one that is set overrides its default.
pub struct Criteria {
    /// How much worse a metric may be.
    pub quality_pct: Option<f64>,
    /// How much slower the candidate may be.
    pub speed_pct: Option<f64>,
    /// How much less a run must cost.
    pub min_saving_pct: Option<f64>,
    /// The baseline's price per hour.
    pub baseline_price: Option<Usd>,
    /// The candidate's price per hour.
    pub candidate_price: Option<Usd>,
}

impl Criteria {
    /// Compares the two sides. If the user gave prices, a note also gives the saving at the prices that were billed.
    pub fn judge(
        &self,
        baseline: &[Sample],
        candidate: &[Sample],
        metrics: &[Metric],
        defaults: Limits,
    ) -> Comparison {
        let limits = Limits {
            quality_pct: self.quality_pct.unwrap_or(defaults.quality_pct),
            speed_pct: self.speed_pct.unwrap_or(defaults.speed_pct),
            min_saving_pct: self.min_saving_pct.or(defaults.min_saving_pct),
        };
        let mut comparison = compare(
            &with_price(baseline, self.baseline_price),
            &with_price(candidate, self.candidate_price),
            metrics,
            limits,
        );
        let as_rented = compare(baseline, candidate, &[], limits);
        if let Some(saving) = as_rented.saving_in_words()
            && as_rented.hourly_saving_pct != comparison.hourly_saving_pct
        {
            comparison.billed_run_saving_pct = as_rented.run_saving_pct;
            comparison.notes.push(format!(
                "Those prices were given. At the ones that it was rented for, {saving}."
            ));
        }
        comparison
    }
}

fn with_price(samples: &[Sample], price: Option<Usd>) -> Vec<Sample> {
    let priced =
        |sample: &Sample| Sample { usd_per_hour: price.or(sample.usd_per_hour), ..sample.clone() };
    samples.iter().map(priced).collect()
}
