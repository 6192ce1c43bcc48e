//! Everything that one run reported, and which of it a metric's name means.

use std::collections::{BTreeMap, BTreeSet};

use super::metric::{Better, Metric, Rule};
use super::names::{self, Kind};
use super::series::{Doubt, Series};
use crate::util::{Cause, text};

/// The metrics that come first when the user names none, under these spellings. The first one ranks a sweep.
const FIRST_METRICS: &str = "loss train_loss val_loss eval_loss perplexity accuracy acc val_accuracy eval_accuracy f1 reward";

/// Identifies a series among those of one run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// See [`names::id`].
    pub name: String,
    /// Empty, held-out data such as `test`, or the label of a row or of a group of columns.
    pub stage: String,
}

impl Key {
    /// The key of a metric that has its own pattern. No name in a log gives it.
    pub(super) fn of_pattern(metric: &Metric) -> Self {
        Self { name: format!("/{}", metric.name), stage: String::new() }
    }

    fn is_group(&self) -> bool {
        !self.stage.is_empty() && !names::is_held_out(&self.stage)
    }
}

/// The series of the baseline that a metric stands for.
#[derive(Clone, Debug)]
pub struct Binding {
    pub key: Key,
    /// Its name in the baseline.
    pub written: String,
    /// Its name without a section, if no other series has that. Another file may then write it differently.
    core: Option<String>,
}

/// Everything that was read from one run, log or file.
#[derive(Clone, Debug, Default)]
pub struct Readings {
    pub(super) series: BTreeMap<Key, Series>,
    pub(super) values_read: u64,
    /// There were more scores than are kept.
    pub(super) is_too_full: bool,
    /// How long the whole run took, if the log says.
    pub seconds: Option<f64>,
    pub(super) time_doubt: Option<Doubt>,
    /// What was read from each file that a metric names.
    pub files: BTreeMap<String, Readings>,
    /// What could not be read. A metric that is absent may have been there.
    pub gaps: Vec<String>,
    /// It is the saved output of a simulated run.
    pub says_simulated: bool,
    /// The cause of the error that the log ends in, and its line.
    pub last_error: Option<(Cause, String)>,
}

