//! The user's own machines: this one, one behind `ssh`, or Slurm's.
//!
//! A "pod" here is an agent with a folder of its own. Ending it ends its processes, and never the machine.

mod relay;
pub mod shell;

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use self::relay::Relay;
pub use self::relay::{PORT_FILE, serve as relay};
pub use self::shell::Shell;
use super::slurm::{commands as slurm, submit};
use super::{ApiError, BootFailure, OnStep, Pod, PodName, PodSpec, Provider};
use crate::catalog::{Catalog, Cloud};
use crate::cuda::Binary;
use crate::protocol::bundle::Bundle;
use crate::protocol::{Link, LinkError, Request, Status, TOKEN_HASH_VARIABLE};
use crate::resolve::{Candidate, Outcome, Plan, PodRequirements};
use crate::util::Cause;
use crate::util::text::{self, quote};
use crate::util::time::secs;
use crate::util::{Clock, Failure, Home, Time, Usd, lock, serde_as_text, sha256_hex};
use submit::Fallbacks;
pub use submit::Submission;

/// Starts the agent that lies beside it, through its own loader if the machine's cannot.
pub const LAUNCHER: &str = include_str!("launcher.sh");
const REMOTE_FOLDER: &str = "~/.cache/gpudeploy/pods";

#[derive(Clone, Debug, PartialEq)]
pub enum Site {
    Local,
    /// As `ssh://[USER@]HOST[:PORT]`.
    Ssh(String),
    Slurm,
}

impl FromStr for Site {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_host = |host: &&str| {
            host.starts_with(|c: char| c.is_alphanumeric() || "[_".contains(c))
                && host.chars().all(|c| c.is_alphanumeric() || "@:._-[]%".contains(c))
        };
        match (
            text.trim().to_lowercase().as_str(),
            text.trim()
                .strip_prefix("ssh://")
                .map(|host| host.trim_end_matches('/'))
                .filter(is_host),
        ) {
            ("local", _) => Ok(Self::Local),
            ("slurm", _) => Ok(Self::Slurm),
            (_, Some(host)) => Ok(Self::Ssh(format!("ssh://{host}"))),
            ("kubernetes" | "docker", _) => Err(format!(
                "gpudeploy does not run jobs there itself; `gpudeploy export {text}` writes one"
            )),
            _ => {
                Err(format!("`{}` is not runpod, local, ssh://HOST or slurm", text::excerpt(text)))
            }
        }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Local => "local",
            Self::Ssh(address) => address,
            Self::Slurm => "slurm",
        })
    }
}
serde_as_text!(Site);

/// Where a job runs when that is not Runpod, and on what terms. Stored in the ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub site: Site,
    /// What the user reckons an hour of the whole job costs.
    pub usd_per_hour: Usd,
    pub force_cpu: bool,
    pub nodes: u32,
    pub partition: Option<String>,
    pub sbatch: Vec<String>,
    /// How long it may wait in a queue, which does not count against its caps.
    pub queue_time: Duration,
}

impl Terms {
    /// Whether the job sees this machine's disk, and runs this machine's build as its agent.
    pub fn is_here(&self) -> bool {
        !matches!(self.site, Site::Ssh(_))
    }

    pub fn candidate(&self, gpu: &str, count: u32) -> Candidate {
        Candidate {
            gpu: gpu.into(),
            provider_id: self.site.to_string(),
            cloud: Cloud::Secure,
            count,
            vram_gb: 0,
            usd_per_hour: self.usd_per_hour,
            price_date: None,
            min_cuda: None,
            verdict: Outcome::Unknown,
            reason: "the stages judge it there".into(),
            image: String::new(),
            data_centers: Vec::new(),
            measured_seconds: None,
            cost_per_run_usd: None,
        }
    }

    /// Where pods' folders are, as a person would look for them.
    pub fn folder(&self, home: &Home) -> PathBuf {
        if matches!(self.site, Site::Ssh(_)) {
            REMOTE_FOLDER.into()
        } else {
            home.data.join("pods")
        }
    }
}

pub struct Own {
    terms: Terms,
    shell: Shell,
    /// Sets `$pods` to the folder that holds them all.
    prelude: String,
    clock: Clock,
    relays: Mutex<HashMap<String, Arc<Relay>>>,
    /// For the Slurm job that was submitted last.
    fallbacks: Mutex<Fallbacks>,
}

impl Own {
    pub fn new(terms: &Terms, home: &Home) -> Self {
        let (shell, folder) = match &terms.site {
            Site::Ssh(address) => (
                Shell::Ssh(address.clone()),
                format!("${{GPUDEPLOY_DIR:-{}}}", REMOTE_FOLDER.replace('~', "$HOME")),
            ),
            Site::Local | Site::Slurm => {
                (Shell::Here, quote(&terms.folder(home).to_string_lossy()))
            }
        };
        // With no provider to ask, this machine's time is the run's.
        let clock = Clock::system();
        clock.trust(0);
        Self {
            terms: terms.clone(),
            shell,
            prelude: format!("set -e; pods={folder}\n"),
            clock,
            relays: Mutex::default(),
            fallbacks: Mutex::default(),
        }
    }

