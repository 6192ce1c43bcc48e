//! Finds each name with a value in one line of text, such as `loss=1`, `val loss 1` or `'loss': '1'`.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use super::brackets::{SEVERAL, Setting, settle};
use super::names::{self, Kind, is_listed};
use super::objects::{self, Objects};
use super::quantity::{self, Quantity, split_number};
use super::recorder::{Field, Vocabulary};

/// A name is looked for in this many bytes before its value.
const LONGEST_NAME: usize = 120;
const WRAPPERS: [&str; 8] = [
    "tensor(",
    "array(",
    "Array(",
    "tf.Tensor(",
    "np.float16(",
    "np.float32(",
    "np.float64(",
    "np.int64(",
];

/// What may stand between a name and its value, in this order.
const FILLERS: [&str; 8] = ["is ", "was ", "-> ", "about ", "approx. ", "approximately ", "~", "≈"];

fn fixed(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is fixed")
}

/// `[ 24/48]`, `Test: [24]` or `step 24`. The first group is set if it counts epochs.
static BATCH: LazyLock<Regex> = LazyLock::new(|| {
    fixed(
        r"(?i-u)(epoch[:= \[(]*)?(\d+) */ *\d+|(?:\] *\[|(?:test|train|val|eval)[a-z]*:? *\[|\b(?:step|iter|iteration|batch|it)[:= \[]+) *(\d+)",
    )
});
/// Sentences whose last word is not the name of their value.
static PHRASE: LazyLock<Regex> = LazyLock::new(|| {
    fixed(
        r"(?i-u)\b(accuracy|loss|error|perplexity) (?:(?:of|on|for) [\w ]*\b(?:set|data|dataset|images|samples)|(?:after|at|for|in) (?:epoch|step|iteration) [\d/]+)$|(?:\b(?:training|run|job|epochs|script) (?:[a-z]+ )?(?:took|(?:complete|completed|finished|done) in)|^(?:took|(?:completed|finished|done) in)|^real|\(h:mm:ss or m:ss\))$",
    )
});

/// The batch that the line reports, if it reports one.
pub fn batch_of(line: &str) -> Option<f64> {
    if line.starts_with("* ") || line.contains(" * ") {
        return None;
    }
    let counter = BATCH.captures_iter(line).filter(|found| found.get(1).is_none()).last();
    let batch = counter.and_then(|found| found.get(2).or(found.get(3))?.as_str().parse().ok());
    // DeiT and its many copies end an epoch with this line.
    batch.or(line.contains("Averaged stats").then_some(f64::MAX))
}

/// Where a value starts after its name.
struct Start<'a> {
    text: &'a str,
    is_assigned: bool,
    /// A word such as `is` comes before it.
    is_in_sentence: bool,
    is_in_list: bool,
}

fn value_start(after_name: &str) -> Option<Start<'_>> {
    let text = after_name.trim_start_matches([' ', '\t']);
    let assigned = text.strip_prefix(['=', ':']).map(|text| text.trim_start_matches([' ', '\t']));
    let text = assigned.unwrap_or(text);
    let is_in_sentence = FILLERS.iter().any(|word| text.starts_with(word));
    let text = FILLERS.iter().fold(text, |text, word| text.strip_prefix(word).unwrap_or(text));
    let text = WRAPPERS.iter().find_map(|wrapper| text.strip_prefix(wrapper)).unwrap_or(text);
    let listed = text.strip_prefix(['[', '(']).map(str::trim_start);
    let text = listed.unwrap_or(text);
    let text = text.strip_prefix(['\'', '"']).unwrap_or(text);
    (split_number(text).is_some() || quantity::iso_duration(text).is_some()).then_some(Start {
        text,
        is_assigned: assigned.is_some(),
        is_in_sentence,
        is_in_list: listed.is_some(),
    })
}

/// Where the last word of the text starts. A word may hold brackets, as `mAP50(B)` does.
fn last_word_start(text: &str) -> usize {
    let mut depth = 0;
    let outside = text.char_indices().rev().find(|&(_, c)| {
        depth += i32::from(c == ')') - i32::from(c == '(');
        depth < 0 || depth == 0 && !(c.is_alphanumeric() || "_/@.-(".contains(c))
    });
    outside.map_or(0, |(at, c)| at + c.len_utf8())
}

