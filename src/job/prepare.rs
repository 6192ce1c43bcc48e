//! Turns flags and a job file into a job, and refuses what is known to be wrong before anything is rented.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::addresses::{self, PrivateUrls};
use super::command::fill;
use super::environment::{Environment, JobParts, install_settings};
use super::job_file::read_job_file;
use super::pod_options::{caps_of, duration, job_with_pod_options, parse_volume, target_of};
use super::profile::{self, PROFILE_VARIABLE};
use super::programs::UploadPlan;
use super::settings::Settings;
use super::settings_checks::{check_is_used, check_outputs, check_time_for_gate, check_variable};
use super::{Caps, Job, gitignored, lints, pod_requirements};
use crate::catalog::sizing::Profile;
use crate::catalog::{Catalog, Traffic};
use crate::checks::gate::GateOrder;
use crate::checks::setup::may_bring_python;
use crate::compare::Rule;
use crate::cuda::Binary;
use crate::cuda::VISIBLE_GPUS;
use crate::protocol;
use crate::provider::{Mount, Target};
use crate::resolve::{ExpectedUse, PodRequirements};
use crate::transfer::{Bucket, Listing, files};
use crate::util::debug_log;
use crate::util::time::{LONGEST, secs};
use crate::util::{Failure, OrFail, Result, Usd, env_var};

/// On the volume.
const CACHE_FOLDER: &str = "gpudeploy/cache";
const DEFAULT_DISK_GB: u32 = 40;
/// What the ranking of pods assumes of a job where it knows no better.
const USUAL_TIME: Duration = secs(3600);
const USUAL_PACKAGE_BYTES: u64 = 3_000_000_000;
const USUAL_OUTPUT_BYTES: u64 = 1_000_000_000;
/// A server never exits, and is easily forgotten.
const SERVER_IDLE_LIMIT: Duration = secs(1800);

/// A job that has been read and checked, with the facts that are needed only until its run starts.
#[derive(Clone)]
pub struct Prepared {
    pub name: Option<String>,
    pub job: Job,
    pub caps: Caps,
    /// The local folder that outputs are downloaded to, if the user named one.
    pub into: Option<PathBuf>,
    /// The programs and libraries whose GPU code decides the plan.
    pub binaries: Vec<Binary>,
    pub registry_auth: Option<String>,
    /// What the job imports and starts. `Survey::complete` checks it, and leaves it empty.
    pub environment: Environment,
    pub metrics: BTreeMap<String, Rule>,
    pub requires_validation: bool,
    pub warnings: Vec<String>,
    /// The number of files to upload, and their total size in bytes.
    pub upload_size: (usize, u64),
    /// The flags and the job file, merged. Unlike those in `job`, they hold the secret addresses.
    pub settings: Box<Settings>,
}

/// The local folder that each setting's relative paths start from: the current folder for a flag, and the job
/// file's folder for a key of that file.
struct BaseFolders {
    job_file: PathBuf,
    upload: PathBuf,
    binary: PathBuf,
    into: PathBuf,
    command: PathBuf,
    trial: PathBuf,
    requirements: PathBuf,
    packages: PathBuf,
}

/// What a job uploads, installs and starts.
pub(super) struct Contents {
    pub upload_plan: UploadPlan,
    pub uploads: Listing,
    pub environment: Environment,
    pub on_pod: protocol::Job,
}

/// What follows from a job's settings alone, with no file read.
pub(super) struct Outline {
    pub params: BTreeMap<String, String>,
    pub on_pod: protocol::Job,
    target: Target,
    mount: Option<Mount>,
    private: PrivateUrls,
}

/// Paths in a job file are relative to the file, and paths in flags to the current folder.
pub fn prepare(
    flags: Settings,
    job_file: Option<&Path>,
    force: bool,
    catalog: &Catalog,
) -> Result<Prepared> {
    let bases = BaseFolders::new(&flags, job_file)?;
    let settings = merge(flags, job_file.map(read_job_file).transpose()?.unwrap_or_default())?;
    let outline = Outline::of(&settings, catalog)?;
    let contents = Contents::read(&settings, &bases, &outline, force, catalog)?;
    let profile = find_profile(&settings, &contents.on_pod, &bases.job_file, catalog)?;
    let warnings = contents.warnings(&bases.command);
    let into = settings.into.as_ref().map(|into| bases.into.join(into));
    let prepared = outline.with_contents(settings, contents, force, catalog)?;
    let file = job_file.and_then(|file| file.canonicalize().ok());
    let folder = folder_of(job_file);
    Ok(Prepared { job: Job { file, folder, profile, ..prepared.job }, into, warnings, ..prepared })
}

