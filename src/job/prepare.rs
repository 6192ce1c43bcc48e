//! Turns flags and a job file into a job, and refuses whatever is knowably wrong before anything is rented.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Caps;
use super::command::fill;
use super::environment::{Environment, Parts, install_settings};
use super::job_file::read_job_file;
use super::pod_requirements::wanted;
use super::profile::{self, PROFILE_VARIABLE};
use super::programs::UploadPlan;
use super::settings::Settings;
use super::{Job, gitignored, lints};
use crate::catalog::Catalog;
use crate::checks::setup::may_bring_python;
use crate::compare::Rule;
use crate::cuda::Binary;
use crate::protocol;
use crate::provider::Mount;

use crate::provider::{Site, Target};
use crate::resolve::PodRequirements;
use crate::transfer::place_of;
use crate::util::time::{LONGEST, secs};
use crate::util::typed::Span;
use crate::util::{Failure, OrFail, Result, Usd, env_var};

const VOLUME_PATH: &str = "/runpod-volume";
const USUAL_DISK_GB: u32 = 40;
/// A server never exits, and is easily forgotten.
const SERVER_IDLE_LIMIT: Duration = secs(1800);

#[derive(Clone)]
pub struct Prepared {
    pub name: Option<String>,
    pub job: Job,
    pub caps: Caps,
    pub into: Option<PathBuf>,
    pub binaries: Vec<Binary>,
    pub registry_auth: Option<String>,
    /// What the job imports and starts, until the survey has checked it.
    pub environment: Environment,
    pub metrics: BTreeMap<String, Rule>,
    pub requires_validation: bool,
    pub warnings: Vec<String>,
    /// Files, and bytes.
    pub upload_size: (usize, u64),
}

