//! `selftest`: tests gpudeploy against the user's real account.

use serde_json::json;

use crate::cli::Context;
use crate::cli::launch::{ImageFlag, LaunchArgs, can_ask, parse_cloud};
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::provider::Site;
use crate::util::typed::Money;
use crate::util::{Failure, Result};
use crate::workflow::UserControls;
use crate::workflow::selftest::findings::{self, Item, Status};
use crate::workflow::selftest::{self, SelftestOptions, SelftestOutcome};

/// The arguments of `selftest`.
#[derive(clap::Args)]
pub struct Args {
    /// The cloud to test: runpod or vast
    #[arg(long, value_name = "CLOUD", default_value_t, value_parser = parse_cloud)]
    on: Site,
    /// The GPU to rent [default: the cheapest]
    #[arg(long, value_name = "NAME")]
    gpu_type: Vec<String>,
    /// The most to spend, on all pods together
    #[arg(long, value_name = "USD", default_value = "0.25")]
    max_cost: Money,
    /// Rehearse for free on this machine, with a simulated provider and GPU
    #[arg(
        long,
        default_value_if("rehearse_image", clap::builder::ArgPredicate::IsPresent, "true")
    )]
    rehearse: bool,
    #[command(flatten)]
    image: ImageFlag,
    /// Do not ask before renting
    #[arg(long, short)]
    yes: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let launch = LaunchArgs::new(args.rehearse, args.image, args.yes);
    let options = SelftestOptions {
        site: args.on,
        gpu_types: args.gpu_type,
        max_cost: args.max_cost.0,
        launch: launch.options(),
    };
    // Other commands rent without asking when there is no terminal. This one never does.
    let confirm = || {
        if !(args.yes || args.rehearse || can_ask()) {
            return Err(Failure::input(
                "selftest asks before it rents, and there is no terminal to ask on",
                "pass --yes",
            ));
        }
        launch.confirm()
    };
    let user = UserControls { confirm: Box::new(confirm), ..launch.user_controls() };
    let outcome = selftest::run(context, &options, &user).await;
    let output = if outcome.runs.is_empty() {
        Output::new(json!({ "simulated": args.rehearse }), "")
    } else {
        report(&outcome, &options.site)
    };
    Ok(output.failing(outcome.failure))
}

fn report(outcome: &SelftestOutcome, site: &Site) -> Output {
    let SelftestOutcome { findings, runs, cost, .. } = outcome;
    let untried = Status::Untried.because("no pod got that far");
    let mut items = Vec::new();
    let mut rows = Vec::new();
    for &item in Item::all_for(site) {
        let found = findings.get(&item).unwrap_or(&untried);
        let consequence = item.consequence().filter(|_| found.status == Status::Failed);
        items.push(json!({
            "item": item, "question": item.question(), "status": found.status,
            "detail": found.detail, "consequence": consequence,
        }));
        let detail = match consequence {
            Some(consequence) => format!("{}. So {consequence}", found.detail),
            None => found.detail.clone(),
        };
        rows.push([item.question().into(), format!("{:?}", found.status).to_lowercase(), detail]);
    }
    let simulated =
        runs.iter().any(|run| run.simulated || !run.job.target.site.is_real(&run.endpoint));
    let version = env!("CARGO_PKG_VERSION");
    let closing = if simulated {
        format!(
            "SIMULATED: this says nothing about the real {}. It would have cost {cost}.",
            site.title()
        )
    } else {
        format!("It cost {cost}, with gpudeploy {version}. This report contains no secret.")
    };
    let text = format!("{}\n\n{closing}", table(["ITEM", "RESULT", "WHAT WAS SEEN"], rows));
    let ids: Vec<&str> = runs.iter().map(|run| run.id.as_str()).collect();
    let json = json!({ "items": items, "simulated": simulated, "cost_usd": cost, "runs": ids, "version": version });
    Output { exit: findings::verdict(findings, Item::all_for(site)), ..Output::new(json, text) }
}
