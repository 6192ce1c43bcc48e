//! `gpus --on slurm` and `gpus --on kubernetes`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::json;

use super::plan::find_job_file;
use crate::catalog::Gpu;
use crate::cli::Context;
use crate::cli::ui::output::{Output, or_dash, table};
use crate::cluster::{self, NodeGpus, Pool, free_of, total_of};
use crate::cuda::{Binary, Driver};
use crate::job::prepare::prepare;
use crate::provider::{Site, kubectl};
use crate::resolve::Verdict;
use crate::util::Cause;
use crate::util::{Failure, Result};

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
    let (catalog, program, holdings) =
        (&context.catalog, program(context, paths)?, node_gpus(context, cluster).await?);
    let (mut listed, mut rows) = (Vec::new(), Vec::new());
    let is_named = |pool: &&Pool| {
        named.as_ref().is_none_or(|named| pool.gpus.iter().any(|gpu| named.contains(gpu)))
    };
    for pool in cluster::pools(&holdings, catalog).iter().filter(is_named) {
        let mut verdicts: BTreeMap<Option<Driver>, Option<Verdict>> = BTreeMap::new();
        for holding in pool.holdings.iter().filter(|_| !program.is_empty()) {
            verdicts
                .entry(holding.driver)
                .or_insert_with(|| pool.judge(&program, holding.driver, catalog));
        }
        let word = |driver: &Option<Driver>| {
            verdicts
                .get(driver)
                .map(|verdict| verdict.as_ref().map_or("unknown", |verdict| verdict.outcome.word()))
        };
        let row = |place: String, holdings: &[&NodeGpus]| {
            let counts = format!(
                "{} of {}",
                free_of(holdings.iter().copied()).map_or("?".into(), |free| free.to_string()),
                total_of(holdings.iter().copied())
            );
            [
                pool.name(),
                pool.label.to_owned(),
                or_dash(pool.vram_gb()),
                place,
                holdings.len().to_string(),
                counts,
                or_dash(word(&holdings[0].driver)),
            ]
        };
        let partitions = pool.by_partition();
        if by_node {
            let place = |holding: &NodeGpus| {
                format!(
                    "{} ({}) {}",
                    holding.node,
                    holding.state,
                    holding
                        .driver
                        .map_or_else(|| holding.partitions.join(","), |driver| driver.to_string())
                )
            };
            rows.extend(pool.holdings.iter().map(|holding| row(place(holding), &[holding])));
        } else if partitions.is_empty() {
            let mut by_driver: BTreeMap<Option<Driver>, Vec<&NodeGpus>> = BTreeMap::new();
            pool.holdings
                .iter()
                .for_each(|holding| by_driver.entry(holding.driver).or_default().push(holding));
            rows.extend(by_driver.iter().map(|(driver, holdings)| row(or_dash(*driver), holdings)));
        } else {
            rows.extend(
                partitions.iter().map(|(partition, holdings)| row((*partition).into(), holdings)),
            );
        }

        let (device, best) = (
            pool.device(catalog),
            verdicts
                .iter()
                .min_by_key(|(_, verdict)| verdict.as_ref().map(|verdict| verdict.outcome)),
        );
        let node = |holding: &&NodeGpus| json!({ "name": holding.node, "state": holding.state, "partitions": holding.partitions, "total": holding.total, "free": holding.free, "driver": holding.driver, "verdict": word(&holding.driver) });
        let partition = |(name, holdings): (&&str, &Vec<&NodeGpus>)| json!({ "name": name, "total": total_of(holdings.iter().copied()), "free": free_of(holdings.iter().copied()) });
        listed.push(json!({
            "name": pool.name(), "label": pool.label, "vram_gb": pool.vram_gb(), "usd_per_hour": null,
            "compute_capability": device.as_ref().map(|device| device.capability), "min_driver": device.map(|device| device.first_driver),
            "total": total_of(pool.holdings.iter().copied()), "free": free_of(pool.holdings.iter().copied()),
            "verdict": best.and_then(|(driver, _)| word(driver)), "reason": best.and_then(|(_, verdict)| Some(&verdict.as_ref()?.reason)),
            "partitions": partitions.iter().map(partition).collect::<Vec<_>>(), "nodes": pool.holdings.iter().map(node).collect::<Vec<_>>(),
        }));
    }
    let place = if by_node {
        "node"
    } else if holdings.iter().any(|holding| !holding.partitions.is_empty()) {
        "partition"
    } else {
        "driver"
    };
    let text = if rows.is_empty() {
        "The cluster has no such GPU.".into()
    } else {
        table(["GPU", "called", "GB", place, "nodes", "free", "program"], rows)
    };
    Ok(Output::new(json!({ "gpus": listed }), text))
}
