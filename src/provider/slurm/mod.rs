//! A Slurm cluster, used from a login node. Each pod is a batch job that runs the agent.

mod candidates;
mod commands;
mod request;
mod submit;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;

use self::submit::{Fallbacks, Submission};
use super::self_hosted::{PodFolders, folder_here, pod_of, shell};
use super::{
    Address, Backend, BootFailure, Capabilities, Cluster, Connection, CreateError, ErrorKind, Info,
    OnMessage, Pod, PodName, PodSpec, Provider, ProviderError, Refusal, Target,
};
use crate::catalog::Catalog;
use crate::cluster::NodeGpus;
use crate::cuda::Binary;
use crate::protocol::Link;
use crate::protocol::bundle::Bundle;
use crate::resolve::{Candidate, Plan, PodRequirements};
use crate::util::{Clock, Home, Result, lock};

/// The backend for `--on slurm`.
pub struct Slurm;

impl Backend for Slurm {
    fn info(&self) -> &'static Info {
        &Info {
            usage: "slurm",
            title: None,
            capabilities: Capabilities {
                has_many_hosts: true,
                can_exclude_host: true,
                has_queue: true,
                can_span_nodes: true,
                has_own_gpu_names: true,
                shares_disk: true,
                ..Capabilities::NONE
            },
            cloud: None,
        }
    }

    fn connect(&self, connection: Connection<'_>) -> Result<Arc<dyn Provider>> {
        Ok(Arc::new(SlurmProvider {
            target: connection.target.clone(),
            pods: PodFolders::here(&folder_here(connection.home)),
            fallbacks: Mutex::default(),
        }))
    }

    fn pods_folder(&self, home: &Home) -> Option<PathBuf> {
        Some(folder_here(home))
    }

    fn cluster(&self) -> Option<&dyn Cluster> {
        Some(self)
    }
}

#[async_trait]
impl Cluster for Slurm {
    async fn node_gpus(&self) -> Result<Vec<NodeGpus>, ProviderError> {
        commands::node_gpus().await
    }

    async fn batch_options(
        &self,
        target: &Target,
        wanted: &PodRequirements,
        program: &[Binary],
        max_time: Duration,
        catalog: &Catalog,
        warn: OnMessage<'_>,
    ) -> Result<Vec<String>> {
        let candidate = match plan(target, wanted, program, catalog).await {
            Ok(plan) => plan.candidates.first().cloned().ok_or_else(|| plan.refusal())?,
            Err(why) => {
                warn(&format!(
                    "could not ask Slurm for its GPU names, so --gres names no type: {why}"
                ));
                Candidate {
                    provider_id: format!("gpu:{}", wanted.count),
                    ..target.candidate("GPU", wanted.count)
                }
            }
        };
        Ok(Submission::new(target, &candidate, max_time).await.for_script(warn).await)
    }
}

async fn plan(
    target: &Target,
    wanted: &PodRequirements,
    program: &[Binary],
    catalog: &Catalog,
) -> Result<Plan, ProviderError> {
    if target.force_cpu {
        return Ok(target.plan_without_choice(wanted.count));
    }
    let (holdings, rules) = tokio::join!(commands::node_gpus(), commands::rules());
    Ok(candidates::plan(&holdings?, &rules, target, wanted, program, catalog))
}

/// A connection to the cluster.
struct SlurmProvider {
    target: Target,
    pods: PodFolders,
    /// Other ways to request the job that was submitted last.
    fallbacks: Mutex<Fallbacks>,
}

