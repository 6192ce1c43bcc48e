//! Chooses the GPU types and partitions of a cluster that could run a job.

use std::collections::BTreeMap;

use super::commands::node_gpus;
use crate::catalog::Catalog;
use crate::cluster::site::{Preemption, Rules};
use crate::cluster::{self, NodeGpus, Pool};
use crate::cuda::Binary;
use crate::provider::Target;
use crate::resolve::{Candidate, Outcome, Plan, PodRequirements, Rejected};
use crate::util::{Cause, text};

/// Lists the candidates, best first. Among GPUs that suit the program equally well, those that will not be preempted
/// come first, then those that are free now, and then the smallest. A candidate's `provider_id` is its `--gres`, and
/// its `data_centers` are its preferred partitions.
pub fn plan(
    holdings: &[NodeGpus],
    rules: &Rules,
    target: &Target,
    wanted: &PodRequirements,
    program: &[Binary],
    catalog: &Catalog,
) -> Plan {
    let mut plan = Plan::default();
    let mut found = Vec::new();
    let is_named = |pool: &Pool, name: &String| {
        name.eq_ignore_ascii_case(pool.label) || pool.gpus.iter().any(|gpu| gpu.name == *name)
    };
    let pools = cluster::pools(holdings, catalog);
    for pool in pools.iter().filter(|pool| {
        wanted.gpus.is_empty() || wanted.gpus.iter().any(|name| is_named(pool, name))
    }) {
        match evaluate_pool(pool, rules, target, wanted, program, catalog) {
            Ok(candidate) => found.push(candidate),
            Err((cause, reason, fix)) => {
                plan.rejected.push(Rejected { gpu: pool.name(), cloud: None, cause, reason, fix })
            }
        }
    }
    if found.is_empty() && plan.rejected.is_empty() {
        let reason =
            format!("the cluster has no {}", wanted.gpus.first().map_or("GPU", String::as_str));
        let fix =
            "`gpudeploy gpus --on slurm` lists what it has; --force-cpu runs without one".into();
        plan.rejected.push(Rejected {
            gpu: String::new(),
            cloud: None,
            cause: Cause::NotOffered,
            reason,
            fix,
        });
    }
    found.sort_by_key(|(candidate, has_room)| {
        let is_preempted = target.partition.is_none()
            && candidate
                .data_centers
                .iter()
                .any(|name| rules.preemption(name) == Preemption::Expected);
        (candidate.verdict, is_preempted, !has_room, candidate.vram_gb)
    });
    plan.candidates = found.into_iter().map(|(candidate, _)| candidate).collect();
    plan
}

/// Returns the candidate for one GPU type and whether it could start now, or else a cause, a reason and a fix.
fn evaluate_pool(
    pool: &Pool,
    rules: &Rules,
    target: &Target,
    wanted: &PodRequirements,
    program: &[Binary],
    catalog: &Catalog,
) -> Result<(Candidate, bool), (Cause, String, String)> {
    let name = pool.name();
    let mut candidate = target.candidate(&pool.name(), wanted.count);
    if let Some(verdict) = pool.judge(program, None, catalog) {
        if verdict.outcome >= Outcome::Partly && !wanted.force {
            return Err((
                verdict.cause.unwrap_or(Cause::CannotTell),
                verdict.reason,
                verdict.fix.unwrap_or_default(),
            ));
        }
        candidate.verdict = verdict.outcome;
        candidate.reason = verdict.reason;
    }
    let needed_gb =
        wanted.min_vram_gb.max(wanted.workload.as_ref().map_or(0, |workload| workload.min_vram_gb));
    if let Some(has) = pool.vram_gb().filter(|has| *has < needed_gb) {
        return Err((
            Cause::TooLittleMemory,
            format!("{name} has {has} GB, under the {needed_gb} GB asked for"),
            "lower --min-vram".into(),
        ));
    }
    let mut partitions = usable_partitions(&pool.holdings, target, wanted.count);
    if partitions.is_empty() {
        let reason = format!(
            "no partition that may be used has {} in service with {} x {name}",
            text::plural(target.nodes as usize, "node"),
            wanted.count
        );
        return Err((
            Cause::TooFewGpus,
            reason,
            "lower --gpu-count or --nodes, or name another --partition".into(),
        ));
    }
    if target.partition.is_none() {
        let least_preemption = partitions.keys().map(|name| rules.preemption(name)).min();
        partitions.retain(|name, _| Some(rules.preemption(name)) == least_preemption);
    }
    let has_room = partitions.values().any(|has_room| *has_room);
    let kind = if pool.label.is_empty() { String::new() } else { format!("{}:", pool.label) };
    let data_centers = partitions.into_keys().map(String::from).collect();
    Ok((
        Candidate {
            provider_id: format!("gpu:{kind}{}", wanted.count),
            vram_gb: pool.vram_gb().unwrap_or(0),
            data_centers,
            ..candidate
        },
        has_room,
    ))
}

/// The partitions that have enough nodes in service for the job, and whether each has room for it now.
fn usable_partitions<'a>(
    holdings: &[&'a NodeGpus],
    target: &Target,
    count: u32,
) -> BTreeMap<&'a str, bool> {
    let is_allowed = |name: &&String| {
        target.partition.as_ref().is_none_or(|asked| asked.split(',').any(|asked| asked == *name))
    };
    // For each partition, the nodes that are large enough and those of them that are free.
    let mut nodes: BTreeMap<&str, (u32, u32)> = BTreeMap::new();
    for holding in holdings {
        if holding.total >= count && cluster::slurm::is_in_service(holding) {
            for partition in holding.partitions.iter().filter(is_allowed) {
                let (large_enough, free) = nodes.entry(partition).or_default();
                *large_enough += 1;
                *free += u32::from(holding.free >= Some(count));
            }
        }
    }
    nodes
        .into_iter()
        .filter(|(_, (large_enough, _))| *large_enough >= target.nodes)
        .map(|(name, (_, free))| (name, free >= target.nodes))
        .collect()
}

/// The cluster's name for a candidate's GPU type. Empty if it has no name there.
pub fn label_of(candidate: &Candidate) -> &str {
    let typed = candidate.provider_id.strip_prefix("gpu:").and_then(|rest| rest.rsplit_once(':'));
    typed.map_or("", |(label, _)| label)
}

/// Every partition that could run a candidate, preemptible or not. Those with room come first.
pub async fn all_partitions(target: &Target, candidate: &Candidate) -> Vec<String> {
    let holdings = node_gpus().await.unwrap_or_default();
    let of_type: Vec<_> =
        holdings.iter().filter(|holding| holding.label == label_of(candidate)).collect();
    let mut found = Vec::from_iter(usable_partitions(&of_type, target, candidate.count));
    if found.is_empty() {
        return candidate.data_centers.clone();
    }
    found.sort_by_key(|(_, has_room)| !has_room);
    found.into_iter().map(|(name, _)| name.into()).collect()
}
