//! Turns the names and values that a reader finds into series, with their steps and the run's time.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use super::brackets::{Setting, settle};
use super::fields::batch_of;
use super::metric::Metric;
use super::names::{self, Kind, is_listed};
use super::quantity::{self, Quantity, UNKNOWN_UNIT, Unit};
use super::readings::{Key, Readings};
use super::series::{Doubt, Position, Series};
use crate::util::lines;

/// Past this many names, only scores and named metrics are kept. Past twice as many, only named ones.
const MOST_SERIES: usize = 1000;
const MOST_MEANINGS: usize = 10_000;
const MOST_BLANK_STAGES: usize = 100;
const LONGEST_QUOTE: usize = 200;
/// A larger "time" is a timestamp.
const LONGEST_RUN: f64 = 1e9;
const MISSING: &str = "- -- — na n/a #n/a none null";

/// The start of a name or a line. A long one would cost time and memory with each of its values.
pub fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_QUOTE)]
}

/// Whether a cell says that there is no value.
pub fn is_blank(cell: &str) -> bool {
    cell.is_empty() || cell == "No log" || is_listed(MISSING, cell)
}

/// One name with one value.
pub struct Field {
    pub name: String,
    /// What it was measured on, if the name does not say: held-out data such as `test`, or the label of a row.
    pub stage: String,
    pub quantity: Quantity,
    /// The batch, if the value is the mean up to it.
    pub batch: Option<f64>,
    /// It is more than a whole number in a sentence.
    pub is_measured: bool,
    /// It is clearly the value of that name, and not only the next word.
    pub is_labelled: bool,
    /// The text around it, for messages.
    pub quote: String,
}

impl Field {
    pub fn new(name: &str, quantity: Quantity, line: &str) -> Self {
        let quote = shortened(line).into();
        let name = shortened(name).into();
        Self {
            name,
            stage: String::new(),
            quantity,
            batch: None,
            is_measured: true,
            is_labelled: true,
            quote,
        }
    }
}

/// What follows from a name.
pub struct Meaning {
    id: String,
    pub kind: Kind,
    /// The user asked for it.
    pub is_named: bool,
    pub is_duration: bool,
    /// It is named, a score or the run's time, so a line with it as a cell may be a header.
    pub is_known: bool,
    pub has_stage: bool,
    /// The unit in the name, as in `time (ms)` and `elapsed_min`.
    unit: Option<Unit>,
}

/// The names that the user asked for, and the meanings of those seen so far.
#[derive(Default)]
pub struct Vocabulary {
    named: Vec<String>,
    meanings: RefCell<HashMap<String, Rc<Meaning>>>,
    has_decimal_commas: Cell<bool>,
}

impl Vocabulary {
    pub fn meaning(&self, name: &str) -> Rc<Meaning> {
        let name = shortened(name);
        let mut meanings = self.meanings.borrow_mut();
        if let Some(known) = meanings.get(name) {
            return known.clone();
        }
        let id = names::id(name);
        let core = names::id(&names::core(name));
        let kind = names::kind(name);
        let is_named = self
            .named
            .iter()
            .map(|named| names::id(named))
            .any(|named| named == id || named == core);
        let is_duration = names::is_duration(name);
        let words = names::words(name);
        let bracket = name.strip_suffix(')').and_then(|name| name.rsplit_once('('));
        let unit = match (bracket, words.last()) {
            (Some((_, unit)), _) if kind != Kind::Score => Unit::named(unit),
            (None, Some(last)) if is_duration => Unit::named(last),
            _ => None,
        };
        let is_score =
            kind == Kind::Score && (!name.contains(' ') || names::is_usual(name, "", true));
        let has_stage =
            names::is_held_out(name) || words.iter().any(|word| names::is_training(word));
        let is_known = is_named || is_duration || is_score;
        let meaning =
            Rc::new(Meaning { id, kind, is_named, is_duration, is_known, has_stage, unit });
        if meanings.len() >= MOST_MEANINGS {
            meanings.clear();
        }
        meanings.insert(name.into(), meaning.clone());
        meaning
    }

    /// Where the longest named metric starts that the text ends with. It may have any characters.
    pub fn named_at_end(&self, text: &str) -> Option<usize> {
        let plain = |byte: u8| if b" -".contains(&byte) { b'_' } else { byte.to_ascii_lowercase() };
        let start = |name: &String| {
            let (before, end) = text.split_at_checked(text.len().checked_sub(name.len())?)?;
            let is_whole = !before.ends_with(|c: char| c.is_alphanumeric() || "_/.-".contains(c));
            (is_whole && end.bytes().map(plain).eq(name.bytes().map(plain))).then_some(before.len())
        };
        self.named.iter().filter_map(start).min()
    }

    /// Whether `1,234` has a decimal comma: it has, once a metric was written like `0,5`.
    pub fn has_decimal_commas(&self, meaning: &Meaning, value: &str) -> bool {
        if meaning.is_known && value.strip_prefix("0,").is_some_and(quantity::starts_with_digit) {
            self.has_decimal_commas.set(true);
        }
        self.has_decimal_commas.get()
    }