impl SlurmProvider {
    /// Tries each request until Slurm accepts one, and returns the job's description. `prepare` makes the pod's folder.
    async fn submit(
        &self,
        id: &str,
        prepare: &str,
        spec: &PodSpec<'_>,
    ) -> Result<String, ProviderError> {
        let submission = Submission::new(&self.target, spec.candidate, spec.span).await;
        let fallbacks = lock(&self.fallbacks).active_for(spec.candidate);
        let mut requests = match fallbacks {
            Some(requests) => requests,
            None => submission.requests().await,
        }
        .into_iter();
        let mut refusals = Vec::new();
        while let Some(request) = requests.next() {
            let Some(options) = submission.options(&request).await else { continue };
            let warnings = submission.warnings(&request).await;
            let sbatch = commands::sbatch(id, &self.target, spec, options);
            match self.pods.run(id, &format!("{prepare}\n{sbatch}")).await {
                Ok(number) => {
                    for warning in &warnings {
                        (spec.warn)(warning);
                    }
                    *lock(&self.fallbacks) =
                        Fallbacks::new(spec.candidate, request, requests.collect());
                    return Ok(commands::describe_job(&number));
                }
                // Only a clear refusal shows that there is no job, and so allows another try.
                Err(error) if error.kind == ErrorKind::Rejected => {
                    self.pods.remove(id).await;
                    refusals.push((request.partitions.len(), error.to_string()));
                }
                Err(error) => return Err(error),
            }
        }
        // A list of partitions may be refused just for being a list, so the error for the fewest says the most.
        let reason = refusals.into_iter().min_by_key(|(partitions, _)| *partitions);
        Err(shell::rejected(reason.map(|(_, why)| why).unwrap_or_default()))
    }

    /// Waits in Slurm's queue. A job that is stuck there is replaced, if there is another way to ask for it.
    async fn wait_in_queue(&self, id: &str, on_step: OnMessage<'_>) -> Result<(), BootFailure> {
        let can_ask_for_less = lock(&self.fallbacks).can_ask_for_less();
        let Err(reason) = commands::wait_for_start(id, can_ask_for_less, on_step).await else {
            return Ok(());
        };
        let can_retry = lock(&self.fallbacks).activate(commands::may_be_too_large(&reason));
        let failure = commands::blocked(&reason, can_retry);
        Err(BootFailure { failure, is_hosts_fault: can_retry, needs_cuda: None })
    }
}

#[async_trait]
impl Provider for SlurmProvider {
    fn clock(&self) -> &Clock {
        &self.pods.clock
    }

    async fn remove_folder(&self, name: &str) {
        self.pods.remove(name).await;
    }

    async fn plan(
        &self,
        wanted: &PodRequirements,
        program: &[Binary],
        catalog: &Catalog,
    ) -> Result<Plan, ProviderError> {
        plan(&self.target, wanted, program, catalog).await
    }

    async fn create(&self, spec: &PodSpec<'_>) -> Result<Pod, CreateError> {
        let create = async {
            let new = self.pods.prepare(spec).await?;
            new.started(self.submit(&new.id, &new.prepare, spec).await?)
        };
        create.await.map_err(|error| {
            // Another GPU type may be in a partition that the user is allowed in.
            let refusal = (error.kind == ErrorKind::Rejected).then_some(Refusal::Candidate);
            CreateError { error, refusal }
        })
    }

    async fn list(&self) -> Result<Vec<Pod>, ProviderError> {
        let jobs = commands::jobs().await?;
        Ok(jobs
            .iter()
            .filter_map(|job| pod_of(&job.pod, commands::describe_job(&job.number)))
            .collect())
    }

    async fn set_deadline(&self, id: &str, name: &PodName) -> Result<(), ProviderError> {
        commands::extend_time_limit(id, name.deadline.since(self.clock().now())).await
    }

    async fn terminate(&self, id: &str) -> Result<(), ProviderError> {
        self.pods.run(id, commands::CANCEL).await.map(drop)
    }

    fn link(&self, id: &str, _: u16, token: &str, _: Option<&Address>) -> Arc<Link> {
        self.pods.link(id, token, commands::ON_FIRST_NODE)
    }

    async fn boot(
        &self,
        id: &str,
        link: &Link,
        _: &Bundle,
        _: &Catalog,
        on_step: OnMessage<'_>,
    ) -> Result<(), BootFailure> {
        self.wait_in_queue(id, on_step).await?;
        self.pods.wait_for_agent(self, id, link).await
    }
}
