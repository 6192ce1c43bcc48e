//! A run's folder on this machine: its token, its logs, its lock and its guardian.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use secrecy::ExposeSecret;

use super::collector::{KeepReplaced, Manifest};
use super::{Local, inputs, storage, uploads};
use crate::catalog::Catalog;
use crate::cuda::Binary;
use crate::inspect;
use crate::job::Job;
use crate::job::addresses::PrivateUrls;
use crate::ledger::Run;
use crate::protocol::bundle::Bundle;
use crate::protocol::log::Log;
use crate::protocol::{PRIVATE_URLS_VARIABLE, Secrets, StoreKind};
use crate::transfer::packed::Unpacked;
use crate::transfer::store::Store;
use crate::transfer::{Disk, Durability, Folder, S3, Tree, UPLOADS_FOLDER};
use crate::util::home::write_private;
use crate::util::redact::Redactor;
use crate::util::{Failure, Home, OrFail, Result, debug_log, env_var, os, process};

const TOKEN: &str = "token";
const PROGRAM: &str = "program.json";
const HEARTBEAT: &str = "heartbeat";
const SIMULATOR_KEY: &str = "simulator-key";
const DISK_FULL_HINT: &str = "free some disk space, or set GPUDEPLOY_HOME";

/// A run's folder on this machine. It is the real implementation of [`Local`].
pub struct Workspace {
    home: Home,
    folder: PathBuf,
    run: Run,
    catalog: Arc<Catalog>,
    token: String,
    has_guardian: OnceLock<()>,
    debug_log: OnceLock<debug_log::Kept>,
    redactor: OnceLock<Redactor>,
}

impl Workspace {
    /// Keys stay out of the ledger, in files that only their owner can read.
    pub fn create(home: &Home, run: &str, token: &str, simulator_key: Option<&str>) -> Result<()> {
        let files =
            [(TOKEN, token)].into_iter().chain(simulator_key.map(|key| (SIMULATOR_KEY, key)));
        let folder = home.run_dir(run);
        files
            .into_iter()
            .try_for_each(|(name, key)| write_private(&folder.join(name), key.as_bytes()))
            .or_fail(format_args!("could not write in {}", folder.display()), DISK_FULL_HINT)
    }

    /// Keeps what was found in the job's programs, since their files may change while the run lasts.
    pub fn keep_program(&self, binaries: &[Binary]) -> Result<()> {
        write_private(
            &self.folder.join(PROGRAM),
            serde_json::json!(binaries).to_string().as_bytes(),
        )
        .or_fail(format_args!("could not write in {}", self.folder.display()), DISK_FULL_HINT)
    }

    /// A process other than the one that launched the run gets them from that one, or from the variables that the job names.
    fn private_urls(&self) -> PrivateUrls {
        let job = &self.run.job;
        let inherited = env_var(PRIVATE_URLS_VARIABLE)
            .and_then(|json| serde_json::from_str::<(String, PrivateUrls)>(&json).ok());
        match inherited {
            _ if job.private != PrivateUrls::default() => job.private.clone(),
            Some((run, urls)) if run == self.run.id => urls,
            _ => PrivateUrls::from_variables(job),
        }
    }

    /// Never fails, because a run's pods must be terminated even if its files are gone.
    pub fn open(home: &Home, run: &Run, catalog: Arc<Catalog>) -> Self {
        let folder = home.run_dir(&run.id);
        let token = std::fs::read_to_string(folder.join(TOKEN)).unwrap_or_default();
        Self {
            home: home.clone(),
            folder,
            run: run.clone(),
            catalog,
            token,
            has_guardian: OnceLock::new(),
            debug_log: OnceLock::new(),
            redactor: OnceLock::new(),
        }
    }

    /// From now on, this process's debug log is also kept in the run's folder.
    pub fn keep_debug_log(&self) {
        self.mask_secrets();
        self.debug_log.get_or_init(|| debug_log::keep(&self.run.id, &self.folder));
    }

    /// Hides from the debug log all of the run's secrets that this process knows.
    pub fn mask_secrets(&self) {
        let job = &self.run.job;
        let named = job.secrets.iter().filter_map(|name| std::env::var(name).ok());
        let guessed = job
            .on_pod
            .env
            .iter()
            .filter(|(name, _)| debug_log::looks_secret(name))
            .map(|(_, value)| value.clone());
        for secret in named.chain(guessed).chain([self.token.clone(), self.simulator_key()]) {
            debug_log::mask(&secret);
        }
        self.private_urls().all().for_each(|url| debug_log::mask(url));
        if job.bucket.is_some() || job.on_pod.inputs.iter().any(|input| input.needs_key) {
            storage::mask_stored_key();
        }
    }

