//! What the agent is told about the job that it will run.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::notice::NoticeFacts;
use crate::catalog::Health;
use crate::checks::gate::GateOrder;
use crate::cuda::Version;
use crate::transfer::inputs::{Access, Input};
use crate::transfer::{Bucket, Entry, place_of, stays_inside};
use crate::util::{debug_log, text};

/// The part of a job that the agent needs. It holds no secrets, and is stored on both sides.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub run: String,
    pub attempt: u32,
    pub command: Option<String>,
    pub trial: Option<String>,
    pub env: BTreeMap<String, String>,
    pub programs: Vec<ProgramPath>,
    pub libraries: Libraries,
    /// The path on the pod of the list of Python packages to install.
    pub requirements: Option<String>,
    pub install: Install,
    /// The command runs the Python on the pod's `PATH`, so its packages are part of the program.
    pub uses_python: bool,
    pub outputs: Vec<String>,
    pub checkpoints: Vec<String>,
    pub checkpoint_every: Duration,
    pub store: Option<StoreKind>,
    /// The user chose the time for saving, so large outputs do not stop the job earlier.
    pub has_fixed_save_time: bool,
    pub idle_limit: Option<Duration>,
    /// How long the pod waits for a client to download the results, when there is no store.
    pub linger: Duration,
    pub keep_on_failure: Option<Duration>,
    /// That time also holds after a job that succeeded.
    pub keeps_always: bool,
    /// The pod is for work by hand. Its command only waits, and anything that its user does keeps it from being idle.
    pub is_dev: bool,
    /// The port that the job serves on.
    pub port: Option<u16>,
    /// The number of Slurm nodes. Zero on other providers.
    pub nodes: u32,
    pub force_cpu: bool,
    /// The thresholds for warnings about the GPUs. `None` for a job whose GPUs are not watched.
    pub health: Option<Health>,
    pub gate: GateOrder,
    pub inputs: Vec<Input>,
    /// The folder on the volume that keeps inputs for later runs.
    pub cache: Option<String>,
    pub notice: Option<NoticeFacts>,
}

/// The software to install on the pod before the job starts, besides its list of requirements.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Install {
    pub apt: Vec<String>,
    pub packages: Vec<String>,
    pub setup: Option<String>,
    /// The acceptable versions of Python, the preferred one first. Empty accepts the one that is installed.
    pub pythons: Vec<Version>,
    pub project: Option<OwnProject>,
    /// `None` where we do not know what the image's Python has.
    pub image: Option<ImagePython>,
    /// The command installs torch by itself, with NVIDIA's libraries as wheels.
    pub brings_cuda_libraries: bool,
}

/// The job's own Python project, which is installed as an editable package.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnProject {
    pub folder: String,
    /// The job cannot run without it.
    pub is_needed: bool,
}

/// The modules that the image's Python has. A rehearsal may take these from this machine's Python.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImagePython {
    pub modules: Vec<String>,
    /// The modules that the job imports, each with the package to install if this machine lacks it.
    pub needed: BTreeMap<String, String>,
}

impl Install {
    /// The setup, as a script for `sh -c`. It stops at its first error, and runs in bash if possible, since people
    /// write `source`.
    pub fn setup_script(&self) -> Option<String> {
        let setup = text::quote(self.setup.as_ref()?);
        Some(format!(
            "command -v bash >/dev/null && exec bash -e -c {setup}; exec sh -e -c {setup}"
        ))
    }
}

impl Job {
    /// Whether the image's own Python is not enough as it is.
    pub fn installs_python(&self) -> bool {
        let install = &self.install;
        self.requirements.is_some()
            || !install.packages.is_empty()
            || !install.pythons.is_empty()
            || install.project.is_some()
    }

    /// Whether the job may get a virtual or conda environment, as it does in a rehearsal even with nothing to install.
    pub fn has_python_environment(&self) -> bool {
        self.installs_python() || self.install.image.is_some()
    }

    /// How long the pod is kept after a job that exited by itself.
    pub fn kept_after(&self, has_succeeded: bool) -> Option<Duration> {
        self.keep_on_failure.filter(|_| self.keeps_always || !has_succeeded)
    }

