//! What is measured, and which way is better.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::util::typed::{Percent, typed};
use crate::util::{Failure, Result};

/// The metrics that are compared when the user names none, if the baseline reports them.
const DEFAULT_METRICS: [&str; 11] = [
    "loss",
    "train_loss",
    "val_loss",
    "eval_loss",
    "perplexity",
    "accuracy",
    "acc",
    "val_accuracy",
    "eval_accuracy",
    "f1",
    "reward",
];
const RATE_WORDS: &str = "throughput mfu";
const TIME_WORDS: &str = "latency time second";
const LOWER_WORDS: &str = "loss error perplexity ppl mse rmse mae mape smape wer cer";
const HIGHER_WORDS: &str = "acc accuracy f1 map auc auroc reward precision recall";

/// Whether a lower or a higher value of a metric is better.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Better {
    Lower,
    Higher,
}

typed! {
    Direction(Better) = |text: &str| match text.trim().to_lowercase().as_str() {
        "lower" => Ok(Better::Lower),
        "higher" => Ok(Better::Higher),
        _ => Err(format!("`{text}` is neither lower nor higher")),
    };
}

/// Which of the values that a run reports is compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Take {
    #[default]
    Last,
    Best,
    Mean,
}

/// One entry of a job file's `[metrics]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table such as { better = \"lower\", within = \"5%\" }"
)]
pub struct Rule {
    better: Option<Direction>,
    within: Option<Percent>,
    pub pattern: Option<String>,
    /// An output file to read the metric from, instead of the log.
    pub file: Option<String>,
    take: Take,
}

/// The value of `--metric`: `NAME`, `NAME:lower` or `NAME:lower:2%`. The name may contain colons.
#[derive(Clone, Debug)]
pub struct MetricFlag(pub String, pub Rule);

impl FromStr for MetricFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut name = text.trim();
        let mut rule = Rule::default();
        if let Some((rest, within)) = name.rsplit_once(':').filter(|(_, last)| last.ends_with('%'))
        {
            name = rest;
            rule.within = Some(within.parse()?);
        }
        if let Some((rest, better)) = name.rsplit_once(':') {
            name = rest;
            rule.better = Some(better.parse()?);
        }
        if name.is_empty() {
            Err("write it as NAME:lower or NAME:higher".into())
        } else {
            Ok(Self(name.into(), rule))
        }
    }
}

/// A metric to compare, and how to find and judge it.
#[derive(Clone, Debug)]
pub struct Metric {
    pub name: String,
    pub better: Better,
    pub within_pct: Option<f64>,
    /// It measures speed, so the limit for speed applies.
    pub is_speed: bool,
    pub pattern: Option<String>,
    pub file: Option<String>,
    pub take: Take,
    /// It is a default that the user did not ask for, so it is skipped if the baseline lacks it.
    pub is_guess: bool,
}

/// Guesses from a name which direction is better, and whether it measures speed.
fn implied_by(name: &str) -> (Option<Better>, bool) {
    let has = |known: &str| {
        name.split(|c: char| !c.is_alphanumeric()).any(|word| {
            let stem = word.trim_end_matches(|c: char| c.is_ascii_digit());
            // A longer word may be joined to another, as in `valloss` and `runtime`.
            known.split(' ').any(|known| {
                [word, stem, stem.trim_end_matches('s')]
                    .iter()
                    .any(|form| *form == known || known.len() > 3 && form.ends_with(known))
            })
        })
    };
    let spaced = name.replace([' ', '-', '(', ')'], "_").replace('/', "_per_") + "_";
    let is_rate = has(RATE_WORDS)
        || ["s", "sec", "second"].iter().any(|unit| spaced.contains(&format!("_per_{unit}_")));
    let is_time = has(TIME_WORDS)
        || spaced.starts_with("ms_per_")
        || spaced.contains("_ms_per_")
        || spaced.trim_end_matches('_').ends_with("_ms");
    match (has(LOWER_WORDS), has(HIGHER_WORDS), is_time) {
        _ if has("loss") => (Some(Better::Lower), false),
        (false, false, _) if is_rate => (Some(Better::Higher), true),
        (false, false, true) => (Some(Better::Lower), true),
        (true, false, _) => (Some(Better::Lower), false),
        (false, true, false) => (Some(Better::Higher), false),
        _ => (None, false),
    }
}

impl Metric {
    pub fn new(name: &str, rule: &Rule) -> Result<Self> {
        let (implied, is_speed) = implied_by(&name.to_lowercase());
        let better = rule.better.as_ref().map(|better| better.0).or(implied).ok_or_else(|| {
            Failure::input(
                format!("it is not clear whether a lower `{name}` is better"),
                format!("write {name}:lower or {name}:higher"),
            )
        })?;
        Ok(Self {
            name: name.into(),
            better,
            within_pct: rule.within.as_ref().map(|within| within.0),
            is_speed,
            pattern: rule.pattern.clone(),
            file: rule.file.clone(),
            take: rule.take,
            is_guess: false,
        })
    }
}

/// The flags that choose metrics.
#[derive(clap::Args, Clone, Debug, Default)]
#[group(skip)]
pub struct MetricArgs {
    /// A metric to compare: NAME:lower or NAME:higher, with an optional limit such as :2%. Repeatable [default: the job file's, or common ones]
    #[arg(long = "metric", value_name = "NAME:WAY", help_heading = "Metrics")]
    metrics: Vec<MetricFlag>,
    /// Find a metric by a regular expression, whose first group is the number
    #[arg(long, value_name = "NAME=REGEX", help_heading = "Metrics")]
    pattern: Vec<String>,
    /// Read a run's metrics from this output, and not from its log
    #[arg(long, value_name = "PATH", help_heading = "Metrics")]
    metrics_file: Option<String>,
}

/// The metrics to compare. Flags replace the job file's list, but a metric that both name keeps its other settings.
pub fn choose_metrics(args: &MetricArgs, of_job: &BTreeMap<String, Rule>) -> Result<Vec<Metric>> {
    let over_job = |MetricFlag(name, rule): &MetricFlag| {
        let known = of_job.get(name).cloned().unwrap_or_default();
        (
            name.clone(),
            Rule {
                better: rule.better.clone().or(known.better),
                within: rule.within.clone().or(known.within),
                ..known
            },
        )
    };
    let mut rules: Vec<(String, Rule)> = if args.metrics.is_empty() {
        of_job.clone().into_iter().collect()
    } else {
        args.metrics.iter().map(over_job).collect()
    };
    for pattern in &args.pattern {
        let named = rules
            .iter_mut()
            .find_map(|(name, rule)| Some((pattern.strip_prefix(&format!("{name}="))?, rule)));
        let (regex, rule) = named.ok_or_else(|| {
            Failure::input(
                "--pattern must start with the name of a metric that is compared",
                "write --metric NAME:lower --pattern 'NAME=REGEX'",
            )
        })?;
        rule.pattern = Some(regex.into());
    }
    let is_guess = rules.is_empty();
    if is_guess {
        rules = DEFAULT_METRICS.map(|name| (name.to_owned(), Rule::default())).into();
    }
    let metric = |(name, rule): &(String, Rule)| {
        Metric::new(name, rule).map(|metric| Metric {
            is_guess,
            file: args.metrics_file.clone().or(metric.file),
            ..metric
        })
    };
    rules.iter().map(metric).collect()
}