    fn is_slurm(&self) -> bool {
        self.terms.site == Site::Slurm
    }

    /// With `$id` set to the pod's id, which is also its folder's name.
    fn script(&self, id: &str, rest: &str) -> String {
        format!("{}id={}\n{rest}", self.prelude, quote(id))
    }

    async fn run(&self, id: &str, rest: &str) -> Result<String, ApiError> {
        self.shell.run(&self.script(id, rest), &[]).await
    }

    /// One copy of each build serves all pods.
    async fn deliver(&self, agent: &Bundle) -> Result<String, ApiError> {
        let id = format!("agent-{}", &agent.sha256[..16]);
        let look = r#"mkdir -p "$pods"; chmod 700 "$pods"; echo; uname -sm; test ! -d "$pods/$id" || echo present"#;
        let found = self.run(&id, look).await?;
        if !found.contains("\nLinux x86_64") {
            return Err(ApiError::Declined(format!(
                "the agent needs Linux on x86-64, and that machine is {}",
                text::excerpt(&found)
            )));
        } else if !found.trim_end().ends_with("present") {
            let unpack = format!(
                r#"new=$(mktemp -d "$pods/new.XXXXXX"); tar -xozf - -C "$new"; printf %s {} >"$new/run"; mv -T "$new" "$pods/$id" || rm -r "$new""#,
                quote(LAUNCHER)
            );
            self.shell.run(&self.script(&id, &unpack), &agent.data).await?;
        }
        Ok(id)
    }

    /// Tries each request until Slurm accepts one, and returns the job's description. `prepare` makes the pod's folder.
    async fn submit(
        &self,
        id: &str,
        prepare: &str,
        spec: &PodSpec<'_>,
    ) -> Result<String, ApiError> {
        let submission = Submission::new(&self.terms, spec.candidate, spec.span).await;
        let due = lock(&self.fallbacks).due_for(spec.candidate);
        let mut requests = match due {
            Some(requests) => requests,
            None => submission.requests().await,
        }
        .into_iter();
        let mut refusals = Vec::new();
        while let Some(request) = requests.next() {
            let Some(options) = submission.options(&request).await else { continue };
            let warnings = submission.warnings(&request).await;
            let sbatch = slurm::sbatch(id, &self.terms, spec, options);
            match self.run(id, &format!("{prepare}\n{sbatch}")).await {
                Ok(number) => {
                    warnings.iter().for_each(|warning| (spec.warn)(warning));
                    *lock(&self.fallbacks) =
                        Fallbacks::new(spec.candidate, request, requests.collect());
                    return Ok(slurm::place(&number));
                }
                // Only a clear refusal shows that there is no job, and so allows another try.
                Err(ApiError::Declined(why)) => {
                    self.discard(id).await;
                    refusals.push((request.partitions.len(), why));
                }
                Err(error) => return Err(error),
            }
        }
        // A list may have been refused only for being a list.
        let reason = refusals.into_iter().min_by_key(|(partitions, _)| *partitions);
        Err(ApiError::Declined(reason.map(|(_, why)| why).unwrap_or_default()))
    }

    /// Waits in Slurm's queue. A job that is stuck there is replaced, if there is another way to ask for it.
    async fn wait_in_queue(&self, id: &str, on_step: OnStep<'_>) -> Result<(), BootFailure> {
        let can_ask_for_less = lock(&self.fallbacks).can_ask_for_less();
        let Err(reason) = slurm::wait_for_start(id, can_ask_for_less, on_step).await else {
            return Ok(());
        };
        let can_retry = lock(&self.fallbacks).activate(slurm::may_be_too_large(&reason));
        let failure = slurm::blocked(&reason, can_retry);
        Err(BootFailure { failure, is_hosts_fault: can_retry, needs_cuda: None })
    }

    fn pod_of(id: &str, place: String) -> Option<Pod> {
        let (run, attempt) = id.split_once('-')?;
        let name =
            PodName::new(run, attempt.parse().ok()?, Time::from_secs(9_999_999_999)).to_string();
        Some(Pod {
            id: id.into(),
            name,
            is_stopped: false,
            has_container: true,
            usd_per_hour: None,
            data_center: Some(place),
            created_at: None,
            boot_deadline: None,
        })
    }
}

#[async_trait]
impl Provider for Own {
    fn clock(&self) -> &Clock {
        &self.clock
    }

    fn key_fingerprint(&self) -> String {
        String::new()
    }

    async fn plan(
        &self,
        wanted: &PodRequirements,
        program: &[Binary],
        catalog: &Catalog,
    ) -> Result<Plan, ApiError> {
        if self.is_slurm() && !self.terms.force_cpu {
            let (holdings, rules) = tokio::join!(slurm::holdings(), slurm::rules());
            return Ok(slurm::plan(&holdings?, &rules, &self.terms, wanted, program, catalog));
        }
        let candidate =
            self.terms.candidate(if self.terms.force_cpu { "CPU" } else { "GPU" }, wanted.count);
        Ok(Plan { candidates: vec![candidate], ..Plan::default() })
    }