fn core_id(series: &Series) -> String {
    names::id(&names::core(&series.name))
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

impl Readings {
    pub fn set_seconds(&mut self, seconds: Option<f64>) {
        self.seconds = seconds;
        self.time_doubt = None;
    }

    /// Adds another stream of the same run. Where both have a metric, the other one counts.
    pub fn merge(&mut self, other: Self) {
        for (key, mut series) in other.series {
            series.updated += self.values_read;
            self.series.insert(key, series);
        }
        self.values_read += other.values_read;
        self.is_too_full |= other.is_too_full;
        self.gaps.extend(other.gaps);
    }

    /// Adds the series of another source that this one lacks, under any spelling.
    pub fn fill_from(&mut self, mut other: Self) {
        let known: BTreeSet<(String, bool)> = self
            .series
            .iter()
            .map(|(key, series)| (core_id(series), key.stage.is_empty()))
            .collect();
        other.series.retain(|key, series| {
            !self.series.contains_key(key)
                && !known.contains(&(core_id(series), key.stage.is_empty()))
        });
        self.merge(other);
    }

    /// The last value of each series that was understood, by its name.
    pub fn last_values(&self) -> BTreeMap<String, f64> {
        let all = [self].into_iter().chain(self.files.values());
        let of_source = |source: &Self| {
            let value = |(key, series): (&Key, &Series)| {
                Some((source.label(key), series.last().filter(|value| value.is_finite())?))
            };
            source.series.iter().filter_map(value).collect::<Vec<_>>()
        };
        all.flat_map(of_source).collect()
    }

    /// Every name that had a value.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let all = [self].into_iter().chain(self.files.values());
        all.flat_map(|readings| readings.series.values()).map(|series| series.name.as_str())
    }

    pub(super) fn source_of(&self, metric: &Metric) -> &Self {
        metric.file.as_ref().and_then(|file| self.files.get(file)).unwrap_or(self)
    }

    /// The name to show: with its stage, if the name alone would fit several series.
    pub(super) fn label(&self, key: &Key) -> String {
        let name = &self.series[key].name;
        let is_alone = self.stages(&key.name).nth(1).is_none();
        if is_alone || key.stage.is_empty() {
            name.clone()
        } else {
            format!("{} {name}", key.stage)
        }
    }

    fn stages<'a>(&'a self, id: &'a str) -> impl Iterator<Item = (&'a Key, &'a Series)> {
        let first = Key { name: id.into(), stage: String::new() };
        self.series.range(first..).take_while(move |(key, _)| key.name == id)
    }

    fn binding(&self, key: &Key) -> Option<Binding> {
        let core = core_id(&self.series[key]);
        let like = self
            .series
            .iter()
            .filter(|(key, series)| key.name.contains(&core) && core_id(series) == core);
        let is_alone = only(like).is_some();
        Some(Binding { key: key.clone(), written: self.label(key), core: is_alone.then_some(core) })
    }

    /// Ties a metric to series of this run, so that other runs are compared on the same ones.
    /// The guess becomes the usual metrics. A metric that is absent is returned as it is.
    pub fn bind(&self, metric: &Metric) -> Vec<Metric> {
        let source = self.source_of(metric);
        if metric.is_guess {
            return source
                .usual_keys()
                .into_iter()
                .filter_map(|key| source.guess(key, metric))
                .collect();
        }
        let keys = if metric.has_finder() { Vec::new() } else { source.keys_named(&metric.name) };
        let bound = |key: &&Key| Metric {
            name: if keys.len() > 1 { source.label(key) } else { metric.name.clone() },
            binding: source.binding(key),
            ..metric.clone()
        };
        if keys.is_empty() { vec![metric.clone()] } else { keys.iter().map(bound).collect() }
    }

    /// The series under this key, as a metric that the user did not name.
    pub(super) fn guess(&self, key: &Key, guess: &Metric) -> Option<Metric> {
        let label = self.label(key);
        let spelling = FIRST_METRICS.split(' ').find(|name| names::id(name) == names::id(&label));
        Some(Metric {
            name: spelling.map_or(label, String::from),
            is_guess: true,
            file: guess.file.clone(),
            binding: self.binding(key),
            ..Metric::new(&self.series[key].name, &Rule::default()).ok()?
        })
    }

    /// The series under this key, as a metric that should stay the same.
    pub(super) fn unchanged(&self, key: &Key, guess: &Metric) -> Metric {
        Metric {
            name: self.label(key),
            better: Better::Same,
            binding: self.binding(key),
            ..guess.clone()
        }
    }

    fn usual_keys(&self) -> Vec<&Key> {
        // The loss of a policy that learns from rewards says nothing of its quality.
        let has_rollouts = self.series.keys().any(|key| key.name.ends_with("eprewmean"));
        let is_usual = |(key, series): &(&Key, &Series)| {
            names::is_usual(&series.name, &key.stage, series.is_measured)
                && !(has_rollouts && key.name.ends_with("loss"))
        };
        let mut keys: Vec<&Key> = self.series.iter().filter(is_usual).map(|(key, _)| key).collect();
        keys.sort_by_cached_key(|key| {
            let id = names::id(&self.label(key));
            let place = FIRST_METRICS.split(' ').position(|name| names::id(name) == id);
            (place.unwrap_or(usize::MAX), !id.contains("loss"))
        });
        keys
    }

    /// The series of that name, else its only longer form. So `loss` finds `lm loss`, but never chooses between two.
    fn keys_named(&self, name: &str) -> Vec<&Key> {
        let id = names::id(name);
        let wanted = names::words(name);
        let with = |fits: &dyn Fn(&Key, &Series) -> bool| -> Vec<&Key> {
            self.series
                .iter()
                .filter(|(key, series)| fits(key, series))
                .map(|(key, _)| key)
                .collect()
        };
        // Whether the series has the wanted words, and besides them only words that `is_extra` accepts.
        let is_longer = |key: &Key, series: &Series, is_extra: &dyn Fn(&str) -> bool| {
            let short = |word: &String| names::held_out_stage(word).unwrap_or(word).to_owned();
            let words: Vec<String> =
                names::words(&format!("{} {}", key.stage, series.name)).iter().map(short).collect();
            let wanted: Vec<String> = wanted.iter().map(short).collect();
            !wanted.is_empty()
                && wanted.iter().all(|word| words.contains(word))
                && words.iter().all(|word| wanted.contains(word) || is_extra(word))
        };
        let column = names::column_of(name).map(|column| names::id(&column));
        let forms = [
            with(&|key, _| key.name == id),
            with(&|key, _| column.as_ref() == Some(&key.name) && key.stage.is_empty()),
            with(&|key, series| is_longer(key, series, &|_| false)),
            with(&|key, series| {
                is_longer(key, series, &|word| {
                    names::is_training(word)
                        || series.name.contains(' ') && names::is_qualifier(word)
                })
            }),
            with(&|key, series| {
                let last = series.name.rsplit('/').next().unwrap_or_default();
                core_id(series) == id
                    || names::id(last) == id
                    || is_longer(key, series, &names::is_qualifier)
            }),
        ];
        let mut keys = forms.into_iter().find(|keys| !keys.is_empty()).unwrap_or_default();
        // The Hugging Face Trainer writes both `train/loss` and `train/train_loss`.
        keys.retain(|key| {
            !key.name.starts_with("traintrain") || key.name == id || id.starts_with("train")
        });
        if keys.iter().any(|key| key.name != keys[0].name) {
            return Vec::new();
        }
        // Of training and held-out data, the one that was reported last counts. Every group counts.
        let latest =
            keys.iter().filter(|key| !key.is_group()).max_by_key(|key| self.series[**key].updated);
        latest.into_iter().chain(keys.iter().filter(|key| key.is_group())).copied().collect()
    }

    /// The series of a metric that [`Self::bind`] returned, for this run or another.
    pub fn find(&self, metric: &Metric) -> Option<&Series> {
        let series = &self.source_of(metric).series;
        if metric.has_finder() {
            return series.get(&Key::of_pattern(metric));
        }
        let Some(Binding { key, core, .. }) = &metric.binding else {
            let keys = self.source_of(metric).keys_named(&metric.name);
            return series.get(*keys.first()?);
        };
        series.get(key).or_else(|| {
            let core = core.as_ref()?;
            only(series.values().filter(|series| core_id(series) == *core))
        })
    }

    /// Whether the name that the user gave was NaN or infinite, in training or on held-out data.
    pub(super) fn is_broken(&self, metric: &Metric) -> bool {
        let binding = metric.binding.as_ref().filter(|_| !metric.is_guess);
        self.find(metric).is_some_and(|series| series.is_broken)
            || binding.is_some_and(|binding| {
                self.source_of(metric).stages(&binding.key.name).any(|(_, series)| series.is_broken)
            })
    }

    /// Names that the user may have meant.
    pub fn similar(&self, name: &str) -> Vec<&str> {
        let id = names::id(name);
        let others = || self.names().filter(|other| *other != name);
        let mut near: Vec<&str> =
            others().filter(|other| names::id(other).contains(&id)).take(3).collect();
        if near.is_empty() {
            near = text::nearest(name, others(), 1);
        }
        near.dedup();
        near
    }

    /// The series that look like metrics, and not like counters, settings or parts of a sentence.
    pub(super) fn metric_keys(&self) -> impl Iterator<Item = &Key> {
        let looks_like_one = |(key, series): &(&Key, &Series)| match names::kind(&series.name) {
            _ if key.name.starts_with('/') || names::is_duration(&series.name) => false,
            Kind::Counter => false,
            Kind::Score => series.is_measured || names::is_usual(&series.name, &key.stage, false),
            Kind::Time | Kind::Rate => series.is_measured || series.is_labelled,
            Kind::Other => series.is_measured && series.is_labelled,
        };
        self.series.iter().filter(looks_like_one).map(|(key, _)| key)
    }
}