/// The folder of the job's project.
pub fn folder_of(job_file: Option<&Path>) -> Option<PathBuf> {
    match job_file {
        Some(file) => Some(file.canonicalize().ok()?.parent()?.into()),
        None => Path::new(".").canonicalize().ok(),
    }
}

impl Outline {
    pub fn of(settings: &Settings, catalog: &Catalog) -> Result<Self> {
        let target = target_of(settings)?;
        if let Some(url) = &settings.store {
            Bucket::parse_url(url)?;
        }
        let mount = settings.volume.as_deref().map(parse_volume).transpose()?;
        let params: BTreeMap<String, String> = settings.params.iter().cloned().collect();
        for (_, value) in params.iter().filter(|(name, _)| debug_log::looks_secret(name)) {
            debug_log::mask_if_long(value);
        }
        let (inputs, private) = addresses::read(settings, &params)?;
        let is_rented = target.site.capabilities().is_rented;
        if settings.cache && is_rented && mount.is_none() {
            return Err(Failure::input(
                "--cache keeps files on a network volume, and the job has none",
                "add --volume ID",
            ));
        }
        let on_pod = protocol::Job {
            inputs,
            cache: mount
                .as_ref()
                .filter(|_| settings.cache && is_rented)
                .map(|mount| format!("{}/{CACHE_FOLDER}", mount.path)),
            install: install_settings::read(settings, &params)?,
            ..agent_options(settings, &params, &target, catalog)
        };
        Ok(Self { params, on_pod, target, mount, private })
    }

    pub fn with_contents(
        self,
        settings: Settings,
        contents: Contents,
        force: bool,
        catalog: &Catalog,
    ) -> Result<Prepared> {
        let Contents { upload_plan, uploads, environment, on_pod } = contents;
        check_outputs(&on_pod)?;
        check_time_for_gate(&on_pod, duration(&settings.budget.max_time))?;
        for name in on_pod.env.keys().chain(&settings.secrets) {
            check_variable(name, &self.target)?;
        }
        let has_command = on_pod.command.is_some() || on_pod.trial.is_some();
        let mut prepared = Prepared {
            caps: caps_of(&settings, &self.target, has_command),
            job: Job {
                wanted: PodRequirements {
                    tools: upload_plan.tools,
                    has_command,
                    force,
                    ..pod_requirements::from_settings(&settings, catalog)?
                },
                on_pod,
                uploads: upload_plan.uploads,
                inspect: upload_plan.inspect,
                packages: upload_plan.packages,
                moved_programs: upload_plan.moved,
                settings: addresses::recordable(&settings),
                params: self.params,
                private: self.private,
                ..job_with_pod_options(&settings, self.target, self.mount)
            },
            settings: Box::new(settings.clone()),
            name: settings.name,
            into: None,
            binaries: upload_plan.binaries,
            registry_auth: settings.registry_auth,
            metrics: settings.metrics,
            requires_validation: settings.require_validation,
            environment,
            warnings: Vec::new(),
            upload_size: (files(&uploads.entries).count(), uploads.bytes()),
        };
        prepared.size_disk(catalog)?;
        Ok(prepared)
    }
}

impl Prepared {
    /// Sets the disk's size from the uploads, and from the inputs once their sizes are known.
    pub fn size_disk(&mut self, catalog: &Catalog) -> Result<()> {
        let gb = |bytes: u64| u32::try_from(bytes.div_ceil(1_000_000_000)).unwrap_or(u32::MAX / 4);
        let (upload_gb, input_gb) =
            (gb(self.upload_size.1), gb(self.job.on_pod.input_bytes_on_disk()));
        // An input is often an archive that the job unpacks.
        let default_gb = DEFAULT_DISK_GB.max(20 + 2 * upload_gb + input_gb + input_gb.min(100));
        let disk_gb = self.settings.disk.as_ref().map_or(default_gb, |disk| disk.0);
        let needed_gb = gb(self.upload_size.1 + self.job.on_pod.input_bytes_on_disk()).max(1);
        if disk_gb < needed_gb {
            let what = if input_gb > 0 { "the inputs, the uploads" } else { "the uploads" };
            return Err(Failure::input(
                format!("a disk of {disk_gb} GB is too small for {what} and the agent"),
                format!("raise --disk to more than {needed_gb} GB, or leave it out"),
            ));
        }
        self.job.disk_gb = disk_gb;
        let is_rented = self.job.capabilities().is_rented;
        self.job.disk_usd_per_hour =
            if is_rented { catalog.prices.disk_rate(disk_gb) } else { Usd::ZERO };
        self.job.wanted.expected = self.expected_use();
        Ok(())
    }

