//! The client's requests to the agent. Every call is short and safe to repeat.

use std::collections::BTreeMap;
use std::time::Duration;

use semver::Version;
use serde::{Deserialize, Serialize};

use super::stream::StreamOp;
use super::{Job, Secrets};
use crate::catalog::{Traffic, TrafficPrice};
use crate::transfer::{Digest, Entry, Piece, Replacement, Twin};
use crate::util::{Time, Usd};

/// A client talks to any agent of the same major version.
pub const VERSION: Version = Version::new(1, 8, 0);

/// Runpod's proxy may drop `Authorization`, so the token has a header of its own.
pub const TOKEN_HEADER: &str = "x-gpudeploy-token";
/// The agent is started with only the hash of the token, since others may read its environment.
pub const TOKEN_HASH_VARIABLE: &str = "GPUDEPLOY_TOKEN_SHA256";
/// The time, in seconds since 1970, at which an agent that no client has reached terminates its pod.
pub const BOOT_DEADLINE_VARIABLE: &str = "GPUDEPLOY_BOOT_DEADLINE";
/// The variable in which the guardian gets a run's secret addresses. A job never inherits it.
pub const PRIVATE_URLS_VARIABLE: &str = "GPUDEPLOY_PRIVATE_URLS";
/// The port that a rented pod's agent listens on.
pub const PORT_VARIABLE: &str = "GPUDEPLOY_PORT";
/// If this is set, the agent speaks TLS, and prints its certificate's fingerprint after [`FINGERPRINT_PREFIX`].
pub const TLS_VARIABLE: &str = "GPUDEPLOY_TLS";
pub const FINGERPRINT_PREFIX: &str = "gpudeploy: certificate: ";
/// On a pod whose traffic is billed: the file that counts it, in the format of `/proc/net/dev`.
pub const TRAFFIC_FILE_VARIABLE: &str = "GPUDEPLOY_TRAFFIC_FILE";
/// The header on every reply of the agent, with its protocol version. A reply without it is not the agent's.
pub const AGENT_HEADER: &str = "x-gpudeploy-agent";
/// The header on every reply of the bootstrap's receiver, with the size of the archive that it waits for.
pub const RECEIVER_HEADER: &str = "x-gpudeploy-receiver";
pub const CHECKSUM_HEADER: &str = "x-gpudeploy-blake3";
/// The longest that the agent holds a request while it waits for news. Runpod's proxy cuts a call after 100 s.
pub const LONG_POLL: Duration = Duration::from_secs(20);
/// The client's timeout for `Arm`, and therefore the greatest age of the time in that request.
pub const ARM_LIMIT: Duration = Duration::from_secs(5);

/// A request from the client to the agent.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Returns a [`Status`], and the log from `log_offset`. If `seen` is the current revision, it waits for a change.
    Status {
        seen: Option<u64>,
        log_offset: Option<u64>,
        /// Also asks for the agent's debug log, from this line on.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        debug_from: Option<u64>,
        /// The most bytes of the log to return.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        log_chunk: Option<u64>,
    },
    /// Sets the time limits. `now` sets the clock of a pod that has had no reply from the provider.
    Arm {
        now: Option<Time>,
        limits: Limits,
    },
    /// Sends the job and its secrets. If the run is a new one, the agent forgets the previous run.
    Configure {
        job: Box<Job>,
        secrets: Box<Secrets>,
    },
    /// Starts the check unless it has been started, and returns its result once there is one.
    Check(Check),
    /// Writes the job's GPU settings, and sets its variables where they are not set.
    Tune(Tuning),
    /// Returns the latest readings of the GPUs.
    Gpus,
    Tunnel(TunnelOp),
    Stream {
        id: String,
        op: StreamOp,
    },
    /// Starts the trial, unless it has been started.
    Trial,
    /// Starts the job of this run, unless it has been started.
    Release {
        run: String,
    },
    /// Stops the job.
    Stop,
    /// Terminates the pod with its own key, and returns whether the provider accepted that.
    End,
    /// Like `End`, but tries only this method, and returns the error if it fails.
    EndBy(TerminateMethod),
    /// Removes all but these files and folders from the job's folder.
    Prune(Vec<String>),
    Setup(SetupRecord),
    /// Lists the files that match these patterns. This and the next nine are the calls of `Folder` and `Tree`.
    List(Vec<String>),
    ListExcept(Vec<String>),
    Holds(Vec<Entry>),
    Read(Vec<Piece>),
    Write(Vec<Piece>),
    Commit(Vec<Entry>),
    Digests(Vec<Entry>),
    BeingWritten(Vec<String>),
    Snapshot(Vec<Entry>),
    Duplicate(Vec<Twin>),
    /// Moves files that were written under the folder `from` to their places, and returns what became of each.
    Replace {
        from: String,
        files: Vec<Replacement>,
    },
    /// Like `Write` and `Commit`, but to the paths where the job keeps its checkpoint.
    WriteBack(Vec<Piece>),
    CommitBack(Vec<Entry>),
    /// Returns this many bytes, for measuring the link.
    Sample(u64),
    Pace(Pace),
    /// Starts the fetch unless it has been started, and returns its progress. With `waits`, that takes up to a second.
    Fetch {
        what: Fetch,
        waits: bool,
    },
    /// Starts the command unless `id` is known. Returns its exit code, if any, and its output from `offset`.
    Exec {
        id: String,
        argv: Vec<String>,
        offset: u64,
        /// Its output goes to the run's log, and is read from there.
        #[serde(default)]
        is_logged: bool,
    },
    /// Stops that command.
    EndExec {
        id: String,
    },
}