/// Where the word before `start` starts, if one space is between them.
fn word_before(label: &str, start: usize) -> Option<usize> {
    let before = label[..start].strip_suffix(' ')?;
    let at = last_word_start(before);
    before[at..].starts_with(char::is_alphabetic).then_some(at)
}

/// Where the name starts in the text before a value.
fn name_start(label: &str, vocabulary: &Vocabulary) -> Option<usize> {
    let mut start = last_word_start(label);
    let last = &label[start..];
    let is_tail =
        last.starts_with('(') || is_listed("score coefficient rate value time taken elapsed", last);
    if let Some(at) = word_before(label, start).filter(|_| is_tail) {
        let longer = &label[at..];
        let is_one_name = last.starts_with('(') || vocabulary.meaning(longer).is_known;
        start = if is_one_name { at } else { start };
    }
    if let Some(at) = word_before(label, start).filter(|_| label.ends_with(')')) {
        start = if vocabulary.meaning(&label[at..]).is_duration { at } else { start };
    }
    start = match vocabulary.named_at_end(label) {
        Some(at) => at.min(start),
        None if label[start..].starts_with(|c: char| c.is_alphabetic() || c == '_') => start,
        None => return None,
    };
    // LightGBM writes `valid_1's auc`.
    if let Some(owner) = label[..start].strip_suffix("'s ") {
        return Some(last_word_start(owner));
    }
    while let Some(at) = word_before(label, start) {
        if !names::is_qualifier(&label[at..start - 1]) {
            break;
        }
        start = at;
    }
    Some(start)
}

/// Follows words such as `Test:` and `Train:`, which say what the values after them were measured on.
fn follow_stage(text: &str, stage: &mut String) {
    for word in text.split([' ', '\t', '|', '[', '{']) {
        let bare = word.trim_matches(|c: char| !c.is_alphanumeric() && c != '/');
        if let Some(held_out) = names::held_out_stage(bare) {
            *stage = held_out.into();
        } else if bare.eq_ignore_ascii_case("ema") && names::held_out_stage(stage).is_some() {
            stage.push_str(" ema");
        } else if names::is_training(bare) || word.ends_with("it/s]") || word.ends_with("s/it]") {
            stage.clear();
        }
    }
}

/// Whether the text before `runtime 12.4` shows that the number is a version, and not a duration.
fn names_a_runtime(before: &str) -> bool {
    let product = before.split_whitespace().next_back().unwrap_or_default().to_lowercase();
    ["cuda", "onnx", "hip", "tensorrt", "container", "java"]
        .iter()
        .any(|name| product.ends_with(name))
}

/// The name of the value that follows `label`, and the word before that name.
fn name_in<'a>(
    label: &'a str,
    sentence: &'a str,
    vocabulary: &Vocabulary,
) -> Option<(&'a str, &'a str)> {
    if let Some(found) = PHRASE.find(sentence).and_then(|_| PHRASE.captures(sentence)) {
        return Some((found.get(1).map_or("elapsed", |name| name.as_str()), ""));
    }
    // lm-evaluation-harness adds the name of a filter to each key, and this one means that there is none.
    let label = label.strip_suffix(",none").unwrap_or(label);
    let start = name_start(label, vocabulary)?;
    let name = &label[start..];
    let previous = word_before(label, start).map_or("", |at| &label[at..start - 1]);
    (!name.eq_ignore_ascii_case("runtime") || !names_a_runtime(&label[..start]))
        .then_some((name, previous))
}

