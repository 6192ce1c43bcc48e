//! What the keys of JSON objects and Python dictionaries say about the values in them.

use std::sync::LazyLock;

use regex::Regex;

use super::names::{self, is_listed};
use super::quantity::{UNKNOWN_UNIT, Unit};
use super::recorder::{Field, Vocabulary};

const DEEPEST: usize = 16;
const LONGEST_KEY: usize = 60;
/// Keys that only wrap the values.
const WRAPPERS: &str = "metrics results result summary stats data log logs values history";
const STAGE_KEYS: &str = "split mode phase stage subset";

/// A key whose value is text.
static LABEL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"["']([a-zA-Z]+)["']: ?["']([^"']+)["']"#).unwrap());

/// The objects that are open. They may span lines.
#[derive(Default)]
pub struct Objects {
    /// The stage of the values in each: `val` in `"val": {"loss": 1}`.
    stages: Vec<String>,
    /// How many more are open than have a stage.
    too_deep: usize,
}

/// The key that the text ends with, as in `"val": `.
fn last_key(text: &str) -> Option<&str> {
    let text = text.trim_end().strip_suffix(':')?.trim_end().strip_suffix(['"', '\''])?;
    text.rsplit_once(['"', '\'']).map(|(_, key)| key).filter(|key| key.len() <= LONGEST_KEY)
}

impl Objects {
    /// Passes over text that holds no value.
    pub fn follow(&mut self, text: &str) {
        let mut start = 0;
        for at in memchr::memchr2_iter(b'{', b'}', text.as_bytes()) {
            match text.as_bytes()[at] {
                b'{' if self.stages.len() == DEEPEST => self.too_deep += 1,
                b'{' => self.stages.push(self.stage_under(last_key(&text[start..at]))),
                _ if self.too_deep > 0 => self.too_deep -= 1,
                _ => self.stages.truncate(self.stages.len().saturating_sub(1)),
            }
            start = at + 1;
        }
    }

    fn stage_under(&self, key: Option<&str>) -> String {
        // An object with no key starts afresh, so that a line that was cut off affects no later one.
        let Some(key) = key else { return String::new() };
        let is_counter = key.trim_end_matches(|c: char| c.is_ascii_digit()).is_empty()
            || names::words(key).first().is_some_and(|first| is_listed("epoch step iter", first));
        if is_counter || names::is_training(key) || is_listed(WRAPPERS, key) {
            return self.stage().into();
        }
        format!("{} {}", self.stage(), names::held_out_stage(key).unwrap_or(key)).trim().into()
    }

    pub fn stage(&self) -> &str {
        self.stages.last().map_or("", String::as_str)
    }
}

/// Applies keys such as `"split": "val"`, `"name": "loss"` and `"unit": "h"` to the fields of a line that is one object.
pub fn apply_labels(line: &str, fields: &mut [Field], vocabulary: &Vocabulary) {
    if fields.is_empty() || memchr::memchr_iter(b'{', line.as_bytes()).take(2).count() != 1 {
        return;
    }
    let label = |keys| {
        let found = LABEL.captures_iter(line).filter(|found| is_listed(keys, &found[1])).last();
        found.and_then(|found| found.get(2)).map(|text| super::recorder::shortened(text.as_str()))
    };
    let [name, stage, unit] = [names::NAME_KEYS, STAGE_KEYS, "unit units"].map(label);
    for field in fields {
        if let Some(name) = name.filter(|_| field.name.eq_ignore_ascii_case("value")) {
            field.name = name.into();
        }
        let meaning = vocabulary.meaning(&field.name);
        if let Some(stage) = stage.and_then(names::held_out_stage).filter(|_| !meaning.has_stage) {
            field.stage = stage.into();
        }
        if let Some(unit) = unit.filter(|_| meaning.is_duration && field.quantity.unit.is_none()) {
            field.quantity.unit = Unit::named(unit);
            if field.quantity.unit.is_none() {
                field.quantity.doubt = Some(UNKNOWN_UNIT);
            }
        }
    }
}
