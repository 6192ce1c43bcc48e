//! Prepares the job of an earlier run again, with its files as they were.

use super::{Client, Local, inputs, uploads};
use crate::job::Job;
use crate::job::again::Earlier;
use crate::job::prepare::Prepared;
use crate::job::settings::Settings;
use crate::ledger::Run;
use crate::util::{Failure, Result, text};

pub async fn prepare(
    client: &Client,
    earlier: &Run,
    flags: Settings,
    force: bool,
) -> Result<Prepared> {
    if earlier.job.on_pod.is_dev {
        return Err(Failure::input(
            format!("run {} was a dev pod, which has no job to repeat", earlier.id),
            "start one with `gpudeploy dev`",
        ));
    }
    // As it was launched.
    let job = &Job { syncs: Vec::new(), ..earlier.job.clone() };
    let settings: Settings = serde_json::from_value(job.settings.clone()).map_err(|_| {
        Failure::input(
            format!("run {} is from a release that did not keep a run's files", earlier.id),
            "start it again with `gpudeploy run`",
        )
    })?;
    let listing = uploads::frozen(&client.home, job)?
        .map(|files| files.manifest.listing())
        .unwrap_or_default();
    let binaries = client.workspace(earlier).program()?;
    let mut prepared = Earlier { job, settings: &settings, binaries: &binaries, uploads: &listing }
        .with_flags(flags, force, &client.catalog)?;
    inputs::check(client, &mut prepared).await?;
    Ok(prepared)
}

/// A warning if a rerun did not get the image or the packages that the earlier run had.
pub fn differences(earlier: &Run, later: &Run) -> Option<String> {
    let (old, new) = (earlier.last_pod()?, later.last_pod().filter(|pod| pod.has_started_job())?);
    let changed = old.packages.iter().filter_map(|(name, version)| {
        let now = new.packages.get(name).filter(|now| *now != version)?;
        Some(format!("{name} {now} and not {version}"))
    });
    let is_other_image = old.candidate.image != new.candidate.image
        || old.image_digest.as_ref().zip(new.image_digest.as_ref()).is_some_and(|(a, b)| a != b);
    let all: Vec<String> =
        is_other_image.then(|| "another image".into()).into_iter().chain(changed).collect();
    (!all.is_empty()).then(|| {
        format!("unlike run {}, this run had {}", earlier.id, text::excerpt(&all.join(", ")))
    })
}
