//! `exec`: runs a command on a run's pod.

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::{session, signals};
use crate::protocol::stream::{ProcessOrder, Program};
use crate::run::RunHandle;
use crate::util::{Exit, Result};

/// As a shell reports Ctrl-C.
pub const INTERRUPTED: i32 = 130;

/// The arguments of `exec`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    run: String,
    /// Pass on standard input. Without this, the program gets none
    #[arg(short, long)]
    interactive: bool,
    /// The program to run and its arguments. It runs in the job's folder and environment. For a shell line, use `sh -c '…'`
    #[arg(last = true, required = true, value_name = "PROGRAM ARGS")]
    argv: Vec<String>,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let handle = context.find_and_check_account(&args.run).await?.handle;
    signals::forward_to(&handle);
    let code = if args.interactive {
        let order = ProcessOrder {
            program: Program::Argv(args.argv),
            ends_with_stream: true,
            ..ProcessOrder::default()
        };
        session::run(&handle, order, false, context.terminal.reserves_stdout)
            .await?
            .unwrap_or(INTERRUPTED)
    } else {
        handle.viewer().exec(&args.argv).await?
    };
    Ok(conclude(&handle, code))
}

/// The result of a command or a shell that exited with this code.
pub fn conclude(handle: &RunHandle, code: i32) -> Output {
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
    Output {
        exit,
        closing,
        ..Output::new(json!({ "run": run.id, "exit_code": code, "simulated": run.simulated }), "")
    }
}
