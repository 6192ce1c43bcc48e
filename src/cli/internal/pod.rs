//! The hidden commands that run inside a pod, whether it is rented or on one of the user's own machines. They run in the pod's folder.

use std::sync::Arc;

use backon::{ConstantBuilder, Retryable};
use tokio::signal::unix::{SignalKind, signal};

use super::NOT_BY_HAND;
use crate::agent::process_terminator::{ProcessTerminator, end_processes};
use crate::agent::{Agent, System, nodes, probe, sftp};
use crate::protocol::{
    BOOT_DEADLINE_VARIABLE, FINGERPRINT_PREFIX, PORT_VARIABLE, TLS_VARIABLE, TOKEN_HASH_VARIABLE,
};
use crate::provider::self_hosted::{PORT_FILE, relay};
use crate::provider::self_terminator;
use crate::util::time::secs;
use crate::util::{Clock, Failure, OrFail, Result, Time, env_var, tls};

/// An agent exits if no client has given it a deadline within this time.
const BOOT_TIMEOUT: std::time::Duration = secs(600);

/// The commands that `gpudeploy-agent` has too
#[derive(clap::Subcommand)]
pub enum OnPod {
    /// Run the agent of a rented pod
    Agent { cloud: Option<String> },
    #[command(subcommand)]
    Pod(Command),
    /// Read the GPUs, in a process that is allowed to hang or crash
    Probe,
}

impl OnPod {
    pub fn is_agent(&self) -> bool {
        matches!(self, Self::Agent { .. } | Self::Pod(Command::Serve { .. }))
    }

    pub async fn run(self) -> Result<()> {
        match self {
            Self::Agent { cloud } => rented(cloud.as_deref()).await,
            Self::Pod(command) => run(command).await,
            Self::Probe => probe::perform().or_fail("the probe failed", NOT_BY_HAND),
        }
    }
}

/// Commands that run inside a pod
#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the agent on one of the user's own machines
    Serve { id: String },
    /// Kill every process of a pod
    End { id: String },
    /// Pass requests between standard input and output and the agent
    Relay,
    /// Serve SFTP on standard input and output
    Sftp,
    /// Run a check on one Slurm node
    Observe { order: String },
    /// Start a command on every Slurm node
    Spread { command: String },
    /// Run one node's part of such a command
    Task { command: String },
}

async fn run(command: Command) -> Result<()> {
    let done = match command {
        Command::Serve { id } => serve(id).await,
        Command::End { id } => {
            end_processes(&id);
            Ok(())
        }
        Command::Sftp => {
            sftp::serve().await;
            Ok(())
        }
        Command::Relay => return relay().await,
        Command::Observe { order } => nodes::observe(&order).await,
        Command::Spread { command } => {
            nodes::spread(&command).await.map(|code| std::process::exit(code))
        }
        Command::Task { command } => {
            nodes::task(&command).await.map(|code| std::process::exit(code))
        }
    };
    done.or_fail("the pod failed", NOT_BY_HAND)
}

async fn serve(id: String) -> std::io::Result<()> {
    // This fails under Slurm, where the process is already a session leader.
    let _ = rustix::process::setsid();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut system = System::new(&std::env::current_dir()?)?;
    system.mark = Some(id.clone());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let clock = Clock::system();
    std::fs::write(PORT_FILE, listener.local_addr()?.port().to_string())?;
    let token_hash = env_var(TOKEN_HASH_VARIABLE).unwrap_or_default();
    let boot_deadline = clock.now() + BOOT_TIMEOUT;
    let (agent, lifecycle) = Agent::start(
        Arc::new(system),
        Arc::new(ProcessTerminator(id.clone())),
        clock,
        token_hash,
        boot_deadline,
    );
    tokio::select! {
        _ = async { tokio::join!(lifecycle, agent.listen(listener, None)) } => {}
        _ = terminate.recv() => {}
    }
    end_processes(&id);
    Ok(())
}

/// The client reads the fingerprint from the container's log, which comes to it through the provider's own TLS.
fn announce_certificate() -> Result<tokio_rustls::TlsAcceptor> {
    let (acceptor, fingerprint) = tls::acceptor("tls.json".as_ref())
        .or_fail("the agent's certificate cannot be made", NOT_BY_HAND)?;
    println!("{FINGERPRINT_PREFIX}{fingerprint}");
    Ok(acceptor)
}

/// Runs the agent of a rented pod. The cloud's bootstrap script starts it.
async fn rented(cloud: Option<&str>) -> Result<()> {
    let variable = |name: &str| {
        env_var(name).ok_or_else(|| Failure::input(format!("{name} is not set"), NOT_BY_HAND))
    };
    let boot_deadline = Time::from_secs(
        variable(BOOT_DEADLINE_VARIABLE)?.parse().or_fail(BOOT_DEADLINE_VARIABLE, NOT_BY_HAND)?,
    );
    let address = format!(
        "{}:{}",
        env_var("GPUDEPLOY_BIND").unwrap_or_else(|| "0.0.0.0".into()),
        variable(PORT_VARIABLE)?
    );
    let system = std::env::current_dir()
        .and_then(|folder| System::new(&folder))
        .or_fail("the agent's folder", NOT_BY_HAND)?;
    let clock = Clock::system();
    let terminator = self_terminator(cloud, clock.clone())?;
    // The script that received this binary may hold the port for a moment longer.
    let listener = (|| tokio::net::TcpListener::bind(&address))
        .retry(ConstantBuilder::new().with_delay(secs(1) / 50).with_max_times(100))
        .await
        .or_fail(format_args!("could not listen on {address}"), NOT_BY_HAND)?;
    let tls = env_var(TLS_VARIABLE).map(|_| announce_certificate()).transpose()?;
    let (agent, lifecycle) = Agent::start(
        Arc::new(system),
        terminator,
        clock,
        variable(TOKEN_HASH_VARIABLE)?,
        boot_deadline,
    );
    let catch = |kind| signal(kind).or_fail("signals cannot be caught", NOT_BY_HAND);
    let mut terminate = catch(SignalKind::terminate())?;
    // A shell starts a background command with these ignored. The job would inherit that, but not a handler.
    let _caught = [catch(SignalKind::interrupt())?, catch(SignalKind::quit())?];
    let shut_down = async {
        terminate.recv().await;
        agent.shut_down().await;
    };
    tokio::select! {
        _ = async { tokio::join!(lifecycle, agent.clone().listen(listener, tls)) } => {}
        () = shut_down => {}
    }
    Ok(())
}
