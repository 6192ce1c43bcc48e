//! The stages on machines that were not ordered: any GPU will do, there may be none, and there may be several nodes.

use super::PodSetup;
use crate::checks::StageName;
use crate::checks::observed::{Host, Node, Probed, Program};
use crate::checks::{Fault, Judgement, Stage, judge_host, judge_program, judge_smoke};
use crate::protocol::Check;

use crate::run::handle::Step;
use crate::run::supervisor::outcome::AttemptError;
use crate::util::Cause;
use crate::util::{Exit, Failure, text};

impl PodSetup<'_> {
    pub fn skips_for_cpu(&self, step: &Step) -> bool {
        let skips = self.handle.run().job.on_pod.force_cpu;
        if skips {
            self.record(
                step,
                Stage::skipped(step.name.clone(), "the job runs on the CPU, as --force-cpu asks"),
            );
        }
        skips
    }

    /// Slurm promised a number of GPUs. One machine has what it has.
    fn judge_own(&self, seen: &Probed<Host>) -> Judgement {
        let (job, mut judgement) =
            (&self.handle.run().job, judge_host(seen, None, &self.handle.catalog));
        let count = seen.as_ref().map_or(0, |host| host.gpus.len());
        if judgement.fault.is_none() && count < job.wanted.count as usize {
            let message =
                format!("the job asks for {} GPUs, and CUDA sees {count}", job.wanted.count);
            match job.capabilities().has_many_hosts {
                true => judgement.fault = Some(Fault::of_host(Cause::WrongGpuCount, message)),
                false => judgement.warnings.push(message),
            }
        }
        judgement
    }

    pub async fn own_host(&self) -> Result<Host, AttemptError> {
        let (handle, step) = (self.handle, self.handle.begin(StageName::Host));
        let seen: Probed<Host> = self.link.check(Check::Host).await?;
        if self.skips_for_cpu(&step) {
            return Ok(seen.unwrap_or_default());
        }
        let mut judgement = self.judge_own(&seen);
        // The record names the GPU that was really there.
        let cards = seen.as_ref().map(|host| host.hardware().devices).unwrap_or_default();
        if let Some((gpu, vram_gb)) = cards.first().map(|card| card.model(&handle.catalog)) {
            let named = &handle.run().job.wanted.gpus;
            if !named.is_empty() && !named.contains(&gpu) && handle.run().job.on_pod.nodes == 0 {
                judgement
                    .warnings
                    .push(format!("the job names {}, and runs on this machine's {gpu}", named[0]));
            }
            handle.update_attempt(self.number, |attempt| {
                (attempt.candidate.gpu, attempt.candidate.vram_gb, attempt.candidate.count) =
                    (gpu.clone(), vram_gb, cards.len() as u32);
            });
        }
        self.conclude(&step, judgement, seen.as_ref().ok())
            .map_err(|fault| self.blame_host(fault, None))?;
        Ok(seen.unwrap_or_default())
    }

    /// The stage that a node fails, and why.
    fn fault_of(&self, node: &Node) -> Option<(StageName, Judgement)> {
        let (catalog, host) = (&self.handle.catalog, node.host.clone().unwrap_or_default());
        let has_program =
            node.program.as_ref() != Ok(&Program::default()) && !self.handle.run().job.wanted.force;
        let judgements = [
            (StageName::Host, self.judge_own(&node.host)),
            (StageName::Smoke, judge_smoke(&node.smoke, &host, catalog)),
        ];
        let program =
            has_program.then(|| (StageName::Program, judge_program(&node.program, &host, catalog)));
        judgements.into_iter().chain(program).find(|(_, judgement)| judgement.fault.is_some())
    }

    /// The first node has passed by now, so whatever another fails is that node's fault.
    pub async fn other_nodes(&self) -> Result<(), AttemptError> {
        let (handle, job) = (self.handle, &self.handle.run().job.on_pod);
        if job.nodes < 2 || job.force_cpu {
            return Ok(());
        }
        let step = handle.begin(StageName::Nodes);
        let nodes =
            self.link.check::<Probed<Vec<Node>>>(Check::Nodes).await?.map_err(|failure| {
                Failure::new(
                    Exit::Provider,
                    Cause::CheckCrashed,
                    format!("the other nodes could not be checked: {failure}"),
                    "check that they share GPUDEPLOY_HOME, and that srun works inside a job",
                )
            })?;
        let Some((node, (stage, judgement))) =
            nodes.iter().find_map(|node| Some((node, self.fault_of(node)?)))
        else {
            let summary = format!(
                "the same stages passed on {}",
                text::join(nodes.iter().map(|node| &node.name), ", ")
            );
            return self
                .conclude(
                    &step,
                    Judgement { summary, ..Judgement::default() },
                    nodes[0].host.as_ref().ok(),
                )
                .map_err(|fault| self.blame_host(fault, None));
        };
        let mut failed = judgement.stage(stage.clone(), step.seconds(), false);
        failed.detail = format!("on node {}, {}", node.name, failed.detail);
        step.show(&failed);
        handle.update_attempt(self.number, |attempt| {
            attempt.node = Some(node.name.clone());
            attempt
                .stages
                .iter_mut()
                .filter(|passed| passed.name == stage)
                .for_each(|passed| *passed = failed.clone());
        });
        judgement.fault.map_or(Ok(()), |fault| Err(self.blame_host(fault, None)))
    }
}
