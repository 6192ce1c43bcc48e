//! `compare`: compares the metrics and cost of runs or logs with a baseline.

use serde_json::json;

use crate::cli::Context;
use crate::cli::job_args::find_job_file;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::compare::{Comparison, MetricArgs, Recommendation, Verdict, choose_metrics};
use crate::job::job_file::read_job_file;
use crate::util::typed::{Money, Percent};
use crate::util::{Exit, Result, text};
use crate::workflow::migration::criteria::{Criteria, DEFAULT_LIMITS};
use crate::workflow::migration::measure;
use crate::workflow::migration::report::{METRIC_HEADER, metric_rows};

/// The flags that set the limits of a comparison, which `validate` shares.
#[derive(clap::Args)]
#[group(skip)]
pub struct CriteriaArgs {
    #[command(flatten)]
    pub metrics: MetricArgs,
    /// How much worse a metric may be, unless it has a limit of its own [default: 5%]
    #[arg(long, value_name = "PERCENT", help_heading = "Metrics")]
    within: Option<Percent>,
    /// How much slower the candidate may be [default: 5%, or the plan's in `validate`]
    #[arg(long, value_name = "PERCENT", help_heading = "Metrics")]
    speed_within: Option<Percent>,
    /// Fail unless a run of the candidate costs at least this much less
    #[arg(long, value_name = "PERCENT", help_heading = "Metrics")]
    min_saving: Option<Percent>,
    /// The baseline's price per hour [default: what its run was billed]
    #[arg(long, value_name = "USD", help_heading = "Metrics")]
    baseline_price: Option<Money>,
    /// The candidate's price per hour [default: what its run was billed]
    #[arg(long, value_name = "USD", help_heading = "Metrics")]
    candidate_price: Option<Money>,
}

impl CriteriaArgs {
    pub fn criteria(&self) -> Criteria {
        let percent = |flag: &Option<Percent>| flag.as_ref().map(|percent| percent.0);
        let dollars = |flag: &Option<Money>| flag.as_ref().map(|price| price.0);
        Criteria {
            quality_pct: percent(&self.within),
            speed_pct: percent(&self.speed_within),
            min_saving_pct: percent(&self.min_saving),
            baseline_price: dollars(&self.baseline_price),
            candidate_price: dollars(&self.candidate_price),
        }
    }
}

/// The arguments of `compare`.
#[derive(clap::Args)]
#[command(
    override_usage = "gpudeploy compare [OPTIONS] --baseline <RUN|FILE>...\n       --candidate <RUN|FILE>..."
)]
pub struct Args {
    /// The run, log or metrics file to compare with. Give several for repeated measurements
    #[arg(long, value_name = "RUN|FILE", required = true, num_args = 1..)]
    baseline: Vec<String>,
    /// The run, log or metrics file to judge. Give several for repeated measurements
    #[arg(long, value_name = "RUN|FILE", required = true, num_args = 1..)]
    candidate: Vec<String>,
    #[command(flatten)]
    criteria: CriteriaArgs,
    /// Print the table as CSV
    #[arg(long)]
    csv: bool,
}

pub fn exit_of(verdict: Verdict) -> Exit {
    match verdict {
        Verdict::Pass => Exit::Success,
        Verdict::Inconclusive => Exit::Unsure,
        Verdict::Fail => Exit::Failed,
    }
}

pub fn describe(comparison: &Comparison, recommendation: &Recommendation) -> String {
    let rows =
        metric_rows(comparison).next().map(|_| table(METRIC_HEADER, metric_rows(comparison)));
    let verdict = format!(
        "{}{}: {}",
        if comparison.simulated { "SIMULATED " } else { "" },
        comparison.verdict.word(),
        text::excerpt(&comparison.reason)
    );
    let advice = match comparison.verdict {
        // The reason is the verdict's own.
        Verdict::Fail => recommendation.advice.word().into(),
        _ if recommendation.reason == comparison.reason => recommendation.advice.word().into(),
        _ => format!("{}; {}", recommendation.advice.word(), recommendation.reason),
    };
    let ending = [format!("recommendation: {advice}"), verdict];
    text::join(rows.into_iter().chain(comparison.notes.iter().cloned()).chain(ending), "\n")
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let job_metrics = find_job_file(None)?
        .map(|file| read_job_file(&file))
        .transpose()?
        .unwrap_or_default()
        .metrics;
    let metrics = choose_metrics(&args.criteria.metrics, &job_metrics)?;
    let baseline = measure::samples(context, &args.baseline, &metrics)?;
    let candidate = measure::samples(context, &args.candidate, &metrics)?;
    let comparison =
        args.criteria.criteria().judge(&baseline, &candidate, &metrics, DEFAULT_LIMITS);
    for warning in &comparison.warnings {
        context.terminal.warn(warning);
    }
    let recommendation = Recommendation::of(&comparison);
    let text = if args.csv { as_csv(&comparison) } else { describe(&comparison, &recommendation) };
    Ok(Output {
        wraps: !args.csv,
        exit: exit_of(comparison.verdict),
        ..Output::new(json!(comparison), text).with(json!(recommendation))
    })
}

fn as_csv(comparison: &Comparison) -> String {
    let header =
        ["name", "baseline", "candidate", "change_pct", "within_pct", "verdict", "simulated"]
            .map(String::from);
    let rows = comparison.metrics.iter().chain(&comparison.time).map(|row| {
        let [baseline, candidate, change] = [row.baseline, row.candidate, row.change_pct]
            .map(|value| value.map(|value| value.to_string()).unwrap_or_default());
        [
            row.name.clone(),
            baseline,
            candidate,
            change,
            row.within_pct.to_string(),
            row.verdict.word().into(),
            comparison.simulated.to_string(),
        ]
    });
    text::csv([header].into_iter().chain(rows))
}
