//! Reads a number with its unit, such as `76.1%`, `12.5k`, `1h 2m` or `0:10:03`.

use super::names::{Kind, is_listed, is_qualifier};
use crate::util::lines;

const TIME_UNITS: [(f64, &str); 8] = [
    (1e-9, "ns nsec nanosecond nanoseconds"),
    (1e-6, "us µs μs usec microsecond microseconds"),
    (1e-3, "ms msec msecs millis millisecond milliseconds"),
    (1.0, "s sec secs second seconds"),
    (60.0, "m min mins minute minutes"),
    (3600.0, "h hr hrs hour hours"),
    (86_400.0, "d day days"),
    (604_800.0, "w wk week weeks"),
];
const BYTE_UNITS: [(f64, &str); 9] = [
    (1.0, "bytes"),
    (1e3, "kb"),
    (1e6, "mb"),
    (1e9, "gb"),
    (1e12, "tb"),
    (1024.0, "kib"),
    (1_048_576.0, "mib"),
    (1_073_741_824.0, "gib"),
    (1_099_511_627_776.0, "tib"),
];
/// Words that go on with the sentence after a number.
const NOT_UNITS: &str = "and at for in of on to total with";
const COUNTED: &str = "steps epochs iterations iters batches samples tokens images episodes";
const LONGEST_UNIT: usize = 24;
pub const UNKNOWN_UNIT: &str = "its unit is not known";

/// Values can be converted between two units of the same dimension.
#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    pub dimension: String,
    pub size: f64,
}

/// One value as it was written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quantity {
    pub value: f64,
    pub unit: Option<Unit>,
    /// Why the value may not be what the log means.
    pub doubt: Option<&'static str>,
}

impl Unit {
    fn new(dimension: &str, size: f64) -> Self {
        Self { dimension: dimension.into(), size }
    }

    pub fn is_time(&self) -> bool {
        self.dimension == "s"
    }

    pub fn named(word: &str) -> Option<Self> {
        if let Some((amount, per)) = word.split_once('/') {
            let amount = Self::named(amount).unwrap_or_else(|| Self::counting(amount));
            let per = Self::named(per).unwrap_or_else(|| Self::counting(per));
            let dimension = format!("{}/{}", amount.dimension, per.dimension);
            return Some(Self { dimension, size: amount.size / per.size });
        }
        let bytes = BYTE_UNITS.iter().find(|(_, name)| name.eq_ignore_ascii_case(word));
        match word {
            "%" | "dB" => Some(Self::new(word, 1.0)),
            _ if let Some((size, _)) = bytes => Some(Self::new("bytes", *size)),
            _ => seconds_in(word).map(|size| Self::new("s", size)),
        }
    }

    fn counting(things: &str) -> Self {
        Self::new(things.to_lowercase().trim_end_matches('s'), 1.0)
    }
}

impl Quantity {
    pub fn plain(value: f64) -> Self {
        Self { value, ..Self::default() }
    }

    pub fn doubted(self, why: &'static str) -> Self {
        Self { doubt: Some(why), ..self }
    }

    fn seconds(value: f64) -> Self {
        Self { value, unit: Some(Unit::new("s", 1.0)), doubt: None }
    }
}

pub fn seconds_in(unit: &str) -> Option<f64> {
    TIME_UNITS.iter().find(|(_, names)| is_listed(names, unit)).map(|(size, _)| *size)
}

fn after_digits(text: &str) -> &str {
    text.trim_start_matches(|c: char| c.is_ascii_digit())
}

pub fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
}

/// Splits text into the number that it starts with, and the rest.
pub fn split_number(text: &str) -> Option<(&str, &str)> {
    let unsigned = text.strip_prefix(['-', '+', '−']).unwrap_or(text);
    let mut rest = after_digits(unsigned);
    if rest.len() == unsigned.len() && !rest.strip_prefix('.').is_some_and(starts_with_digit) {
        rest = ["nan", "infinity", "inf"].into_iter().find_map(|word| {
            let (start, rest) = unsigned.split_at_checked(word.len())?;
            let is_whole = !rest.starts_with(|c: char| c.is_alphanumeric() || c == '_');
            (start.eq_ignore_ascii_case(word) && is_whole).then_some(rest)
        })?;
    } else {
        while let Some(group) = rest.strip_prefix(',').filter(|group| starts_with_digit(group)) {
            rest = after_digits(group);
        }
        rest = rest.strip_prefix('.').map_or(rest, after_digits);
        let exponent =
            rest.strip_prefix(['e', 'E']).map(|e| e.strip_prefix(['-', '+']).unwrap_or(e));
        rest = exponent.filter(|digits| starts_with_digit(digits)).map_or(rest, after_digits);
    }
    Some(text.split_at(text.len() - rest.len()))
}

