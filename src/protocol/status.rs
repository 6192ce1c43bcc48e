//! What the agent reports about itself and its job.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::catalog::Traffic;
use crate::monitor::{Finding, Usage};
use crate::transfer::checkpoint::Wholeness;
use crate::util::Time;

/// The agent's reply to a status request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// A number that grows whenever something changes.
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
    /// The outputs are so large that the agent needs to know the link's rate.
    #[serde(default)]
    pub wants_pace: bool,
    /// `None` on a pod whose traffic is not billed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Metered>,
}

/// A reading of a pod's traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metered {
    /// Since the pod was created.
    pub total: Traffic,
    /// With it, the cost cap leaves only enough to stop the job and save its outputs.
    pub has_reached_cap: bool,
}

/// The state of the job or of the trial.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Progress {
    #[default]
    NotStarted,
    Running,
    Ended(End),
}

/// The outcome of a command that is no longer running.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub why: Ending,
    pub exit_code: Option<i32>,
    pub at: Time,
    /// The time from its start to its exit, by the pod's own timer.
    #[serde(default)]
    pub took: Duration,
    #[serde(default)]
    pub checkpoint: Wholeness,
    /// The pod has sent the notice that `--notify` asks for.
    #[serde(default)]
    pub notified: bool,
}

impl End {
    /// An end of which nothing more is known.
    pub fn new(why: Ending, exit_code: Option<i32>, at: Time) -> Self {
        Self {
            why,
            exit_code,
            at,
            took: Duration::ZERO,
            checkpoint: Wholeness::Unsure,
            notified: false,
        }
    }

    /// The state of a run whose job ends in this way.
    pub fn state(&self) -> &'static str {
        match self.why {
            Ending::Exited if self.has_succeeded() => "succeeded",
            Ending::Exited | Ending::Restarted => "failed",
            Ending::Capped | Ending::Idle => "capped",
            Ending::Stopped => "stopped",
        }
    }

    pub fn has_succeeded(&self) -> bool {
        self.why == Ending::Exited && self.exit_code == Some(0)
    }
}

/// The reason why a command is no longer running.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Exited,
    /// It reached the time or cost cap.
    Capped,
    /// It was idle for too long.
    Idle,
    /// A client asked to stop it.
    Stopped,
    /// The container was restarted, or told to stop, while it ran.
    Restarted,
}

/// The progress of saving the results to the store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Saving {
    /// The job has no store.
    #[default]
    Nowhere,
    Pending,
    Done,
    /// The last try failed with this error. The agent keeps retrying.
    Failed(String),
}
