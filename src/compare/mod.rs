//! Decides whether one set of runs is as good as another, in metrics, time and cost. This module does no I/O.

mod metric;
mod reader;
mod recommendation;
mod row;
mod series;
mod statistics;
#[cfg(test)]
mod tests;
mod verdict;

pub use metric::{Better, Metric, MetricArgs, Rule, choose_metrics};
pub use reader::Reader;
pub use recommendation::{Advice, Recommendation};
pub use row::Row;
pub use series::Readings;
pub use verdict::{Comparison, Limits, Sample, Side, Verdict, compare, unusable};
