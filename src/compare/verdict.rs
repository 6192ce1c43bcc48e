//! Compares two sides, each of one run or of repeats.

use serde::{Deserialize, Serialize};

use super::metric::{Better, Metric};
use super::series::Readings;
use super::statistics::{judge, mean};
use crate::util::{Usd, text};

/// A smaller difference in time is not the GPU's doing.
const IGNORED_SECONDS: f64 = 2.0;
/// The name under which time is compared.
pub(super) const TIME: &str = "seconds";

/// From best to worst.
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

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub quality_pct: f64,
    pub speed_pct: f64,
    /// Of the cost per run.
    pub min_saving_pct: Option<f64>,
}

/// One run, log or file.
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    pub name: String,
    pub baseline: Option<f64>,
    pub candidate: Option<f64>,
    pub change_pct: Option<f64>,
    pub better: Option<Better>,
    pub within_pct: f64,
    pub p_value: Option<f64>,
    pub verdict: Verdict,
    pub reason: String,
    /// Of each run of the baseline, and of the candidate.
    #[serde(skip)]
    pub curves: [Vec<Vec<(u64, f64)>>; 2],
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Comparison {
    pub verdict: Verdict,
    /// Of the metrics that are not about speed.
    pub quality: Verdict,
    pub reason: String,
    pub metrics: Vec<Row>,
    pub time: Option<Row>,
    pub baseline: Side,
    pub candidate: Side,
    pub hourly_saving_pct: Option<f64>,
    pub run_saving_pct: Option<f64>,
    /// The same saving in dollars.
    pub run_saving_usd: Option<Usd>,
    pub simulated: bool,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

fn times(samples: &[Sample]) -> Option<Vec<f64>> {
    samples.iter().map(|sample| sample.readings.seconds).collect()
}

impl Side {
    pub fn of(samples: &[Sample]) -> Self {
        let prices: Option<Vec<f64>> =
            samples.iter().map(|sample| sample.usd_per_hour.map(Usd::dollars)).collect();
        let (seconds, price) =
            (times(samples).map(|times| mean(&times)), prices.map(|prices| mean(&prices)));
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

/// Neither side is empty.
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
    let mut problems: Vec<(Verdict, String)> = Vec::new();
    let is_wanted = |metric: &&Metric| {
        metric.name != TIME
            && (!metric.is_guess || baseline[0].readings.qualifier(metric).is_some())
    };
    let mut quality = Vec::new();
    for metric in metrics.iter().filter(is_wanted) {
        let usual = if metric.is_speed { limits.speed_pct } else { limits.quality_pct };
        found.metrics.push(compare_metric(
            metric,
            metric.within_pct.unwrap_or(usual),
            baseline,
            candidate,
        ));
        quality.extend(found.metrics.last().filter(|_| !metric.is_speed).map(|row| row.verdict));
    }
    let of_time = metrics.iter().find(|metric| metric.name == TIME);
    let speed_pct = of_time.and_then(|metric| metric.within_pct).unwrap_or(limits.speed_pct);
    found.time =
        times(baseline).zip(times(candidate)).map(|(old, new)| compare_time(&old, &new, speed_pct));
    found.quality =
        quality.into_iter().max().unwrap_or(if of_time.is_some() || !found.metrics.is_empty() {
            Verdict::Pass
        } else {
            Verdict::Inconclusive
        });
    problems.extend(
        found
            .metrics
            .iter()
            .chain(&found.time)
            .map(|row| (row.verdict, format!("{}: {}", row.name, row.reason))),
    );
    if found.metrics.is_empty() && (of_time.is_none() || found.time.is_none()) {
        let hint = format!("name one with --metric, or --metric {TIME} to compare time alone");
        problems.push((
            Verdict::Inconclusive,
            format!("no metric was found in {}; {hint}", baseline[0].source),
        ));
    }

    if of_time.is_some() && found.time.is_none() && !found.metrics.is_empty() {
        problems.push((Verdict::Inconclusive, format!("{TIME}: the time of a side is unknown")));
    }

    add_savings(&mut found);
    match (limits.min_saving_pct, found.run_saving_pct) {
        (Some(_), None) => problems.push((
            Verdict::Inconclusive,
            "the saving per run is unknown without both prices and both times".into(),
        )),
        (Some(least), Some(saving)) if saving < least => problems.push((
            Verdict::Fail,
            format!("it saves {saving:.1}% per run, and {least}% was asked for"),
        )),
        _ => {}
    }
    if baseline.len() == 1 && candidate.len() == 1 {
        found.notes.push("Each side is one run, so the noise is unknown.".into());
    }
    if found.baseline.usd_per_hour.is_some() != found.candidate.usd_per_hour.is_some() {
        found.notes.push("One side has no price, so no saving is given; --baseline-price and --candidate-price name one.".into());
    }
    if found.time.is_none() {
        found.notes.push("The time of a side is unknown, so speed is not compared.".into());
    }
    found.warnings = differences(baseline, candidate);
    found.simulated = found.baseline.simulated || found.candidate.simulated;
    if found.simulated && !baseline.iter().chain(candidate).all(|sample| sample.simulated) {
        problems = vec![(
            Verdict::Inconclusive,
            "a simulated run says nothing about one that was not".into(),
        )];
        found.quality = Verdict::Inconclusive;
    }
    found.verdict = problems.iter().map(|(verdict, _)| *verdict).max().unwrap_or_default();
    found.reason = match found.verdict {
        Verdict::Pass if let Some(loss) = found.run_saving_pct.filter(|saving| *saving <= -0.5) => {
            format!(
                "every metric is within its limit, but a run costs {:.0}% more; --min-saving 0% would fail it",
                -loss
            )
        }
        Verdict::Pass => "every metric is within its limit".into(),
        worst => text::join(
            problems.iter().filter(|(verdict, _)| *verdict == worst).map(|(_, why)| why),
            "; ",
        ),
    };
    found
}

/// Why these samples could not be compared with any others: a metric that is absent or NaN.
pub fn unusable(samples: &[Sample], metrics: &[Metric]) -> Option<String> {
    let rows = compare(
        samples,
        samples,
        metrics,
        Limits { quality_pct: 0.0, speed_pct: 0.0, min_saving_pct: None },
    )
    .metrics;
    rows.iter()
        .find(|row| row.candidate.is_none())
        .map(|row| format!("{}: {}", row.name, row.reason))
}

fn compare_metric(
    metric: &Metric,
    within_pct: f64,
    baseline: &[Sample],
    candidate: &[Sample],
) -> Row {
    // Both sides must mean the same thing by the name.
    let qualifier = baseline[0].readings.qualifier(metric).unwrap_or_default();
    let value = |sample: &Sample, if_absent: Verdict| match sample.readings.find(metric, qualifier)
    {
        Some(series) => series
            .value(metric)
            .ok_or_else(|| (Verdict::Fail, format!("it is NaN or infinite in {}", sample.source))),
        None => Err((if_absent, explain_absence(metric, sample))),
    };
    let side = |samples: &[Sample], if_absent| {
        samples.iter().map(|sample| value(sample, if_absent)).collect::<Result<Vec<f64>, _>>()
    };
    let old = side(baseline, Verdict::Inconclusive);
    let new = side(candidate, if old.is_ok() { Verdict::Fail } else { Verdict::Inconclusive });
    let row = match (&old, &new) {
        (Ok(old), Ok(new)) => compare_values(old, new, metric.better, within_pct),
        _ => {
            let (verdict, reason) = [&new, &old]
                .into_iter()
                .filter_map(|side| side.clone().err())
                .max_by_key(|(verdict, _)| *verdict)
                .unwrap_or_default();
            Row {
                baseline: old.ok().as_deref().map(mean),
                candidate: new.ok().as_deref().map(mean),
                verdict,
                reason,
                within_pct,
                ..Row::default()
            }
        }
    };
    let curves = |samples: &[Sample]| {
        samples
            .iter()
            .filter_map(|sample| Some(sample.readings.find(metric, qualifier)?.curve()))
            .collect()
    };
    let reason = if qualifier.is_empty() {
        row.reason
    } else {
        format!("{} (read as `{qualifier} {}`)", row.reason, metric.name)
    };
    Row {
        name: metric.name.clone(),
        better: Some(metric.better),
        reason,
        curves: [curves(baseline), curves(candidate)],
        ..row
    }
}

fn explain_absence(metric: &Metric, sample: &Sample) -> String {
    let forms = sample.readings.series.get(&metric.name).into_iter().flatten();
    let mut near: Vec<String> =
        forms.map(|(word, _)| format!("{word} {}", metric.name).trim().to_owned()).collect();
    if near.is_empty() {
        let names =
            || sample.readings.names.iter().map(String::as_str).filter(|name| *name != metric.name);
        near = names()
            .filter(|name| name.contains(&metric.name))
            .take(3)
            .chain(text::nearest(&metric.name, names(), 1))
            .map(String::from)
            .collect();
        near.dedup();
    }
    let has = if near.is_empty() {
        String::new()
    } else {
        format!(", which has `{}`", near.join("`, `"))
    };
    format!("it never appears in {}{has}", sample.source)
}

fn compare_values(old: &[f64], new: &[f64], better: Better, within_pct: f64) -> Row {
    let ((verdict, p_value), baseline, candidate) =
        (judge(old, new, better, within_pct), mean(old), mean(new));
    let change_pct =
        Some((candidate - baseline) / baseline.abs() * 100.0).filter(|change| change.is_finite());
    let way = if (candidate < baseline) == (better == Better::Lower) { "better" } else { "worse" };
    let change = match change_pct {
        _ if candidate == baseline => "the same".into(),
        Some(change) => format!("{:.1}% {way}", change.abs()),
        None => way.into(),
    };
    let reason = match verdict {
        Verdict::Pass => change,
        Verdict::Fail => format!("{change}, over the limit of {within_pct}%"),
        Verdict::Inconclusive => format!(
            "{change}, and the noise reaches across the limit of {within_pct}%; more repeats would tell"
        ),
    };
    Row {
        baseline: Some(baseline),
        candidate: Some(candidate),
        change_pct,
        better: Some(better),
        within_pct,
        p_value,
        verdict,
        reason,
        ..Row::default()
    }
}

fn is_same_time(old: f64, new: f64) -> bool {
    (new - old).abs() < IGNORED_SECONDS
}

fn compare_time(old: &[f64], new: &[f64], within_pct: f64) -> Row {
    let row = Row { name: TIME.into(), ..compare_values(old, new, Better::Lower, within_pct) };
    if is_same_time(mean(old), mean(new)) {
        Row { verdict: Verdict::Pass, reason: "the same, to within 2 seconds".into(), ..row }
    } else {
        row
    }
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
    let (price_ratio, times) =
        (new.dollars() / old.dollars(), found.baseline.seconds.zip(found.candidate.seconds));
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
    found.notes.extend(found.saving_in_words().map(|words| format!("At {words}.")));
}

impl Comparison {
    pub fn saving_in_words(&self) -> Option<String> {
        let (old, new, hourly) =
            (self.baseline.usd_per_hour?, self.candidate.usd_per_hour?, self.hourly_saving_pct?);
        let words = |saving: f64| {
            format!("{:.0}% {}", saving.abs(), if saving < 0.0 { "dearer" } else { "cheaper" })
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
            format!("the runs differ in their {what}, so a change may not be the GPU's doing")
        })
        .collect()
}
