//! `init`: writes a job file for the project in a folder.

use std::io::Write;
use std::path::PathBuf;

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::job::init::Draft;
use crate::job::job_file::JOB_FILE;
use crate::util::{Failure, OrFail, Result};

/// The arguments of `init`.
#[derive(clap::Args)]
pub struct Args {
    /// The project's folder
    #[arg(default_value = ".")]
    folder: PathBuf,
    /// Overwrite an existing job file
    #[arg(long)]
    force: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let path = args.folder.join(JOB_FILE);
    if path.exists() && !args.force {
        return Err(Failure::input(
            format!("{} already exists", path.display()),
            "edit it, or pass --force to replace it",
        ));
    }
    let draft = Draft::of(&args.folder, &context.catalog)?;
    let written = draft.to_toml();
    std::fs::File::create(&path).and_then(|mut file| file.write_all(written.as_bytes())).or_fail(
        format_args!("could not write {}", path.display()),
        "check the folder's permissions",
    )?;
    for warning in &draft.warnings {
        context.terminal.warn(warning);
    }
    let closing = format!(
        "Wrote {}. Check it, then try `gpudeploy plan` and `gpudeploy --rehearse` there.",
        path.display()
    );
    Ok(Output {
        closing: Some(closing),
        ..Output::verbatim(json!({ "path": path.to_string_lossy(), "job": draft }), written)
    })
}
