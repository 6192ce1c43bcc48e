//! `check`: says whether a program runs on a GPU and driver.

mod toolkit;

use serde_json::json;

use crate::catalog::{Catalog, Cloud};
use crate::cli::Context;
use crate::cli::sources::Sources;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::cuda::{Binary, Compression, Driver, Version};
use crate::resolve::builds::describe;
use crate::resolve::{Device, Host, Outcome, Verdict, judge, judge_and_advise};
use crate::util::text::or_dash;
use crate::util::{Cause, Exit, Failure, Result, text};

/// The arguments of `check`.
#[derive(clap::Args)]
#[command(
    override_usage = "gpudeploy check [OPTIONS] <PATHS>...\n       gpudeploy check [OPTIONS] <--image <REF>|--requirements <FILE>>\n       gpudeploy check [OPTIONS] --cuda <VERSION>"
)]
pub struct Args {
    #[command(flatten)]
    sources: Sources,
    /// The CUDA version that the program is built with, to check it without its files
    #[arg(long, value_name = "VERSION", group = "source", conflicts_with_all = ["paths", "image", "requirements"])]
    cuda: Option<Version>,
    /// With --cuda: the program's targets, such as sm_80,compute_80 [default: machine code for the GPU]
    #[arg(long, value_delimiter = ',', requires = "cuda", conflicts_with_all = ["paths", "image", "requirements"])]
    arch: Vec<String>,
    /// With --arch: how the program's GPU code is compressed
    #[arg(long, value_enum, requires = "arch")]
    compression: Option<Compression>,
    /// The GPU to check. For several, repeat the flag or separate them with commas [default: every GPU]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    gpu_type: Vec<String>,
    /// The compute capability to check, such as 8.9, as an alternative to --gpu-type
    #[arg(long, value_name = "X.Y", value_parser = parse_capability)]
    compute_capability: Option<Version>,
    /// The driver version, such as 535.104.05. 535 means the newest of that branch [default: the best driver for the GPU]
    #[arg(long, value_parser = Driver::parse_installed)]
    driver: Option<Driver>,
    /// Assume that the forward compatibility libraries of the program's CUDA version are loaded
    #[arg(long)]
    forward_compat: bool,
}

fn parse_capability(text: &str) -> Result<Version, String> {
    let text = text.trim().trim_start_matches("sm_");
    let capability =
        text.parse().map_or_else(|_| text.parse().ok(), |arch| Some(Version::from_arch(arch)));
    capability
        .filter(|capability: &Version| {
            (2..100).contains(&capability.major) && capability.minor < 10
        })
        .ok_or_else(|| "write it like 8.9".into())
}

/// The program that these flags describe.
fn described(args: &Args, cuda: Version, catalog: &Catalog) -> Result<Binary> {
    let mut binary = describe("the program", cuda, args.arch.iter().map(String::as_str), catalog)
        .map_err(|word| {
        Failure::input(
            format!("`{word}` is not a target"),
            "write sm_86 for machine code and compute_86 for PTX",
        )
    })?;
    for entry in binary.modules.iter_mut().flat_map(|module| &mut module.entries) {
        entry.compression = args.compression.unwrap_or_default();
    }
    Ok(binary)
}

fn devices(args: &Args, catalog: &Catalog) -> Result<Vec<Device>> {
    let named =
        args.gpu_type.iter().map(|name| catalog.choose_gpus(name)).collect::<Result<Vec<_>>>()?;
    let named: Vec<Device> = named
        .iter()
        .flat_map(|found| &found.gpus)
        .map(|gpu| Device::of(gpu, &catalog.toolkits))
        .collect();
    match (
        args.compute_capability,
        named.iter().find(|device| device.capability != args.compute_capability),
    ) {
        (Some(capability), Some(other)) => Err(Failure::input(
            format!("{} does not have compute capability {capability}", other.name),
            "give one of the two",
        )),
        (Some(capability), None) if named.is_empty() => {
            Ok(vec![Device::with_capability(capability, &catalog.toolkits)])
        }
        _ => Ok(named),
    }
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let catalog = &context.catalog;
    let host = Host { driver: args.driver, forward_compat: args.forward_compat };
    let mut devices = devices(&args, catalog)?;
    if let Some(cuda) = args.cuda.filter(|_| args.arch.is_empty()) {
        return toolkit::check(cuda, &devices, host, catalog);
    }
    let program = match args.cuda {
        Some(cuda) => vec![described(&args, cuda, catalog)?],
        None => args.sources.read(context).await?.0,
    };
    let is_survey = devices.is_empty();
    if is_survey {
        devices = catalog
            .gpus
            .all()
            .filter(|gpu| gpu.capability.is_some())
            .map(|gpu| Device::of(gpu, &catalog.toolkits))
            .collect();
    }
    let judged: Vec<(&Device, Verdict)> = devices
        .iter()
        .map(|device| (device, judge_and_advise(&program, device, host, catalog)))
        .collect();
    let mut overall = overall(&judged, is_survey)?;
    if overall.cause == Some(Cause::NoKernelImage)
        && let Some(fix) = &mut overall.fix
        && let Some(other) = cheapest_that_runs(&program, catalog)
    {
        *fix += &format!(", or use another GPU: the cheapest that runs it is {other}");
    }

    Ok(report(&overall, &judged, is_survey))
}

