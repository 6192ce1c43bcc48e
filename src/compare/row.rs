//! Compares one metric, or the time, between the baseline and the candidate.

use serde::{Deserialize, Serialize};

use super::metric::{Better, Metric};
use super::names::id;
use super::series::{Axis, Series};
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
    pub curves: [Vec<Vec<(f64, f64)>>; 2],
    #[serde(skip)]
    pub axis: Axis,
    /// A value was there, and could not be read with certainty.
    #[serde(skip)]
    pub is_unclear: bool,
}

/// Why a run has no value for a metric.
#[derive(Clone)]
struct NoValue {
    verdict: Verdict,
    reason: String,
    is_unclear: bool,
}

/// The metric's value in one run, in the unit of `first`.
fn value_of(
    metric: &Metric,
    sample: &Sample,
    first: Option<&Series>,
    if_absent: Verdict,
) -> Result<f64, NoValue> {
    let Sample { readings, source, .. } = sample;
    let unclear = |reason| NoValue { verdict: Verdict::Inconclusive, reason, is_unclear: true };
    if readings.is_broken(metric) {
        let reason = format!("it is NaN or infinite in {source}");
        return Err(NoValue { verdict: Verdict::Fail, reason, is_unclear: false });
    }
    let Some(series) = readings.find(metric) else {
        let reason = explain_absence(metric, sample);
        return Err(match readings.source_of(metric).gaps.first() {
            Some(gap) => unclear(format!("{reason}, but {gap}")),
            None => NoValue { verdict: if_absent, reason, is_unclear: false },
        });
    };
    let value = series.value(metric).ok_or_else(|| {
        let why = series.doubt(metric).map(|doubt| doubt.explain(source)).unwrap_or_default();
        unclear(format!("{why}; a --pattern can say what to read"))
    })?;
    let first = first.filter(|first| first.last().is_some()).unwrap_or(series);
    // pandas writes NaN as an empty cell, and JSON as null. A metric that is logged seldom ends so on both sides.
    if let Some(line) = series.blank.as_ref().filter(|_| first.blank.is_none()) {
        let line = text::excerpt(line);
        return Err(unclear(format!(
            "its values stop at `{line}` of {source}, which may mean NaN"
        )));
    }
    let scale = series.scale_to(first).ok_or_else(|| {
        let [old, new] = [first, series].map(|series| text::excerpt(&series.quote));
        unclear(format!("its unit in `{new}` of {source} is not that in `{old}`"))
    })?;
    Ok(value * scale)
}

/// `metric` is bound to the baseline, so that `train loss` is never compared with `val loss`.
pub(super) fn compare_metric(
    metric: &Metric,
    within_pct: f64,
    baseline: &[Sample],
    candidate: &[Sample],
) -> Row {
    let first = baseline[0].readings.find(metric);
    let side = |samples: &[Sample], if_absent| {
        let values = samples.iter().map(|sample| value_of(metric, sample, first, if_absent));
        let values: Vec<_> = values.collect();
        let worst =
            values.iter().filter_map(|value| value.clone().err()).max_by_key(|why| why.verdict);
        worst.map_or_else(|| Ok(values.into_iter().flatten().collect::<Vec<f64>>()), Err)
    };
    let old = side(baseline, Verdict::Inconclusive);
    let new = side(candidate, if old.is_ok() { Verdict::Fail } else { Verdict::Inconclusive });
    let without_value = |why: &NoValue| Row {
        baseline: old.as_deref().ok().map(mean),
        candidate: new.as_deref().ok().map(mean),
        verdict: why.verdict,
        reason: why.reason.clone(),
        is_unclear: why.is_unclear,
        within_pct,
        ..Row::default()
    };
    let mut row = match (&old, &new) {
        (Ok(old), Ok(new)) => compare_values(old, new, metric.better, within_pct),
        (Err(old), Err(new)) if new.verdict > old.verdict => without_value(new),
        (Err(why), _) | (_, Err(why)) => without_value(why),
    };
    let written = metric.binding.as_ref().map(|binding| &binding.written);
    if let Some(written) = written.filter(|written| id(written) != id(&metric.name)) {
        row.reason += &format!(" (read as `{written}`)");
    }
    let sides = [baseline, candidate].map(|samples| {
        samples.iter().filter_map(|sample| sample.readings.find(metric)).collect::<Vec<_>>()
    });
    let axis = best_axis(&sides.concat());
    let curve = |series: &Series| {
        let scale = first.and_then(|first| series.scale_to(first)).unwrap_or(1.0);
        series.curve(axis).into_iter().map(|(at, value)| (at, value * scale)).collect()
    };
    let curves = sides.map(|side| side.into_iter().map(curve).collect());
    Row { name: metric.name.clone(), better: Some(metric.better), curves, axis, ..row }
}

/// Steps or epochs, whichever gives every run more points.
fn best_axis(all: &[&Series]) -> Axis {
    let points = |axis: &Axis| all.iter().map(|series| series.positions(*axis)).min().unwrap_or(0);
    let usable = [Axis::Epoch, Axis::Step].into_iter().filter(|axis| points(axis) > 0);
    usable.max_by_key(points).unwrap_or_default()
}

fn explain_absence(metric: &Metric, sample: &Sample) -> String {
    let near = sample.readings.similar(&metric.name);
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
    let way = match (better, candidate < baseline) {
        (Better::Same, true) => "lower",
        (Better::Same, false) => "higher",
        (Better::Lower, true) | (Better::Higher, false) => "better",
        (Better::Lower, false) | (Better::Higher, true) => "worse",
    };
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

pub(super) fn times(samples: &[Sample]) -> Option<Vec<f64>> {
    samples.iter().map(|sample| sample.readings.seconds).collect()
}

/// `None` if a side does not give its time.
pub(super) fn compare_time(
    baseline: &[Sample],
    candidate: &[Sample],
    better: Better,
    within_pct: f64,
) -> Option<Row> {
    let doubt =
        |sample: &Sample| Some(sample.readings.time_doubt.as_ref()?.explain(&sample.source));
    if let Some(why) = baseline.iter().chain(candidate).find_map(doubt) {
        return Some(Row {
            name: TIME.into(),
            baseline: times(baseline).as_deref().map(mean),
            candidate: times(candidate).as_deref().map(mean),
            better: Some(better),
            within_pct,
            reason: format!("{why}; a --pattern for `{TIME}` can say what to read"),
            is_unclear: true,
            ..Row::default()
        });
    }
    let old = times(baseline)?;
    let new = times(candidate)?;
    let row = Row { name: TIME.into(), ..compare_values(&old, &new, better, within_pct) };
    Some(if is_same_time(mean(&old), mean(&new)) {
        Row { verdict: Verdict::Pass, reason: "the same, to within 2 seconds".into(), ..row }
    } else {
        row
    })
}
