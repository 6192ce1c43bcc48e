//! What client and agent say to each other. Every call is short and safe to repeat.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use semver::Version;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::catalog::Health;
use crate::monitor::{Finding, Usage};
use crate::transfer::{Bucket, Entry, Piece};
use crate::util::Time;

/// A client talks to any agent of the same major version.
pub const VERSION: Version = Version::new(1, 2, 0);

/// Runpod's proxy may drop `Authorization`, so the token has a header of its own.
pub const TOKEN_HEADER: &str = "x-gpudeploy-token";
/// The agent is started with only the hash of the token, since others may read its environment.
pub const TOKEN_HASH_VARIABLE: &str = "GPUDEPLOY_TOKEN_SHA256";
/// The time, in seconds since 1970, at which an agent that no client has reached terminates its pod.
pub const BOOT_DEADLINE_VARIABLE: &str = "GPUDEPLOY_BOOT_DEADLINE";
/// The port that a rented pod's agent listens on.
pub const PORT_VARIABLE: &str = "GPUDEPLOY_PORT";
/// On every reply of the agent, with its protocol version. A reply without it is the proxy's.
pub const AGENT_HEADER: &str = "x-gpudeploy-agent";
/// On every reply of the bootstrap's receiver.
pub const RECEIVER_HEADER: &str = "x-gpudeploy-receiver";
pub const CHECKSUM_HEADER: &str = "x-gpudeploy-blake3";
/// Well inside the 100 s after which the proxy cuts a call.
pub const LONG_POLL: Duration = Duration::from_secs(20);
/// How long the client lets an `Arm` travel, and so how old the time in it can be.
pub const ARM_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Gives a [`Status`] and the log from `log_offset`. Waits for news if `seen` is the current revision.
    Status {
        seen: Option<u64>,
        log_offset: Option<u64>,
        /// Also asks for the agent's debug log, from this line on.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        debug_from: Option<u64>,
    },
    /// `now` serves a pod that has had no reply from the provider to set its clock by.
    Arm {
        now: Option<Time>,
        limits: Limits,
    },
    /// For another run than the last, this also forgets the last one.
    Configure {
        job: Box<Job>,
        secrets: Box<Secrets>,
    },
    /// Starts the check unless it has been started, and gives its result once there is one.
    Check(Check),
    /// Writes the job's GPU settings, and sets its variables where they are not set.
    Tune(Tuning),
    /// Gives the latest readings of the GPUs.
    Gpus,
    Tunnel(TunnelOp),
    Trial,
    Release {
        run: String,
    },
    Stop,
    /// Ends the pod with its own key, and says whether that was accepted.
    End,
    /// As `End`, in this one way, and says why it was refused.
    EndBy(TerminateMethod),
    /// Removes all but these files and folders from the job's folder.
    Prune(Vec<String>),
    Setup(SetupRecord),
    List(Vec<String>),
    Holds(Vec<Entry>),
    Read(Vec<Piece>),
    Write(Vec<Piece>),
    Commit(Vec<Entry>),
    /// As `Write` and `Commit`, to where the job keeps its checkpoint.
    WriteBack(Vec<Piece>),
    CommitBack(Vec<Entry>),
    /// Starts the command unless `id` is known. Gives its exit code, if any, and its output from `offset`.
    Exec {
        id: String,
        argv: Vec<String>,
        offset: u64,
        /// Its output goes to the run's log, and is read from there.
        #[serde(default)]
        is_logged: bool,
    },
    EndExec {
        id: String,
    },
}

/// The pod's record of the files that a setup left, which `Prune` keeps. The setup is named by a digest.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SetupRecord {
    Begin,
    End(String),
    /// If this setup has run and its files are intact, gives the uploads that it changed.
    Recall(String),
}

/// Of ending a pod through the provider's API.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TerminateMethod {
    Delete,
    Stop,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Tuning {
    pub config: String,
    pub env: BTreeMap<String, String>,
    /// Files of these names are the user's own.
    pub uploaded: Vec<String>,
}

/// One step of a connection to the job's port, which the first step of an `id` opens. Bytes go by offset, as logs do.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TunnelOp {
    /// No bytes mean that no more will come.
    Send {
        id: String,
        offset: u64,
    },
    /// Waits for bytes, and gives whether the job has closed its side.
    Receive {
        id: String,
        offset: u64,
    },
    Close {
        id: String,
    },
}

