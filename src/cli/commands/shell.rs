//! `shell`: opens a shell on a run's pod.

use super::exec;
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::{session, signals};
use crate::protocol::stream::ProcessOrder;
use crate::run::RunHandle;
use crate::util::Result;
use crate::util::text::simulated_mark;
use crate::util::time::show_duration;

/// The arguments of `shell`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    #[arg(default_value = "last")]
    run: String,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let opened = context.find(&args.run)?;
    opened.restart_guardian();
    signals::forward_to(&opened.handle);
    open(context, &opened.handle).await
}

/// Ends with a line that says what the pod goes on costing.
pub async fn open(context: &Context, handle: &RunHandle) -> Result<Output> {
    handle.viewer().enter_pod()?;
    let run = handle.run();
    context.terminal.clear();
    context.say(&format!(
        "Shell on run {}{}. Leaving it does not end the pod.",
        run.id,
        simulated_mark(run.simulated)
    ));
    let code =
        session::run(handle, ProcessOrder::default(), true, context.terminal.reserves_stdout)
            .await?;
    let mut output = exec::conclude(
        handle,
        code.unwrap_or(if handle.interrupts.borrow().any() { exec::INTERRUPTED } else { 0 }),
    );
    let run = handle.refresh();
    let idle = run
        .job
        .on_pod
        .idle_limit
        .map(|limit| format!(" It ends after {} idle.", show_duration(limit)));
    let how_to_end = run
        .reachable_pod()
        .map(|_| format!("{} `gpudeploy down {}` ends it now.", idle.unwrap_or_default(), run.id));
    output.closing = Some(run.summary(handle.now()) + &how_to_end.unwrap_or_default());
    Ok(output)
}