/// The number that text starts with, and the rest.
pub fn number(text: &str, comma_is_decimal: bool) -> Option<(f64, &str)> {
    let (written, rest) = split_number(text)?;
    Some((written.parse().ok().or_else(|| lines::number(written, comma_is_decimal))?, rest))
}

/// Splits text into the word that it starts with, which may be empty, and the rest.
fn split_word(text: &str) -> (&str, &str) {
    if let Some(rest) = text.strip_prefix('%') {
        return ("%", rest);
    }
    let is_part = |(at, c): &(usize, char)| {
        *at < LONGEST_UNIT
            && (c.is_alphabetic() || *c == '/' && text[at + 1..].starts_with(char::is_alphabetic))
    };
    text.split_at(text.char_indices().find(|at| !is_part(at)).map_or(text.len(), |(at, _)| at))
}

/// Whether the word before this text is the name of the next value.
fn follows_a_name(text: &str) -> bool {
    text.starts_with(['_', '=', '@']) || text.trim_start_matches(' ').starts_with([':', '='])
}

/// Reads the quantity that text starts with, and returns the rest too.
pub fn read(text: &str, kind: Kind, comma_is_decimal: bool) -> Option<(Quantity, &str)> {
    if matches!(kind, Kind::Time | Kind::Other)
        && let Some((seconds, rest)) = clock(text).or_else(|| iso_duration(text))
    {
        return Some((Quantity::seconds(seconds), rest));
    }
    let (mut value, mut rest) = number(text, comma_is_decimal)?;
    if rest.strip_prefix('.').is_some_and(starts_with_digit) {
        // A version, or an address.
        return None;
    }
    let factors = [("k", 1e3), ("K", 1e3), ("M", 1e6), ("G", 1e9), ("B", 1e9), ("T", 1e12)];
    let (word, after) = split_word(rest);
    if let Some((_, factor)) = factors.iter().find(|(name, _)| *name == word && kind != Kind::Time)
    {
        value *= factor;
        rest = after;
    }
    if kind == Kind::Time
        && let Some(found) = with_distant_unit(value, rest)
    {
        return Some(found);
    }
    let is_joined = !rest.starts_with(' ');
    let (word, after) = split_word(rest.strip_prefix(' ').unwrap_or(rest));
    let plain = Quantity::plain(value);
    if word.is_empty() || kind == Kind::Counter || !is_joined && follows_a_name(after) {
        return Some((plain, rest));
    }
    // Another stream's output can follow a number directly, as in `0.71WARNING`.
    let is_other_output = word.len() > 3 && word.starts_with(char::is_uppercase);
    let fits = |unit: &Unit| kind != Kind::Score || ["%", "dB"].contains(&&*unit.dimension);
    Some(match Unit::named(word).filter(fits) {
        Some(unit) if unit.is_time() => smaller_parts(value, unit, after),
        Some(unit) => (Quantity { unit: Some(unit), ..plain }, after),
        None if is_joined && !is_other_output => (plain.doubted(UNKNOWN_UNIT), after),
        None if is_joined || !is_unit_like(word, after) => (plain, rest),
        None if kind == Kind::Time => (plain.doubted(UNKNOWN_UNIT), rest),
        None if kind == Kind::Rate => {
            (Quantity { unit: Some(Unit::counting(word)), ..plain }, rest)
        }
        None => (plain, rest),
    })
}

