//! Compares one metric, or the time, between the baseline and the candidate.

use serde::{Deserialize, Serialize};

use super::metric::{Better, Metric};
use super::statistics::{judge, mean};
use super::verdict::{Sample, TIME, Verdict};
use crate::util::text;

/// A smaller difference in time is noise, and is not caused by the GPU.
const IGNORED_SECONDS: f64 = 2.0;

/// The comparison of one metric.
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
    /// The curve of each run: first the baseline's runs, then the candidate's.
    #[serde(skip)]
    pub curves: [Vec<Vec<(u64, f64)>>; 2],
}

pub(super) fn compare_metric(
    metric: &Metric,
    within_pct: f64,
    baseline: &[Sample],
    candidate: &[Sample],
) -> Row {
    // Use the baseline's qualifier for both sides, so that `train loss` is never compared with `val loss`.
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
    let (verdict, p_value) = judge(old, new, better, within_pct);
    let baseline = mean(old);
    let candidate = mean(new);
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
            "{change}, but the runs vary too much to tell if that is within the limit of {within_pct}%; add more repeats"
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

pub(super) fn is_same_time(old: f64, new: f64) -> bool {
    (new - old).abs() < IGNORED_SECONDS
}

pub(super) fn compare_time(old: &[f64], new: &[f64], within_pct: f64) -> Row {
    let row = Row { name: TIME.into(), ..compare_values(old, new, Better::Lower, within_pct) };
    if is_same_time(mean(old), mean(new)) {
        Row { verdict: Verdict::Pass, reason: "the same, to within 2 seconds".into(), ..row }
    } else {
        row
    }
}
