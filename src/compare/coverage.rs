//! What a comparison leaves out, and which of its results deserve a second look.

use std::collections::BTreeSet;

use super::metric::{Better, Metric};
use super::names::{self, Kind};
use super::readings::{Key, Readings};
use super::row::{Row, compare_metric};
use super::series::{Axis, Series};
use super::verdict::{Sample, Verdict};
use crate::util::text;

const MOST_LISTED: usize = 100;
const MOST_IN_A_NOTE: usize = 12;
/// Another GPU changes only rounding, which does not improve a model by this much.
const UNBELIEVABLE_PCT: f64 = 25.0;
/// Runs whose lengths differ by more than this share did different work.
const UNEQUAL_LENGTH: f64 = 0.1;

/// A series that no metric was compared on.
struct LeftOut<'a> {
    readings: &'a Readings,
    key: &'a Key,
    series: &'a Series,
}

fn left_out<'a>(sample: &'a Sample, compared: &[Metric]) -> Vec<LeftOut<'a>> {
    let used: Vec<&Series> =
        compared.iter().filter_map(|metric| sample.readings.find(metric)).collect();
    let is_used = |series: &Series| {
        used.iter().any(|used| std::ptr::eq(*used, series))
            || compared.iter().any(|metric| {
                metric.has_finder() && names::id(&metric.name) == names::id(&series.name)
            })
    };
    let sources = [&sample.readings].into_iter().chain(sample.readings.files.values());
    let all = sources.flat_map(|readings| {
        readings.metric_keys().map(move |key| LeftOut {
            readings,
            key,
            series: &readings.series[key],
        })
    });
    all.filter(|one| !is_used(one.series)).collect()
}

/// The names of the metrics that a run reported and that were not compared. Scores come first.
pub fn not_compared<'a>(
    samples: impl Iterator<Item = &'a Sample>,
    compared: &[Metric],
) -> Vec<String> {
    let entry =
        |one: LeftOut| (names::kind(&one.series.name) != Kind::Score, one.readings.label(one.key));
    let names: BTreeSet<_> =
        samples.flat_map(|sample| left_out(sample, compared)).map(entry).collect();
    names.into_iter().map(|(_, name)| name).take(MOST_LISTED).collect()
}

pub fn note(not_compared: &[String]) -> Option<String> {
    not_compared.first()?;
    let (shown, others) = not_compared.split_at(not_compared.len().min(MOST_IN_A_NOTE));
    let more = if others.is_empty() { "" } else { " and more" };
    Some(format!("Seen and not compared: {}{more}. --metric compares one.", shown.join(", ")))
}

/// Losses that are not usually compared, but were NaN or infinite in the candidate alone.
pub fn broken_losses(
    baseline: &Sample,
    candidate: &[Sample],
    guess: &Metric,
    compared: &[Metric],
) -> Vec<Metric> {
    let losses = left_out(baseline, compared)
        .into_iter()
        .filter(|one| one.key.name.contains("loss") && !one.series.is_broken);
    let metrics = losses.filter_map(|one| one.readings.guess(one.key, guess));
    metrics
        .filter(|metric| candidate.iter().any(|sample| sample.readings.is_broken(metric)))
        .collect()
}

/// Why the usual metrics are not enough: a held-out value has changed, and its name gives no direction.
pub fn unjudged_changes(
    baseline: &[Sample],
    candidate: &[Sample],
    guess: &Metric,
    compared: &[Metric],
    limit_pct: f64,
) -> Vec<String> {
    let unknown = left_out(&baseline[0], compared).into_iter().filter(|one| {
        std::ptr::eq(one.readings, baseline[0].readings.source_of(guess))
            && names::is_unknown_score(&one.series.name)
    });
    let change = |one: LeftOut| {
        let metric = one.readings.unchanged(one.key, guess);
        let row = compare_metric(&metric, limit_pct, baseline, candidate);
        (row.verdict == Verdict::Fail).then(|| {
            let name = &metric.name;
            format!("{name}: {}, and it is not clear which way is better; name the metrics to compare, as in --metric {}", row.reason, text::quote(&format!("{name}:higher")))
        })
    };
    let mut changes: Vec<String> = unknown.filter_map(change).take(3).collect();
    let too_full = baseline
        .iter()
        .chain(candidate)
        .find(|sample| sample.readings.source_of(guess).is_too_full);
    changes.extend(too_full.map(|sample| {
        format!("{} has over 2000 metrics; name those to compare with --metric", sample.source)
    }));
    changes
}

pub fn too_good(metric: &Metric, row: &Row) -> Option<String> {
    let change = row.change_pct.filter(|_| row.verdict == Verdict::Pass && !metric.is_speed)?;
    let gain = match metric.better {
        Better::Lower => -change,
        Better::Higher => change,
        Better::Same => return None,
    };
    (gain > UNBELIEVABLE_PCT.max(2.0 * row.within_pct)).then(|| {
        format!(
            "{} is {gain:.0}% better, which is too large to believe of another GPU; check that both runs did the same work, or use --metric {}",
            row.name,
            text::quote(&format!("{}:same", row.name))
        )
    })
}

/// A warning if the runs end at different steps, and whether the candidate's is the shorter.
pub fn unequal_lengths(rows: &[Row]) -> Option<(String, bool)> {
    rows.iter().filter(|row| row.axis != Axis::Count).find_map(|row| {
        let [old, new] = row.curves.each_ref().map(|runs| Some(runs.first()?.last()?.0));
        let (old, new) = old.zip(new)?;
        let axis = row.axis.label();
        ((new - old).abs() > UNEQUAL_LENGTH * old.abs()).then(|| {
            (format!("{} ends at {axis} {old} in the baseline and at {axis} {new} in the candidate, so the runs may not have done the same work", row.name), new < old)
        })
    })
}

/// Signs that a run broke down whatever its scores say, unless the other side has the same.
pub fn breakdowns(baseline: &[Sample], candidate: &[Sample]) -> Vec<String> {
    let cause = |sample: &Sample| Some(sample.readings.last_error.as_ref()?.0.clone());
    let error = |sample: &Sample, others: &[Sample]| {
        let (_, line) = sample.readings.last_error.as_ref()?;
        let is_shared = others.iter().all(|other| cause(other) == cause(sample));
        (!is_shared).then(|| format!("{} ends in an error: `{line}`", sample.source))
    };
    // Mixed precision overflows now and then, so only the last value counts.
    let diverged = |sample: &Sample| {
        let is_finite_before = |key: &Key| {
            baseline[0].readings.series.get(key).is_some_and(|series| !series.is_broken)
        };
        let mut all = sample.readings.series.iter();
        let (_, series) = all.find(|(key, series)| {
            series.ends_broken && key.name.contains("grad") && is_finite_before(key)
        })?;
        Some(format!("{} ends as NaN or infinite in {}", series.name, sample.source))
    };
    let of_baseline = baseline.iter().filter_map(|sample| error(sample, candidate));
    of_baseline
        .chain(
            candidate
                .iter()
                .filter_map(|sample| error(sample, baseline).or_else(|| diverged(sample))),
        )
        .collect()
}

/// What could not be read of each run.
pub fn gaps<'a>(samples: impl Iterator<Item = &'a Sample>) -> impl Iterator<Item = String> {
    samples.flat_map(|sample| {
        let sources = [&sample.readings].into_iter().chain(sample.readings.files.values());
        sources
            .flat_map(|readings| &readings.gaps)
            .map(|gap| format!("in {}, {gap}", sample.source))
    })
}
