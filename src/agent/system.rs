//! The real machine under the agent: its disk, its processes and its GPUs.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};
use tokio::process::Command;

use super::activity::{self, CpuMeter};
use super::environment::{self, CLOUD_KEY_VARIABLES, Environment};
use super::group::{self, Group};
use super::inputs::{Inputs, fetch_uploads};
use super::machine::{FetchResult, Machine, Process, Reach};
use super::process_terminator::MARK_VARIABLE;
use super::state::State;
use super::traffic;
use super::{libraries, nodes, probe, python, resources, setup_record, smoke};
use crate::catalog::Traffic;
use crate::checks::observed::{Host, Probed, Program};
use crate::checks::setup::may_bring_libraries;
use crate::cuda::{VISIBLE_GPUS, build_variables};
use crate::device::SIMULATED_GPU;
use crate::monitor::Reading;
use crate::protocol::log::Log;
use crate::protocol::{
    Check, Fetch, Job, Secrets, SetupRecord, StoreKind, TRAFFIC_FILE_VARIABLE, Tuning,
};
use crate::size::tune;
use crate::transfer::store::Store;
use crate::transfer::{
    Disk, Durability, Folder, OnStep, S3, TransferError, TransferResult, place_of,
};
use crate::util::home::write_private;
use crate::util::os::{self, FileExt};
use crate::util::redact::Redactor;
use crate::util::{Clock, env_var, lock};

/// The bootstrap's timer is the agent's backup, so it fires this many seconds after the deadline.
const TIMER_DELAY_S: i64 = 3;
/// A log shares the job's disk, and may take one part in this many of its free space.
const LOG_SHARE: u64 = 10;
const SMALLEST_LOG_LIMIT: u64 = 1 << 20;
/// Runpod's images set this, and Hugging Face downloads then fail wherever hf_transfer is not installed.
const FAST_DOWNLOADS: &str = "HF_HUB_ENABLE_HF_TRANSFER";

/// The real [`Machine`].
pub struct System {
    root: PathBuf,
    work: PathBuf,
    /// The job's folder. It holds the parts of uploads between one call and the next.
    disk: Disk,
    /// The pod's id, on the user's own machines. `None` on a rented pod.
    pub mark: Option<String>,
    /// The environment in which CUDA started, and the UUIDs of the GPUs that it showed.
    working_environment: Mutex<Option<(Environment, Vec<String>)>>,
    setup: Mutex<setup_record::Record>,
    gate: smoke::Gate,
    inputs: Inputs,
    cpu: Mutex<CpuMeter>,
}

impl System {
    pub fn new(root: &Path) -> io::Result<Self> {
        let work = root.join("job");
        std::fs::create_dir_all(&work)?;
        // Keeps the job, which runs as the same user, out of this process's memory.
        #[cfg(target_os = "linux")]
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
        Ok(Self {
            root: root.to_owned(),
            disk: Disk::new(&work, Durability::None),
            work,
            mark: None,
            working_environment: Mutex::default(),
            setup: Mutex::default(),
            gate: smoke::Gate::default(),
            inputs: Inputs::new(root),
            cpu: Mutex::default(),
        })
    }

    fn venv(&self) -> PathBuf {
        self.root.join("python")
    }

    /// The environment and GPU UUIDs for the checks. They see all GPUs of a rented pod, and on the user's own machine
    /// only those that the job chose.
    fn pod_environment(&self, job: &Job) -> (Environment, Vec<String>) {
        let (mut environment, gpus) = self.base_environment(job);
        if job.has_python_environment() {
            environment::activate_conda(&mut environment, &self.venv(), &job.env);
        }
        (environment, gpus)
    }

