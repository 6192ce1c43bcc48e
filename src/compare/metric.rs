//! What is measured, and which way is better.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::names::implied_by;
use super::readings::Binding;
use crate::util::typed::{Percent, typed, written_as};
use crate::util::{Failure, Result};

/// Whether a lower or a higher value of a metric is better.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Better {
    Lower,
    Higher,
    /// A change either way is worse.
    Same,
}

typed! {
    Direction(Better) = |text: &str| match text.trim().to_lowercase().as_str() {
        "lower" => Ok(Better::Lower),
        "higher" => Ok(Better::Higher),
        "same" => Ok(Better::Same),
        _ => Err(format!("`{text}` is not lower, higher or same")),
    };
}

written_as! {
    Direction = |better| format!("{:?}", better.0);
}

/// Which of the values that a run reports is compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Take {
    #[default]
    Last,
    Best,
    Mean,
}

/// One entry of a job file's `[metrics]`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
            Err("write it as NAME:lower, NAME:higher or NAME:same".into())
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
    /// The user named no metric. Until it is bound, this one stands for all the usual ones.
    pub is_guess: bool,
    /// Set by [`super::Readings::bind`].
    pub binding: Option<Binding>,
}

impl Metric {
    pub fn new(name: &str, rule: &Rule) -> Result<Self> {
        let (implied, is_speed) = implied_by(name);
        let better = rule.better.as_ref().map(|better| better.0).or(implied).ok_or_else(|| {
            Failure::input(
                format!("it is not clear whether a lower `{name}` is better"),
                format!("write {name}:lower, {name}:higher or {name}:same"),
            )
        })?;
        if better == Better::Same && rule.take == Take::Best {
            return Err(Failure::input(
                format!("`{name}` should stay the same, so it has no best value"),
                "take its last value or its mean",
            ));
        }
        Ok(Self {
            name: name.into(),
            better,
            within_pct: rule.within.as_ref().map(|within| within.0),
            is_speed,
            pattern: rule.pattern.clone(),
            file: rule.file.clone(),
            take: rule.take,
            is_guess: false,
            binding: None,
        })
    }

    /// Whether a regular expression finds it, and not its name.
    pub(super) fn has_finder(&self) -> bool {
        self.pattern.is_some() || self.name == "it/s"
    }
}

/// The flags that choose metrics.
#[derive(clap::Args, Clone, Debug, Default)]
#[group(skip)]
pub struct MetricArgs {
    /// A metric to compare: NAME:lower, NAME:higher or NAME:same, with an optional limit such as :2%. Repeatable [default: the job file's, or common ones]
    #[arg(long = "metric", value_name = "NAME:WAY", help_heading = "Metrics")]
    metrics: Vec<MetricFlag>,
    /// Find a metric by a regular expression, whose first group is the number
    #[arg(long, value_name = "NAME=REGEX", help_heading = "Metrics")]
    pattern: Vec<String>,
    /// Read a run's metrics from this output, and not from its log. It may be a folder of TensorBoard event files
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
        rules = vec![("loss".into(), Rule::default())];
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
