//! `init`.

use std::io::Write;
use std::path::PathBuf;

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::job::init::Draft;
use crate::job::job_file::JOB_FILE;
use crate::util::{Failure, OrFail, Result};

#[derive(clap::Args)]
pub struct Args {
    #[arg(default_value = ".")]
    folder: PathBuf,
    /// Replace the job file that is there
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
    draft.warnings.iter().for_each(|warning| context.terminal.warn(warning));
    let closing = format!(
        "Wrote {}. Check it, then try `gpudeploy plan` and `gpudeploy --rehearse` there.",
        path.display()
    );
    Ok(Output {
        closing: Some(closing),
        ..Output::new(json!({ "path": path.to_string_lossy(), "job": draft }), written)
    })
}