    pub fn simulator_key(&self) -> String {
        std::fs::read_to_string(self.folder.join(SIMULATOR_KEY)).unwrap_or_default()
    }

    fn lock_file(&self, name: &str) -> io::Result<File> {
        File::options().create(true).write(true).truncate(false).open(self.folder.join(name))
    }

    /// Takes the right to supervise the run. The system releases the lock when its holder dies.
    pub fn try_lock(&self) -> Option<File> {
        self.lock_file("supervisor.lock").ok().filter(|file| file.try_lock().is_ok())
    }

    pub async fn lock(&self) -> Option<File> {
        let file = self.lock_file("supervisor.lock").ok()?;
        let (sender, receiver) = tokio::sync::oneshot::channel();
        // Not on one of tokio's threads, because tokio would wait for it at exit.
        std::thread::spawn(move || sender.send(file.lock().map(|()| file).ok()));
        receiver.await.ok().flatten()
    }

    /// Makes this process the run's one guardian, and leaves its id in the file.
    pub fn become_guardian(&self) -> Option<File> {
        // Another process holds the lock for a moment when it looks for a guardian.
        let is_free = |file: &File| {
            for _ in 0..5 {
                if file.try_lock().is_ok() {
                    return true;
                }
                std::thread::sleep(Duration::from_millis(20));
            }
            false
        };
        let mut file = self.lock_file("guardian.pid").ok().filter(is_free)?;
        let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
        Some(file)
    }

    /// A folder to download into. `is_supervised` says that another process is going to download the final outputs.
    pub fn download_folder(&self, path: &Path, is_supervised: bool) -> Disk {
        let mut guard = KeepReplaced::new(&self.run.id, &self.folder, is_supervised);
        if self.run.reachable_pod().is_some_and(|pod| pod.is_kept_after_collection()) {
            guard = guard.and_results(&Manifest::of_folder(&self.folder).unwrap_or_default());
        }
        Disk::new(path, Durability::AtCommit).guarded_by(Arc::new(guard))
    }

    pub fn is_deleted(&self) -> bool {
        !self.folder.exists()
    }

    /// Starts a guardian, unless the run has one. `may_rent` is false for a run that has lost its guardian.
    pub fn spawn_guardian(&self, may_rent: bool) -> Result<()> {
        let spawn = || {
            if self.has_guardian.get().is_some()
                || self.lock_file("guardian.pid")?.try_lock().is_err()
            {
                return Ok(());
            }
            let log =
                File::options().create(true).append(true).open(self.folder.join("guardian.log"))?;
            let mut command = process::internal("guardian", None)?;
            command
                .arg(&self.run.id)
                .env(
                    PRIVATE_URLS_VARIABLE,
                    serde_json::json!([self.run.id, self.private_urls()]).to_string(),
                )
                .args(may_rent.then_some("--may-rent"))
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(log);
            os::spawn_detached(&mut command).map(|_| *self.has_guardian.get_or_init(|| ()))
        };
        spawn().or_fail("could not start the guardian", DISK_FULL_HINT)
    }
}

impl Local for Workspace {
    fn token(&self) -> &str {
        &self.token
    }

    fn secrets(&self) -> Result<Secrets> {
        let value = |name: &String| match std::env::var(name) {
            Ok(value) if !value.is_empty() => Ok((name.clone(), value)),
            _ => {
                // A common mistake is `--secret $NAME`, which puts the value here.
                // The value of a variable that is not exported cannot be recognized, so keep it out of the log.
                if name.contains(char::is_lowercase) {
                    debug_log::mask(name);
                }
                let is_a_value = std::env::vars_os().any(|(_, value)| value == **name);
                let message = if is_a_value {
                    "--secret takes a variable's name, and was given its value".into()
                } else {
                    format!("the secret {name} is not set in this shell")
                };
                Err(Failure::input(message, "export the variable, and pass its name without a $"))
            }
        };
        let bucket = self
            .run
            .job
            .bucket
            .as_deref()
            .map(|url| storage::bucket(url, &self.run.id))
            .transpose()?;
        let private = self.private_urls();
        let access = |input| Ok(inputs::access(input, &private)?.0);
        Ok(Secrets {
            inputs: self.run.job.on_pod.inputs.iter().map(access).collect::<Result<_>>()?,
            notify: private.notify.clone().filter(|_| self.run.series.is_none()),
            env: self.run.job.secrets.iter().map(value).collect::<Result<_>>()?,
            bucket: bucket.map(|(bucket, _)| bucket),
        })
    }

    fn agent(&self) -> Result<Bundle> {
        Bundle::prepare(&self.home)
    }