/// Reads a time whose unit does not follow its number directly: `2 (hours)`, or `2    hours` in a column.
fn with_distant_unit(value: f64, rest: &str) -> Option<(Quantity, &str)> {
    let next = rest.trim_start_matches([' ', '\t']);
    let unit = |word| Unit::named(word).filter(Unit::is_time);
    if let Some((word, after)) = next.strip_prefix(['(', '[']).map(split_word) {
        return Some(smaller_parts(value, unit(word)?, after.strip_prefix([')', ']'])?));
    }
    // The number goes on, as in `1'58"` and `1 900 s`.
    if let Some((written, after)) = rest.strip_prefix([' ', '\'']).and_then(split_number) {
        let is_group = written.len() - after_digits(written).len() == 3
            && unit(split_word(after.trim_start()).0).is_some();
        return (is_group || rest.starts_with('\''))
            .then(|| (Quantity::plain(value).doubted("a part of it has no known unit"), after));
    }
    let (word, after) = split_word(next);
    let is_distant = rest.starts_with('\t') || rest.len() - next.len() > 1;
    let unit = unit(word).filter(|_| is_distant && !follows_a_name(after))?;
    Some(smaller_parts(value, unit, after))
}

/// Whether a word after a number belongs to it, and not to what comes next.
fn is_unit_like(word: &str, after: &str) -> bool {
    let next = after.trim_start_matches(' ');
    let (second, rest) = split_word(next);
    let has_value = follows_a_name(rest)
        || word.starts_with(char::is_uppercase)
            && !second.is_empty()
            && split_number(rest.trim_start_matches(' ')).is_some();
    let starts_longer_name = !word.ends_with('s') && has_value;
    !(is_listed(NOT_UNITS, word)
        || is_qualifier(word)
        || split_number(next).is_some()
        || starts_longer_name)
}

/// Adds what follows the first part of `1h 2m`, `1 hour and 5 minutes` or `1 day, 2:03:04`.
fn smaller_parts(first: f64, unit: Unit, mut rest: &str) -> (Quantity, &str) {
    let mut size = unit.size;
    let mut seconds = first * size;
    let mut quantity = Quantity { value: first, unit: Some(unit), doubt: None };
    loop {
        rest = rest.strip_prefix('.').filter(|next| next.starts_with(' ')).unwrap_or(rest);
        let next = rest.trim_start_matches([',', ' ', ':']);
        let next = next.strip_prefix("and ").unwrap_or(next);
        if let Some((more, after)) = clock(next).filter(|_| size >= 86_400.0) {
            return (Quantity::seconds(seconds + more), after);
        }
        let Some((value, after)) = number(next, false).filter(|_| starts_with_digit(next)) else {
            return (quantity, rest);
        };
        let (word, after_unit) = split_word(after.trim_start_matches(' '));
        match seconds_in(word).filter(|smaller| *smaller < size) {
            Some(smaller) => {
                size = smaller;
                seconds += value * size;
                quantity = Quantity::seconds(seconds);
                rest = after_unit;
            }
            None if size > 1.0
                && !rest.starts_with(',')
                && !after.starts_with(['/', '%'])
                && !is_listed(COUNTED, word) =>
            {
                return (quantity.doubted("a part of it has no known unit"), after);
            }
            None => return (quantity, rest),
        }
    }
}

fn whole(text: &str) -> Option<(f64, &str)> {
    let rest = after_digits(text);
    Some((text[..text.len() - rest.len()].parse().ok()?, rest))
}

/// Reads `1:02:03`, Slurm's `2-01:02:03`, and `02:03` as minutes and seconds unless `h` follows.
fn clock(text: &str) -> Option<(f64, &str)> {
    let (days, text) = whole(text)
        .and_then(|(days, rest)| Some((days, rest.strip_prefix('-')?)))
        .unwrap_or((0.0, text));
    let (mut seconds, mut rest) = whole(text)?;
    let mut parts = 1;
    while let Some((part, after)) = rest.strip_prefix(':').and_then(whole).filter(|_| parts < 4) {
        seconds = seconds * 60.0 + part;
        rest = after;
        parts += 1;
    }
    if let Some((fraction, after)) = number(rest, false).filter(|_| rest.starts_with('.')) {
        seconds += fraction;
        rest = after;
    }
    let is_hours = parts == 2 && seconds_in(split_word(rest.trim_start()).0) == Some(3600.0);
    let seconds = days * 86_400.0 + seconds * if is_hours { 60.0 } else { 1.0 };
    (2..=3).contains(&parts).then_some((seconds, rest))
}

/// Reads `PT1H2M3S`.
pub fn iso_duration(text: &str) -> Option<(f64, &str)> {
    text.strip_prefix("PT")?;
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '.').unwrap_or(text.len());
    let duration: jiff::SignedDuration = text[..end].parse().ok()?;
    Some((duration.as_secs_f64(), &text[end..]))
}
