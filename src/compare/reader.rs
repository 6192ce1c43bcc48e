//! Finds metrics in a job's output or a file, by trying each style that training code prints them in.

use std::sync::LazyLock;

use regex::Regex;

use super::delimited::Delimited;
use super::drawn::Drawn;
use super::fields::fields;
use super::groups::Groups;
use super::metric::Metric;
use super::names::{self, Kind};
use super::objects::Objects;
use super::quantity::{self, Quantity};
use super::readings::{Key, Readings};
use super::recorder::{Field, Recorder};
use super::verdict::TIME;
use crate::util::lines::Lines;
use crate::util::{OrFail, Result, text};

/// The rate of a progress bar, which turns into `s/it` when it is slow.
const BAR_RATE: &str = r"(?P<value>[0-9][0-9,]*\.?[0-9]*) ?(?:it/s|(?P<inverse>s/it))";

/// A timestamp, which can directly follow the last number of a progress bar, and sacreBLEU's list of settings.
static NOISE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)20\d\d-\d\d-\d\d[ T]\d\d:\d\d(?::\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:\d\d)?)?|\|nrefs:[!-~]+")
        .unwrap()
});
/// A program's list of its settings, where `iou=0.7` is no result.
static SETTINGS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:(?:=|': )(?:True|False|None)[,)}].*){3}").unwrap());
/// A run's time that starts with no number, as in `elapsed: over two hours`.
static TIME_IN_WORDS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i-u)\b(?:elapsed(?: time)?|duration|runtime|(?:total|training|wall) time) ?[:=] *[a-z<>][a-z0-9. -]* (?:second|minute|hour|day)s?\b").unwrap()
});
/// A name whose value is missing.
static BLANK: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?-u)((?:(?i:val|valid|validation|test|eval|train) )?[\w/@.-]+)["']? ?[:=] *"?(?:null|None|N/A|n/a)\b"#).unwrap()
});
/// A line of pycocotools' summary, over objects of all sizes.
static COCO: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\((A[PR])\) @\[ IoU=0\.([0-9]+)(:0\.95)? *\| area= *([a-z]+) \| maxDets= *([0-9]+) \] = *(\S+)").unwrap()
});

/// A reader that takes a log or a table in chunks, and collects the values of metrics.
pub struct Reader {
    lines: Lines,
    scanner: Scanner,
}

struct Scanner {
    /// The metrics that are found by a pattern, and not by their names.
    patterns: Vec<(Metric, Regex)>,
    recorder: Recorder,
    delimited: Delimited,
    drawn: Drawn,
    objects: Objects,
    groups: Groups,
    /// The stage of the last value. A summary that starts with `*` belongs to it.
    last_stage: String,
    /// What pycocotools evaluates, if it is not boxes.
    coco_kind: String,
}

fn compile(metric: &Metric) -> Result<(Metric, Regex)> {
    let finder =
        Regex::new(metric.pattern.as_deref().unwrap_or(BAR_RATE))
            .map_err(|error| text::excerpt(&error.to_string()))
            .and_then(|regex| {
                if regex.captures_len() > 1 { Ok(regex) } else { Err("it has no group".into()) }
            });
    let finder = finder.or_fail(
        format_args!("the pattern of `{}`", metric.name),
        r"put the number in parentheses, as in 'score is (\S+)'",
    )?;
    Ok((metric.clone(), finder))
}

impl Reader {
    pub fn new<'a>(metrics: impl IntoIterator<Item = &'a Metric>) -> Result<Self> {
        let metrics: Vec<&Metric> = metrics.into_iter().collect();
        let with_finders = metrics.iter().copied().filter(|metric| metric.has_finder());
        let patterns: Vec<_> = with_finders.map(compile).collect::<Result<_>>()?;
        let has_time_pattern = patterns.iter().any(|(metric, _)| metric.name == TIME);
        let scanner = Scanner {
            patterns,
            recorder: Recorder { has_time_pattern, ..Recorder::new(metrics) },
            delimited: Delimited::default(),
            drawn: Drawn::default(),
            objects: Objects::default(),
            groups: Groups::default(),
            last_stage: String::new(),
            coco_kind: String::new(),
        };
        Ok(Self { lines: Lines::default(), scanner })
    }

    /// Takes the next chunk. A chunk may end anywhere.
    pub fn feed(&mut self, data: &[u8]) {
        self.lines.feed(data, |line| self.scanner.read_line(line, true));
    }

    /// Fails, with the reason, on a table that cannot be read with certainty.
    pub fn finish(mut self) -> Result<Readings, String> {
        self.lines.flush(|line| self.scanner.read_line(line, false));
        let Scanner { mut recorder, mut drawn, delimited, .. } = self.scanner;
        recorder.record_all(drawn.release());
        delimited.problem.map_or_else(|| Ok(recorder.finish()), Err)
    }
}

