//! The values that one run reported for one metric, in bounded memory.

use super::metric::{Better, Metric, Take};
use super::quantity::{Quantity, Unit};
use super::recorder::Field;
use crate::util::text;

const MAX_POINTS: usize = 400;

/// Text that could not be read with certainty.
#[derive(Clone, Debug)]
pub struct Doubt {
    pub why: &'static str,
    pub quote: String,
}

impl Doubt {
    pub fn explain(&self, source: &str) -> String {
        format!("{} in `{}` of {source}", self.why, text::excerpt(&self.quote))
    }
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub step: Option<f64>,
    pub epoch: Option<f64>,
}

/// What a curve is drawn against.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Axis {
    Step,
    Epoch,
    #[default]
    Count,
}

impl Axis {
    pub fn label(self) -> &'static str {
        ["step", "epoch", "values reported"][self as usize]
    }
}

/// A limited number of points, with the last value at each position.
#[derive(Clone, Debug, Default)]
struct Curve {
    /// One position in every 2 to the power of `halvings`.
    points: Vec<(f64, f64)>,
    halvings: u32,
    earlier_positions: u64,
    last: Option<(f64, f64)>,
    /// As a step does that starts again in each epoch.
    has_gone_back: bool,
}

impl Curve {
    fn push(&mut self, at: f64, value: f64) {
        if let Some(last) = self.last.replace((at, value)).filter(|last| last.0 != at) {
            self.has_gone_back |= at < last.0;
            if self.earlier_positions.is_multiple_of(1 << self.halvings) {
                self.points.push(last);
            }
            self.earlier_positions += 1;
        }
        if self.points.len() > MAX_POINTS {
            self.halvings += 1;
            self.points = self.points.iter().copied().step_by(2).collect();
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Summary {
    count: u64,
    last: f64,
    sum: f64,
    range: (f64, f64),
}

/// The values of one metric in one run: a summary, and curves for a chart.
#[derive(Clone, Debug, Default)]
pub struct Series {
    /// The name as it was first written.
    pub name: String,
    /// Orders the series of a run by their last values.
    pub updated: u64,
    /// One of the values was NaN or infinite.
    pub is_broken: bool,
    /// The last value was.
    pub ends_broken: bool,
    pub is_measured: bool,
    pub is_labelled: bool,
    /// The unit of the first value. Later values are converted to it.
    pub unit: Option<Unit>,
    /// The text around the last value.
    pub quote: String,
    /// The first line since the last value that left its place empty.
    pub blank: Option<String>,
    summary: Summary,
    /// The batch of the last value if it was a running mean, and the summary without that value.
    unfinished: Option<(f64, Summary)>,
    doubt: Option<Doubt>,
    is_last_in_doubt: bool,
    curves: [Curve; 3],
}

impl Series {
    pub(super) fn new(name: &str) -> Self {
        Self { name: text::excerpt(name), ..Self::default() }
    }

    pub(super) fn push(&mut self, field: Field, position: Position) {
        self.is_measured |= field.is_measured;
        self.is_labelled |= field.is_labelled;
        self.quote = field.quote;
        self.blank = None;
        self.ends_broken = !field.quantity.value.is_finite();
        if self.ends_broken {
            self.is_broken = true;
            return;
        }
        let value = self.in_own_unit(field.quantity);
        self.is_last_in_doubt = value.is_err();
        let value = match value {
            Ok(value) => value,
            Err(why) => {
                self.doubt = Some(Doubt { why, quote: self.quote.clone() });
                return;
            }
        };
        if let Some((_, before)) = self.unfinished.filter(|(batch, _)| field.batch > Some(*batch)) {
            self.summary = before;
        }
        self.unfinished = field.batch.map(|batch| (batch, self.summary));
        let Summary { count, sum, range: (low, high), .. } = self.summary;
        let range = if count == 0 { (value, value) } else { (low.min(value), high.max(value)) };
        self.summary = Summary { count: count + 1, last: value, sum: sum + value, range };
        let places = [position.step, position.epoch, Some(self.summary.count as f64)];
        for (curve, at) in self.curves.iter_mut().zip(places) {
            at.into_iter().for_each(|at| curve.push(at, value));
        }
    }

    fn in_own_unit(
        &mut self,
        Quantity { value, unit, doubt }: Quantity,
    ) -> Result<f64, &'static str> {
        doubt.map_or(Ok(()), Err)?;
        if self.summary.count == 0 {
            self.unit.clone_from(&unit);
        }
        let scale = scale(unit.as_ref(), value, self.unit.as_ref(), self.summary.last);
        Ok(value * scale.ok_or("its unit changes")?)
    }

    /// What to multiply the values by, to have them in the unit of `other`.
    pub fn scale_to(&self, other: &Self) -> Option<f64> {
        scale(self.unit.as_ref(), self.summary.last, other.unit.as_ref(), other.summary.last)
    }

    /// The doubt that affects the value which the metric takes.
    pub fn doubt(&self, metric: &Metric) -> Option<&Doubt> {
        self.doubt.as_ref().filter(|_| self.is_last_in_doubt || metric.take != Take::Last)
    }

    pub fn last(&self) -> Option<f64> {
        (!self.is_broken && !self.is_last_in_doubt).then_some(self.summary.last)
    }

    /// The value that represents the run. `None` if it is in doubt, or any value was NaN or infinite.
    pub fn value(&self, metric: &Metric) -> Option<f64> {
        let Summary { count, sum, range, .. } = self.summary;
        let last = self.last().filter(|_| self.doubt(metric).is_none())?;
        Some(match (metric.take, metric.better) {
            (Take::Last, _) | (Take::Best, Better::Same) => last,
            (Take::Mean, _) => sum / count as f64,
            (Take::Best, Better::Lower) => range.0,
            (Take::Best, Better::Higher) => range.1,
        })
    }

    /// The value in seconds, if it is a time that was reported once.
    pub fn only_seconds(&self) -> Option<f64> {
        let unit = self.unit.as_ref().filter(|unit| unit.is_time() && self.summary.count == 1)?;
        Some(self.last()? * unit.size)
    }

    /// How many positions it has on the axis, or 0 if it cannot be drawn against it.
    pub fn positions(&self, axis: Axis) -> u64 {
        let curve = &self.curves[axis as usize];
        let positions = curve.earlier_positions + u64::from(curve.last.is_some());
        let stands_still = positions == 1 && self.summary.count > 1;
        if curve.has_gone_back || stands_still { 0 } else { positions }
    }

    pub fn curve(&self, axis: Axis) -> Vec<(f64, f64)> {
        let curve = &self.curves[axis as usize];
        curve.points.iter().copied().chain(curve.last).collect()
    }
}

/// The factor from one unit to another. `value` is in the first and `like` in the second.
fn scale(from: Option<&Unit>, value: f64, to: Option<&Unit>, like: f64) -> Option<f64> {
    // Beside a percentage, a bare number up to 1 is a share, and a larger one lacks only its sign.
    let in_percent =
        |bare: f64, percent: f64| if bare <= 1.0 && percent > 1.0 { 100.0 } else { 1.0 };
    match (from, to) {
        (None, None) => Some(1.0),
        (Some(from), Some(to)) => (from.dimension == to.dimension).then(|| from.size / to.size),
        (None, Some(to)) if to.dimension == "%" => Some(in_percent(value, like)),
        (Some(from), None) if from.dimension == "%" => Some(1.0 / in_percent(like, value)),
        // `5 s` may also be written as `5`, but `5 ms` may not.
        (Some(unit), None) | (None, Some(unit)) => (unit.size == 1.0).then_some(1.0),
    }
}
