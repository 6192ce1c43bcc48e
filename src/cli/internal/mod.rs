//! The hidden commands that gpudeploy starts by itself. They are not for users, and may change with any release.

mod job_settings;
#[cfg(unix)]
pub mod pod;

use serde_json::json;

use super::Context;
use super::ui::help;
use super::ui::output::Output;
use crate::provider::Site;
use crate::run::outputs::leave_report;
use crate::run::teardown::guardian;
use crate::util::time::secs;
use crate::util::{OrFail, Result};
use crate::workflow::migration::measure::report_with_metrics;

/// The `next:` line of every error in these commands.
pub const NOT_BY_HAND: &str = "gpudeploy starts this command itself";

/// Commands that gpudeploy starts by itself
#[derive(clap::Subcommand)]
pub enum Command {
    #[cfg(unix)]
    #[command(flatten)]
    OnPod(pod::OnPod),
    /// Write the man pages into a folder
    ManPages { folder: std::path::PathBuf },
    /// Read the GPUs, in a process that is allowed to hang or crash
    #[cfg(not(unix))]
    Probe,
    /// Print the training settings of an exported job
    JobSettings(job_settings::Args),
    /// Serve a provider's simulator, for a rehearsal
    #[cfg(unix)]
    Simulator {
        #[arg(default_value_t)]
        site: Site,
    },
    /// Terminate a run's pods if its client dies
    Guardian {
        run: String,
        #[arg(long)]
        may_rent: bool,
    },
}

pub async fn run(command: Command) -> Result<Output> {
    match command {
        #[cfg(unix)]
        Command::OnPod(command) => command.run().await?,
        Command::ManPages { folder } => help::write_man_pages(&folder)?,
        Command::JobSettings(args) => return job_settings::run(args).await,
        #[cfg(not(unix))]
        Command::Probe => {
            crate::agent::probe::perform().or_fail("the probe failed", NOT_BY_HAND)?
        }
        #[cfg(unix)]
        Command::Simulator { site } => {
            let simulator = site
                .backend
                .simulator()
                .ok_or("it has none")
                .or_fail(format_args!("the simulator of {site}"), NOT_BY_HAND)?;
            simulator.serve().await.or_fail("the simulator failed", NOT_BY_HAND)?
        }
        Command::Guardian { run, may_rent } => guard(&run, may_rent).await?,
    }
    Ok(Output::new(json!({}), ""))
}

async fn guard(run: &str, may_rent: bool) -> Result<()> {
    let context = Context::new(false, false)?.without_job_output();
    let run = context.ledger()?.get(run)?;
    let sweep = run.series.as_ref().filter(|_| run.is_in_sweep());
    let context = sweep.map_or(context.clone(), |series| context.within_sweep(&series.id));
    let opened = context.find(&run.id)?;
    // The recorded clock offset is trusted only by a guardian that the client has just started.
    if may_rent
        && sweep.is_some()
        && let Some(offset) = run.clock_offset_ms
    {
        opened.handle.providers.clock().trust(offset);
    }
    opened.require_key()?;
    let Some(_guardian_lock) = opened.workspace.become_guardian() else { return Ok(()) };
    let handle = &opened.handle;
    // Give up once the run's folder is deleted and all its deadlines are long past.
    let abandoned = async {
        while !(opened.workspace.is_deleted()
            && handle.run().attempts.iter().all(|attempt| handle.now() > attempt.due() + secs(600)))
        {
            tokio::time::sleep(secs(60)).await;
        }
    };
    let after_supervising = || {
        _ = leave_report(&handle.run(), &report_with_metrics(&context, &handle.run(), handle.now()))
    };
    tokio::select! {
        () = guardian::guard(handle, opened.workspace.lock(), may_rent, after_supervising) => {}
        () = abandoned => {}
    }
    handle.notify().await;
    Ok(())
}
