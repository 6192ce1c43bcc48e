//! The other parts that this binary plays. They are not for users, and may change with any release.

mod job_settings;
#[cfg(unix)]
pub mod pod;

use serde_json::json;

use super::Context;
use super::ui::output::Output;
use crate::agent::probe;
use crate::provider::Site;
use crate::run::outputs::leave_report;
use crate::run::teardown::guardian;
use crate::util::time::secs;
use crate::util::{OrFail, Result};

pub const NOT_BY_HAND: &str = "gpudeploy starts this command itself";

#[derive(clap::Subcommand)]
pub enum Command {
    #[cfg(unix)]
    Agent {
        #[arg(default_value_t)]
        site: Site,
    },
    #[cfg(unix)]
    #[command(subcommand)]
    Pod(pod::Command),
    ManPages {
        folder: std::path::PathBuf,
    },
    Probe,
    JobSettings(job_settings::Args),
    #[cfg(unix)]
    Simulator {
        #[arg(default_value_t)]
        site: Site,
    },
    Guardian {
        run: String,
        #[arg(long)]
        may_rent: bool,
    },
}

pub async fn run(command: Command) -> Result<Output> {
    match command {
        #[cfg(unix)]
        Command::Agent { site } => pod::rented(&site).await?,
        #[cfg(unix)]
        Command::Pod(command) => pod::run(command).await?,
        Command::ManPages { folder } => crate::cli::ui::help::write_man_pages(&folder)?,
        Command::JobSettings(args) => return job_settings::run(args).await,
        Command::Probe => probe::perform().or_fail("the probe failed", NOT_BY_HAND)?,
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
    // Only a guardian that the client has just started may take its word for the time.
    run.clock_offset_ms
        .filter(|_| may_rent && sweep.is_some())
        .inspect(|offset| opened.handle.provider.clock().trust(*offset));
    opened.require_key()?;
    let Some(_only_guardian) = opened.workspace.become_guardian() else { return Ok(()) };
    let handle = &opened.handle;
    // With its folder deleted and its deadlines long past, nobody is left to care.
    let forgotten = async {
        while !(opened.workspace.is_deleted()
            && handle.run().attempts.iter().all(|attempt| handle.now() > attempt.due() + secs(600)))
        {
            tokio::time::sleep(secs(60)).await;
        }
    };
    let after_supervising = || _ = leave_report(&handle.run(), &handle.run().report(handle.now()));
    tokio::select! {
        () = guardian::guard(handle, opened.workspace.lock(), may_rent, after_supervising) => {}
        () = forgotten => {}
    }
    Ok(())
}
