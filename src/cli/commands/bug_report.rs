//! `bug-report`: writes one file with versions, a run's record and its debug log.

use std::path::PathBuf;

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::run::bug_report::{self, Subject};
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
    let subject = Subject::find(context, args.run.as_deref())?;
    let report = bug_report::write(context, &subject, args.run.is_none());
    let suffix = subject.id().map(|id| format!("-{id}")).unwrap_or_default();
    let path = std::path::absolute(args.into.join(format!("gpudeploy-bug-report{suffix}.txt")))
        .or_fail("--into", "name a folder")?;
    std::fs::create_dir_all(&args.into)
        .and_then(|()| std::fs::write(&path, report))
        .or_fail(format_args!("could not write {}", path.display()), "choose another --into")?;
    let simulated = matches!(&subject, Subject::Recorded(run) if run.simulated);
    let about = match &subject {
        Subject::Recorded(run) => format!(
            "It is about run {}{}, and shows its command and file names.",
            run.id,
            simulated_mark(simulated)
        ),
        Subject::Unreadable { .. } => {
            "The ledger cannot be read, so the file has no run's record.".into()
        }
        Subject::Nothing => "There is no run to report on.".into(),
    };
    let closing = Some(format!(
        "{about} Known secrets are masked, but read it before you share it. Nothing was sent anywhere."
    ));
    let json =
        json!({ "path": path.to_string_lossy(), "run": subject.id(), "simulated": simulated });
    Ok(Output { closing, ..Output::verbatim(json, path.to_string_lossy()) })
}
