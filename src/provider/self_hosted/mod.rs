//! Code shared by the providers for the user's own machines: local, SSH and Slurm.
//!
//! A pod there is an agent with a folder of its own. Terminating it kills its processes, and never stops the machine.

mod relay;
pub(super) mod shell;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use self::relay::Relay;
pub use self::relay::{PORT_FILE, serve as relay};
pub(super) use self::shell::Shell;
use super::{BootFailure, Pod, PodName, PodSpec, Provider, ProviderError};
use crate::protocol::bundle::Bundle;
use crate::protocol::{Link, LinkError, Request, Status, TOKEN_HASH_VARIABLE};
use crate::util::text::{self, quote};
use crate::util::time::secs;
use crate::util::{Cause, Clock, Failure, Home, Time, lock, sha256_hex};

/// A script that starts the agent in the same folder, with the bundled loader if the machine's is too old.
pub const LAUNCHER: &str = include_str!("launcher.sh");

/// The folder that holds the pods' folders, on a disk that this machine sees.
pub(super) fn folder_here(home: &Home) -> PathBuf {
    home.data.join("pods")
}

/// The pods' folders on one machine, and the shell that reaches them.
pub(super) struct PodFolders {
    shell: Shell,
    /// The start of every script. It sets `$pods` to the folder that holds the pods' folders.
    prelude: String,
    pub clock: Clock,
    relays: Mutex<HashMap<String, Arc<Relay>>>,
}

/// A pod that is about to be started.
pub(super) struct NewPod {
    /// Its id, which is also the name of its folder.
    pub id: String,
    /// A script that makes the folder and changes to it.
    pub prepare: String,
}

impl PodFolders {
    /// `folder` is a shell expression for the folder that holds the pods' folders.
    pub fn new(shell: Shell, folder: &str) -> Self {
        // There is no provider with a clock, so the run uses this machine's time.
        let clock = Clock::system();
        clock.trust(0);
        Self { shell, prelude: format!("set -e; pods={folder}\n"), clock, relays: Mutex::default() }
    }

    pub fn here(folder: &Path) -> Self {
        Self::new(Shell::Here, &quote(&folder.to_string_lossy()))
    }

    fn script(&self, id: &str, rest: &str) -> String {
        format!("{}id={}\n{rest}", self.prelude, quote(id))
    }

    /// Runs a script with `$pods` and `$id` set.
    pub async fn run(&self, id: &str, script: &str) -> Result<String, ProviderError> {
        self.shell.run(&self.script(id, script), &[]).await
    }

    /// Puts the agent on the machine. No process is started, so an error never leaves a pod.
    pub async fn prepare(&self, spec: &PodSpec<'_>) -> Result<NewPod, ProviderError> {
        let agent = self
            .upload_agent(spec.agent)
            .await
            .map_err(|error| shell::rejected(error.to_string()))?;
        let prepare = format!(
            r#"mkdir "$pods/$id"; cd "$pods/$id"; ln -s ../{agent} agent; export {TOKEN_HASH_VARIABLE}={}"#,
            sha256_hex(spec.token)
        );
        Ok(NewPod { id: format!("{}-{}", spec.name.run, spec.name.attempt), prepare })
    }

