//! Compares a baseline with a candidate. Each side is one run, or several repeats.

use serde::{Deserialize, Serialize};

use super::coverage;
use super::metric::{Better, Metric};
use super::readings::Readings;
use super::row::{Row, compare_metric, compare_time, is_same_time, times};
use super::statistics::mean;
use crate::util::{Usd, text};

/// The name under which time is compared.
pub(super) const TIME: &str = "seconds";

/// The result of a comparison, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    #[default]
    Inconclusive,
    Fail,
}

impl Verdict {
    pub fn word(self) -> &'static str {
        ["pass", "inconclusive", "fail"][self as usize]
    }
}

/// How much worse the candidate may be, in percent, and how much it must save.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub quality_pct: f64,
    pub speed_pct: f64,
    /// The minimum saving in the cost of one run.
    pub min_saving_pct: Option<f64>,
}

/// The metrics and the price of one run, log or file.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub source: String,
    pub readings: Readings,
    pub gpu: Option<String>,
    pub usd_per_hour: Option<Usd>,
    pub simulated: bool,
    /// What was run, as pairs such as ("image", its name).
    pub setup: Vec<(&'static str, String)>,
}

/// A summary of the baseline's runs, or of the candidate's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Side {
    pub sources: Vec<String>,
    pub gpu: Option<String>,
    pub simulated: bool,
    pub seconds: Option<f64>,
    pub usd_per_hour: Option<Usd>,
    pub cost_per_run_usd: Option<Usd>,
}

/// The result of comparing a candidate with a baseline.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Comparison {
    pub verdict: Verdict,
    /// The verdict of only those metrics that do not measure speed.
    pub quality: Verdict,
    pub reason: String,
    pub metrics: Vec<Row>,
    pub time: Option<Row>,
    /// The names of the metrics that a run reported, and that have no row.
    pub not_compared: Vec<String>,
    pub baseline: Side,
    pub candidate: Side,
    pub hourly_saving_pct: Option<f64>,
    pub run_saving_pct: Option<f64>,
    /// The same saving in dollars.
    pub run_saving_usd: Option<Usd>,
    /// The saving per run at the billed prices, where the user gave other prices.
    pub billed_run_saving_pct: Option<f64>,
    /// The candidate ended at a much earlier step or epoch, so its time may be that of less work.
    pub is_candidate_shorter: bool,
    pub simulated: bool,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Side {
    pub fn of(samples: &[Sample]) -> Self {
        let prices: Option<Vec<f64>> =
            samples.iter().map(|sample| sample.usd_per_hour.map(Usd::dollars)).collect();
        let seconds = times(samples).map(|times| mean(&times));
        let price = prices.map(|prices| mean(&prices));
        Self {
            sources: samples.iter().map(|sample| sample.source.clone()).collect(),
            gpu: samples.first().and_then(|sample| sample.gpu.clone()),
            simulated: samples.iter().any(|sample| sample.simulated),
            seconds,
            usd_per_hour: price.map(Usd::from_dollars),
            cost_per_run_usd: price
                .zip(seconds)
                .map(|(price, seconds)| Usd::from_dollars(price * seconds / 3600.0)),
        }
    }
}

/// One verdict that counts towards the whole comparison, with its reason.
type PartialVerdict = (Verdict, String);

