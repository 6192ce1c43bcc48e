//! `choose`: finds the GPU on which a run of the job costs least.

use std::time::Duration;

use serde_json::json;

use crate::cli::Context;
use crate::cli::job_args::JobArgs;
use crate::cli::launch::LaunchArgs;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::cli::ui::terminal::Shown;
use crate::util::Result;
use crate::util::text::{self, or_dash};
use crate::util::time::show_duration;
use crate::workflow::choose::ranking::{Ranked, Standing};
use crate::workflow::choose::{ChoiceOutcome, choose};

/// The arguments of `choose`.
#[derive(clap::Args)]
#[command(
    after_help = "--max-cost is for all the GPUs together. --max-time is for each of them, and is 10m by default."
)]
pub struct Args {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    launch: LaunchArgs,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let context = &context.showing(Shown::Warnings);
    let request = args.job.request(context)?;
    let outcome =
        choose(context, &request, &args.launch.options(), &args.launch.user_controls()).await?;
    for ranked in &outcome.ranking {
        if let Some(why) = &ranked.slow_host {
            context.terminal.warn(&format!(
                "the time on {} is that of a slow host, and is not kept: {why}",
                ranked.gpu
            ));
        }
    }
    let json = json!({
        "choice": outcome.id, "ranking": outcome.ranking, "cost_usd": outcome.cost, "simulated": outcome.simulated,
        "measured": if outcome.is_of_trial { "trial" } else { "command" },
    });
    let per_run = if outcome.is_of_trial { "per trial" } else { "per run" };
    let mut text =
        table(["GPU", "per hour", "time", per_run, "detail"], outcome.ranking.iter().map(cells));
    if outcome.simulated {
        text += "\n\nSIMULATED: these times say nothing about real GPUs.";
    }
    Ok(Output { closing: Some(summary(&outcome)), ..Output::new(json, text) }
        .failing(outcome.failure))
}

fn cells(ranked: &Ranked) -> [String; 5] {
    let over = if ranked.status == Standing::Beaten { "over " } else { "" };
    let time = ranked.seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    [
        ranked.gpu.clone(),
        or_dash(ranked.usd_per_hour),
        or_dash(time.map(|time| format!("{over}{}", show_duration(time)))),
        or_dash(ranked.cost_per_run_usd.map(|cost| format!("{over}{cost}"))),
        text::excerpt(&ranked.detail),
    ]
}

fn summary(outcome: &ChoiceOutcome) -> String {
    let (title, verb) = if outcome.simulated {
        ("SIMULATED choice", "would have cost")
    } else {
        ("Choice", "cost")
    };
    let spent = format!("{title} {} {verb} {}.", outcome.id, outcome.cost);
    let Some(best) = outcome.ranking.first().filter(|_| outcome.failure.is_none()) else {
        return spent;
    };
    let next = if !outcome.allowed.is_empty() && !outcome.allowed.contains(&best.gpu) {
        format!("The job names another GPU, so run it with --gpu-type {}.", text::quote(&best.gpu))
    } else if outcome.simulated {
        "Only rehearsals will use this result.".into()
    } else {
        "`plan` and `run` now try it first.".into()
    };
    let doubt = match outcome.ranking.iter().any(|ranked| ranked.status == Standing::NotMeasured) {
        true => ", of the GPUs that were measured",
        false => "",
    };
    format!("{spent} A run costs least on {}{doubt}. {next}", best.gpu)
}
