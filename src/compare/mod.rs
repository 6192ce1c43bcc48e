//! Decides whether one set of runs is as good as another, in metrics, time and cost. This module does no I/O.

mod brackets;
mod coverage;
mod delimited;
mod drawn;
pub mod events;
mod fields;
#[cfg(test)]
mod format_tests;
mod groups;
mod metric;
mod names;
mod objects;
mod quantity;
mod reader;
mod readings;
mod recommendation;
mod recorder;
mod row;
mod series;
mod statistics;
#[cfg(test)]
mod tests;
mod verdict;

pub use metric::{Better, Metric, MetricArgs, Rule, choose_metrics};
pub use reader::Reader;
pub use readings::Readings;
pub use recommendation::{Advice, Recommendation};
pub use row::Row;
pub use verdict::{Comparison, Limits, Sample, Side, Verdict, compare, unclear, unusable};
