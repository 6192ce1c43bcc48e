//! The values that one run reported, in bounded memory.

use std::collections::{BTreeMap, BTreeSet};

use super::metric::{Better, Metric, Take};

const MAX_POINTS: usize = 400;

/// The values of one metric in one run: a summary, and a limited number of points for a chart.
#[derive(Clone, Debug, Default)]
pub struct Series {
    count: u64,
    last: f64,
    sum: f64,
    range: (f64, f64),
    /// One of the values was NaN or infinite.
    pub is_broken: bool,
    /// Every `stride`th value, with its position in the series.
    points: Vec<(u64, f64)>,
    stride: u64,
}

impl Series {
    pub(super) fn push(&mut self, value: f64) {
        if !value.is_finite() {
            self.is_broken = true;
            return;
        }
        if self.count == 0 {
            self.range = (value, value);
            self.stride = 1;
        }
        self.range = (self.range.0.min(value), self.range.1.max(value));
        if self.count.is_multiple_of(self.stride) {
            self.points.push((self.count + 1, value));
        }
        if self.points.len() > MAX_POINTS {
            self.stride *= 2;
            self.points.retain(|(number, _)| (number - 1).is_multiple_of(self.stride));
        }
        self.count += 1;
        self.last = value;
        self.sum += value;
    }

    pub fn last(&self) -> Option<f64> {
        (!self.is_broken).then_some(self.last)
    }

    /// The value that represents the run. `None` if any value was NaN or infinite.
    pub fn value(&self, metric: &Metric) -> Option<f64> {
        self.last().map(|last| match (metric.take, metric.better) {
            (Take::Last, _) => last,
            (Take::Mean, _) => self.sum / self.count as f64,
            (Take::Best, Better::Lower) => self.range.0,
            (Take::Best, Better::Higher) => self.range.1,
        })
    }

    pub fn curve(&self) -> Vec<(u64, f64)> {
        let end = self
            .points
            .last()
            .filter(|(number, _)| *number < self.count)
            .map(|_| (self.count, self.last));
        self.points.iter().copied().chain(end).collect()
    }
}

/// Everything that was read from one run, log or file.
#[derive(Clone, Debug, Default)]
pub struct Readings {
    /// The series by metric name, and then by qualifier: the word before the name, such as `val`, or "" for none.
    pub series: BTreeMap<String, BTreeMap<String, Series>>,
    /// How long the whole run took, if the log says.
    pub seconds: Option<f64>,
    /// Other names that were followed by a number. They are suggested when a metric is not found.
    pub names: BTreeSet<String>,
    /// It is the saved output of a simulated run.
    pub says_simulated: bool,
}

impl Readings {
    /// The qualifier to use: "" if the plain name was seen, else the only one. So `loss` finds `lm loss`, but
    /// never chooses between two.
    pub fn qualifier(&self, metric: &Metric) -> Option<&str> {
        let forms = self.series.get(&metric.name)?;
        let first = forms.keys().next()?;
        (first.is_empty() || forms.len() == 1 && !(metric.is_guess && first == "train"))
            .then_some(first)
    }

    pub fn find(&self, metric: &Metric, qualifier: &str) -> Option<&Series> {
        self.series.get(&metric.name)?.get(qualifier)
    }

    pub fn merge(&mut self, other: Self) {
        self.series.extend(other.series);
        self.names.extend(other.names);
        self.seconds = self.seconds.or(other.seconds);
    }
}
