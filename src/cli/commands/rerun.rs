//! `rerun`: runs the job of an earlier run again, with its files as they were.

use super::run::{StartArgs, start, unstarted};
use crate::cli::Context;
use crate::cli::launch::LaunchArgs;
use crate::cli::ui::output::Output;
use crate::job::settings::Settings;
use crate::run::rerun;
use crate::util::Result;

/// The arguments of `rerun`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    run: String,
    /// Rent a real pod, although the run was a rehearsal
    #[arg(long, conflicts_with = "rehearsal")]
    for_real: bool,
    /// Continue even if the program is judged unable to run
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    launch: LaunchArgs,
    #[command(flatten)]
    start: StartArgs,
}

pub async fn run(context: &Context, mut args: Args) -> Output {
    repeat(context, &mut args)
        .await
        .unwrap_or_else(|failure| unstarted(failure, args.launch.rehearse))
}

async fn repeat(context: &Context, args: &mut Args) -> Result<Output> {
    let earlier = context.ledger()?.find(&args.run)?;
    if earlier.is_rehearsal && !args.for_real && !args.launch.rehearse {
        context.note(&format!(
            "run {} was a rehearsal, and so is this; --for-real rents a pod",
            earlier.id
        ));
        args.launch.rehearse_as(&earlier);
    }
    let prepared = rerun::prepare(context, &earlier, args.settings.clone(), args.force).await?;
    context.warn_of_strangers(&prepared);
    start(context, prepared, &args.launch, &args.start, Some(&earlier)).await
}
