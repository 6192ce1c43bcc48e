//! The settings that say where a job's pods are, how they are created, and how long they may last.

use std::time::Duration;

use super::settings::Settings;
use super::{Caps, Job};
use crate::provider::{Mount, Site, Sites, Target};
use crate::util::time::secs;
use crate::util::typed::Span;
use crate::util::{Failure, Result, Usd};

const VOLUME_PATH: &str = "/runpod-volume";

pub fn duration(setting: &Option<Span>) -> Option<Duration> {
    setting.as_ref().map(|span| span.0)
}

/// A job that says only how its pods are created and where its results are stored.
pub fn job_with_pod_options(settings: &Settings, target: Target, mount: Option<Mount>) -> Job {
    let capabilities = target.site.capabilities();
    let attempts = if capabilities.has_many_hosts {
        // Many of a market's hosts are bad.
        let usual = if target.market().is_some() { 8 } else { 3 };
        settings.attempts.as_ref().map_or(usual, |attempts| attempts.0)
    } else {
        // One machine has no other host to try.
        1
    };
    Job {
        local_port: settings.port.as_ref().map(|ports| ports.local()),
        direct: settings.direct,
        mount: mount.filter(|_| capabilities.is_rented),
        boot_timeout: duration(&settings.boot_timeout).unwrap_or(secs(900)),
        attempts,
        wait_for_stock: duration(&settings.wait),
        secrets: settings.secrets.clone(),
        bucket: settings.store.clone(),
        no_stop_time: settings.no_stop_time,
        target,
        ..Job::default()
    }
}

pub fn caps_of(settings: &Settings, target: &Target, has_command: bool) -> Caps {
    let is_free = !target.site.capabilities().is_rented && target.usd_per_hour == Usd::ZERO;
    let max_cost = settings.budget.max_cost.as_ref().map(|cap| cap.0).filter(|_| !is_free);
    let default_time =
        if has_command { max_cost.is_none().then_some(secs(12 * 3600)) } else { Some(secs(600)) };
    Caps {
        max_cost,
        max_time: duration(&settings.budget.max_time).or(default_time),
        save_time: duration(&settings.budget.save_time).unwrap_or(secs(240)),
    }
}

pub fn target_of(settings: &Settings) -> Result<Target> {
    let Sites { first: site, others } = settings.sites();
    let capabilities = site.capabilities();
    let nodes = settings.nodes.as_ref().map_or(1, |nodes| nodes.0);
    if nodes > 1 && !capabilities.can_span_nodes {
        return Err(Failure::input(
            "only Slurm runs a job on several nodes",
            "add --on slurm, or use --nodes 1",
        ));
    }
    if settings.force_cpu && capabilities.is_rented {
        return Err(Failure::input(
            "--force-cpu would pay for a GPU and not use it",
            "add --on local, ssh://HOST or slurm",
        ));
    }
    check_cloud_features(settings)?;
    if capabilities.is_rented {
        return Ok(Target { others, ..Target::new(site) });
    }
    let longest_wait = settings.wait.as_ref().map_or(secs(24 * 3600), |wait| wait.0);
    Ok(Target {
        queue_time: if capabilities.has_queue { longest_wait } else { Duration::ZERO },
        usd_per_hour: settings.price.as_ref().map_or(Usd::ZERO, |price| price.0),
        force_cpu: settings.force_cpu,
        partition: settings.partition.clone(),
        sbatch: settings.sbatch.clone(),
        site,
        others,
        nodes,
    })
}

pub fn parse_volume(text: &str) -> Result<Mount> {
    let (volume, path) = text.trim().split_once(':').unwrap_or((text.trim(), VOLUME_PATH));
    let path = path.trim_end_matches('/');
    if volume.is_empty() || !path.starts_with('/') {
        return Err(Failure::input(
            format!("`{text}` is not a volume"),
            "write it as ID, or as ID:/absolute/path",
        ));
    }
    Ok(Mount { volume: volume.into(), path: path.into() })
}

/// Refuses what a named cloud does not have.
fn check_cloud_features(settings: &Settings) -> Result<()> {
    let sites = settings.sites();
    let lacks_volumes =
        |site: &&Site| site.capabilities().is_rented && !site.capabilities().has_volumes;
    if let Some(cloud) = sites.iter().find(lacks_volumes).filter(|_| settings.volume.is_some()) {
        return Err(Failure::input(
            format!(
                "--volume cannot be used with {}, whose volumes are tied to one machine",
                cloud.title()
            ),
            "save results with --store s3://BUCKET/PREFIX, and fetch data with --input",
        ));
    }
    if settings.spot && !sites.iter().any(|site| site.capabilities().is_market) {
        let market = Site::clouds().find(|site| site.capabilities().is_market).unwrap_or_default();
        return Err(Failure::input(
            format!("--spot needs a cloud that takes bids, and {sites} does not"),
            format!("add --on {market}, or leave out --spot"),
        ));
    }
    if settings.spot && settings.checkpoint.is_empty() {
        return Err(Failure::input(
            "--spot needs --checkpoint, since an outbid pod is stopped with no notice",
            "name the file or folder from which the job resumes with --checkpoint PATH",
        ));
    }
    Ok(())
}
