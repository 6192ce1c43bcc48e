//! `attach`.

use crate::cli::Context;
use crate::cli::context::Opened;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::ledger::State;
use crate::run::viewer::forward;
use crate::run::{Role, supervise};
use crate::util::Result;

#[derive(clap::Args)]
pub struct Args {
    /// An id, a unique prefix, a name, or `last`
    #[arg(default_value = "last")]
    run: String,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    // The log is shown through one handle, whoever supervises; this other one stays quiet about it.
    let opened = context.without_job_output().visit(&args.run).await?;
    let viewer = context.find(&opened.handle.run().id)?.handle;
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
    let pass_on_stops = async {
        handle.interrupted(|seen| seen.stops > 0).await;
        handle.request_stop().await;
        handle.interrupted(|seen| seen.stops > 1).await;
        handle.end_now().await;
        std::future::pending().await
    };
    let follow = async { tokio::join!(viewer.show_log(true), see_through(&opened)) };
    tokio::select! {
        biased;
        _ = follow => {}
        () = handle.interrupted(|seen| seen.hung_up) => handle.update(|run| run.detached = true),
        never = pass_on_stops => never,
        never = viewer.forward(listener) => match never {},
    }
    opened.revive_guardian();
    Ok(context.conclude(handle))
}

/// Returns once the run is over, supervising it from here if no other process does, or once that one dies.
pub async fn see_through(opened: &Opened) {
    let handle = &opened.handle;
    let _lock = tokio::select! {
        biased;
        () = handle.settled() => return,
        lock = opened.workspace.lock() => lock,
    };
    opened.revive_guardian();
    match handle.refresh().state {
        State::Running => supervise(handle, Role::TakeOver { may_rent: true }).await,
        _ => handle.finish(handle.run().failure.clone()).await,
    }
}
