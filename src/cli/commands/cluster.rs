//! `gpus --on slurm` and `gpus --on kubernetes`: list a cluster's GPUs, and where a program runs.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::catalog::{Catalog, Gpu};
use crate::cli::Context;
use crate::cli::job_args::find_job_file;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::cluster::{self, NodeGpus, Pool, free_gpus, total_gpus};
use crate::cuda::{Binary, Driver};
use crate::job::prepare::prepare;
use crate::provider::{Site, kubectl};
use crate::resolve::Verdict;
use crate::util::text::or_dash;
use crate::util::{Cause, Failure, Result};

async fn node_gpus(context: &Context, cluster: &str) -> Result<Vec<NodeGpus>> {
    let failed = |why: String| {
        Failure::provider(
            Cause::ProviderFailed,
            format!("{cluster} could not be asked: {why}"),
            "check that sinfo or kubectl works in this shell",
        )
    };
    match cluster.parse::<Site>().ok().and_then(|site| site.backend.cluster()) {
        Some(scheduler) => scheduler.node_gpus().await.map_err(|error| failed(error.to_string())),
        None => kubectl::node_gpus(&|warning| context.warn(warning)).await.map_err(failed),
    }
}

/// The named programs, or else the program of the job file in this folder.
fn program(context: &Context, paths: &[PathBuf]) -> Result<Vec<Binary>> {
    match find_job_file(None)?.filter(|_| paths.is_empty()) {
        Some(file) => Ok(prepare(Default::default(), Some(&file), false, &context.catalog)
            .map(|job| job.binaries)
            .unwrap_or_default()),
        None => context.inspect(paths),
    }
}

pub async fn show(
    context: &Context,
    cluster: &str,
    named: Option<Vec<Gpu>>,
    paths: &[PathBuf],
    by_node: bool,
) -> Result<Output> {
    let catalog = &context.catalog;
    let program = program(context, paths)?;
    let nodes = node_gpus(context, cluster).await?;
    let is_named = |pool: &&Pool| {
        named.as_ref().is_none_or(|named| pool.gpus.iter().any(|gpu| named.contains(gpu)))
    };
    let mut listed = Vec::new();
    let mut rows = Vec::new();
    for pool in cluster::pools(&nodes, catalog).iter().filter(is_named) {
        let judged = JudgedPool::new(pool, &program, catalog);
        rows.extend(judged.rows(by_node));
        listed.push(judged.to_json(catalog));
    }
    let grouped_by = if by_node {
        "node"
    } else if nodes.iter().any(|node| !node.partitions.is_empty()) {
        "partition"
    } else {
        "driver"
    };
    let text = if rows.is_empty() {
        "The cluster has no such GPU.".into()
    } else {
        table(["GPU", "called", "GB", grouped_by, "nodes", "free", "program"], rows)
    };
    Ok(Output::new(json!({ "gpus": listed }), text))
}

/// The nodes that have one type of GPU, and whether the program runs on them.
struct JudgedPool<'a> {
    pool: &'a Pool<'a>,
    /// The verdict for each driver in the pool. Empty if there is no program.
    verdicts: BTreeMap<Option<Driver>, Option<Verdict>>,
}

impl<'a> JudgedPool<'a> {
    fn new(pool: &'a Pool<'a>, program: &[Binary], catalog: &Catalog) -> Self {
        let mut verdicts = BTreeMap::new();
        if !program.is_empty() {
            for node in &pool.holdings {
                verdicts
                    .entry(node.driver)
                    .or_insert_with(|| pool.judge(program, node.driver, catalog));
            }
        }
        Self { pool, verdicts }
    }

    fn verdict_word(&self, driver: Option<Driver>) -> Option<&'static str> {
        let verdict = self.verdicts.get(&driver)?;
        Some(verdict.as_ref().map_or("unknown", |verdict| verdict.outcome.word()))
    }

    /// One row for each node, or else for each partition, or else for each driver.
    fn rows(&self, by_node: bool) -> Vec<[String; 7]> {
        let nodes = &self.pool.holdings;
        if by_node {
            let row = |node: &&NodeGpus| {
                let detail = node
                    .driver
                    .map_or_else(|| node.partitions.join(","), |driver| driver.to_string());
                self.row(format!("{} ({}) {detail}", node.node, node.state), &[node])
            };
            return nodes.iter().map(row).collect();
        }
        let partitions = self.pool.by_partition();
        if !partitions.is_empty() {
            return partitions
                .iter()
                .map(|(name, nodes)| self.row((*name).into(), nodes))
                .collect();
        }
        let mut by_driver: BTreeMap<Option<Driver>, Vec<&NodeGpus>> = BTreeMap::new();
        for node in nodes {
            by_driver.entry(node.driver).or_default().push(node);
        }
        by_driver.iter().map(|(driver, nodes)| self.row(or_dash(*driver), nodes)).collect()
    }

    fn row(&self, group: String, nodes: &[&NodeGpus]) -> [String; 7] {
        let free = free_gpus(nodes.iter().copied()).map_or("?".into(), |free| free.to_string());
        [
            self.pool.name(),
            self.pool.label.to_owned(),
            or_dash(self.pool.vram_gb()),
            group,
            nodes.len().to_string(),
            format!("{free} of {}", total_gpus(nodes.iter().copied())),
            or_dash(self.verdict_word(nodes[0].driver)),
        ]
    }

    fn to_json(&self, catalog: &Catalog) -> Value {
        let pool = self.pool;
        let device = pool.device(catalog);
        let best = self
            .verdicts
            .iter()
            .min_by_key(|(_, verdict)| verdict.as_ref().map(|verdict| verdict.outcome));
        let node = |node: &&NodeGpus| {
            json!({
                "name": node.node, "state": node.state, "partitions": node.partitions,
                "total": node.total, "free": node.free, "driver": node.driver,
                "verdict": self.verdict_word(node.driver),
            })
        };
        let partition = |(name, nodes): (&&str, &Vec<&NodeGpus>)| json!({ "name": name, "total": total_gpus(nodes.iter().copied()), "free": free_gpus(nodes.iter().copied()) });
        json!({
            "name": pool.name(), "label": pool.label, "vram_gb": pool.vram_gb(), "usd_per_hour": null,
            "compute_capability": device.as_ref().map(|device| device.capability),
            "min_driver": device.map(|device| device.first_driver),
            "total": total_gpus(pool.holdings.iter().copied()),
            "free": free_gpus(pool.holdings.iter().copied()),
            "verdict": best.and_then(|(driver, _)| self.verdict_word(*driver)),
            "reason": best.and_then(|(_, verdict)| Some(&verdict.as_ref()?.reason)),
            "partitions": pool.by_partition().iter().map(partition).collect::<Vec<_>>(),
            "nodes": pool.holdings.iter().map(node).collect::<Vec<_>>(),
        })
    }
}