/// Paths in a job file are relative to the file, and paths in flags to the current folder.
pub fn prepare(
    flags: Settings,
    job_file: Option<&Path>,
    force: bool,
    catalog: &Catalog,
) -> Result<Prepared> {
    let here = std::env::current_dir()
        .or_fail("the current folder cannot be read", "change to one that exists")?;
    let file = job_file.map(read_job_file).transpose()?.unwrap_or_default();
    let beside_file =
        job_file.and_then(Path::parent).map_or(here.clone(), |folder| here.join(folder));
    let base = |is_flag: bool| if is_flag { here.as_path() } else { &beside_file };
    let (upload_base, binary_base, into_base) = (
        base(!flags.upload.is_empty()),
        base(!flags.binary.is_empty()),
        base(flags.into.is_some()),
    );
    let (command_base, trial_base) = (base(flags.command.is_some()), base(flags.trial.is_some()));
    let requirements_base = base(flags.requirements.is_some());
    let packages_base = base(!flags.packages.is_empty());
    let given: Vec<String> = flags.params.iter().map(|(name, _)| name.clone()).collect();
    let settings = flags.over(file);
    given.iter().try_for_each(|name| check_is_used(name, &settings))?;
    let target = target_of(&settings)?;
    let capabilities = target.site.capabilities();
    let params: BTreeMap<String, String> = settings.params.iter().cloned().collect();
    if let Some(url) = &settings.store {
        crate::transfer::Bucket::parse_url(url)?;
    }
    let mount = settings.volume.as_deref().map(parse_volume).transpose()?;
    let mut install = install_settings::read(&settings, &params)?;
    let mut upload_plan = UploadPlan {
        setup: install.setup.clone(),
        volume: mount.as_ref().map(|mount| mount.path.clone().into()),
        sees_this_disk: capabilities.shares_disk,
        has_own_image: settings.image.is_some() || !capabilities.runs_image,
        ..UploadPlan::default()
    };
    for path in &settings.upload {
        upload_plan.upload(&fill(path, &params, false), upload_base)?;
    }
    settings.binary.iter().try_for_each(|path| upload_plan.binary(path, binary_base))?;
    let mut shell = |command: &Option<String>, base| match command.as_deref().map(str::trim) {
        Some("") => Err(Failure::input(
            "the command is empty",
            "write the command, or leave it out to only validate a pod",
        )),
        other => other
            .map(|command| upload_plan.command(&fill(command, &params, true), base))
            .transpose(),
    };
    let (command, trial) =
        (shell(&settings.command, command_base)?, shell(&settings.trial, trial_base)?);
    let requirements = settings
        .requirements
        .as_deref()
        .map(|path| upload_plan.requirements(path, requirements_base))
        .transpose()?;
    let env: BTreeMap<String, String> = settings
        .env
        .iter()
        .map(|(name, value)| (name.clone(), fill(value, &params, false)))
        .collect();
    let list_place = requirements.as_ref().map(|(place, _)| place.clone());
    let parts = Parts {
        install: &install,
        commands: trial.iter().chain(&command).map(String::as_str).collect(),
        env: &env,
        list: requirements,
        base: command_base,
        packages_base,
        force,
    };
    let environment = Environment::read(parts, &mut upload_plan, catalog)?;
    install.brings_cuda_libraries = environment.trace.installs_torch();
    let uses_python = !environment.lists().is_empty()
        || environment.always_starts_python()
        || upload_plan.starts_python() && !command.as_deref().is_some_and(may_bring_python);
    let uploads = upload_plan.add_libraries(&settings, force, catalog)?;
    upload_plan.add_engines(&uploads)?;
    let upload_gb = uploads.bytes().div_ceil(1_000_000_000) as u32;
    let disk_gb =
        settings.disk.as_ref().map_or(USUAL_DISK_GB.max(20 + 2 * upload_gb), |disk| disk.0);
    if disk_gb < upload_gb.max(1) {
        return Err(Failure::input(
            format!("a disk of {disk_gb} GB is too small for the uploads and the agent"),
            "raise --disk",
        ));
    }

    let span = |span: &Option<Span>| span.as_ref().map(|span| span.0);
    let filled =
        |paths: &[String]| paths.iter().map(|path| fill(path, &params, false)).collect::<Vec<_>>();
    let on_pod = protocol::Job {
        env,
        install,
        programs: upload_plan.programs,
        libraries: upload_plan.libraries,
        requirements: list_place,
        uses_python,
        outputs: filled(&settings.output),
        checkpoints: filled(&settings.checkpoint),
        checkpoint_every: span(&settings.checkpoint_every).unwrap_or(secs(300)),
        idle_limit: span(&settings.budget.idle_limit)
            .or(settings.port.as_ref().map(|_| SERVER_IDLE_LIMIT)),
        port: settings.port.as_ref().map(|ports| ports.0.1),
        health: (!settings.force_cpu).then(|| catalog.health.clone()),
        linger: span(&settings.budget.linger).unwrap_or(if !capabilities.is_rented {
            LONGEST
        } else {
            secs(3600)
        }),
        nodes: if capabilities.can_span_nodes { target.nodes } else { 0 },
        force_cpu: settings.force_cpu,
        keep_on_failure: span(&settings.keep_on_failure),
        command,
        trial,
        ..protocol::Job::default()
    };
    let profile_name = settings
        .profile
        .clone()
        .or(on_pod.env.get(PROFILE_VARIABLE).cloned())
        .or_else(|| env_var(PROFILE_VARIABLE));
    let profile = profile::find(profile_name.as_deref(), &beside_file, catalog)?;
    check_outputs(&on_pod)?;
    on_pod.env.keys().chain(&settings.secrets).try_for_each(|name| check_variable(name))?;
    let has_command = on_pod.command.is_some() || on_pod.trial.is_some();
    let is_free = !capabilities.is_rented && target.usd_per_hour == Usd::ZERO;
    let max_cost = settings.budget.max_cost.as_ref().map(|cap| cap.0).filter(|_| !is_free);
    let usual_time: Option<Duration> =
        if has_command { max_cost.is_none().then_some(secs(12 * 3600)) } else { Some(secs(600)) };
    let skipped = uploads
        .skipped
        .iter()
        .map(|skipped| format!("{} is not uploaded: {}", skipped.path, skipped.why));
    let gitignored = gitignored::warning(&gitignored::find(
        &upload_plan.uploads,
        &uploads,
        &on_pod.output_names(),
    ));
    let warnings = skipped
        .chain(gitignored)
        .chain(upload_plan.warnings)
        .chain(lints::find(
            &on_pod,
            &environment.trace.named,
            &uploads,
            command_base,
            !upload_plan.has_own_image && mount.is_none(),
        ))
        .collect();
    let has_other_hosts = capabilities.has_many_hosts;
    Ok(Prepared {
        caps: Caps {
            max_cost,
            max_time: span(&settings.budget.max_time).or(usual_time),
            save_time: span(&settings.budget.save_time).unwrap_or(secs(240)),
        },
        job: Job {
            wanted: PodRequirements {
                tools: upload_plan.tools,
                has_command,
                force,
                ..wanted(&settings, catalog)?
            },
            on_pod,
            uploads: upload_plan.uploads,
            inspect: upload_plan.inspect,
            packages: upload_plan.packages,
            software: Vec::new(),
            file: job_file.and_then(|file| file.canonicalize().ok()),
            identity: Default::default(),
            profile,
            local_port: settings.port.as_ref().map(|ports| ports.0.0),
            disk_gb,
            disk_usd_per_hour: if !capabilities.is_rented {
                Usd::ZERO
            } else {
                catalog.prices.disk_rate(disk_gb)
            },
            mount: mount.filter(|_| capabilities.is_rented),
            registry: None,
            boot_timeout: span(&settings.boot_timeout).unwrap_or(secs(900)),
            // One machine has no other host to try.
            attempts: settings
                .attempts
                .filter(|_| has_other_hosts)
                .map_or(if has_other_hosts { 3 } else { 1 }, |attempts| attempts.0),
            wait_for_stock: span(&settings.wait),
            secrets: settings.secrets,
            bucket: settings.store,
            target,
        },
        name: settings.name,
        into: settings.into.map(|into| into_base.join(into)),
        binaries: upload_plan.binaries,
        registry_auth: settings.registry_auth,
        metrics: settings.metrics,
        requires_validation: settings.require_validation,
        environment,
        warnings,
        upload_size: (
            uploads.entries.iter().filter(|entry| !entry.is_dir).count(),
            uploads.bytes(),
        ),
    })
}

