//! `exec`: runs a command on a run's pod.

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::util::{Exit, Result};

/// The arguments of `exec`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    run: String,
    /// The program to run and its arguments. It runs in the job's folder and environment, with no input. For a shell line, use `sh -c '…'`
    #[arg(last = true, required = true, value_name = "PROGRAM ARGS")]
    argv: Vec<String>,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let handle = context.find_and_check_account(&args.run).await?.handle;
    signals::forward_to(&handle);
    let code = handle.viewer().exec(&args.argv).await?;
    let run = handle.run();
    let exit = match code {
        0 => Exit::Success,
        _ if handle.interrupts.borrow().stops > 0 => Exit::Interrupted,
        _ => Exit::Failed,
    };
    let notes = [
        (code != 0).then(|| format!("the command exited with code {code}")),
        run.simulated.then(|| format!("run {} is simulated", run.id)),
    ];
    let closing = notes
        .into_iter()
        .flatten()
        .reduce(|a, b| format!("{a}; {b}"))
        .map(|notes| format!("({notes})"));
    Ok(Output {
        exit,
        closing,
        ..Output::new(json!({ "run": run.id, "exit_code": code, "simulated": run.simulated }), "")
    })
}
