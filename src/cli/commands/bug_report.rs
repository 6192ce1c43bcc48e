//! `bug-report`: writes one file with versions, a run's record and its debug log.

use std::path::PathBuf;

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::run::bug_report;
use crate::util::text::simulated_mark;
use crate::util::{OrFail, Result};

/// The arguments of `bug-report`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last` [default: the last run, and the last command that failed before starting one]
    run: Option<String>,
    /// The folder to write the file in
    #[arg(long, value_name = "DIR", default_value = ".")]
    into: PathBuf,
}

pub fn run(context: &Context, args: Args) -> Result<Output> {
    let run = match &args.run {
        Some(wanted) => Some(context.ledger()?.find(wanted)?),
        // A report is still useful when there is no run, or the ledger is what is broken.
        None => context.ledger().and_then(|ledger| ledger.find("last")).ok(),
    };
    let report = bug_report::write(context, run.as_ref(), args.run.is_none());
    let suffix = run.as_ref().map(|run| format!("-{}", run.id)).unwrap_or_default();
    let path = std::path::absolute(args.into.join(format!("gpudeploy-bug-report{suffix}.txt")))
        .or_fail("--into", "name a folder")?;
    std::fs::create_dir_all(&args.into)
        .and_then(|()| std::fs::write(&path, report))
        .or_fail(format_args!("could not write {}", path.display()), "choose another --into")?;
    let simulated = run.as_ref().is_some_and(|run| run.simulated);
    let subject = run.as_ref().map_or("There is no run to report on.".into(), |run| {
        format!(
            "It is about run {}{}, and shows its command and file names.",
            run.id,
            simulated_mark(simulated)
        )
    });
    let closing =
        Some(format!("{subject} Keys and secrets are masked. Nothing was sent anywhere."));
    let json = json!({ "path": path.to_string_lossy(), "run": run.map(|run| run.id), "simulated": simulated });
    Ok(Output { closing, ..Output::verbatim(json, path.to_string_lossy()) })
}
