//! The providers for a single machine that belongs to the user: this one, or one that `ssh` reaches.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;

use super::self_hosted::{PodFolders, Shell, folder_here, pod_of};
use super::{
    Address, Backend, BootFailure, Capabilities, Connection, CreateError, Info, OnMessage, Pod,
    PodName, PodSpec, Provider, ProviderError, Target,
};
use crate::catalog::Catalog;
use crate::cuda::Binary;
use crate::protocol::Link;
use crate::protocol::bundle::Bundle;
use crate::resolve::{Plan, PodRequirements};
use crate::util::{Clock, Home, Result};

const REMOTE_FOLDER: &str = "~/.cache/gpudeploy/pods";

/// The backend for `--on local`.
pub struct Local;

impl Backend for Local {
    fn info(&self) -> &'static Info {
        &Info {
            usage: "local",
            title: None,
            capabilities: Capabilities {
                shares_disk: true,
                is_this_machine: true,
                ..Capabilities::NONE
            },
            cloud: None,
        }
    }

    fn connect(&self, connection: Connection<'_>) -> Result<Arc<dyn Provider>> {
        let pods = PodFolders::here(&folder_here(connection.home));
        Ok(Arc::new(Machine { target: connection.target.clone(), pods }))
    }

    fn pods_folder(&self, home: &Home) -> Option<PathBuf> {
        Some(folder_here(home))
    }
}

/// The backend for `--on ssh://[USER@]HOST[:PORT]`.
pub struct Remote;

impl Backend for Remote {
    fn info(&self) -> &'static Info {
        &Info { usage: "ssh://HOST", title: None, capabilities: Capabilities::NONE, cloud: None }
    }

    fn parse_site(&self, text: &str) -> Option<String> {
        let host = text.strip_prefix("ssh://")?.trim_end_matches('/');
        // A leading `-` would be an option to `ssh`.
        let is_host = host.starts_with(|c: char| c.is_alphanumeric() || "[_".contains(c))
            && host.chars().all(|c| c.is_alphanumeric() || "@:._-[]%".contains(c));
        is_host.then(|| format!("ssh://{host}"))
    }

    fn connect(&self, connection: Connection<'_>) -> Result<Arc<dyn Provider>> {
        let folder = format!("${{GPUDEPLOY_DIR:-{}}}", REMOTE_FOLDER.replace('~', "$HOME"));
        let pods = PodFolders::new(Shell::Ssh(connection.target.site.to_string()), &folder);
        Ok(Arc::new(Machine { target: connection.target.clone(), pods }))
    }

    fn pods_folder(&self, _: &Home) -> Option<PathBuf> {
        Some(REMOTE_FOLDER.into())
    }
}

/// A connection to the machine. Each pod is an agent process that runs in the background.
struct Machine {
    target: Target,
    pods: PodFolders,
}

#[async_trait]
impl Provider for Machine {
    fn clock(&self) -> &Clock {
        &self.pods.clock
    }

    async fn remove_folder(&self, name: &str) {
        self.pods.remove(name).await;
    }

    async fn plan(
        &self,
        wanted: &PodRequirements,
        _: &[Binary],
        _: &Catalog,
    ) -> Result<Plan, ProviderError> {
        Ok(self.target.plan_without_choice(wanted.count))
    }

    async fn create(&self, spec: &PodSpec<'_>) -> Result<Pod, CreateError> {
        let new = self.pods.prepare(spec).await?;
        let start = r#"nohup sh agent/run internal pod serve "$id" </dev/null >agent.log 2>&1 & echo $! >pid"#;
        self.pods.run(&new.id, &format!("{}\n{start}", new.prepare)).await?;
        Ok(new.started(self.target.site.to_string())?)
    }

    async fn list(&self) -> Result<Vec<Pod>, ProviderError> {
        // A process id may have been reused by another program, so its arguments must name the pod.
        let list = r#"for file in "$pods"/*/pid; do id=${file%/pid}; id=${id##*/}
            if grep -qsaF -e "$id" "/proc/$(cat "$file" 2>/dev/null)/cmdline"; then printf '\npod %s\n' "$id"; fi; done"#;
        let pod = |line: &str| pod_of(line.strip_prefix("pod ")?, self.target.site.to_string());
        Ok(self.pods.run("", list).await?.lines().filter_map(pod).collect())
    }

    async fn set_deadline(&self, _: &str, _: &PodName) -> Result<(), ProviderError> {
        Ok(())
    }

    async fn terminate(&self, id: &str) -> Result<(), ProviderError> {
        let terminate =
            r#"cd "$pods/$id" 2>/dev/null || exit 0; exec sh agent/run internal pod end "$id""#;
        self.pods.run(id, terminate).await.map(drop)
    }

    fn link(&self, id: &str, _: u16, token: &str, _: Option<&Address>) -> Arc<Link> {
        self.pods.link(id, token, "exec")
    }

    async fn boot(
        &self,
        id: &str,
        link: &Link,
        _: &Bundle,
        _: &Catalog,
        _: OnMessage<'_>,
    ) -> Result<(), BootFailure> {
        self.pods.wait_for_agent(self, id, link).await
    }
}
