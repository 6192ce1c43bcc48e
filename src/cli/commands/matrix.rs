//! `matrix`: shows how well each kind of work uses each GPU.

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::size::matrix::{Cell, Status, cell};
use crate::util::text::or_dash;
use crate::util::{Result, text};

/// The arguments of `matrix`.
#[derive(clap::Args)]
pub struct Args {
    /// Show only this kind of work, in more detail
    #[arg(long, value_name = "NAME")]
    workload: Option<String>,
    /// The GPU to show. For several, repeat the flag or separate them with commas [default: the large data-centre GPUs]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    gpu_type: Vec<String>,
    /// Use the built-in price list, even if an API key is set
    #[arg(long)]
    offline: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let catalog = &context.catalog;
    let known = &catalog.workloads;
    let workloads = match &args.workload {
        Some(name) => vec![known.find(name)?],
        None => known.workloads.iter().collect(),
    };
    let names = if args.gpu_type.is_empty() { &known.gpus } else { &args.gpu_type };
    let gpus = names
        .iter()
        .map(|name| Ok(catalog.choose_gpus(name)?.gpus))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let prices = context.prices(args.offline).await?;
    let mut cells: Vec<Cell> = Vec::new();
    for (workload, gpu) in
        workloads.iter().flat_map(|workload| gpus.iter().map(move |gpu| (workload, gpu)))
    {
        let price = prices
            .iter()
            .find(|(priced, _)| priced == gpu)
            .map(|(_, offer)| offer.usd_per_gpu_hour);
        cells.extend(known.counts.iter().map(|count| cell(workload, gpu, *count, price, known)));
    }

    let counts: Vec<String> =
        known.counts.iter().map(|count| text::plural(*count as usize, "GPU")).collect();
    let header = ["workload", "GPU"]
        .into_iter()
        .chain(counts.iter().map(String::as_str))
        .chain(args.workload.as_ref().map(|_| "note"));
    let rows = cells.chunks(counts.len().max(1)).map(|row| {
        let note = args.workload.as_ref().map(|_| row[0].reason.clone());
        [row[0].workload.clone(), row[0].gpu.clone()]
            .into_iter()
            .chain(row.iter().map(summary))
            .chain(note)
    });
    let date = prices.iter().any(|(_, offer)| offer.date.is_some()).then_some(&catalog.prices.date);
    let footer = format!(
        "Dollars are wasted each hour on idle GPUs, at {}.",
        date.map_or("live prices".into(), |date| format!("the prices of {date}"))
    );
    Ok(Output::new(
        json!({ "cells": cells, "prices": if date.is_some() { "snapshot" } else { "live" } }),
        format!("{}\n{footer}", table(header, rows)),
    ))
}

fn summary(cell: &Cell) -> String {
    match (cell.status, cell.speedup.filter(|_| cell.count > 1)) {
        (Status::Full, Some(speedup)) => format!("full, {speedup}x"),
        (Status::Full, None) => "full".into(),
        (Status::IdleGpus, _) => {
            format!("{} idle {}", cell.idle_gpus, or_dash(cell.wasted_usd_per_hour))
        }
        (Status::NoFit, _) => "no fit".into(),
    }
}
