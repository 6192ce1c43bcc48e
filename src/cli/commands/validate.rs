//! `validate`: tests whether moving a job to another GPU is safe and cheaper.

use std::path::PathBuf;

use serde_json::json;

use super::compare::{CriteriaArgs, describe, exit_of};
use crate::cli::Context;
use crate::cli::job_args::JobArgs;
use crate::cli::launch::LaunchArgs;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::cli::ui::terminal::Shown;
use crate::compare::Advice;
use crate::job::settings::Where;
use crate::ledger::validation::Validation;
use crate::util::typed::Count;
use crate::util::{Result, text};
use crate::workflow::migration::plan::Plan;
use crate::workflow::migration::report;
use crate::workflow::migration::validate::{ReportFiles, ValidationOptions, validate};

/// The arguments of `validate`.
#[derive(clap::Args)]
pub struct Args {
    /// The GPU to move to. To rank several, repeat the flag or separate them with commas
    #[arg(long, value_name = "GPU", value_delimiter = ',', required = true)]
    to: Vec<String>,
    /// The GPU that the job runs on now [default: the job file's]
    #[arg(long, value_name = "GPU")]
    from: Option<String>,
    /// Where the baseline runs, with the values of --on. Give its price there with --price or --baseline-price [default: where the candidate runs]
    #[arg(long, value_name = "WHERE", conflicts_with = "baseline")]
    from_on: Option<Where>,
    /// A past run, log or metrics file to use as the baseline, so that only the candidate is rented. Repeat the flag for repeated measurements
    #[arg(long, value_name = "RUN|FILE")]
    baseline: Vec<String>,
    /// Measure the baseline again, even if an earlier measurement could be reused
    #[arg(long, conflicts_with = "baseline")]
    remeasure: bool,
    /// A TOML file with the phases and limits [default: the built-in validations/migration.toml]
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
    /// How many times the baseline and each candidate run the job [default: 1]
    #[arg(long, value_name = "N")]
    repeats: Option<Count>,
    /// How often the job runs in a year, for calculating the yearly saving [default: 100]
    #[arg(long, value_name = "N")]
    runs_per_year: Option<u32>,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    criteria: CriteriaArgs,
    #[command(flatten)]
    launch: LaunchArgs,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let context = &context.showing(Shown::All);
    let options = ValidationOptions {
        plan: Plan::load(args.plan.as_deref())?,
        job: args.job.request(context)?,
        launch: args.launch.options(),
        criteria: args.criteria.criteria(),
        metrics: args.criteria.metrics,
        to: args.to,
        from: args.from,
        from_on: args.from_on,
        baseline: args.baseline,
        remeasure: args.remeasure,
        repeats: args.repeats.map(|repeats| repeats.0),
        runs_per_year: args.runs_per_year,
    };
    let outcome = validate(context, &options, &args.launch.user_controls()).await?;
    Ok(present(context, &outcome.record, outcome.report).failing(outcome.failure))
}

fn present(context: &Context, validation: &Validation, reports: Option<ReportFiles>) -> Output {
    let best = &validation.ranking[0];
    for warning in &best.comparison.warnings {
        context.terminal.warn(warning);
    }
    let recommendation = best.recommendation();
    let more = json!({
        "not_checked": validation.not_checked,
        "validation": validation.id, "simulated": validation.simulated, "phases": validation.phases, "ranking": validation.ranking,
        "cost_usd": validation.cost_usd, "payback": validation.payback(),
        "report": reports.as_ref().map(|ReportFiles { markdown, html }| json!({ "markdown": markdown.to_string_lossy(), "html": html.to_string_lossy() })),
    });
    let ranking = (validation.ranking.len() > 1)
        .then(|| table(report::RANKING_HEADER, report::ranking_rows(validation)));
    let parts = [
        Some(table(report::PHASE_HEADER, report::phase_rows(validation))),
        ranking,
        Some(describe(&best.comparison, &recommendation)),
        Some(report::payback(validation)),
    ];
    let can_adopt = recommendation.advice == Advice::Move
        && validation.job_file.is_some()
        && !validation.simulated;
    let next = if can_adopt {
        format!(" `gpudeploy adopt` switches the job file to {}.", best.gpu)
    } else {
        String::new()
    };
    let closing = reports.map(|files| format!("The report is {}.{next}", files.html.display()));
    Output {
        exit: exit_of(best.comparison.verdict),
        closing,
        ..Output::new(json!(best), text::join(parts.into_iter().flatten(), "\n\n"))
            .with(more)
            .with(json!(recommendation))
    }
}