    fn base_environment(&self, job: &Job) -> (Environment, Vec<String>) {
        lock(&self.working_environment).clone().unwrap_or_else(|| {
            let variables = job
                .env
                .iter()
                .filter(|(name, _)| *name != VISIBLE_GPUS || job.gate.is_own_machine)
                .map(|(name, value)| (name.clone(), value.clone()));
            let mut environment = environment::for_job(&variables.collect());
            environment.extend(self.mark.iter().map(|id| (MARK_VARIABLE.into(), id.into())));
            libraries::extend_path(&mut environment, job, &self.root);
            environment::add_caches(&mut environment, job);
            if self.mark.is_none() && !job.env.contains_key(FAST_DOWNLOADS) {
                environment.remove(std::ffi::OsStr::new(FAST_DOWNLOADS));
            }
            if self.mark.is_none() {
                // A pod's only user is root, and Open MPI refuses to start as root without both of these.
                for name in ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"] {
                    environment.entry(name.into()).or_insert("1".into());
                }
            }
            if job.has_python_environment() {
                environment::add_venv(&mut environment, &self.venv());
            }
            (environment, Vec::new())
        })
    }

    fn prepare(&self, command: &mut Command, job: &Job, secrets: &Secrets) {
        // Python would otherwise hold its output back, since a pipe is not a terminal.
        command.env_clear().env("PYTHONUNBUFFERED", "1").envs(self.pod_environment(job).0);
        command.envs(job.env.get_key_value(VISIBLE_GPUS)).envs(&secrets.env);
        command.env("GPUDEPLOY_RUN", &job.run).env("GPUDEPLOY_ATTEMPT", job.attempt.to_string());
        command.current_dir(&self.work);
    }

    async fn observe_host(&self, job: &Job) -> Value {
        lock(&self.working_environment).take();
        let mut environment = environment::through_entrypoint(self.base_environment(job).0).await;
        let observed = if job.force_cpu {
            environment.insert(VISIBLE_GPUS.into(), "".into());
            Ok(Host::default())
        } else {
            environment::check_host_with_repair(&mut environment, &self.root).await
        };
        if job.install.brings_cuda_libraries {
            self.prefer_wheel_libraries(&mut environment, job);
        }
        if job.install.setup.is_some() {
            let gpus = observed.iter().flat_map(|host| &host.gpus);
            let variables = build_variables(gpus.map(|gpu| gpu.capability)).into_iter();
            let ours = variables.filter(|(name, _)| !job.env.contains_key(name));
            environment.extend(ours.map(|(name, value)| (name.into(), value.into())));
        }
        *lock(&self.working_environment) = Some((
            environment,
            observed.iter().flat_map(|host| &host.gpus).map(|gpu| gpu.uuid.clone()).collect(),
        ));
        let write_test = || {
            let mut file = tempfile::tempfile_in(&self.work)?;
            file.write_all(&[1; 1 << 16]).and_then(|()| file.sync_all())
        };
        json!(observed.map(|host| {
            Host {
                disk_free_bytes: os::free_bytes(&self.work),
                cpus: resources::cpus(),
                disk_error: write_test().err().map(|error: io::Error| error.to_string()),
                ..host
            }
        }))
    }

    async fn observe_python(&self, program: &mut Program, job: &Job) -> Probed<()> {
        let on_gpu = env_var(SIMULATED_GPU).is_none();
        let Some(installed) = python::list(&self.pod_environment(job).0, &self.work, on_gpu).await
        else {
            return Ok(());
        };
        if installed.has_cuda_libraries
            && let Some((environment, _)) = &mut *lock(&self.working_environment)
        {
            self.prefer_wheel_libraries(environment, job);
        }
        let mut environment = self.pod_environment(job).0;
        python::observe(installed, program, &environment, &self.work, on_gpu).await?;
        if on_gpu && self.gate.owes_torch_tests(job) {
            let visible = job.env.get_key_value(VISIBLE_GPUS);
            environment.extend(visible.map(|(name, value)| (name.into(), value.into())));
            python::test_host(program, job.gate.peers.is_some(), &environment, &self.work).await;
        }
        Ok(())
    }

    /// A path that the user chose, in the job or on their own machine, is left alone.
    fn prefer_wheel_libraries(&self, environment: &mut Environment, job: &Job) {
        if self.mark.is_none() && !job.env.contains_key(environment::LIBRARY_PATH) {
            environment::drop_toolkit_libraries(environment);
        }
    }

    async fn observe_program(&self, job: &Job) -> Value {
        libraries::choose(&self.pod_environment(job).0, job, &self.root, &self.work).await;
        let mut observed =
            probe::program(&job.programs, &self.pod_environment(job).0, &self.work).await;
        if let Ok(program) = &mut observed
            && job.uses_python
            && let Err(failure) = self.observe_python(program, job).await
        {
            observed = Err(failure);
        }
        if let Ok(program) = &mut observed
            && job.command.as_deref().is_some_and(may_bring_libraries)
        {
            program.unlisted.extend(program.missing_libraries.drain(..).map(|(file, _)| file));
        }
        json!(observed)
    }
}

#[async_trait]
impl Machine for System {
    fn is_simulated(&self) -> bool {
        env_var(SIMULATED_GPU).or(env_var("GPUDEPLOY_SIMULATED_POD")).is_some()
    }

    fn recall(&self) -> Option<State> {
        serde_json::from_slice(&std::fs::read(self.root.join("state.json")).ok()?).ok()
    }