/// Reads the value at `start`. The rest of the result is as for [`settle`].
fn read_value<'a>(
    start: &Start<'a>,
    name: &str,
    is_for_batch: impl FnOnce() -> bool,
    vocabulary: &Vocabulary,
) -> Option<(Quantity, bool, &'a str)> {
    let meaning = vocabulary.meaning(name);
    let commas = vocabulary.has_decimal_commas(&meaning, start.text);
    let (first, rest) = quantity::read(start.text, meaning.kind, commas)?;
    // Most sentences report nothing, such as `stop if the loss is nan`.
    let is_result = (meaning.kind == Kind::Score || meaning.is_duration) && first.value.is_finite();
    if start.is_in_sentence && !is_result {
        return None;
    }
    let is_progress = first.unit.is_some() && starts_with_bar(rest);
    let is_in_list = start.is_in_list && meaning.kind != Kind::Counter;
    if is_in_list && !rest.starts_with([',', ']', ')', ' ']) || is_progress && !meaning.is_named {
        return None;
    }
    if is_in_list && !rest.trim_start().starts_with([']', ')']) {
        let first = if names::is_coco_list(name) { first } else { first.doubted(SEVERAL) };
        return Some((first, false, rest));
    }
    let is_for_batch = rest.trim_start().starts_with(['(', '[']) && is_for_batch();
    Some(settle(
        first,
        rest,
        meaning.kind,
        Setting { is_for_batch, is_assigned: start.is_assigned },
    ))
}

/// The fields of a line. `stage` is the one that the line starts in.
pub fn fields(
    line: &str,
    mut stage: String,
    objects: &mut Objects,
    vocabulary: &Vocabulary,
) -> Vec<Field> {
    let mut found = Vec::new();
    let mut previous_words = Vec::new();
    let batch = std::cell::LazyCell::new(|| batch_of(line));
    let bytes = line.as_bytes();
    // The end of the last value.
    let mut done = 0;
    for end in 1..bytes.len() {
        if end < done || !b"=: \t".contains(&bytes[end]) || b"=: \t".contains(&bytes[end - 1]) {
            continue;
        }
        let Some(start) = value_start(&line[end..]) else { continue };
        let before = line[..end].trim_end_matches(['\'', '"']);
        let sentence =
            &before[before.ceil_char_boundary(before.len().saturating_sub(LONGEST_NAME))..];
        let label =
            &sentence[done.saturating_sub(before.len() - sentence.len()).min(sentence.len())..];
        let Some((name, previous)) = name_in(label, sentence, vocabulary) else { continue };
        let value = read_value(&start, name, || batch.is_some(), vocabulary);
        let Some((quantity, is_mean, rest)) = value else { continue };
        follow_stage(&line[done..end], &mut stage);
        objects.follow(&line[done..end]);
        done = line.len() - rest.len();
        let written = &start.text[..start.text.len() - rest.len()];
        // timm numbers its epochs as in `Train: 3 [ 50/100]`.
        let is_epoch =
            name == "Train" && (written.contains('[') || rest.trim_start().starts_with('['));
        let is_nested = before.len() < end && !objects.stage().is_empty();
        let stage = if is_nested { objects.stage() } else { &stage };
        let is_implied = names::held_out_stage(stage).is_some() || !is_nested;
        found.push(Field {
            stage: if is_implied && vocabulary.meaning(name).has_stage { "" } else { stage }.into(),
            batch: is_mean.then(|| *batch).flatten(),
            is_measured: written.contains(['.', '%']) || !is_whole(&quantity),
            is_labelled: start.is_assigned,
            ..Field::new(
                if is_epoch { "epoch" } else { name },
                quantity,
                &line[line.floor_char_boundary(end.saturating_sub(LONGEST_NAME))..],
            )
        });
        previous_words.push(previous);
    }
    objects.follow(&line[done..]);
    tell_apart(&mut found, &previous_words);
    objects::apply_labels(line, &mut found, vocabulary);
    found
}

fn starts_with_bar(text: &str) -> bool {
    text.trim_start().starts_with(['|', '━', '─']) && !text.starts_with(" | ")
}

fn is_whole(quantity: &Quantity) -> bool {
    quantity.value.fract() == 0.0
}

/// In `policy loss 1, value loss 2` the word before each name belongs to it.
fn tell_apart(fields: &mut [Field], previous_words: &[&str]) {
    if previous_words.iter().all(|word| word.is_empty()) {
        return;
    }
    let mut counts: HashMap<(String, String), usize> = HashMap::new();
    let key = |field: &Field| (field.stage.clone(), field.name.clone());
    fields.iter().for_each(|field| *counts.entry(key(field)).or_default() += 1);
    for (field, previous) in fields.iter_mut().zip(previous_words) {
        if counts[&key(field)] > 1 && !previous.is_empty() {
            field.name = format!("{previous} {}", field.name);
        }
    }
}