    /// The names under which the outputs and checkpoints are transferred.
    pub fn output_names(&self) -> Vec<String> {
        self.outputs.iter().chain(&self.checkpoints).map(|path| place_of(path)).collect()
    }

    /// Whether `setup` or an installer may write in the job's folder before the job starts.
    pub fn builds_on_pod(&self) -> bool {
        self.install.setup.is_some() || self.installs_python()
    }

    /// The names of the outputs and checkpoints inside the job's folder. `/tmp/model` is transferred as `model` too, but
    /// does not cover `./model`.
    pub fn output_names_in_folder(&self) -> Vec<String> {
        let paths = self.outputs.iter().chain(&self.checkpoints);
        paths.filter(|path| stays_inside(Path::new(path))).map(|path| place_of(path)).collect()
    }

    /// Sets the execute bit of the job's programs, which they may have lost on their way to this machine.
    pub fn mark_programs(&self, uploads: &mut [Entry]) {
        let is_program = |path: &str| {
            self.programs.iter().any(|program| program.path.strip_prefix("./") == Some(path))
        };
        uploads
            .iter_mut()
            .filter(|entry| is_program(&entry.path))
            .for_each(|entry| entry.mode |= 0o111);
    }

    /// Where the inputs are, within the job's folder.
    pub fn input_places(&self) -> Vec<String> {
        self.inputs.iter().map(|input| input.path.trim_end_matches('/').to_owned()).collect()
    }

    /// The bytes of the inputs that go on the pod's own disk.
    pub fn input_bytes_on_disk(&self) -> u64 {
        self.inputs.iter().filter(|_| self.cache.is_none()).map(|input| input.bytes).sum()
    }

    pub fn checkpoint_names(&self) -> Vec<String> {
        self.checkpoints.iter().map(|path| place_of(path)).collect()
    }
}

/// A program of the job that the program stage inspects.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramPath {
    /// A path, or a name to look up on `PATH` as the job's shell would.
    pub path: String,
    /// False if the command itself may still create the program.
    pub required: bool,
}

/// The kind of store in which the pod saves its results.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StoreKind {
    /// The run's folder on the mounted volume.
    Volume(String),
    Bucket,
}

/// A job's secret variables, keys and private addresses. Client and agent keep them only in memory.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Secrets {
    pub env: BTreeMap<String, String>,
    pub bucket: Option<Bucket>,
    /// One for each of the job's inputs.
    #[serde(default)]
    pub inputs: Vec<Access>,
    #[serde(default)]
    pub notify: Option<String>,
}

impl Secrets {
    pub fn mask_in_debug_log(&self) {
        let of_bucket =
            self.bucket.iter().chain(self.inputs.iter().flat_map(|input| &input.bucket)).flat_map(
                |bucket| [&bucket.key_id, &bucket.secret].into_iter().chain(&bucket.session_token),
            );
        let tokens = self.inputs.iter().flat_map(|input| &input.token);
        for secret in self.env.values().chain(of_bucket).chain(tokens).chain(&self.notify) {
            debug_log::mask(secret);
        }
    }
}

/// The shared libraries of a job, as the agent needs to know them. Paths are relative to the job's folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Libraries {
    /// The programs and libraries whose dependencies are followed.
    pub programs: Vec<String>,
    /// The path of each library that we supply, by the name that it is looked up by.
    pub copies: BTreeMap<String, String>,
    /// For the name of a file, the names of the copies that it opens at run time.
    pub opened: BTreeMap<String, Vec<String>>,
    /// Programs that exist only on the pod: in the image, on a volume, or built there.
    pub pod_programs: Vec<String>,
    /// The path of each uploaded library, by name, for `pod_programs`.
    pub uploads: BTreeMap<String, String>,
    /// Folders that the job itself adds to the search path once it runs.
    pub own_folders: Vec<String>,
}

impl Libraries {
    pub fn is_empty(&self) -> bool {
        self.copies.is_empty() && self.uploads.is_empty()
    }
}