    /// Uploads the agent unless this build is already there, and returns its folder's name. All pods share it.
    async fn upload_agent(&self, agent: &Bundle) -> Result<String, ProviderError> {
        let id = format!("agent-{}", &agent.program.sha256[..16]);
        let inspect = r#"mkdir -p "$pods"; chmod 700 "$pods"; echo; uname -sm; test ! -d "$pods/$id" || echo present"#;
        let found = self.run(&id, inspect).await?;
        if !found.contains("\nLinux x86_64") {
            return Err(shell::rejected(format!(
                "the agent needs Linux on x86-64, and that machine is {}",
                text::excerpt(&found)
            )));
        } else if !found.trim_end().ends_with("present") {
            let unpack = format!(
                r#"new=$(mktemp -d "$pods/new.XXXXXX"); tar -xozf - -C "$new"; printf %s {} >"$new/run"; mv -T "$new" "$pods/$id" || rm -r "$new""#,
                quote(LAUNCHER)
            );
            self.shell.run(&self.script(&id, &unpack), &agent.program.data).await?;
        }
        // The nodes of a cluster may be older than this machine, and a copy on it costs nothing.
        let can_start =
            if matches!(self.shell, Shell::Here) { "false" } else { "./gpudeploy --version" };
        let test = format!(
            r#"cd "$pods/$id"; test -d lib || {can_start} >/dev/null 2>&1 || echo libraries"#
        );
        if let Some(libraries) = &agent.libraries
            && self.run(&id, &test).await?.trim_end().ends_with("libraries")
        {
            let unpack = r#"new=$(mktemp -d "$pods/new.XXXXXX"); tar -xozf - -C "$new"; mv -T "$new/lib" "$pods/$id/lib" || true; rm -r "$new""#;
            self.shell.run(&self.script(&id, unpack), &libraries.data).await?;
        }
        Ok(id)
    }

    pub async fn remove(&self, id: &str) {
        let _ = self.run(id, r#"rm -rf "${pods:?}/${id:?}""#).await;
    }

    /// The link to a pod's agent. `launcher` is a prefix that runs a command on that agent's machine.
    pub fn link(&self, id: &str, token: &str, launcher: &str) -> Arc<Link> {
        let open = || {
            let relay = format!(r#"cd "$pods/$id"; {launcher} sh agent/run internal pod relay"#);
            Arc::new(Relay::new(self.shell.clone(), self.script(id, &relay)))
        };
        let relay = lock(&self.relays).entry(id.into()).or_insert_with(open).clone();
        Arc::new(Link::new(relay, "http://agent", token, self.clock.clone()))
    }

    /// Returns once the agent of a started pod answers. If it has exited, the error holds the end of its log.
    pub async fn wait_for_agent(
        &self,
        provider: &dyn Provider,
        id: &str,
        link: &Link,
    ) -> Result<(), BootFailure> {
        let started = Instant::now();
        let mut last_listed = started;
        let why = loop {
            match link.call::<Status>(&Request::PING, &[]).await {
                Ok(_) => return Ok(()),
                Err(LinkError::Refused(why)) => break why,
                Err(error) if started.elapsed() > secs(120) => break error.to_string(),
                Err(_) if last_listed.elapsed() > secs(1) => {
                    last_listed = Instant::now();
                    if provider.get(id).await == Ok(None) {
                        let log = self.run(id, r#"tail -n 5 "$pods/$id/agent.log""#).await;
                        break text::excerpt(&log.unwrap_or_default());
                    }
                }
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
        };
        let failure = Failure::provider(
            Cause::AgentFailed,
            format!("the agent did not start: {why}"),
            "check that its folder can run programs; on Slurm, GPUDEPLOY_HOME must be on a disk that the nodes share",
        );
        Err(BootFailure { failure, is_hosts_fault: false, needs_cuda: None })
    }
}

/// Describes the pod that has this id, which is `RUN-ATTEMPT`. `None` for any other id.
pub(super) fn pod_of(id: &str, place: String) -> Option<Pod> {
    let (run, attempt) = id.split_once('-')?;
    // The agent holds the real deadline.
    let name = PodName::new(run, attempt.parse().ok()?, Time::from_secs(9_999_999_999));
    Some(Pod {
        id: id.into(),
        name: name.to_string(),
        is_stopped: false,
        has_container: true,
        usd_per_hour: None,
        data_center: Some(place),
        created_at: None,
        boot_deadline: None,
        stop_time: None,
    })
}

impl NewPod {
    /// Describes it once it has been started.
    pub fn started(&self, place: String) -> Result<Pod, ProviderError> {
        pod_of(&self.id, place).ok_or_else(|| shell::interrupted("the pod has no name".into()))
    }
}