impl Request {
    pub const PING: Self = Self::Status { seen: None, log_offset: None, debug_from: None };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    Host,
    Smoke,
    Program,
    /// Those three, on every other node.
    Nodes,
    Store,
    /// Brings the last checkpoint back from the store.
    Restore,
    /// Puts the sent libraries on the path. `Program` does so again, for what `setup` has changed.
    Libraries,
}

/// In the provider's time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// The job gets SIGTERM.
    pub stop_at: Time,
    /// How long it then has before SIGKILL.
    pub grace: Duration,
    /// The pod ends, whatever else is going on.
    pub deadline: Time,
    /// The pod is wanted until the deadline even with no job and no client.
    pub held: bool,
}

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
    pub pythons: Vec<crate::cuda::Version>,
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
        let setup = crate::util::text::quote(self.setup.as_ref()?);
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
        self.outputs
            .iter()
            .chain(&self.checkpoints)
            .map(|path| crate::transfer::place_of(path))
            .collect()
    }

    pub fn checkpoint_names(&self) -> Vec<String> {
        self.checkpoints.iter().map(|path| crate::transfer::place_of(path)).collect()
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub revision: u64,
    pub simulated: bool,
    /// False after a restart, which loses the secrets.
    pub is_configured: bool,
    /// Whether the pod's own key can read the pod, once that has been tried.
    pub own_key_works: Option<bool>,
    pub trial: Progress,
    pub job: Progress,
    pub saving: Saving,
    pub log_size: u64,
    /// Slurm's name for the node that the agent is on.
    #[serde(default)]
    pub node: Option<String>,
    #[serde(default)]
    pub usage: Usage,
    #[serde(default)]
    pub findings: Vec<Finding>,
    /// The lines of the agent's debug log that were asked for, and the number of the next line.
    #[serde(default)]
    pub debug: Option<(Vec<String>, u64)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Progress {
    #[default]
    NotStarted,
    Running,
    Ended(End),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub why: Ending,
    pub exit_code: Option<i32>,
    pub at: Time,
    /// From its start to its exit, by the pod's own timer.
    #[serde(default)]
    pub took: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Exited,
    Capped,
    Idle,
    Stopped,
    /// The container was restarted under it.
    Restarted,
}

/// Of the results, to the store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Saving {
    #[default]
    Nowhere,
    Pending,
    Done,
    /// And still being tried.
    Failed(String),
}

/// A body is the length of its JSON, the JSON, and then any raw bytes. Returns it with its checksum.
pub fn encode(message: &impl Serialize, payload: &[u8]) -> (Bytes, String) {
    let json = serde_json::to_vec(message).expect("messages are plain data");
    let body = [&(json.len() as u32).to_le_bytes()[..], &json, payload].concat();
    let checksum = blake3::hash(&body).to_hex().to_string();
    (body.into(), checksum)
}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the message was damaged on its way")]
    Checksum,
    /// Without the parser's words, which could quote a secret.
    #[error("the message is not one that this release knows")]
    Unknown,
}

pub fn decode<T: DeserializeOwned>(
    body: &Bytes,
    checksum: Option<&str>,
) -> Result<(T, Bytes), DecodeError> {
    if checksum != Some(&blake3::hash(body).to_hex()) {
        return Err(DecodeError::Checksum);
    }
    let (size, rest) = body.split_first_chunk().ok_or(DecodeError::Unknown)?;
    let json = rest.get(..u32::from_le_bytes(*size) as usize).ok_or(DecodeError::Unknown)?;
    Ok((
        serde_json::from_slice(json).map_err(|_| DecodeError::Unknown)?,
        body.slice(size.len() + json.len()..),
    ))
}

impl Secrets {
    pub fn mask_in_debug_log(&self) {
        let of_bucket = self.bucket.iter().flat_map(|bucket| {
            [&bucket.key_id, &bucket.secret].into_iter().chain(&bucket.session_token)
        });
        self.env.values().chain(of_bucket).for_each(|secret| crate::util::debug_log::mask(secret));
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