    fn remember(&self, state: &State) -> io::Result<()> {
        self.remember_deadline(state)?;
        write_private(&self.root.join("state.json"), &serde_json::to_vec(state)?)
    }

    fn remember_deadline(&self, state: &State) -> io::Result<()> {
        if let Some(limits) = state.limits {
            // In this machine's own time, and written in place, which needs no room on a full disk.
            let seconds = (limits.deadline.0 - state.clock_offset_ms) / 1000 + TIMER_DELAY_S;
            let file = std::fs::OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(false)
                .open(self.root.join("deadline"))?;
            file.write_all_at(format!("{seconds:<20}\n").as_bytes(), 0)?;
        }
        Ok(())
    }

    fn file_time_ns(&self) -> i64 {
        Clock::system().now().0 * 1_000_000
    }

    fn log(&self, run: &str) -> Arc<Log> {
        let limit =
            os::free_bytes(&self.root).map(|free| (free / LOG_SHARE).max(SMALLEST_LOG_LIMIT));
        Arc::new(Log::open(&self.root.join(format!("log-{run}"))).with_limit(limit))
    }

    fn exec_output(&self, id: &str) -> Arc<Log> {
        Arc::new(Log::open(&self.root.join(format!("log-exec-{id}"))))
    }

    fn files(&self, job: &Job) -> Arc<dyn Folder> {
        let sources = job
            .outputs
            .iter()
            .chain(&job.checkpoints)
            .map(|path| (place_of(path), self.work.join(path)));
        Arc::new(self.disk.clone().reading_from(sources))
    }

    fn checkpoint_places(&self, job: &Job) -> Arc<dyn Folder> {
        let sources = job.checkpoints.iter().map(|path| (place_of(path), self.work.join(path)));
        Arc::new(self.disk.clone().reading_from(sources).writing_in_place())
    }