impl Scanner {
    fn read_line(&mut self, line: &str, is_whole: bool) {
        self.recorder.found.says_simulated |=
            ["SIMULATED run ", "SIMULATED: "].iter().any(|mark| line.starts_with(mark))
                || line.starts_with("(run ") && line.ends_with(" is simulated)");
        // Detectron2 starts each row of its CSV with this.
        let line = line.split_once("copypaste: ").map_or(line, |(_, row)| row);
        let found = self.fields_of(&names::plain_thresholds(line), is_whole);
        for label in self.drawn.summed_up.drain(..) {
            self.recorder.found.series.retain(|key, _| key.stage != label);
        }
        if let Some(last) = found.last() {
            self.last_stage.clone_from(&last.stage);
        }
        let blanks = BLANK.captures_iter(line).map(|found| found[1].to_owned());
        for name in self.delimited.blanks.drain(..).chain(blanks) {
            self.recorder.record_blank(&name, line);
        }
        self.recorder.record_all(found);
        self.read_patterns(line);
    }

    fn fields_of(&mut self, line: &str, is_whole: bool) -> Vec<Field> {
        if let Some(field) = self.coco_field(line) {
            return vec![field];
        }
        let vocabulary = &self.recorder.vocabulary;
        if let Some(row) = self.delimited.read_row(line, is_whole, vocabulary) {
            return row;
        }
        let plain = NOISE.replace_all(line, " ");
        let is_summary = plain.starts_with("* ") || plain.contains(" * ");
        let stage = if is_summary { self.last_stage.clone() } else { String::new() };
        let mut found = fields(&plain, stage, &mut self.objects, vocabulary);
        if !found.iter().any(|field| vocabulary.meaning(&field.name).is_duration)
            && TIME_IN_WORDS.is_match(line)
        {
            found.push(Field::new(
                "elapsed",
                Quantity::default().doubted("it is not a number"),
                line,
            ));
        }
        if SETTINGS.is_match(line) {
            found.retain(|field| {
                let meaning = vocabulary.meaning(&field.name);
                meaning.is_named || names::is_usual(&field.name, "", false)
            });
        }
        let is_labelled = found.iter().any(|field| field.is_labelled);
        if !is_labelled && let Some(pair) = self.delimited.read_header(line, vocabulary) {
            return pair;
        }
        if let Some(row) = self.drawn.read(&plain, !found.is_empty(), vocabulary) {
            return row;
        }
        self.groups.apply(&plain, &mut found, vocabulary);
        self.recorder.record_all(self.drawn.release());
        found
    }

    fn coco_field(&mut self, line: &str) -> Option<Field> {
        if let Some(kind) = line.strip_prefix("IoU metric: ") {
            self.coco_kind = if kind == "bbox" { String::new() } else { text::excerpt(kind) };
        }
        let found = line.contains("maxDets").then(|| COCO.captures(line))??;
        let name = match (&found[1], found.get(3), &found[4]) {
            ("AP", Some(_), "all") => "AP".into(),
            ("AP", None, "all") => format!("AP{}", &found[2]),
            (_, _, "all") => format!("AR_{}_detections", &found[5]),
            (kind, _, area) => format!("{kind}_{area}"),
        };
        let field = self.recorder.vocabulary.cell(&name, &found[6], false, line)?;
        Some(Field { stage: self.coco_kind.clone(), ..field })
    }

    fn read_patterns(&mut self, line: &str) {
        for (metric, finder) in &self.patterns {
            for found in finder.captures_iter(line) {
                let written =
                    found.name("value").or(found.get(1)).map_or("", |value| value.as_str());
                let vocabulary = &self.recorder.vocabulary;
                let commas = vocabulary.has_decimal_commas(&vocabulary.meaning(TIME), written);
                let kind = if metric.name == TIME { Kind::Time } else { Kind::Other };
                let Some((mut quantity, _)) = quantity::read(written.trim(), kind, commas) else {
                    continue;
                };
                if found.name("inverse").is_some() {
                    quantity = Quantity::plain(1.0 / quantity.value);
                }
                let field = Field::new(&metric.name, quantity, line);
                if metric.name == TIME {
                    self.recorder.record_time(&field);
                } else {
                    self.recorder.push(Key::of_pattern(metric), field);
                }
            }
        }
    }
}