/// The worst verdict among the named GPUs. In a survey of all GPUs, the best verdict.
fn overall(judged: &[(&Device, Verdict)], is_survey: bool) -> Result<Verdict> {
    let verdicts = judged.iter().map(|(_, verdict)| verdict);
    let overall = if is_survey {
        verdicts.min_by_key(|verdict| verdict.outcome)
    } else {
        verdicts.max_by_key(|verdict| (verdict.outcome, verdict.min_driver))
    };
    overall.cloned().ok_or_else(|| Failure::input("the catalog has no GPU", "restore gpus.toml"))
}

fn report(overall: &Verdict, judged: &[(&Device, Verdict)], is_survey: bool) -> Output {
    let mut json = json!(overall);
    json["gpus"] = judged
        .iter()
        .map(|(device, verdict)| {
            let mut row = json!(verdict);
            row["gpu"] = json!(device.name);
            row["compute_capability"] = json!(device.capability);
            row
        })
        .collect();
    let mut lines = Vec::new();
    if is_survey {
        lines.push(survey(judged));
    } else {
        lines.extend((judged.len() > 1).then(|| row_for_each(judged)));
        lines.push(format!("{}: {}", overall.outcome.word(), overall.reason));
        lines.extend(overall.fix.iter().map(|fix| format!("fix: {fix}")));
        lines.extend(overall.min_driver.map(|driver| format!("oldest driver: {driver}")));
    }
    lines.extend(overall.notes.iter().map(|note| format!("note: {note}")));
    let exit = match overall.outcome {
        Outcome::Runs => Exit::Success,
        Outcome::Fails => Exit::Failed,
        Outcome::Partly | Outcome::Unknown => Exit::Unsure,
    };
    Output { exit, ..Output::new(json, lines.join("\n")) }
}

fn row_for_each(judged: &[(&Device, Verdict)]) -> String {
    let rows = judged.iter().map(|(device, verdict)| {
        [
            device.name.clone(),
            or_dash(device.capability),
            verdict.outcome.word().into(),
            or_dash(verdict.cause.as_ref()),
            or_dash(verdict.min_driver),
        ]
    });
    table(["GPU", "CAPABILITY", "VERDICT", "CAUSE", "DRIVER FROM"], rows)
}

fn cheapest_that_runs(program: &[Binary], catalog: &Catalog) -> Option<String> {
    let mut offers = catalog.prices.offers();
    offers.sort_by_key(|offer| (offer.cloud != Cloud::Secure, offer.usd_per_gpu_hour));
    offers.iter().find_map(|offer| {
        let gpu = catalog.gpu_of_offer(&offer.id)?;
        let runs = judge(
            program,
            &Device::of(&gpu, &catalog.toolkits),
            Host::default(),
            &catalog.toolkits,
        )
        .outcome
            == Outcome::Runs;
        runs.then(|| {
            format!(
                "{} ({}/h on {})",
                gpu.name,
                offer.usd_per_gpu_hour,
                offer.date.as_deref().unwrap_or_default()
            )
        })
    })
}

/// One row for each capability and verdict.
fn survey(judged: &[(&Device, Verdict)]) -> String {
    let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
    for (device, verdict) in judged {
        groups
            .entry((device.capability, verdict.outcome, verdict.cause.as_ref()))
            .or_default()
            .push((&device.name, verdict.min_driver));
    }
    let rows = groups.iter().map(|((capability, outcome, cause), gpus)| {
        let more =
            if gpus.len() > 5 { format!(" and {} more", gpus.len() - 5) } else { String::new() };
        let names = text::join(gpus.iter().take(5).map(|(name, _)| name), ", ") + &more;
        [
            or_dash(*capability),
            outcome.word().into(),
            or_dash(cause.as_ref()),
            or_dash(gpus.iter().filter_map(|(_, driver)| *driver).min()),
            names,
        ]
    });
    table(["CAPABILITY", "VERDICT", "CAUSE", "DRIVER FROM", "GPUS"], rows)
}
