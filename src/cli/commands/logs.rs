//! `logs`: prints the output of a run's job.

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::util::Result;

/// The arguments of `logs`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    #[arg(default_value = "last")]
    run: String,
    /// Keep printing until the run is over. Ctrl-C leaves the job running
    #[arg(long, short)]
    follow: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let opened = context.find_and_check_account(&args.run).await?;
    if args.follow {
        opened.restart_guardian();
    }
    opened.handle.viewer().show_log(args.follow).await;
    let run = opened.handle.run();
    let closing = run.simulated.then(|| format!("(run {} is simulated)", run.id));
    Ok(Output {
        closing,
        ..Output::new(json!({ "run": run.id, "state": run.state, "simulated": run.simulated }), "")
    })
}
