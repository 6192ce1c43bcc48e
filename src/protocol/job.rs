//! What the agent is told about the job that it will run.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::catalog::Health;
use crate::cuda::Version;
use crate::transfer::{Bucket, place_of};
use crate::util::{debug_log, text};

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
    /// The place of the list of Python packages to install.
    pub requirements: Option<String>,
    pub install: Install,
    /// The command runs the Python on the pod's `PATH`, so its packages are part of the program.
    pub uses_python: bool,
    pub outputs: Vec<String>,
    pub checkpoints: Vec<String>,
    pub checkpoint_every: Duration,
    pub store: Option<StoreKind>,
    pub idle_limit: Option<Duration>,
    /// How long results with nowhere to go wait for a client.
    pub linger: Duration,
    pub keep_on_failure: Option<Duration>,
    /// The one port of the pod that a client may reach through the agent.
    pub port: Option<u16>,
    /// Of Slurm; 0 anywhere else.
    pub nodes: u32,
    pub force_cpu: bool,
    /// `None` for a job whose GPUs are not watched.
    pub health: Option<Health>,
}

/// What is installed on the pod before the job starts, besides its list of requirements.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Install {
    pub apt: Vec<String>,
    pub packages: Vec<String>,
    pub setup: Option<String>,
    /// The versions of Python that will do, the preferred one first. Empty for whichever is there.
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

/// What a rehearsal may take from this machine's Python, since the image has it too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImagePython {
    pub modules: Vec<String>,
    /// Those that the job imports, each with what to install if this machine lacks it.
    pub needed: BTreeMap<String, String>,
}

impl Install {
    /// For `sh -c`. It stops at its first error, and runs in bash where there is one, since people write `source`.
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

    /// The outputs by the names that they travel under.
    pub fn output_names(&self) -> Vec<String> {
        self.outputs.iter().chain(&self.checkpoints).map(|path| place_of(path)).collect()
    }

    pub fn checkpoint_names(&self) -> Vec<String> {
        self.checkpoints.iter().map(|path| place_of(path)).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramPath {
    /// As the job's shell would look it up.
    pub path: String,
    /// False where the command itself may yet create it.
    pub required: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StoreKind {
    /// The run's folder on the mounted volume.
    Volume(String),
    Bucket,
}

/// Kept in memory only, on both sides.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Secrets {
    pub env: BTreeMap<String, String>,
    pub bucket: Option<Bucket>,
}

impl Secrets {
    pub fn mask_in_debug_log(&self) {
        let of_bucket = self.bucket.iter().flat_map(|bucket| {
            [&bucket.key_id, &bucket.secret].into_iter().chain(&bucket.session_token)
        });
        self.env.values().chain(of_bucket).for_each(|secret| debug_log::mask(secret));
    }
}

/// What the agent is told about a job's shared libraries. Paths start from the job's folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Libraries {
    /// The programs and libraries whose needs are followed.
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
