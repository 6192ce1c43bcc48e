//! `compare`, and the flags that `validate` shares with it.

use std::path::Path;

use serde_json::json;

use super::plan::find_job_file;
use crate::cli::Context;
use crate::cli::ui::output::{Output, table};
use crate::compare::{
    Comparison, Limits, Metric, MetricArgs, Sample, Verdict, choose_metrics, compare,
};
use crate::job::job_file::read_job_file;
use crate::util::typed::{Money, Percent};
use crate::util::{Exit, Failure, Result, text};
use crate::workflow::migration::measure;
use crate::workflow::migration::report::{METRIC_HEADER, metric_rows};

pub const USUAL_LIMITS: Limits = Limits { quality_pct: 5.0, speed_pct: 5.0, min_saving_pct: None };

#[derive(clap::Args)]
#[group(skip)]
pub struct Criteria {
    #[command(flatten)]
    pub metrics: MetricArgs,
    /// How much worse a metric may be, unless it has a limit of its own [default: 5%]
    #[arg(long, value_name = "PERCENT", help_heading = "Metrics")]
    within: Option<Percent>,
    /// How much slower the candidate may be [default: 5%, or the plan's in `validate`]
    #[arg(long, value_name = "PERCENT", help_heading = "Metrics")]
    speed_within: Option<Percent>,
    /// Fail unless each run costs this much less
    #[arg(long, value_name = "PERCENT", help_heading = "Metrics")]
    min_saving: Option<Percent>,
    /// Per hour [default: what a run was billed]
    #[arg(long, value_name = "USD", help_heading = "Metrics")]
    baseline_price: Option<Money>,
    #[arg(long, value_name = "USD", help_heading = "Metrics")]
    candidate_price: Option<Money>,
}

impl Criteria {
    pub fn has_candidate_price(&self) -> bool {
        self.candidate_price.is_some()
    }

    /// Where prices were given, it also says what the real ones would make of it.
    pub fn judge(
        &self,
        baseline: &[Sample],
        candidate: &[Sample],
        metrics: &[Metric],
        usual: Limits,
    ) -> Comparison {
        let or = |flag: &Option<Percent>| flag.as_ref().map(|percent| percent.0);
        let limits = Limits {
            quality_pct: or(&self.within).unwrap_or(usual.quality_pct),
            speed_pct: or(&self.speed_within).unwrap_or(usual.speed_pct),
            min_saving_pct: or(&self.min_saving).or(usual.min_saving_pct),
        };
        let priced = |samples: &[Sample], price: &Option<Money>| {
            let at = |sample: &Sample| Sample {
                usd_per_hour: price.as_ref().map(|price| price.0).or(sample.usd_per_hour),
                ..sample.clone()
            };
            samples.iter().map(at).collect::<Vec<_>>()
        };
        let mut found = compare(
            &priced(baseline, &self.baseline_price),
            &priced(candidate, &self.candidate_price),
            metrics,
            limits,
        );
        let as_rented = compare(baseline, candidate, &[], limits);
        if let Some(words) = as_rented
            .saving_in_words()
            .filter(|_| as_rented.hourly_saving_pct != found.hourly_saving_pct)
        {
            found.notes.push(format!(
                "Those prices were given. At the ones that it was rented for, {words}."
            ));
        }
        found
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// A run, a log or a metrics file; repeat it for repeats
    #[arg(long, value_name = "RUN|FILE", required = true, num_args = 1..)]
    baseline: Vec<String>,
    /// The same, for the side that is judged
    #[arg(long, value_name = "RUN|FILE", required = true, num_args = 1..)]
    candidate: Vec<String>,
    #[command(flatten)]
    criteria: Criteria,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

pub fn samples(context: &Context, sources: &[String], metrics: &[Metric]) -> Result<Vec<Sample>> {
    let read = |source: &String| {
        if Path::new(source).exists() {
            return measure::file(Path::new(source), metrics);
        }
        let neither = |failure: Failure| Failure {
            message: format!("there is no file {}, and {}", text::excerpt(source), failure.message),
            ..failure
        };
        measure::run(&context.ledger()?.find(source).map_err(neither)?, &context.home, metrics)
    };
    let samples: Vec<Sample> = sources.iter().map(read).collect::<Result<_>>()?;
    match samples
        .iter()
        .enumerate()
        .find(|(index, sample)| samples[..*index].iter().any(|other| other.source == sample.source))
    {
        Some((_, twice)) => Err(Failure::input(
            format!("{} is named twice, which would hide the noise", twice.source),
            "name each repeat once",
        )),
        None => Ok(samples),
    }
}

pub fn exit_of(verdict: Verdict) -> Exit {
    match verdict {
        Verdict::Pass => Exit::Success,
        Verdict::Inconclusive => Exit::Unsure,
        Verdict::Fail => Exit::Failed,
    }
}

pub fn describe(found: &Comparison) -> String {
    let rows = metric_rows(found).next().map(|_| table(METRIC_HEADER, metric_rows(found)));
    let verdict = format!(
        "{}{}: {}",
        if found.simulated { "SIMULATED " } else { "" },
        found.verdict.word(),
        text::excerpt(&found.reason)
    );
    text::join(rows.into_iter().chain(found.notes.iter().cloned()).chain([verdict]), "\n")
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let of_job = find_job_file(None)?
        .map(|file| read_job_file(&file))
        .transpose()?
        .unwrap_or_default()
        .metrics;
    let metrics = choose_metrics(&args.criteria.metrics, &of_job)?;
    let (baseline, candidate) =
        (samples(context, &args.baseline, &metrics)?, samples(context, &args.candidate, &metrics)?);
    let found = args.criteria.judge(&baseline, &candidate, &metrics, USUAL_LIMITS);
    found.warnings.iter().for_each(|warning| context.terminal.warn(warning));
    let text = if args.csv { as_csv(&found) } else { describe(&found) };
    Ok(Output { exit: exit_of(found.verdict), ..Output::new(json!(found), text) })
}

fn as_csv(found: &Comparison) -> String {
    let header =
        ["name", "baseline", "candidate", "change_pct", "within_pct", "verdict", "simulated"]
            .map(String::from);
    let rows = found.metrics.iter().chain(&found.time).map(|row| {
        let [baseline, candidate, change] = [row.baseline, row.candidate, row.change_pct]
            .map(|value| value.map(|value| value.to_string()).unwrap_or_default());
        [
            row.name.clone(),
            baseline,
            candidate,
            change,
            row.within_pct.to_string(),
            row.verdict.word().into(),
            found.simulated.to_string(),
        ]
    });
    text::csv([header].into_iter().chain(rows))
}
