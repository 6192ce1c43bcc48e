//! What the ledger holds of a run. Stored as JSON, so a field may be added but never renamed or removed.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Attempt, Caps, KeepReason, PodState};
use crate::job::Job;
use crate::monitor::Finding;
use crate::protocol::{Ending, Limits};
use crate::provider::{Endpoint, PodName};
use crate::transfer::Unsaved;
use crate::util::{Failure, FaultOf, Time, Usd};

/// Whether a run is still going, and otherwise how it ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Running,
    Succeeded,
    Failed,
    Capped,
    Stopped,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub id: String,
    pub name: Option<String>,
    pub created_at: Time,
    pub endpoint: Endpoint,
    pub key_fingerprint: String,
    /// On a simulator of its own.
    pub is_rehearsal: bool,
    /// The folder that stands in for the volume in a rehearsal.
    pub rehearsal_volume: Option<PathBuf>,
    /// The image of a rehearsal in a real container.
    pub rehearsal_image: Option<String>,
    pub simulated: bool,
    pub job: Job,
    pub caps: Caps,
    /// When the bucket's credentials stop working, if they say.
    pub store_expires: Option<Time>,
    pub outputs_dir: PathBuf,
    pub attempts: Vec<Attempt>,
    pub state: State,
    pub failure: Option<Failure>,
    pub fault_of: Option<FaultOf>,
    /// What happened when a pod was replaced, for those who were not watching.
    pub events: Vec<PodEvent>,
    /// The user has left it running on purpose, so the guardian may rent for it.
    pub detached: bool,
    pub stop_requested: bool,
    /// The request to stop came from `down`, and not from Ctrl-C.
    pub stopped_by_down: bool,
    pub unsaved: Vec<Unsaved>,
    /// The folder on this machine that its checkpoint last reached whole.
    pub checkpoint_in: Option<PathBuf>,
    /// How far the provider's clock was ahead of this machine's when the run was made.
    pub clock_offset_ms: Option<i64>,
    pub series: Option<Series>,
}

/// One step in the replacement of a pod.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodEvent {
    pub at: Time,
    /// In the run's log, it belongs before the output of this attempt.
    pub before_attempt: u32,
    pub message: String,
    /// The process that recorded it, and has already shown it.
    pub recorded_by: String,
}

/// A run's place in a validation or a sweep. Such runs pass their pod on, and each starts in a clean folder.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Series {
    pub id: String,
    /// A validation's phase.
    pub phase: Option<String>,
    /// For a sweep: the digest of its job and grid, and this trial's number and values.
    pub sweep: Option<String>,
    pub trial: usize,
    pub params: BTreeMap<String, String>,
    /// It exited 0 and failed its phase's checks, so it is nobody's baseline.
    pub failed_checks: bool,
    /// Another run may follow on its pod.
    pub hands_over: bool,
    /// The limits that its pod already had. Keeping them spares the calls that would rename it.
    pub inherited: Option<Limits>,
}

impl Run {
    pub fn is_collected(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.collected)
    }

    /// The pod that is kept because it has outputs that are nowhere else.
    pub fn kept_for_outputs(&self) -> Option<&Attempt> {
        self.pod_in(PodState::Kept(KeepReason::UnsavedOutputs))
    }

    pub fn pod_in(&self, state: PodState) -> Option<&Attempt> {
        self.attempts.iter().find(|attempt| attempt.state() == state)
    }

    /// Whether the job may have run on any pod.
    pub fn has_started_job(&self) -> bool {
        self.attempts.iter().any(Attempt::has_started_job)
    }

    /// Attempts are numbered from 1, in order.
    pub fn attempt(&self, number: u32) -> &Attempt {
        &self.attempts[number as usize - 1]
    }

    pub fn attempt_mut(&mut self, number: u32) -> &mut Attempt {
        &mut self.attempts[number as usize - 1]
    }

    /// The last attempt that got a pod and was not merely a late create.
    pub fn last_pod(&self) -> Option<&Attempt> {
        let with_pod = || self.attempts.iter().rev().filter(|attempt| attempt.pod.is_some());
        with_pod()
            .find(|attempt| attempt.armed_at.is_some())
            .filter(|armed| armed.fault.is_none())
            .or_else(|| with_pod().next())
    }

    /// The pod whose agent can be asked for logs and files.
    pub fn reachable_pod(&self) -> Option<&Attempt> {
        self.last_pod().filter(|attempt| attempt.is_live() && attempt.armed_at.is_some())
    }

    /// Findings on one of its pods, with what they cost there.
    pub fn priced(&self, number: u32, findings: &[Finding]) -> Vec<Finding> {
        findings
            .iter()
            .map(|finding| {
                finding.priced(Some(self.attempt(number).rate - self.job.disk_usd_per_hour))
            })
            .collect()
    }

    pub fn is_in_sweep(&self) -> bool {
        self.series.as_ref().is_some_and(|series| series.sweep.is_some())
    }

    /// The attempt whose job exited by itself, well or badly.
    pub fn finished(&self) -> Option<&Attempt> {
        self.attempts
            .iter()
            .rfind(|attempt| attempt.end.is_some_and(|end| end.why == Ending::Exited))
    }

    pub fn pod_name(&self, number: u32, deadline: Time) -> PodName {
        PodName::new(&self.id, number, deadline)
    }

    pub fn cost(&self, now: Time) -> Usd {
        self.attempts.iter().map(|attempt| attempt.cost(now)).sum()
    }

    /// Its cost, with that of any pod that may yet appear or is not confirmed gone.
    pub fn most_spent(&self, now: Time) -> Usd {
        let most = |attempt: &Attempt| match (attempt.is_open(), attempt.spare_until) {
            (true, None) => {
                attempt.rate.over(attempt.limits.deadline.max(now).since(attempt.started_at))
            }
            _ => attempt.cost(now),
        };
        self.attempts.iter().map(most).sum()
    }

    pub fn usd_per_hour(&self) -> Usd {
        self.attempts.iter().filter(|attempt| attempt.is_live()).map(|attempt| attempt.rate).sum()
    }

    /// Whether anything is left to watch.
    pub fn is_open(&self) -> bool {
        self.state == State::Running || self.attempts.iter().any(Attempt::is_open)
    }

    /// Over, with every pod gone or kept on purpose.
    pub fn is_settled(&self) -> bool {
        self.state != State::Running && self.pod_in(PodState::Terminating).is_none()
    }
}
