//! Orders the results of a sweep by their metrics.

use super::CombinationResult;
use crate::compare::{Better, Metric, Readings};
use crate::run::Client;
use crate::util::text;
use crate::workflow::migration::measure;

/// The combinations of a sweep, best first, with their metrics.
pub struct Ranking<'a> {
    /// The metrics to show. The first one decides the order.
    pub metrics: Vec<&'a Metric>,
    pub rows: Vec<RankedCombination<'a>>,
}

/// One row of a [`Ranking`].
pub struct RankedCombination<'a> {
    pub result: &'a CombinationResult,
    /// Its place, from 1. `None` if it did not report the first metric.
    pub rank: Option<usize>,
    /// One value for each of [`Ranking::metrics`].
    pub values: Vec<Option<f64>>,
}

/// Reads the metrics of each run, and sorts by the first. Warns if no run reported that metric.
pub fn rank<'a>(
    client: &Client,
    results: &'a [CombinationResult],
    metrics: &'a [Metric],
) -> Ranking<'a> {
    let read = |result: &CombinationResult| {
        Some(measure::run(result.run.as_ref()?, client, metrics).ok()?.readings)
    };
    let readings: Vec<Option<Readings>> = results.iter().map(read).collect();
    let mut columns: Vec<(&Metric, Vec<Option<f64>>)> =
        metrics.iter().map(|metric| (metric, values_of(metric, &readings))).collect();
    // A metric that the user did not name is shown only if some run reported it.
    columns.retain(|(metric, values)| !metric.is_guess || values.iter().any(Option::is_some));

    // A lower score is better.
    let score = |index: usize| {
        let (metric, values) = columns.first()?;
        Some(values[index]? * if metric.better == Better::Lower { 1.0 } else { -1.0 })
    };
    let mut order: Vec<usize> = (0..results.len()).collect();
    order.sort_by(|a, b| {
        score(*a).unwrap_or(f64::INFINITY).total_cmp(&score(*b).unwrap_or(f64::INFINITY))
    });
    if readings.iter().any(Option::is_some) && score(order[0]).is_none() {
        warn_of_missing_metric(client, metrics, &readings);
    }
    let row = |(place, &index): (usize, &usize)| RankedCombination {
        result: &results[index],
        rank: score(index).map(|_| place + 1),
        values: columns.iter().map(|(_, values)| values[index]).collect(),
    };
    Ranking {
        metrics: columns.iter().map(|(metric, _)| *metric).collect(),
        rows: order.iter().enumerate().map(row).collect(),
    }
}

/// The value of one metric in each run.
fn values_of(metric: &Metric, readings: &[Option<Readings>]) -> Vec<Option<f64>> {
    let qualifier =
        readings.iter().flatten().find_map(|found| found.qualifier(metric)).unwrap_or_default();
    let value = |found: &Option<Readings>| {
        let found = found.as_ref()?;
        if metric.name == "seconds" {
            found.seconds
        } else {
            found.find(metric, qualifier)?.value(metric)
        }
    };
    readings.iter().map(value).collect()
}

fn warn_of_missing_metric(client: &Client, metrics: &[Metric], readings: &[Option<Readings>]) {
    let reported = readings.iter().flatten().flat_map(|found| &found.names).map(String::as_str);
    let similar = metrics
        .first()
        .filter(|metric| !metric.is_guess)
        .and_then(|metric| text::nearest(&metric.name, reported, 1).pop());
    let next = similar.map_or("name it with --metric".into(), |name| {
        format!("did you mean `{name}`? --resume ranks them again for free")
    });
    client.warn(&format!("no combination reported the metric, so they are not ranked; {next}"));
}
