//! Orders the results of a sweep by their metrics.

use super::CombinationResult;
use crate::compare::{Better, Metric, Readings};
use crate::run::Client;
use crate::util::{Failure, Result, text};
use crate::workflow::migration::measure;

/// The combinations of a sweep, best first, with their metrics.
pub struct Ranking<'a> {
    /// The metrics to show. The first one decides the order.
    pub metrics: Vec<Metric>,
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

/// Refuses metrics of which none can put runs in order.
pub fn check_can_rank(metrics: &[Metric]) -> Result<()> {
    match metrics.first().filter(|_| metrics.iter().all(|metric| metric.better == Better::Same)) {
        Some(Metric { name, .. }) => Err(Failure::input(
            format!("`{name}` should stay the same, which cannot rank a sweep"),
            format!("write --metric {name}:lower or --metric {name}:higher"),
        )),
        None => Ok(()),
    }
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
    let mut columns: Vec<(Metric, Vec<Option<f64>>)> = Vec::new();
    for metric in metrics.iter().flat_map(|metric| bound(metric, &readings)) {
        let values = values_of(&metric, &readings);
        // A metric that the user did not name is shown only if some run reported it.
        if !metric.is_guess || values.iter().any(Option::is_some) {
            columns.push((metric, values));
        }
    }
    columns.sort_by_key(|(metric, _)| metric.better == Better::Same);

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
        metrics: columns.iter().map(|(metric, _)| metric.clone()).collect(),
        rows: order.iter().enumerate().map(row).collect(),
    }
}

/// The series that the metric stands for, in the run that has the most of them.
fn bound(metric: &Metric, readings: &[Option<Readings>]) -> Vec<Metric> {
    let choices = readings.iter().flatten().rev().map(|found| found.bind(metric));
    let most = choices.max_by_key(|all| all.iter().filter(|one| one.binding.is_some()).count());
    most.unwrap_or_else(|| vec![metric.clone()])
}

/// The value of one metric in each run, in the unit of the first.
fn values_of(metric: &Metric, readings: &[Option<Readings>]) -> Vec<Option<f64>> {
    let mut all = readings.iter().flatten().filter_map(|found| found.find(metric));
    let first = all.find(|series| series.value(metric).is_some());
    let value = |found: &Option<Readings>| {
        let found = found.as_ref()?;
        if metric.name == "seconds" {
            return found.seconds;
        }
        let series = found.find(metric)?;
        Some(series.value(metric)? * series.scale_to(first?)?)
    };
    readings.iter().map(value).collect()
}

fn warn_of_missing_metric(client: &Client, metrics: &[Metric], readings: &[Option<Readings>]) {
    let doubt = |found: &Readings| {
        metrics.iter().flat_map(|metric| found.bind(metric)).find_map(|metric| {
            Some(format!(
                "{}: {}",
                metric.name,
                found.find(&metric)?.doubt(&metric)?.explain("its output")
            ))
        })
    };
    if let Some(why) = readings.iter().flatten().find_map(doubt) {
        return client.warn(&format!(
            "the combinations are not ranked; {why}; a --pattern can say what to read"
        ));
    }
    let reported = readings.iter().flatten().flat_map(Readings::names);
    let similar = metrics
        .first()
        .filter(|metric| !metric.is_guess)
        .and_then(|metric| text::nearest(&metric.name, reported, 1).pop());
    let next = similar.map_or("name it with --metric".into(), |name| {
        format!("did you mean `{name}`? --resume ranks them again for free")
    });
    client.warn(&format!("no combination reported the metric, so they are not ranked; {next}"));
}
