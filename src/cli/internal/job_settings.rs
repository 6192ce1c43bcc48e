//! Gives an exported job the training settings that the agent gives a job on a pod.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::json;

use super::NOT_BY_HAND;
use crate::agent::{probe, resources};
use crate::catalog::Catalog;
use crate::catalog::sizing::Profile;
use crate::cli::ui::output::Output;
use crate::cuda::{VISIBLE_GPUS, build_variables};
use crate::size::tune::{CONFIG_FILE, Hardware, SCRIPT_FILE, script, tune};
use crate::util::{OrFail, Result};

/// The arguments of `internal job-settings`.
#[derive(clap::Args)]
pub struct Args {
    /// The tuning profile. It is given as JSON, since the file that defined it may not be in the image.
    #[arg(long, default_value = "{}")]
    profile: String,
    /// Give settings for the CPU, even if there is a GPU.
    #[arg(long)]
    force_cpu: bool,
    /// Also set the variables that tell build tools the GPU's architecture.
    #[arg(long)]
    for_setup: bool,
}

/// Writes the two files unless the job has its own, and prints the lines that set the variables.
pub async fn run(args: Args) -> Result<Output> {
    let profile: Profile = serde_json::from_str(&args.profile).or_fail("--profile", NOT_BY_HAND)?;
    let hardware = match args.force_cpu {
        true => Hardware::default(),
        false => probe::hardware().await.or_fail("the GPU", "`gpudeploy doctor` checks it")?,
    };
    let cards = hardware.devices.iter().filter(|_| args.for_setup);
    let for_builds = build_variables(cards.map(|card| card.compute_capability));
    let mut tuned =
        tune(hardware, resources::cpus(), &profile, args.force_cpu, Catalog::built_in());
    tuned.env.extend(for_builds);
    let exports = script(&keeping_set_values(&tuned.env, |name| std::env::var(name).ok()));
    let mut closing = None;
    for (name, content) in [(CONFIG_FILE, &tuned.config_file()), (SCRIPT_FILE, &exports)] {
        // A cluster may run the job as a user who cannot write here, and most jobs never read these files.
        if !Path::new(name).exists()
            && let Err(error) = std::fs::write(name, content)
        {
            closing = Some(format!("warning: could not write {name}: {error}"));
        }
    }
    Ok(Output { closing, ..Output::verbatim(json!({}), exports) })
}

/// The suggested variables, except that one which is already set keeps its value.
fn keeping_set_values(
    suggested: &BTreeMap<String, String>,
    current: impl Fn(&str) -> Option<String>,
) -> BTreeMap<String, String> {
    // Changing the order would make CUDA_VISIBLE_DEVICES select other GPUs than those that were checked.
    let has_chosen_gpus = current(VISIBLE_GPUS).is_some();
    suggested
        .iter()
        .filter(|(name, _)| !has_chosen_gpus || *name != "CUDA_DEVICE_ORDER")
        .map(|(name, value)| (name.clone(), current(name).unwrap_or_else(|| value.clone())))
        .collect()
}