    /// Reads one cell of a table. `None` if it is empty. A cell that is no value gives a doubt.
    pub fn cell(
        &self,
        name: &str,
        cell: &str,
        comma_is_decimal: bool,
        line: &str,
    ) -> Option<Field> {
        let kind = self.meaning(name).kind;
        let cell = cell.trim_start_matches('\'').trim_matches('*');
        let whole_value = || {
            let (first, rest) = quantity::read(cell, kind, comma_is_decimal)?;
            let (quantity, _, rest) = settle(first, rest, kind, Setting::default());
            let rest = rest.trim();
            let is_aside = ["±", "+/-", "+-", "(", "/"].iter().any(|mark| rest.starts_with(mark));
            (rest.is_empty() || is_aside).then_some(quantity)
        };
        let quantity = match cell {
            _ if is_blank(cell) => return None,
            "#NUM!" | "#DIV/0!" | "#VALUE!" => Quantity::plain(f64::NAN),
            _ => (lines::number(cell, comma_is_decimal).map(Quantity::plain).or_else(whole_value))
                .unwrap_or_else(|| Quantity::default().doubted("its cell is not a number")),
        };
        Some(Field::new(name, quantity, line))
    }
}

/// Collects the fields of one log or file.
#[derive(Default)]
pub struct Recorder {
    pub vocabulary: Vocabulary,
    pub position: Position,
    pub found: Readings,
    /// A pattern gives the run's time, so no name does.
    pub has_time_pattern: bool,
    /// The last time whose name says that it is of all the work.
    pub whole_seconds: f64,
}

impl Recorder {
    pub fn new<'a>(metrics: impl IntoIterator<Item = &'a Metric>) -> Self {
        let by_name =
            metrics.into_iter().filter(|metric| !metric.is_guess && metric.pattern.is_none());
        let named = by_name.map(|metric| names::plain_thresholds(&metric.name).into()).collect();
        Self { vocabulary: Vocabulary { named, ..Vocabulary::default() }, ..Self::default() }
    }

    /// Records fields that were reported together. The step among them is the step of all.
    pub fn record_all(&mut self, fields: Vec<Field>) {
        for field in fields.iter().filter(|field| field.quantity.doubt.is_none()) {
            let meaning = self.vocabulary.meaning(&field.name);
            let value = Some(field.quantity.value).filter(|value| value.is_finite());
            match meaning.id.trim_start_matches("train").trim_start_matches("er") {
                "epoch" => self.position.epoch = value,
                "step" | "globalstep" | "iter" | "iteration" | "totaltimesteps"
                | "timetotaltimesteps" => self.position.step = value,
                _ => {}
            }
        }
        fields.into_iter().for_each(|field| self.record(field));
    }

    pub fn record(&mut self, mut field: Field) {
        let meaning = self.vocabulary.meaning(&field.name);
        field.quantity.unit = field.quantity.unit.or_else(|| meaning.unit.clone());
        if meaning.is_duration && !self.has_time_pattern && !names::is_held_out(&field.stage) {
            if field.name.ends_with(')') && field.quantity.unit.is_none() {
                field.quantity.doubt = Some(UNKNOWN_UNIT);
            }
            self.record_time(&field);
        }
        let key = Key { name: meaning.id.clone(), stage: std::mem::take(&mut field.stage) };
        let most = match meaning.kind {
            _ if meaning.is_named => 3 * MOST_SERIES,
            Kind::Score => 2 * MOST_SERIES,
            _ => MOST_SERIES,
        };
        if self.found.series.len() < most || self.found.series.contains_key(&key) {
            self.push(key, field);
        } else if most > MOST_SERIES {
            self.found.is_too_full = true;
        }
    }

    /// Notes that the line has a place for this name, and no value in it.
    pub fn record_blank(&mut self, name: &str, line: &str) {
        let first = Key { name: self.vocabulary.meaning(name).id.clone(), stage: String::new() };
        let all = self.found.series.range_mut(&first..);
        for (_, series) in all.take_while(|(key, _)| key.name == first.name).take(MOST_BLANK_STAGES)
        {
            series.blank.get_or_insert_with(|| shortened(line).into());
        }
    }

    pub fn push(&mut self, key: Key, field: Field) {
        self.found.values_read += 1;
        // The mean over some of the held-out batches is no result.
        let batch = field.batch.filter(|_| !key.stage.is_empty());
        let series = self.found.series.entry(key).or_insert_with(|| Series::new(&field.name));
        series.updated = self.found.values_read;
        series.push(Field { batch, ..field }, self.position);
    }

    pub fn record_time(&mut self, field: &Field) {
        let Quantity { value, unit, doubt } = &field.quantity;
        // The time of one step, or a share of the whole.
        if unit.as_ref().is_some_and(|unit| unit.dimension.contains(['/', '%'])) {
            return;
        }
        let seconds = value * unit.as_ref().map_or(1.0, |unit| unit.size);
        let is_other_unit = unit.as_ref().is_some_and(|unit| !unit.is_time());
        if let Some(why) = doubt.or(is_other_unit.then_some(UNKNOWN_UNIT)) {
            self.found.seconds = None;
            self.found.time_doubt = Some(Doubt { why, quote: field.quote.clone() });
        } else if (0.0..LONGEST_RUN).contains(&seconds) {
            if names::is_whole_duration(&field.name) {
                self.whole_seconds = seconds;
            }
            self.found.set_seconds(Some(seconds.max(self.whole_seconds)));
        }
    }

    pub fn finish(mut self) -> Readings {
        // A `time` that is reported once, with a unit and with no step beside it, is the run's.
        let time = self.found.series.get(&Key { name: "time".into(), stage: String::new() });
        if self.found.seconds.is_none() && self.found.time_doubt.is_none() && !self.has_time_pattern
        {
            self.found.seconds =
                time.filter(|time| batch_of(&time.quote).is_none()).and_then(Series::only_seconds);
        }
        self.found
    }
}
