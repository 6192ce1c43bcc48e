//! `plan`: shows the pod that `run` would rent, its fallbacks, and the GPUs that were left out.

mod left_out;
mod text;

use console::Term;
use serde_json::json;

use self::text::PlanText;
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::wrap;
use crate::run::uploads::idle::Forecast;
use crate::util::Result;
use crate::workflow::migration::evidence::consult_ledger;

/// The arguments of `plan`. It accepts all those of `run`.
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// List every fallback, and every GPU that was left out with the reason
    #[arg(long)]
    all: bool,
    /// Use no network: take prices from the built-in list, and judge an image by its name
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    run: super::run::Args,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let is_rehearsal = args.run.launch.rehearse;
    let mut prepared = args.run.job.request(context)?.prepare(context, args.offline).await?;
    consult_ledger(context, &mut prepared, is_rehearsal)?;
    let (mut plan, prices_date) = context.plan(&mut prepared, args.offline || is_rehearsal).await?;
    let transfer = Forecast::of(context, &prepared.job, plan.candidates.first()).await?;
    plan.warnings.extend(transfer.warning(&prepared.caps));
    for warning in &plan.warnings {
        context.terminal.warn(warning);
    }
    let prices_date = prices_date.as_deref();
    let json = json!({
        "prices": if prices_date.is_none() { "live" } else { "snapshot" },
        "prices_date": prices_date,
        "candidates": plan.candidates,
        "rejected": plan.rejected,
        "notes": plan.notes,
        "warnings": plan.warnings,
        "transfer": transfer,
        "inputs": prepared.job.on_pod.inputs,
        "disk_gb": prepared.job.disk_gb,
    });
    let width = wrap::width_of(&Term::stdout());
    let text = PlanText {
        plan: &plan,
        prepared: &prepared,
        transfer: &transfer,
        prices_date,
        has_key: matches!(prepared.job.target.site.find_account(), Ok(Some(_))),
        shows_all: args.all,
        width,
    };
    let refusal = plan.candidates.is_empty().then(|| plan.refusal_without_plan_hint());
    Ok(Output::new(json, text.render()).failing(refusal))
}