    fn program(&self) -> Result<Vec<Binary>> {
        if let Some(kept) = std::fs::read(self.folder.join(PROGRAM))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
        {
            return Ok(kept);
        }
        let job = &self.run.job;
        let cache = Some(self.home.cache.as_path());
        let files = job.inspect.iter().map(|(place, source)| {
            Ok(vec![Binary { path: place.clone(), ..inspect::file(source)? }])
        });
        Ok(files
            .chain(job.packages.iter().map(|path| inspect::all(path, cache)))
            .chain([Ok(job.software.clone())])
            .collect::<Result<Vec<_>>>()?
            .concat())
    }

    fn uploads(&self, job: &Job) -> Result<Arc<dyn Folder>> {
        uploads::of_job(&self.home, job)
    }

    fn sent_files(&self, job: &Job) -> Vec<crate::transfer::Entry> {
        uploads::Copies::new(&self.home)
            .latest(job)
            .map(|sent| sent.listing().entries)
            .unwrap_or_default()
    }

    fn uploads_for_store(&self, job: &Job) -> Result<Option<(Unpacked, S3)>> {
        let Some(url) = job.bucket.as_ref().filter(|_| job.goes_through_store()) else {
            return Ok(None);
        };
        let large = uploads::frozen(&self.home, job)?
            .filter(|files| files.manifest.listing().bytes() > uploads::STAGED_ABOVE);
        large.map(|files| Ok((files, storage::open_bucket(url, UPLOADS_FOLDER)?))).transpose()
    }

    fn notify_url(&self) -> Option<String> {
        self.private_urls().notify
    }

    fn outputs(&self) -> Arc<dyn Folder> {
        Arc::new(self.download_folder(&self.run.outputs_dir, false))
    }

    fn downloaded(&self, manifest: &Manifest) -> Arc<dyn Tree> {
        // A file that is not found is read from its usual place, where the copy then fails on its digest.
        let found = manifest
            .files
            .iter()
            .filter_map(|entry| Some((entry.path.clone(), manifest.locate(entry)?)));
        Arc::new(
            Disk::new(&self.run.outputs_dir, Durability::None).reading_from(found).ignoring_times(),
        )
    }

    fn own_store(&self) -> Arc<dyn Store> {
        Arc::new(Disk::new(&self.folder, Durability::AtCommit))
    }

    fn beat(&self) {
        // In place, which needs no room on a full disk.
        let _ = self
            .lock_file(HEARTBEAT)
            .and_then(|mut file| file.write_all(&fastrand::u64(..).to_le_bytes()));
    }

    fn last_beat(&self) -> Option<u64> {
        Some(u64::from_le_bytes(std::fs::read(self.folder.join(HEARTBEAT)).ok()?.try_into().ok()?))
    }

    fn redactor(&self) -> &Redactor {
        self.redactor.get_or_init(|| {
            let job = &self.run.job;
            let mut secrets: Vec<String> =
                job.secrets.iter().filter_map(|name| std::env::var(name).ok()).collect();
            secrets.extend(
                crate::provider::Site::keys().map(|(_, key)| key.expose_secret().to_owned()),
            );
            Redactor::new(secrets.iter().map(String::as_str))
        })
    }

    fn store(&self) -> Result<Option<Arc<dyn Store>>> {
        let run = &self.run;
        let job = &run.job;
        if let Some(StoreKind::Volume(folder)) = &job.on_pod.store
            && job.capabilities().shares_disk
        {
            return Ok(Some(Arc::new(Disk::new(folder.as_ref(), Durability::None))));
        }
        let bucket = match (&job.bucket, &job.mount, &run.rehearsal_volume) {
            (Some(url), ..) => return Ok(Some(Arc::new(storage::open_bucket(url, &run.id)?))),
            (None, Some(_), Some(folder)) => {
                return Ok(Some(Arc::new(Disk::new(
                    &folder.join(storage::folder_on_volume(&run.id)),
                    Durability::None,
                ))));
            }
            (None, Some(mount), None) => job.target.site.backend.volume_as_bucket(
                mount,
                job.wanted.data_center.as_deref().unwrap_or_default(),
                &storage::folder_on_volume(&run.id),
                &self.catalog,
            )?,
            (None, None, _) => return Ok(None),
        };
        Ok(Some(Arc::new(
            S3::open(&bucket)
                .or_fail("the store cannot be used", "check its region and endpoint")?,
        )))
    }

    fn log(&self, attempt: u32) -> Arc<Log> {
        Arc::new(Log::open(&self.folder.join(format!("log-{attempt}"))))
    }

    fn folder_of(&self, pod: &str) -> PathBuf {
        self.run
            .job
            .target
            .site
            .backend
            .pods_folder(&self.home)
            .unwrap_or_default()
            .join(pod)
            .join("job")
    }

    fn start_guardian(&self) -> Result<()> {
        self.spawn_guardian(true)
    }
}
