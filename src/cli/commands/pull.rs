//! `pull`: downloads a run's outputs, from its pod or its store.

use std::path::PathBuf;

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::signals;
use crate::ledger::State;
use crate::run::Interrupts;
use crate::run::outputs::{REPORT_FILE, mark_simulated, write_report};
use crate::util::text::simulated_mark;
use crate::util::{Cause, Exit, Failure, OrFail, Result, text};

/// The arguments of `pull`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    #[arg(default_value = "last")]
    run: String,
    /// The folder to download the outputs into [default: the run's own output folder]
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let opened = context.find_and_check_account(&args.run).await?;
    let run = opened.handle.run();
    let into = std::path::absolute(args.into.unwrap_or_else(|| run.outputs_dir.clone()))
        .or_fail("--into", "name a folder")?;
    let handle = &opened.handle;
    signals::forward_to(handle);
    let folder = opened.workspace.download_folder(&into, run.state == State::Running);
    // An interrupt is caught, so that the unfinished files are removed.
    let pulled = tokio::select! {
        biased;
        pulled = handle.viewer().pull(&folder, &into) => pulled,
        () = handle.interrupted(Interrupts::any) => {
            Err(Failure::new(Exit::Interrupted, Cause::Interrupted, "the download was stopped", "pull again; the files that had arrived are kept"))
        }
    };
    opened.restart_guardian();
    let (from, collected) = pulled?;
    context.tell_of_replaced_files(&run, &into);
    context.warn_of_unsaved(&collected.unsaved());
    if collected.files() > 0 {
        mark_simulated(&run, &into);
        // The report of another run must not stand beside these files.
        if into.join(REPORT_FILE).exists() {
            write_report(&handle.run().report(handle.now()), &into);
        }
    }
    let failure = collected.failed.first().map(|first| {
        let message = format!(
            "{} did not arrive: {}",
            text::plural(collected.failed.len(), "file"),
            first.why
        );
        let next = match from {
"pod" => "pull again, or to another disk with --into",
_ => "if the reason is this machine's disk, pull to another one with --into; the pod no longer has the files",
};
Failure::provider(Cause::OutputsNotSaved, message, next)
    });
    let json = json!({
        "run": run.id, "simulated": run.simulated, "from": from, "files": collected.files(),
        "outputs_dir": into.to_string_lossy(), "unsaved": collected.unsaved(),
    });
    let simulated = simulated_mark(run.simulated);
    Ok(Output::new(
        json,
        format!(
            "{} in {}{simulated}, from: {from}",
            text::plural(collected.files(), "file"),
            into.display()
        ),
    )
    .failing(failure))
}
