//! `tune`: suggests training settings for a GPU.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::agent::{probe, resources};
use crate::checks::observed::ProbeFailure;
use crate::cli::Context;
use crate::cli::ui::output::{Output, write_files};
use crate::device::SIMULATED_GPU;
use crate::job::profile::{self, PROFILE_VARIABLE};
use crate::size::tune::{CONFIG_FILE, Card, Hardware, SCRIPT_FILE, script, tune};
use crate::util::typed::Count;
use crate::util::{Failure, Result, env_var};

/// The arguments of `tune`.
#[derive(clap::Args)]
pub struct Args {
    /// The GPU to give settings for [default: the GPUs of this machine, or else its CPU]
    #[arg(long, value_name = "NAME")]
    gpu_type: Option<String>,
    /// How many of those GPUs [default: 1]
    #[arg(long, value_name = "N", requires = "gpu_type")]
    gpu_count: Option<Count>,
    /// The tuning profile: ultra_performance, memory_saver, inference_only, or one from custom_gpu_profiles.yaml [default: the GPU_PROFILE variable]
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Give settings for the CPU, even if there is a GPU
    #[arg(long)]
    force_cpu: bool,
    /// The number of CPU cores to plan for [default: those that this process may use; with --gpu-type, 8 for each GPU]
    #[arg(long, value_name = "N")]
    cpus: Option<Count>,
    /// Write gpu_config.json and set_gpu_env.sh into this folder, instead of printing them
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let catalog = &context.catalog;
    let profile = profile::find(
        args.profile.or_else(|| env_var(PROFILE_VARIABLE)).as_deref(),
        Path::new(""),
        catalog,
    )?;
    let hardware = match &args.gpu_type {
        Some(name) => {
            let (gpu, named_count) = context.smallest_of(name)?;
            let count = args.gpu_count.map(|count| count.0).or(named_count).unwrap_or(1);
            Hardware::new(
                (0..count as usize).map(|index| Card::named(index, &gpu, catalog)).collect(),
                None,
            )
        }
        None => match probe::hardware().await {
            Ok(hardware) => hardware,
            Err(failure @ ProbeFailure::Hung { .. }) if !args.force_cpu => {
                return Err(Failure::input(
                    failure.to_string(),
                    "reset the GPU, or pass --force-cpu",
                ));
            }
            Err(_) => Hardware::default(),
        },
    };
    if !hardware.available && !args.force_cpu {
        context.terminal.line("note: no GPU was found, so these settings are for the CPU");
    }
    let cpus = match (args.cpus, &args.gpu_type) {
        (Some(cpus), _) => cpus.0,
        (None, Some(_)) => assumed_cpus(context, hardware.count as u32),
        (None, None) => resources::cpus(),
    };
    let tuned = tune(hardware, cpus, &profile, args.force_cpu, catalog);
    let files = [(CONFIG_FILE, tuned.config_file()), (SCRIPT_FILE, script(&tuned.env))];
    let mut json = json!(tuned);
    json["env"] = json!(tuned.env);
    json["cpus"] = json!(cpus);
    if args.gpu_type.is_none() && env_var(SIMULATED_GPU).is_some() {
        context.terminal.line("note: the GPU is SIMULATED");
        json["simulated"] = json!(true);
    }
    Ok(Output::verbatim(json, write_files(args.into.as_deref(), &files)?))
}

/// A named GPU is in another machine, so this machine's cores say nothing about it.
fn assumed_cpus(context: &Context, gpus: u32) -> u32 {
    let cpus = context.catalog.tuning.cores_per_gpu.saturating_mul(gpus);
    context.terminal.line(&format!(
        "note: workers and threads assume {cpus} CPU cores; give the real number with --cpus. A job on a pod gets settings for that pod's cores"
    ));
    cpus
}