    async fn create(&self, spec: &PodSpec<'_>) -> Result<Pod, ApiError> {
        let id = format!("{}-{}", spec.name.run, spec.name.attempt);
        // Nothing has been started yet, however this fails.
        let agent = self
            .deliver(spec.agent)
            .await
            .map_err(|error| ApiError::Declined(error.to_string()))?;
        let prepare = format!(
            r#"mkdir "$pods/$id"; cd "$pods/$id"; ln -s ../{agent} agent; export {TOKEN_HASH_VARIABLE}={}"#,
            sha256_hex(spec.token)
        );
        let place = if self.is_slurm() {
            self.submit(&id, &prepare, spec).await?
        } else {
            let start = r#"nohup sh agent/run internal pod serve "$id" </dev/null >agent.log 2>&1 & echo $! >pid"#;
            self.run(&id, &format!("{prepare}\n{start}")).await?;
            self.terms.site.to_string()
        };
        Self::pod_of(&id, place).ok_or_else(|| ApiError::Cut("the pod has no name".into()))
    }

    async fn pod(&self, id: &str) -> Result<Option<Pod>, ApiError> {
        Ok(self.pods().await?.into_iter().find(|pod| pod.id == id))
    }

    async fn pods(&self) -> Result<Vec<Pod>, ApiError> {
        if self.is_slurm() {
            return Ok(slurm::jobs()
                .await?
                .into_iter()
                .filter_map(|job| Self::pod_of(&job.pod, slurm::place(&job.number)))
                .collect());
        }
        // A process id may have gone to another program, whose arguments do not name the pod.
        let list = r#"for file in "$pods"/*/pid; do id=${file%/pid}; id=${id##*/}
            if grep -qsaF -e "$id" "/proc/$(cat "$file" 2>/dev/null)/cmdline"; then printf '\npod %s\n' "$id"; fi; done"#;
        let listed = self.run("", list).await?;
        Ok(listed
            .lines()
            .filter_map(|line| {
                Self::pod_of(line.strip_prefix("pod ")?, self.terms.site.to_string())
            })
            .collect())
    }

    async fn rename(&self, id: &str, name: &PodName) -> Result<(), ApiError> {
        if self.is_slurm() {
            slurm::make_room(id, name.deadline.since(self.clock.now())).await
        } else {
            Ok(())
        }
    }

    async fn delete(&self, id: &str) -> Result<(), ApiError> {
        let end = if self.is_slurm() {
            slurm::CANCEL
        } else {
            r#"cd "$pods/$id" 2>/dev/null || exit 0; exec sh agent/run internal pod end "$id""#
        };
        self.run(id, end).await.map(drop)
    }

    async fn discard(&self, id: &str) {
        let _ = self.run(id, r#"rm -rf "${pods:?}/${id:?}""#).await;
    }

    async fn ever_started(&self, _: &str) -> Option<bool> {
        Some(true)
    }

    fn link(&self, id: &str, _: u16, token: &str) -> Arc<Link> {
        let open = || {
            let step = if self.is_slurm() { slurm::ON_FIRST_NODE } else { "exec" };
            Arc::new(Relay::new(
                self.shell.clone(),
                self.script(
                    id,
                    &format!(r#"cd "$pods/$id"; {step} sh agent/run internal pod relay"#),
                ),
            ))
        };
        let relay = lock(&self.relays).entry(id.into()).or_insert_with(open).clone();
        Arc::new(Link::new(relay, "http://agent", token, self.clock.clone()))
    }

    async fn boot(
        &self,
        id: &str,
        link: &Link,
        _: &Bundle,
        _: &Catalog,
        on_step: OnStep<'_>,
    ) -> Result<(), BootFailure> {
        let failed =
            |failure: Failure| BootFailure { failure, is_hosts_fault: false, needs_cuda: None };
        if self.is_slurm() {
            self.wait_in_queue(id, on_step).await?;
        }
        let (started, mut looked) = (Instant::now(), Instant::now());
        loop {
            let why = match link.call::<Status>(&Request::PING, &[]).await {
                Ok(_) => return Ok(()),
                Err(LinkError::Refused(why)) => why,
                Err(error) if started.elapsed() > secs(120) => error.to_string(),
                Err(_) if looked.elapsed() > secs(1) => {
                    looked = Instant::now();
                    if self.pod(id).await != Ok(None) {
                        continue;
                    }
                    text::excerpt(
                        &self
                            .run(id, r#"tail -n 5 "$pods/$id/agent.log""#)
                            .await
                            .unwrap_or_default(),
                    )
                }
                Err(_) => {
                    sleep(Duration::from_millis(50)).await;
                    continue;
                }
            };
            let next = "check that its folder can run programs; on Slurm, GPUDEPLOY_HOME must be on a disk that the nodes share";
            return Err(failed(Failure::provider(
                Cause::AgentFailed,
                format!("the agent did not come up: {why}"),
                next,
            )));
        }
    }
}