    fn expected_use(&self) -> ExpectedUse {
        let on_pod = &self.job.on_pod;
        let inputs: u64 = on_pod.inputs.iter().map(|input| input.bytes).sum();
        let installs = on_pod.installs_python() || on_pod.install.brings_cuda_libraries;
        let own_cap = duration(&self.settings.budget.max_time);
        ExpectedUse {
            disk_gb: self.job.disk_gb,
            time: own_cap
                .unwrap_or(self.caps.max_time.map_or(USUAL_TIME, |cap| cap.min(USUAL_TIME))),
            known_traffic: Traffic::inward(self.upload_size.1 + inputs),
            guessed_traffic: Traffic {
                bytes_in: if installs { USUAL_PACKAGE_BYTES } else { 0 },
                bytes_out: if on_pod.output_names().is_empty() { 0 } else { USUAL_OUTPUT_BYTES },
            },
            max_time: self.caps.max_time,
            max_cost: self.caps.max_cost,
        }
    }
}

impl BaseFolders {
    fn new(flags: &Settings, job_file: Option<&Path>) -> Result<Self> {
        let current = std::env::current_dir()
            .or_fail("the current folder cannot be read", "change to one that exists")?;
        let of_file =
            job_file.and_then(Path::parent).map_or(current.clone(), |folder| current.join(folder));
        let base = |is_flag: bool| if is_flag { current.clone() } else { of_file.clone() };
        Ok(Self {
            job_file: of_file.clone(),
            upload: base(!flags.upload.is_empty()),
            binary: base(!flags.binary.is_empty()),
            into: base(flags.into.is_some()),
            command: base(flags.command.is_some()),
            trial: base(flags.trial.is_some()),
            requirements: base(flags.requirements.is_some()),
            packages: base(!flags.packages.is_empty()),
        })
    }
}

pub(super) fn merge(flags: Settings, file: Settings) -> Result<Settings> {
    let flag_params: Vec<String> = flags.params.iter().map(|(name, _)| name.clone()).collect();
    let settings = flags.over(file);
    for name in &flag_params {
        check_is_used(name, &settings)?;
    }
    Ok(settings)
}

impl Contents {
    fn read(
        settings: &Settings,
        bases: &BaseFolders,
        outline: &Outline,
        force: bool,
        catalog: &Catalog,
    ) -> Result<Self> {
        let Outline { params, target, mount, .. } = outline;
        let capabilities = target.site.capabilities();
        let mut on_pod = outline.on_pod.clone();
        let mut upload_plan = UploadPlan {
            setup: on_pod.install.setup.clone(),
            inputs: on_pod.input_places(),
            volume: mount.as_ref().map(|mount| mount.path.clone().into()),
            shares_disk: capabilities.shares_disk,
            has_own_image: settings.image.is_some() || !capabilities.runs_image,
            ..UploadPlan::default()
        };
        for path in &settings.upload {
            upload_plan.upload(&fill(path, params, false), &bases.upload)?;
        }
        for path in &settings.binary {
            upload_plan.add_binary(path, &bases.binary)?;
        }
        if let Some(command) = &settings.command {
            on_pod.command = Some(add_command(&mut upload_plan, command, params, &bases.command)?);
        }
        if let Some(trial) = &settings.trial {
            on_pod.trial = Some(add_command(&mut upload_plan, trial, params, &bases.trial)?);
        }
        let list = settings.requirements.as_deref();
        let list =
            list.map(|path| upload_plan.add_requirements(path, &bases.requirements)).transpose()?;
        on_pod.requirements = list.as_ref().map(|(place, _)| place.clone());

        let parts = JobParts {
            install: &on_pod.install,
            commands: on_pod.trial.iter().chain(&on_pod.command).map(String::as_str).collect(),
            env: &on_pod.env,
            list,
            base: &bases.command,
            packages_base: &bases.packages,
            force,
        };
        let environment = Environment::read(parts, &mut upload_plan, catalog)?;
        on_pod.install.brings_cuda_libraries = environment.trace.installs_torch();
        on_pod.uses_python = !environment.lists().is_empty()
            || environment.always_starts_python()
            || upload_plan.starts_python()
                && !on_pod.command.as_deref().is_some_and(may_bring_python);
        let uploads = upload_plan.add_libraries(settings, force, catalog)?;
        upload_plan.add_engines(&uploads)?;
        on_pod.programs = std::mem::take(&mut upload_plan.programs);
        on_pod.libraries = std::mem::take(&mut upload_plan.libraries);
        Ok(Self { upload_plan, uploads, environment, on_pod })
    }