    fn prune(&self, kept: &[String]) -> io::Result<()> {
        self.disk.discard_parts();
        let kept: HashSet<&Path> =
            kept.iter().flat_map(|path| Path::new(path).ancestors()).collect();
        let setup = lock(&self.setup);
        let from_setup: HashSet<&Path> = setup.created().flat_map(Path::ancestors).collect();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            for entry in std::fs::read_dir(self.work.join(&folder))? {
                let entry = entry?;
                // A link is removed and never followed, since it may lead into a volume.
                let name = folder.join(entry.file_name());
                let kind = entry.file_type()?;
                let is_kept =
                    kept.contains(&*name) && !kind.is_symlink() || from_setup.contains(&*name);
                match (is_kept, kind.is_dir()) {
                    (true, true) => folders.push(name),
                    (true, false) => {}
                    (false, true) => std::fs::remove_dir_all(entry.path())?,
                    (false, false) => std::fs::remove_file(entry.path())?,
                }
            }
        }
        Ok(())
    }

    fn record_setup(&self, step: SetupRecord) -> Option<Vec<String>> {
        let mut record = lock(&self.setup);
        match step {
            SetupRecord::Begin => record.begin(&self.work),
            SetupRecord::End(digest) => record.end(digest, &self.work),
            SetupRecord::Recall(digest) => return record.recall(&digest, &self.work),
        }
        None
    }

    fn store(&self, job: &Job, secrets: &Secrets) -> TransferResult<Arc<dyn Store>> {
        match (&job.store, &secrets.bucket) {
            (Some(StoreKind::Volume(folder)), _) => {
                Ok(Arc::new(Disk::new(Path::new(folder), Durability::EachFile)))
            }
            (Some(StoreKind::Bucket), Some(bucket)) => Ok(Arc::new(S3::open(bucket)?)),
            _ => {
                Err(TransferError::Failed("the store's credentials were lost in a restart".into()))
            }
        }
    }

    async fn fetch(
        &self,
        what: &Fetch,
        job: &Job,
        secrets: &Secrets,
        on_step: OnStep<'_>,
    ) -> FetchResult {
        match what {
            Fetch::Inputs => self.inputs.fetch(job, secrets, on_step).await,
            Fetch::LinkInputs { keeps_existing } => {
                self.inputs.link(self.disk.clone(), *keeps_existing).await
            }
            Fetch::Uploads { manifest, except } => {
                let fetched = fetch_uploads(*manifest, except, secrets, &self.disk, on_step).await;
                fetched.map(|()| Vec::new()).map_err(|error| error.to_string())
            }
        }
    }

    async fn observe(&self, check: Check, job: &Job) -> Value {
        match check {
            Check::Host => self.observe_host(job).await,
            Check::Smoke | Check::SmokeAgain => {
                let (environment, gpus) = self.pod_environment(job);
                let is_second_try = check == Check::SmokeAgain;
                json!(self.gate.run(job, is_second_try, environment, gpus.len(), &self.work).await)
            }
            Check::Libraries => {
                libraries::choose(&self.pod_environment(job).0, job, &self.root, &self.work).await;
                json!(true)
            }
            Check::Packages => {
                json!(python::versions(&self.pod_environment(job).0, &self.work).await)
            }
            Check::Nodes => {
                json!(nodes::observe_others(job, &self.pod_environment(job).0, &self.root).await)
            }
            _ => self.observe_program(job).await,
        }
    }

    fn samples(&self, job: &Job) -> BoxStream<'static, Vec<Reading>> {
        let (environment, ours) = self.pod_environment(job);
        let samples = probe::samples(environment, Duration::from_secs(1))
            .filter_map(|sample| std::future::ready(sample.ok()));
        // NVML shows every GPU of a shared machine, and CUDA only the job's. A MIG slice matches none.
        let keep_ours = move |mut readings: Vec<Reading>| {
            let is_ours = |reading: &Reading| {
                reading.uuid.as_ref().is_some_and(|uuid| ours.iter().any(|own| uuid.ends_with(own)))
            };
            if readings.iter().any(is_ours) {
                readings.retain(is_ours);
            }
            readings
        };
        samples.map(keep_ours).boxed()
    }

    fn tune(&self, job: &Job, tuning: Tuning) -> io::Result<()> {
        let (mut environment, gpus) = self.base_environment(job);
        // With another order, the list of visible GPUs would mean other GPUs than those that were checked.
        let has_chosen = environment.contains_key(std::ffi::OsStr::new(VISIBLE_GPUS));
        let wanted =
            tuning.env.into_iter().filter(|(name, _)| !has_chosen || name != "CUDA_DEVICE_ORDER");
        let set_if_unset = |(name, default): (String, String)| {
            let value = environment
                .entry(name.as_str().into())
                .or_insert_with(|| default.into())
                .to_string_lossy()
                .into_owned();
            (name, value)
        };
        let script = tune::script(&wanted.map(set_if_unset).collect());
        *lock(&self.working_environment) = Some((environment, gpus));
        let files = [(tune::CONFIG_FILE, tuning.config), (tune::SCRIPT_FILE, script)];
        let mut ours =
            files.into_iter().filter(|(name, _)| !tuning.uploaded.iter().any(|own| own == name));
        ours.try_for_each(|(name, content)| std::fs::write(self.work.join(name), content))
    }

    fn command(&self, argv: &[String], job: &Job, secrets: &Secrets) -> io::Result<Command> {
        let mut command = group::command(argv, Reach::Group);
        self.prepare(&mut command, job, secrets);
        Ok(command)
    }

    fn traffic(&self) -> Option<Traffic> {
        let file = env_var(TRAFFIC_FILE_VARIABLE).filter(|_| self.mark.is_none())?;
        Some(traffic::parse_counters(&std::fs::read_to_string(file).unwrap_or_default()))
    }

    fn cpu_time(&self, job: &Job) -> Duration {
        lock(&self.cpu).time_since_last_look(&activity::processes_of(&job.run))
    }

    async fn stop_programs(&self, job: &Job, grace: Duration) {
        let mut programs = activity::processes_of(&job.run);
        programs.retain(|living| !activity::holds_terminal(living));
        programs.iter().for_each(|living| _ = kill_process(living.pid, Signal::TERM));
        let is_program =
            |living: os::Living| programs.iter().any(|program| program.pid == living.pid);
        let all_exit = async {
            while os::living().any(is_program) {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        let _ = tokio::time::timeout(grace, all_exit).await;
    }

    fn start(
        &self,
        argv: &[String],
        job: &Job,
        secrets: &Secrets,
        log: Arc<Log>,
        reach: Reach,
    ) -> io::Result<Box<dyn Process>> {
        let mut command = group::command(argv, reach);
        self.prepare(&mut command, job, secrets);
        let cloud_keys: Vec<String> =
            CLOUD_KEY_VARIABLES.iter().filter_map(|name| env_var(name)).collect();
        let hidden = secrets
            .env
            .values()
            .chain(secrets.bucket.iter().map(|bucket| &bucket.secret))
            .chain(&cloud_keys);
        let mut group =
            Group::start(command, reach, Redactor::new(hidden.map(String::as_str)), log)?;
        // `srun` would answer SIGTERM with SIGKILL.
        group.relays_sigterm = job.nodes > 1;
        Ok(Box::new(group))
    }
}
