//! Refuses parameters, outputs, caps and variable names that cannot work.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use super::command::fill;
use super::settings::Settings;
use crate::checks::gate::Level;
use crate::protocol;
use crate::provider::{Site, Target};
use crate::transfer::place_of;
use crate::util::{Failure, Result};

/// Refuses a `--param` that nothing uses. With a mistyped name, the user would pay for the wrong job.
pub fn check_is_used(param: &str, settings: &Settings) -> Result<()> {
    let Settings { command, trial, setup, upload, output, checkpoint, env, inputs, .. } = settings;
    let mut templates = command
        .iter()
        .chain(trial)
        .chain(setup)
        .chain(upload)
        .chain(output)
        .chain(checkpoint)
        .chain(env.iter().chain(inputs).map(|(_, value)| value));
    let only = BTreeMap::from([(param.to_owned(), String::new())]);
    if templates.any(|template| fill(template, &only, false) != *template) {
        return Ok(());
    }
    Err(Failure::input(
        format!("the job never uses {{{param}}}"),
        format!("put {{{param}}} in its command, or leave out --param {param}"),
    ))
}

pub fn check_outputs(job: &protocol::Job) -> Result<()> {
    let mut places = BTreeMap::new();
    for path in job.outputs.iter().chain(&job.checkpoints) {
        let place = place_of(path);
        let is_here = Path::new(path).components().all(|part| part == std::path::Component::CurDir);
        if path.is_empty() || path.starts_with('~') || place.is_empty() && !is_here {
            return Err(Failure::input(
                format!("`{path}` is not a valid output path"),
                "name a file or folder, relative or absolute",
            ));
        }
        let normalize = |path: &str| Path::new(".").join(path);
        if let Some(other) =
            places.insert(place.clone(), path).filter(|other| normalize(other) != normalize(path))
        {
            return Err(Failure::input(
                format!("the outputs {other} and {path} would both be downloaded as `{place}`"),
                "name a folder that holds both",
            ));
        }
    }
    Ok(())
}

/// A quarter of a short cap is kept for saving, so a cap under five minutes would end during the deep test.
pub fn check_time_for_gate(job: &protocol::Job, max_time: Option<Duration>) -> Result<()> {
    if job.gate.level == Level::Deep
        && !job.force_cpu
        && max_time.is_some_and(|cap| cap.as_secs() < 300)
    {
        return Err(Failure::input(
            "--health deep takes about 3m, which leaves the job no time under this --max-time",
            "raise --max-time to 5m or more, or use --health quick",
        ));
    }
    Ok(())
}

pub fn check_variable(name: &str, target: &Target) -> Result<()> {
    // Another cloud's key may be what the job works with.
    let default = Site::default();
    let mut clouds = target.sites().chain([&default]).filter_map(Site::cloud);
    if clouds.any(|cloud| cloud.key_variable == name) || name.starts_with("GPUDEPLOY_") {
        return Err(Failure::input(
            format!("{name} cannot be given to a job"),
            "leave it out; the account key never goes to the pod",
        ));
    }
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        // The name is not shown, because a common mistake is to pass a secret's value as its name.
        return Err(Failure::input(
            "a variable's name may hold only letters, digits and _",
            "write --env NAME=VALUE, or --secret NAME with no value",
        ));
    }
    Ok(())
}
