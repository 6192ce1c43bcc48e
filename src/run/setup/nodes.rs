//! The stages on the user's own machines. Any GPU is accepted, there may be none, and there may be several nodes.

use super::PodSetup;
use crate::checks::observed::{Host, Node, Probed, Program};
use crate::checks::{Fault, Judgement, Stage, StageName, judge_host, judge_program, judge_smoke};
use crate::protocol::Check;

use crate::run::handle::Step;
use crate::run::supervisor::outcome::AttemptError;
use crate::util::{Cause, Exit, Failure, text};

impl PodSetup<'_> {
    pub fn skips_for_cpu(&self, step: &Step) -> bool {
        let skips = self.handle.run().job.on_pod.force_cpu;
        if skips {
            let why = match self.handle.run().job.target.force_cpu {
                true => "the job runs on the CPU, as --force-cpu asks",
                false => "the job's CUDA_VISIBLE_DEVICES hides every GPU",
            };
            self.record(step, Stage::skipped(step.name.clone(), why));
        }
        skips
    }

    /// Too few GPUs is a fault on a cluster, which promised them, and only a warning on a single machine.
    fn judge_own(&self, seen: &Probed<Host>) -> Judgement {
        let job = &self.handle.run().job;
        let mut judgement = judge_host(seen, None, &self.handle.catalog);
        let count = seen.as_ref().map_or(0, |host| host.gpus.len());
        if judgement.fault.is_none() && count < job.wanted.count as usize {
            let message =
                format!("the job asks for {} GPUs, and CUDA sees {count}", job.wanted.count);
            if job.capabilities().has_many_hosts {
                judgement.fault = Some(Fault::of_host(Cause::WrongGpuCount, message));
            } else {
                judgement.warnings.push(message);
            }
        }
        judgement
    }

    pub async fn own_host(&self) -> Result<Host, AttemptError> {
        let handle = self.handle;
        let step = handle.begin(StageName::Host);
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
            let least = handle.run().job.wanted.min_vram_gb;
            if vram_gb < least && !handle.run().job.settings["gpu"]["min_vram"].is_null() {
                judgement.warnings.push(format!("the job asks for {least} GB of GPU memory, and this machine's {gpu} has {vram_gb}"));
            }
            handle.update_attempt(self.number, |attempt| {
                attempt.candidate.gpu.clone_from(&gpu);
                attempt.candidate.vram_gb = vram_gb;
                attempt.candidate.count = cards.len() as u32;
            });
        }
        self.conclude(&step, judgement, seen.as_ref().ok())
            .map_err(|fault| self.blame_host(fault, None))?;
        Ok(seen.unwrap_or_default())
    }

    /// The stage that a node fails, and why.
    fn fault_of(&self, node: &Node) -> Option<(StageName, Judgement)> {
        let catalog = &self.handle.catalog;
        let host = node.host.clone().unwrap_or_default();
        let has_program = node.program.as_ref() != Ok(&Program::default())
            && (!self.handle.run().job.wanted.force
                || node.program.as_ref().is_ok_and(Program::shows_bad_host));
        let judgements = [
            (StageName::Host, self.judge_own(&node.host)),
            (StageName::Smoke, judge_smoke(&node.smoke, &host, self.as_user(), catalog)),
        ];
        let program =
            has_program.then(|| (StageName::Program, judge_program(&node.program, &host, catalog)));
        judgements.into_iter().chain(program).find(|(_, judgement)| judgement.fault.is_some())
    }

    /// One slow node holds back all the others.
    fn warnings_of(&self, node: &Node) -> Vec<String> {
        let host = node.host.clone().unwrap_or_default();
        let smoke = judge_smoke(&node.smoke, &host, self.as_user(), &self.handle.catalog);
        let warnings = self.judge_own(&node.host).warnings.into_iter().chain(smoke.warnings);
        warnings.map(|warning| format!("on node {}, {warning}", node.name)).collect()
    }

    /// Checks the job's other nodes. The first has already passed, so any failure is the fault of that other node.
    pub async fn other_nodes(&self) -> Result<(), AttemptError> {
        let handle = self.handle;
        let job = &handle.run().job.on_pod;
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
            let warnings = nodes.iter().flat_map(|node| self.warnings_of(node)).collect();
            return self
                .conclude(
                    &step,
                    Judgement { summary, warnings, ..Judgement::default() },
                    nodes[0].host.as_ref().ok(),
                )
                .map_err(|fault| self.blame_host(fault, None));
        };
        let mut failed = judgement.stage(stage.clone(), step.seconds(), false);
        failed.detail = format!("on node {}, {}", node.name, failed.detail);
        step.show(&failed);
        handle.update_attempt(self.number, |attempt| {
            attempt.node = Some(node.name.clone());
            for passed in attempt.stages.iter_mut().filter(|passed| passed.name == stage) {
                *passed = failed.clone();
            }
        });
        judgement.fault.map_or(Ok(()), |fault| Err(self.blame_host(fault, None)))
    }
}
