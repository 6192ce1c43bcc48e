//! The command line of `gpudeploy-agent`, which has only the commands that run on a pod.

use std::process::ExitCode;

use super::ui::output::Output;
use crate::util::Result;

/// Runs the command that the agent's process was started with.
pub fn agent_main() -> ExitCode {
    crate::util::os::share_one_heap();
    run().map_or_else(|failure| Output::from(failure).print(false), |()| ExitCode::SUCCESS)
}

#[cfg(not(unix))]
fn run() -> Result<()> {
    Err(crate::util::Failure::input("the agent runs only on Linux", "use `gpudeploy`"))
}

#[cfg(unix)]
fn run() -> Result<()> {
    use clap::Parser;

    use super::internal::pod::OnPod;

    /// The part of gpudeploy that is uploaded to a pod. Use `gpudeploy`, which starts it
    #[derive(Parser)]
    #[command(name = "gpudeploy-agent", version = concat!(env!("CARGO_PKG_VERSION"), " ", env!("GPUDEPLOY_BUILD")))]
    enum Cli {
        #[command(subcommand, hide = true)]
        Internal(OnPod),
    }

    let Cli::Internal(command) = Cli::parse();
    super::ui::debug_log::start(tracing::level_filters::LevelFilter::OFF);
    super::block_on(command.is_agent(), command.run())
}