/// Compares the candidate's runs with the baseline's. Neither side may be empty.
pub fn compare(
    baseline: &[Sample],
    candidate: &[Sample],
    metrics: &[Metric],
    limits: Limits,
) -> Comparison {
    let mut found = Comparison {
        baseline: Side::of(baseline),
        candidate: Side::of(candidate),
        ..Comparison::default()
    };
    let guess = metrics.iter().find(|metric| metric.is_guess);
    let compared = bound_metrics(baseline, candidate, metrics);
    let mut worst_quality = None;
    for metric in &compared {
        let default = if metric.is_speed { limits.speed_pct } else { limits.quality_pct };
        let row = compare_metric(metric, metric.within_pct.unwrap_or(default), baseline, candidate);
        if !metric.is_speed {
            worst_quality = worst_quality.max(Some(row.verdict));
        }
        found.warnings.extend(coverage::too_good(metric, &row));
        found.metrics.push(row);
    }
    let mut unjudged = guess.map_or(Vec::new(), |guess| {
        coverage::unjudged_changes(baseline, candidate, guess, &compared, limits.quality_pct)
    });
    unjudged.extend(coverage::breakdowns(baseline, candidate));
    worst_quality = worst_quality.max(unjudged.first().map(|_| Verdict::Inconclusive));
    let time_metric = metrics.iter().find(|metric| metric.name == TIME);
    let speed_pct = time_metric.and_then(|metric| metric.within_pct).unwrap_or(limits.speed_pct);
    let better = time_metric.map(|metric| metric.better).filter(|way| *way == Better::Same);
    found.time = compare_time(baseline, candidate, better.unwrap_or(Better::Lower), speed_pct);
    let has_any_metric = time_metric.is_some() || !found.metrics.is_empty();
    found.quality =
        worst_quality.unwrap_or(if has_any_metric { Verdict::Pass } else { Verdict::Inconclusive });

    add_savings(&mut found);
    found.not_compared = coverage::not_compared(baseline.iter().chain(candidate), &compared);
    add_notes(&mut found, baseline.len() == 1 && candidate.len() == 1);
    add_warnings(&mut found, baseline, candidate);
    found.simulated = found.baseline.simulated || found.candidate.simulated;

    let mut parts = metric_verdicts(&found, time_metric.is_some(), &baseline[0].source);
    parts.extend(unjudged.into_iter().map(|why| (Verdict::Inconclusive, why)));
    parts.extend(saving_verdict(limits.min_saving_pct, found.run_saving_pct));
    if found.simulated && !baseline.iter().chain(candidate).all(|sample| sample.simulated) {
        let reason = "a simulated run says nothing about one that was not";
        parts = vec![(Verdict::Inconclusive, reason.into())];
        found.quality = Verdict::Inconclusive;
    }
    found.verdict = parts.iter().map(|(verdict, _)| *verdict).max().unwrap_or_default();
    found.reason = overall_reason(&found, &parts);
    found
}

/// The metrics that get a row, tied to the series of the baseline.
fn bound_metrics(baseline: &[Sample], candidate: &[Sample], metrics: &[Metric]) -> Vec<Metric> {
    let wanted = metrics.iter().filter(|metric| metric.name != TIME);
    let mut bound: Vec<Metric> =
        wanted.flat_map(|metric| baseline[0].readings.bind(metric)).collect();
    if let Some(guess) = metrics.iter().find(|metric| metric.is_guess) {
        bound.extend(coverage::broken_losses(&baseline[0], candidate, guess, &bound));
    }
    bound
}

/// The verdict of each row, and one more if something that should be compared is missing.
fn metric_verdicts(found: &Comparison, is_time_asked: bool, source: &str) -> Vec<PartialVerdict> {
    let rows = found.metrics.iter().chain(&found.time);
    let mut parts: Vec<PartialVerdict> =
        rows.map(|row| (row.verdict, format!("{}: {}", row.name, row.reason))).collect();
    if found.metrics.is_empty() && (!is_time_asked || found.time.is_none()) {
        let hint = format!("name one with --metric, or --metric {TIME} to compare time alone");
        parts.push((Verdict::Inconclusive, format!("no metric was found in {source}; {hint}")));
    }
    if is_time_asked && found.time.is_none() && !found.metrics.is_empty() {
        parts.push((Verdict::Inconclusive, format!("{TIME}: the time of a side is unknown")));
    }
    parts
}

/// `None` if no minimum saving was asked for, or if it is reached.
fn saving_verdict(min_pct: Option<f64>, saving_pct: Option<f64>) -> Option<PartialVerdict> {
    let min = min_pct?;
    let Some(saving) = saving_pct else {
        let reason = "the saving per run is unknown without both prices and both times";
        return Some((Verdict::Inconclusive, reason.into()));
    };
    (saving < min).then(|| {
        (Verdict::Fail, format!("it saves {saving:.1}% per run, and {min}% was asked for"))
    })
}

fn add_warnings(found: &mut Comparison, baseline: &[Sample], candidate: &[Sample]) {
    if let Some((warning, is_shorter)) = coverage::unequal_lengths(&found.metrics) {
        found.warnings.push(warning);
        found.is_candidate_shorter = is_shorter;
    }
    found.warnings.extend(coverage::gaps(baseline.iter().chain(candidate)));
    found.warnings.extend(differences(baseline, candidate));
}

