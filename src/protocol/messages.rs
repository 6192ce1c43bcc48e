//! What client and agent say to each other. Every call is short and safe to repeat.

use std::collections::BTreeMap;
use std::time::Duration;

use semver::Version;
use serde::{Deserialize, Serialize};

use super::{Job, Secrets};
use crate::transfer::{Entry, Piece};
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