/// Files that the pod gets by itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fetch {
    /// The job's inputs, into a folder that outlasts the run.
    Inputs,
    /// Links the fetched inputs into the job's folder. `keeps_existing` is for a pod whose setup has already run.
    LinkInputs { keeps_existing: bool },
    /// The uploads, from the store, as the manifest with this digest lists them.
    Uploads { manifest: Digest, except: Vec<String> },
}

/// How far a fetch has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FetchProgress {
    /// The bytes that are on the pod, and those of them that it already had.
    pub done: u64,
    pub held: u64,
    /// Once it has ended: its warnings, or why it failed.
    pub result: Option<Result<Vec<String>, String>>,
}

/// What the agent must know to plan the download of the outputs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Pace {
    pub bytes_per_second: Option<f64>,
    /// Checkpoint files that the client already has.
    pub downloaded: Vec<Entry>,
}

/// An operation on the pod's record of the files that a setup created, which `Prune` keeps. A digest names the setup.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SetupRecord {
    Begin,
    End(String),
    /// If this setup has run and its files are intact, returns the uploads that it changed.
    Recall(String),
}

/// A way to terminate a pod through the provider's API.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TerminateMethod {
    Delete,
    Stop,
}

/// The GPU settings for a job: the content of its config file, and its environment variables.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tuning {
    pub config: String,
    pub env: BTreeMap<String, String>,
    /// The names of files that the user uploaded, which must not be overwritten.
    pub uploaded: Vec<String>,
}

/// One step of a connection to the job's port. The first step with a new `id` opens it. Each step has an offset, so it
/// is safe to repeat.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TunnelOp {
    /// Sends the payload. An empty one closes the sending side.
    Send {
        id: String,
        offset: u64,
    },
    /// Waits for bytes, and also returns whether the job has closed its side.
    Receive {
        id: String,
        offset: u64,
    },
    Close {
        id: String,
    },
}

impl Request {
    pub const PING: Self =
        Self::Status { seen: None, log_offset: None, debug_from: None, log_chunk: None };
}

/// A check or preparation that the agent performs before the job starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    Host,
    Smoke,
    /// Measures once more at the quick level, after `Smoke` found the pod slow.
    SmokeAgain,
    Program,
    /// The host, smoke and program checks, on every other Slurm node.
    Nodes,
    /// Tests that the store can be written and read.
    Store,
    /// Restores the last checkpoint from the store.
    Restore,
    /// Puts the uploaded libraries on the search path. `Program` does so again, since `setup` may have changed things.
    Libraries,
    /// The version of each Python package that the job can import.
    Packages,
}

/// The time limits of a pod, in the provider's time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// When the job gets SIGTERM.
    pub stop_at: Time,
    /// How long it then has before SIGKILL.
    pub grace: Duration,
    /// When the pod is terminated, whatever else is going on.
    pub deadline: Time,
    /// Keep the pod until the deadline, even with no job and no client.
    pub held: bool,
    /// For a cost cap on a pod whose traffic is billed. That traffic brings the times above forward.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<TrafficBudget>,
}

/// What the agent needs to turn its pod's traffic into time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrafficBudget {
    pub price: TrafficPrice,
    /// The traffic that earlier runs on this pod have paid for.
    pub paid: Traffic,
    pub usd_per_hour: Usd,
    /// When the cost cap would be reached with no more traffic than that.
    pub cap_at: Time,
}