fn add_notes(found: &mut Comparison, is_one_run_each: bool) {
    if is_one_run_each {
        found.notes.push("Each side is one run, so the noise is unknown.".into());
    }
    if found.baseline.usd_per_hour.is_some() != found.candidate.usd_per_hour.is_some() {
        found.notes.push("One side has no price, so no saving is given; --baseline-price and --candidate-price name one.".into());
    }
    if found.time.is_none() {
        found.notes.push("The time of a side is unknown, so speed is not compared.".into());
    }
    found.notes.extend(coverage::note(&found.not_compared));
}

fn overall_reason(found: &Comparison, parts: &[PartialVerdict]) -> String {
    match found.verdict {
        Verdict::Pass => "every metric is within its limit".into(),
        worst => text::join(
            parts.iter().filter(|(verdict, _)| *verdict == worst).map(|(_, why)| why),
            "; ",
        ),
    }
}

/// Why these samples could not be compared with any others: a metric that is absent or NaN.
pub fn unusable(samples: &[Sample], metrics: &[Metric]) -> Option<String> {
    first_problem(samples, metrics, |row| row.candidate.is_none() && !row.is_unclear)
}

/// Why any comparison with these samples would be inconclusive: a value that cannot be read with certainty.
pub fn unclear(samples: &[Sample], metrics: &[Metric]) -> Option<String> {
    first_problem(samples, metrics, |row| row.is_unclear)
}

fn first_problem(
    samples: &[Sample],
    metrics: &[Metric],
    is_one: fn(&Row) -> bool,
) -> Option<String> {
    let limits = Limits { quality_pct: 0.0, speed_pct: 0.0, min_saving_pct: None };
    let found = compare(samples, samples, metrics, limits);
    let row = found.metrics.iter().chain(&found.time).find(|row| is_one(row))?;
    Some(format!("{}: {}", row.name, row.reason))
}

fn add_savings(found: &mut Comparison) {
    let Some((old, new)) = found
        .baseline
        .usd_per_hour
        .zip(found.candidate.usd_per_hour)
        .filter(|(old, _)| *old > Usd::ZERO)
    else {
        return;
    };
    let price_ratio = new.dollars() / old.dollars();
    let times = found.baseline.seconds.zip(found.candidate.seconds);
    let time_ratio = times
        .map(|(old, new)| if is_same_time(old, new) { 1.0 } else { new / old })
        .filter(|ratio| ratio.is_finite());
    let hourly = (1.0 - price_ratio) * 100.0;
    found.hourly_saving_pct = Some(hourly);
    found.run_saving_pct = time_ratio.map(|ratio| (1.0 - price_ratio * ratio) * 100.0);
    found.run_saving_usd = found
        .run_saving_pct
        .zip(found.baseline.cost_per_run_usd)
        .map(|(saving, cost)| Usd::from_dollars(cost.dollars() * saving / 100.0));
    if let Some(words) = found.saving_in_words() {
        found.notes.push(format!("At {words}."));
    }
}

impl Comparison {
    pub fn saving_in_words(&self) -> Option<String> {
        let old = self.baseline.usd_per_hour?;
        let new = self.candidate.usd_per_hour?;
        let hourly = self.hourly_saving_pct?;
        let words = |saving: f64| {
            format!(
                "{:.0}% {}",
                saving.abs(),
                if saving < 0.0 { "more expensive" } else { "cheaper" }
            )
        };
        let per_run = match self.run_saving_pct {
            Some(saving) if saving < 0.0 && hourly > 0.0 => {
                format!(", but {} per run: the cheaper GPU costs more", words(saving))
            }
            Some(saving) => format!(", and {} per run", words(saving)),
            None => String::new(),
        };
        let candidate = self.candidate.gpu.as_deref().unwrap_or("candidate");
        Some(format!(
            "{new}/h against {old}/h, the {candidate} is {} per hour{per_run}",
            words(hourly)
        ))
    }
}

fn differences(baseline: &[Sample], candidate: &[Sample]) -> Vec<String> {
    let all: Vec<&(&str, String)> =
        baseline.iter().chain(candidate).flat_map(|sample| &sample.setup).collect();
    let differs = |what: &&str| {
        all.iter()
            .filter(|(name, _)| name == what)
            .map(|(_, value)| value)
            .collect::<std::collections::HashSet<_>>()
            .len()
            > 1
    };
    ["program", "image", "inputs"]
        .into_iter()
        .filter(differs)
        .map(|what| {
            format!("the runs differ in their {what}, so the GPU may not be the cause of a change")
        })
        .collect()
}
