//! Keeps apart the scores that one run reports under one name for several datasets, tasks or folds.

use std::sync::LazyLock;

use regex::Regex;

use super::names::{self, Kind};
use super::recorder::{Field, Vocabulary, shortened};

/// The keys and columns whose value names a group.
pub const GROUP_KEYS: &str = "dataset task benchmark language lang fold";

/// `dataset=squad`, `"task": "mnli"` or `fold 3`.
static KEYED: LazyLock<Regex> = LazyLock::new(|| {
    let keys = GROUP_KEYS.replace(' ', "|");
    Regex::new(&format!(
        r#"(?i-u)\bfold["']?[ :=#]+(\d+)|\b(?:{keys})["']? ?[:=] ?["']?([a-z][\w./-]*)"#
    ))
    .unwrap()
});
/// `[cifar10] test_acc`
static TAGGED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i-u)\[([a-z][\w-]*)\]:? +(?:val|valid|validation|test|eval)[ _/]").unwrap()
});
/// Tags of loggers and launchers.
const NOT_GROUPS: &str =
    "info debug warn warning rank gpu node worker process main master epoch ep step iter";
/// `Validation results` or `***** eval metrics *****`, above lines of one value each.
static HEADING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i-u)^[ *=#-]*([a-z]+) (?:results|metrics|scores)[ *=#:-]*$").unwrap()
});

/// The heading that the following lines are under.
#[derive(Default)]
pub struct Groups {
    section: Option<&'static str>,
}

fn group_of(line: &str) -> Option<String> {
    if let Some(found) = KEYED.captures(line) {
        let fold = found.get(1).map(|number| format!("fold {}", number.as_str()));
        return fold.or_else(|| Some(found.get(2)?.as_str().into()));
    }
    let tag = TAGGED.captures(line)?.get(1)?.as_str();
    let word = tag.trim_end_matches(|c: char| !c.is_alphabetic());
    let is_stage = names::is_training(word) || names::held_out_stage(word).is_some();
    (!is_stage && !names::is_listed(NOT_GROUPS, word)).then(|| tag.into())
}

/// Puts the scores among the fields into a group.
pub fn assign(group: &str, fields: &mut [Field], vocabulary: &Vocabulary) {
    for field in
        fields.iter_mut().filter(|field| vocabulary.meaning(&field.name).kind == Kind::Score)
    {
        field.stage = format!("{} {}", shortened(group), field.stage).trim_end().into();
    }
}

impl Groups {
    pub fn apply(&mut self, line: &str, fields: &mut [Field], vocabulary: &Vocabulary) {
        if fields.is_empty() {
            self.section =
                HEADING.captures(line).and_then(|heading| names::held_out_stage(&heading[1]));
            return;
        }
        self.section = self.section.filter(|_| fields.len() == 1);
        if let Some(section) = self.section {
            let is_bare = |field: &&mut Field| {
                field.stage.is_empty() && !vocabulary.meaning(&field.name).has_stage
            };
            fields.iter_mut().filter(is_bare).for_each(|field| field.stage = section.into());
        }
        if let Some(group) = group_of(line) {
            assign(&group, fields, vocabulary);
        }
    }
}
