//! `gpus`: lists GPUs with their memory, drivers and prices.

use serde_json::json;

use crate::catalog::Cloud;
use crate::catalog::{Catalog, Gpu, Offer};
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::provider::{Site, Sites};
use crate::resolve::Device;
use crate::util::text::or_dash;
use crate::util::typed::Gigabytes;
use crate::util::{OrFail, Result, text};

/// The arguments of `gpus`.
#[derive(clap::Args)]
pub struct Args {
    /// A GPU model or family to list, spelled as any tool spells it [default: all]
    name: Vec<String>,
    /// List only the GPUs that these clouds rent, or that this cluster has
    #[arg(long, value_delimiter = ',', value_parser = clap::builder::PossibleValuesParser::new(places()))]
    on: Vec<String>,
    /// On a cluster: show which nodes can run this program [default: the program of the job file here]
    #[arg(long, value_name = "PATH", requires = "on")]
    binary: Vec<std::path::PathBuf>,
    /// On a cluster: show a row for each node
    #[arg(long, requires = "on")]
    nodes: bool,
    /// List only GPUs with at least this much memory
    #[arg(long, value_name = "GB")]
    min_vram: Option<Gigabytes>,
    /// Also list the GPUs that cannot be rented, as --json does
    #[arg(long, conflicts_with = "on")]
    all: bool,
    /// Use the built-in price list, even if an API key is set
    #[arg(long)]
    offline: bool,
}

/// The values of `--on`: the clouds, and the kinds of cluster that can list their GPUs.
fn places() -> Vec<&'static str> {
    let lists_gpus =
        |site: &Site| site.capabilities().is_rented || site.backend.cluster().is_some();
    Site::all()
        .filter(lists_gpus)
        .map(|site| site.backend.info().usage)
        .chain(["kubernetes"])
        .collect()
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let catalog = &context.catalog;
    let named =
        (!args.name.is_empty()).then(|| catalog.find_gpus(&args.name.join(" "))).transpose()?;
    let is_large_enough =
        |gpu: &Gpu| args.min_vram.as_ref().is_none_or(|least| gpu.vram_gb >= least.0);
    if let [cluster] = &args.on[..]
        && !Site::clouds().any(|site| site.to_string() == *cluster)
    {
        let all = || args.min_vram.as_ref().map(|_| catalog.gpus.all().cloned().collect());
        let mut gpus: Option<Vec<Gpu>> = named.map(|found| found.gpus).or_else(all);
        if let Some(gpus) = &mut gpus {
            gpus.retain(is_large_enough);
        }
        return super::cluster::show(context, cluster, gpus, &args.binary, args.nodes).await;
    }
    let sites = match args.on.is_empty() {
        true => Sites::default(),
        false => args.on.join(",").parse().or_fail("--on", "name clouds, or one cluster")?,
    };
    let (offers, date) = context.prices_on(sites.clone(), args.offline).await?;
    let mut gpus: Vec<Gpu> =
        named.map_or_else(|| catalog.gpus.all().cloned().collect(), |found| found.gpus);
    // MIG slices are rented, but are not among the GPUs of the catalog.
    for (slice, _) in offers.iter().filter(|_| args.name.is_empty()) {
        if !gpus.contains(slice) {
            gpus.push(slice.clone());
        }
    }
    gpus.retain(is_large_enough);
    let priced = gpus.iter().map(|gpu| {
        (gpu, offers.iter().find(|(offered, _)| offered == gpu).map(|(_, offer)| offer))
    });
    let mut priced: Vec<_> =
        priced.filter(|(_, offer)| args.on.is_empty() || offer.is_some()).collect();
    if !args.on.is_empty() {
        priced.sort_by_key(|(_, offer)| offer.map(|offer| offer.usd_per_gpu_hour));
    }

    let shows_unpriced = args.all || !args.name.is_empty();
    Ok(report(&priced, shows_unpriced, (&sites, date), catalog))
}

fn report(
    gpus: &[(&Gpu, Option<&Offer>)],
    shows_unpriced: bool,
    (sites, date): (&Sites, Option<String>),
    catalog: &Catalog,
) -> Output {
    let columns = if sites.others.is_empty() { 7 } else { 8 };
    let mut listed = Vec::new();
    let mut rows = Vec::new();
    for &(gpu, offer) in gpus {
        let device = Device::of(gpu, &catalog.toolkits);
        listed.push(json!({
            "name": gpu.name, "vram_gb": gpu.vram_gb, "compute_capability": gpu.capability, "class": gpu.class,
            "min_driver": device.first_driver, "last_driver": device.last_branch.map(|branch| branch.to_string()),
            "forward_compat": device.forward_compat, "bandwidth_gb_per_s": gpu.bandwidth,
            "usd_per_hour": offer.map(|offer| offer.usd_per_gpu_hour), "cloud": offer.map(|offer| offer.cloud),
            "price_date": offer.and_then(|offer| offer.date.as_ref()), "provider_id": offer.map(|offer| &offer.id),
            "in_stock": offer.filter(|offer| offer.date.is_none()).map(|offer| offer.in_stock),
            "provider": offer.map(|offer| &offer.provider),
        }));
        if offer.is_some() || shows_unpriced {
            rows.push(table_row(gpu, &device, offer).into_iter().take(columns));
        }
    }
    let sources = json!({
        "gpus": catalog.gpus.source, "toolkits": catalog.toolkits.source, "prices": catalog.prices.source,
        "images": catalog.images.source, "failures": catalog.failures.source,
        "builds": catalog.builds.source, "python": catalog.python.source, "tools": catalog.tools.source,
        "gate": catalog.gate.source, "health": catalog.health.source, "tuning": catalog.tuning.source, "workloads": catalog.workloads.source, "serving": catalog.serving.source,
    });
    let left_out = listed.len() - rows.len();
    let json = json!({ "gpus": listed, "prices": if date.is_none() { "live" } else { "snapshot" }, "sources": sources });
    let mut text = table(
        ["GPU", "GB", "CC", "DRIVERS", "COMPAT", "GB/S", "PER HOUR", "ON"]
            .into_iter()
            .take(columns),
        rows,
    );
    let prices = date.map_or("live".into(), |date| format!("from {date}"));
    let owners = text::join(sites.iter().map(|site| format!("{}'s", site.title())), " and ");
    text += &format!(
        "\n\nCC is the compute capability. COMPAT says whether NVIDIA's forward compatibility package works. Prices are {owners}, {prices}; * marks the community cloud."
    );
    if left_out > 0 {
        text += &format!("\nNot shown: {left_out} that cannot be rented. --all lists them too.");
    }
    Output::new(json, text)
}

fn table_row(gpu: &Gpu, device: &Device, offer: Option<&Offer>) -> [String; 8] {
    let last_driver = device.last_branch.map_or("+".into(), |last| format!("-{last}"));
    let drivers = device.first_driver.map(|first| format!("{first}{last_driver}"));
    let compat = device.forward_compat.map_or("some", |allowed| if allowed { "yes" } else { "no" });
    let price = offer.map(|offer| {
        let mark = if offer.cloud == Cloud::Secure { "" } else { "*" };
        let stock = if offer.date.is_none() && !offer.in_stock { " sold out" } else { "" };
        format!("{}{mark}{stock}", offer.usd_per_gpu_hour)
    });
    [
        gpu.name.clone(),
        gpu.vram_gb.to_string(),
        or_dash(gpu.capability),
        or_dash(drivers),
        compat.into(),
        gpu.bandwidth.to_string(),
        or_dash(price),
        or_dash(offer.map(|offer| &offer.provider)),
    ]
}