/// A mistyped name would pay for another job than the one that was meant.
fn check_is_used(param: &str, settings: &Settings) -> Result<()> {
    let Settings { command, trial, setup, upload, output, checkpoint, env, .. } = settings;
    let mut templates = command
        .iter()
        .chain(trial)
        .chain(setup)
        .chain(upload)
        .chain(output)
        .chain(checkpoint)
        .chain(env.iter().map(|(_, value)| value));
    let only = BTreeMap::from([(param.to_owned(), String::new())]);
    templates.any(|template| fill(template, &only, false) != *template).then_some(()).ok_or_else(
        || {
            Failure::input(
                format!("the job never uses {{{param}}}"),
                format!("put {{{param}}} in its command, or leave out --param {param}"),
            )
        },
    )
}

fn target_of(settings: &Settings) -> Result<Target> {
    let site = settings.site();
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
    if capabilities.is_rented {
        return Ok(Target::new(site));
    }
    let longest_wait = settings.wait.as_ref().map_or(secs(24 * 3600), |wait| wait.0);
    Ok(Target {
        queue_time: if capabilities.has_queue { longest_wait } else { Duration::ZERO },
        usd_per_hour: settings.price.as_ref().map_or(Usd::ZERO, |price| price.0),
        force_cpu: settings.force_cpu,
        partition: settings.partition.clone(),
        sbatch: settings.sbatch.clone(),
        site,
        nodes,
    })
}

fn parse_volume(text: &str) -> Result<Mount> {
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

fn check_outputs(job: &protocol::Job) -> Result<()> {
    let mut places = BTreeMap::new();
    for path in job.outputs.iter().chain(&job.checkpoints) {
        let place = place_of(path);
        let is_here = Path::new(path).components().all(|part| part == std::path::Component::CurDir);
        if path.is_empty() || path.starts_with('~') || place.is_empty() && !is_here {
            return Err(Failure::input(
                format!("`{path}` is not a path that an output can have"),
                "name a file or folder, relative or absolute",
            ));
        }
        let tidy = |path: &str| Path::new(".").join(path);
        if let Some(other) =
            places.insert(place.clone(), path).filter(|other| tidy(other) != tidy(path))
        {
            return Err(Failure::input(
                format!("the outputs {other} and {path} would both land as `{place}`"),
                "name a folder that holds both",
            ));
        }
    }
    Ok(())
}

fn check_variable(name: &str) -> Result<()> {
    if Site::key_variables().any(|key| key == name) || name.starts_with("GPUDEPLOY_") {
        return Err(Failure::input(
            format!("{name} cannot be given to a job"),
            "leave it out; the account key never goes to the pod",
        ));
    }
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        // Not quoted, since a common slip is to pass the secret's value for its name.
        return Err(Failure::input(
            "a variable's name may hold only letters, digits and _",
            "write --env NAME=VALUE, or --secret NAME with no value",
        ));
    }
    Ok(())
}
