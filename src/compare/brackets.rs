//! Decides what counts when a value is followed by more numbers, as in `0.5 (0.6)` or `95/100`.

use super::names::{Kind, is_listed};
use super::quantity::{self, Quantity, number};

const LONGEST_BRACKET: usize = 60;
const MEANS: &str = "avg average mean running";
const UNKNOWN_BRACKET: &str = "it is not clear what the bracket holds";
pub const SEVERAL: &str = "it has several values, and it is not clear which one counts";

/// What the rest of the line says about a value.
#[derive(Clone, Copy, Default)]
pub struct Setting {
    /// The line reports one batch, so a bracket holds the mean of all batches so far.
    pub is_for_batch: bool,
    /// `=` or `:` joins the value to its name.
    pub is_assigned: bool,
}

/// The value that counts, whether it is a running mean, and the text after it.
pub fn settle(first: Quantity, rest: &str, kind: Kind, setting: Setting) -> (Quantity, bool, &str) {
    if kind == Kind::Counter {
        return (first, false, rest);
    }
    let next = rest.trim_start_matches(' ');
    if let Some((total, after)) =
        next.strip_prefix('/').and_then(|to| number(to.trim_start(), false))
    {
        let is_count = [first.value, total].iter().all(|part| part.fract() == 0.0);
        let quantity = match kind {
            Kind::Score if is_count && first.value <= total => share(first.value, total),
            Kind::Other if is_count => first,
            _ => first.doubted(SEVERAL),
        };
        return (quantity, false, after);
    }
    if let Some((inside, after)) = bracket(next) {
        return match in_bracket(&first, inside, kind, setting) {
            Some((quantity, is_mean)) => (quantity, is_mean, after),
            None => (first, false, rest),
        };
    }
    let is_changed = ["->", "=>", "→"].iter().find_map(|arrow| next.strip_prefix(arrow));
    let has_more = is_changed.is_some_and(|to| number(to.trim_start(), false).is_some())
        || are_more_values(rest, setting);
    (if has_more { first.doubted(SEVERAL) } else { first }, false, rest)
}

fn share(part: f64, total: f64) -> Quantity {
    Quantity { value: part * 100.0 / total, unit: quantity::Unit::named("%"), doubt: None }
}

/// Whether only numbers follow, as in a row with no header. A whole number is more likely a count.
fn are_more_values(rest: &str, setting: Setting) -> bool {
    let is_gap = |c: char| c.is_whitespace() || c == ',' && setting.is_assigned;
    let next = rest.trim_start_matches(is_gap);
    next.len() < rest.len()
        && quantity::split_number(next).is_some_and(|(written, after)| {
            let after = after.trim_start_matches('%').trim_start_matches(is_gap);
            written.contains('.') && (after.is_empty() || quantity::split_number(after).is_some())
        })
}

/// The inside of the bracket that text starts with, and what follows it.
fn bracket(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix(['(', '['])?;
    let end = text.bytes().take(LONGEST_BRACKET).position(|byte| b")]".contains(&byte))?;
    Some((text[..end].trim(), &text[end + 1..]))
}

/// `None` if the bracket is about something else, such as `(epoch 3)` or `[64/60000]`.
fn in_bracket(
    first: &Quantity,
    inside: &str,
    kind: Kind,
    setting: Setting,
) -> Option<(Quantity, bool)> {
    let (label, unlabelled) = inside.split_at(inside.find([' ', ':', '=']).unwrap_or(0));
    let has_label = is_listed(MEANS, label.trim_end_matches('.'));
    let inside = if has_label { unlabelled.trim_start_matches([' ', ':', '=']) } else { inside };
    let (second, after) = quantity::read(inside, kind, false)?;
    let after = after.trim();
    let [x, y] = [first.value, second.value];
    let mean = || match () {
        _ if !x.is_finite() => first.clone(),
        _ => Quantity { unit: second.unit.clone().or(first.unit.clone()), ..second.clone() },
    };
    if has_label || is_listed(MEANS, after) {
        return Some((mean(), true));
    }
    let is_near = |a: f64, b: f64| (a - b).abs() <= 0.006 * b.abs();
    let is_clear = if let Some(end) = after.strip_prefix([',', '-', '–']) {
        // An interval holds its value.
        number(end.trim_start(), false).is_some_and(|(end, _)| (y..=end).contains(&x))
    } else if !after.is_empty()
        || second.doubt.is_some()
        || second.unit.is_some() && kind != Kind::Score && second.unit != first.unit
    {
        // It counts something, or gives the value again in another unit.
        return None;
    } else if inside.starts_with('+') || second.unit != first.unit && is_near(x * 100.0, y) {
        true
    } else if setting.is_for_batch && (x * y >= 0.0 || !(x * y).is_finite()) {
        return Some((mean(), true));
    } else {
        // After an accuracy, timm gives the error rate.
        x == y || kind == Kind::Score && (x + y - 100.0).abs() < 0.02
    };
    Some((if is_clear { first.clone() } else { first.clone().doubted(UNKNOWN_BRACKET) }, false))
}