    /// `base` is the local folder that the command's paths start from.
    fn warnings(&self, base: &Path) -> Vec<String> {
        let Self { upload_plan, uploads, environment, on_pod } = self;
        let mut warnings = Vec::new();
        for skipped in &uploads.skipped {
            warnings.push(format!("{} is not uploaded: {}", skipped.path, skipped.why));
        }
        let ignored = gitignored::find(&upload_plan.uploads, uploads, &on_pod.output_names());
        warnings.extend(gitignored::warning(&ignored));
        warnings.extend(upload_plan.warnings.iter().cloned());
        let is_on_new_disk = !upload_plan.has_own_image && upload_plan.volume.is_none();
        let in_scripts = &environment.trace.argument_paths;
        warnings.extend(lints::find(on_pod, in_scripts, uploads, base, is_on_new_disk));
        warnings
    }
}

/// Adds the files that a command starts to the uploads. Returns the command as the pod will run it.
fn add_command(
    upload_plan: &mut UploadPlan,
    template: &str,
    params: &BTreeMap<String, String>,
    base: &Path,
) -> Result<String> {
    let template = template.trim();
    if template.is_empty() {
        return Err(Failure::input(
            "the command is empty",
            "write the command, or leave it out to only check a pod",
        ));
    }
    upload_plan.add_command(&fill(template, params, true), base)
}

/// The part of the agent's instructions that comes from the settings alone, with no file read.
fn agent_options(
    settings: &Settings,
    params: &BTreeMap<String, String>,
    target: &Target,
    catalog: &Catalog,
) -> protocol::Job {
    let capabilities = target.site.capabilities();
    let filled = |template: &String| fill(template, params, false);
    let default_linger = if capabilities.is_rented { secs(3600) } else { LONGEST };
    let env: BTreeMap<String, String> =
        settings.env.iter().map(|(name, value)| (name.clone(), filled(value))).collect();
    // As CUDA reads the list, it ends at the first entry that names no GPU.
    let chosen_gpus = env.get(VISIBLE_GPUS).map(|list| {
        list.split(',')
            .map(str::trim)
            .take_while(|gpu| !gpu.is_empty() && !gpu.starts_with('-'))
            .count()
    });
    let force_cpu = settings.force_cpu || !capabilities.is_rented && chosen_gpus == Some(0);
    protocol::Job {
        gate: gate_order(settings, capabilities.is_rented, chosen_gpus, catalog),
        env,
        outputs: settings.output.iter().map(filled).collect(),
        checkpoints: settings.checkpoint.iter().map(filled).collect(),
        checkpoint_every: duration(&settings.checkpoint_every).unwrap_or(secs(300)),
        has_fixed_save_time: settings.budget.save_time.is_some(),
        idle_limit: duration(&settings.budget.idle_limit)
            .or(settings.port.as_ref().map(|_| SERVER_IDLE_LIMIT)),
        port: settings.port.as_ref().map(|ports| ports.on_pod()),
        health: (!force_cpu).then(|| catalog.health.clone()),
        linger: duration(&settings.budget.linger).unwrap_or(default_linger),
        nodes: if capabilities.can_span_nodes { target.nodes } else { 0 },
        force_cpu,
        keep_on_failure: duration(&settings.keep).or(duration(&settings.keep_on_failure)),
        keeps_always: settings.keep.is_some(),
        ..protocol::Job::default()
    }
}

/// `chosen_gpus` is the number of GPUs in the job's `CUDA_VISIBLE_DEVICES`.
fn gate_order(
    settings: &Settings,
    is_rented: bool,
    chosen_gpus: Option<usize>,
    catalog: &Catalog,
) -> GateOrder {
    let level = settings.health.as_ref().map(|level| level.0).unwrap_or_default();
    let order = GateOrder::new(level, !is_rented, catalog);
    // A cloud or a cluster gives a job only the GPUs that it asked for, and a workstation shows it all of them.
    let has_several = settings.site().capabilities().has_many_hosts
        || settings.gpu.count.as_ref().is_some_and(|count| count.0 > 1)
        || chosen_gpus > Some(1);
    GateOrder { peers: order.peers.filter(|_| has_several), ..order }
}

/// The profile is named by the setting, or else by the job's variable, or else by this process's variable.
pub(super) fn find_profile(
    settings: &Settings,
    on_pod: &protocol::Job,
    folder: &Path,
    catalog: &Catalog,
) -> Result<Profile> {
    let name = settings
        .profile
        .clone()
        .or(on_pod.env.get(PROFILE_VARIABLE).cloned())
        .or_else(|| env_var(PROFILE_VARIABLE));
    profile::find(name.as_deref(), folder, catalog)
}
