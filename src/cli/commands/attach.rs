//! `attach`: follows a run to its end, as if it had been started in this terminal.

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::ledger::State;
use crate::run::viewer::forward;
use crate::util::Result;

/// The arguments of `attach`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    #[arg(default_value = "last")]
    run: String,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    // Only `shown` prints the job's output. `opened` may come to supervise the run, and would print it a second time.
    let opened = context.without_job_output().find_and_check_account(&args.run).await?;
    let shown = context.find(&opened.handle.run().id)?.handle;
    let viewer = shown.viewer();
    let handle = &opened.handle;
    if handle.run().state == State::Running {
        opened.require_key()?;
    }
    let listener = if handle.run().state == State::Running {
        forward::listen(&handle.run()).await?
    } else {
        None
    };
    signals::forward_to(handle);
    let follow = async { tokio::join!(viewer.show_log(true), opened.wait_until_over()) };
    tokio::select! {
        biased;
        _ = follow => {}
        () = handle.interrupted(|seen| seen.hung_up) => handle.update(|run| run.detached = true),
        never = handle.viewer().pass_interrupts_on() => match never {},
        never = viewer.forward(listener) => match never {},
    }
    opened.restart_guardian();
    Ok(context.conclude(handle))
}
