//! What the ledger holds of a run. Stored as JSON, so a field may be added but never renamed or removed.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Attempt, Caps, KeepReason, PodState};
use crate::job::Job;
use crate::monitor::Finding;
use crate::protocol::{Ending, Limits};
use crate::provider::{Endpoint, PodName, Site};
use crate::transfer::{Digest, Unsaved};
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

/// The record of one run: its job, its caps, its attempts and how it ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub id: String,
    pub name: Option<String>,
    pub created_at: Time,
    pub endpoint: Endpoint,
    pub key_fingerprint: String,
    /// The same two for each of the job's other clouds, by its name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub other_accounts: BTreeMap<String, StoredAccount>,
    /// The run was started with `--rehearse`, and has its own simulator.
    pub is_rehearsal: bool,
    /// The folder that stands in for the volume in a rehearsal.
    pub rehearsal_volume: Option<PathBuf>,
    /// The image of a rehearsal in a real container.
    pub rehearsal_image: Option<String>,
    pub simulated: bool,
    pub job: Job,
    pub caps: Caps,
    /// When the bucket's credentials expire, if that is known.
    pub store_expires: Option<Time>,
    pub outputs_dir: PathBuf,
    pub attempts: Vec<Attempt>,
    pub state: State,
    pub failure: Option<Failure>,
    pub fault_of: Option<FaultOf>,
    /// What happened when a pod was replaced, for `attach`, `logs` and `ps` to show later.
    pub events: Vec<PodEvent>,
    /// The user has left it running on purpose, so the guardian may rent for it.
    pub detached: bool,
    pub stop_requested: bool,
    /// The request to stop came from `down`, and not from Ctrl-C.
    pub stopped_by_down: bool,
    pub unsaved: Vec<Unsaved>,
    /// The files that the user wrote on the pod, that no output names, and that were not saved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unsaved_edits: Vec<Unsaved>,
    /// The folder on this machine that last received a complete checkpoint.
    pub checkpoint_in: Option<PathBuf>,
    /// How far the provider's clock was ahead of this machine's when the run was made.
    pub clock_offset_ms: Option<i64>,
    pub series: Option<Series>,
    /// When a `pull` last downloaded all the outputs of the finished job from its pod.
    pub pulled_at: Option<Time>,
    /// Why gpudeploy itself asked the job to stop, such as a price above `--max-price`.
    pub stopped_for: Option<Failure>,
    /// Grows each time that a process starts to supervise the run. A process with a lower number has been replaced.
    pub supervisor_term: u32,
    /// The digest of the manifest in the store, once the uploads wait there.
    pub staged_uploads: Option<Digest>,
    /// A process on this machine has taken it upon itself to send the notice that `--notify` asks for.
    pub notified: bool,
    /// The run that `rerun` repeated.
    pub rerun_of: Option<String>,
}

/// The account that a run uses at one provider.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredAccount {
    pub endpoint: Endpoint,
    pub key_fingerprint: String,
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
    /// For a sweep: the digest of its job and grid.
    pub sweep: Option<String>,
    /// For a sweep: the number of this run's combination.
    pub trial: usize,
    /// For a sweep: the values of this run's combination.
    pub params: BTreeMap<String, String>,
    /// The job exited with code 0 but failed its phase's checks, so it is never used as a baseline.
    pub failed_checks: bool,
    /// Another run may follow on its pod.
    pub hands_over: bool,
    /// The limits that its pod already had. Keeping them saves the calls that would rename the pod.
    pub inherited: Option<Limits>,
    /// What was left of the caps of the whole sweep or validation when this run was made.
    pub caps_left: Option<Caps>,
    /// When the whole series reaches its `--max-time`, which then runs even while this run waits for a pod.
    /// `None` until an earlier run has asked for one.
    pub ends_at: Option<Time>,
}

impl Run {
    /// For `extend`. A time that the user gives this run replaces that of its series.
    pub fn raise_caps(&mut self, caps: Caps) {
        if let Some(series) = self.series.as_mut().filter(|_| caps.max_time != self.caps.max_time) {
            series.ends_at = None;
        }
        self.caps = caps;
    }

    pub fn account_at(&self, site: &Site) -> StoredAccount {
        self.other_accounts.get(&site.to_string()).cloned().unwrap_or_else(|| StoredAccount {
            endpoint: self.endpoint.clone(),
            key_fingerprint: self.key_fingerprint.clone(),
        })
    }

    /// Where an attempt's pod is.
    pub fn site_of(&self, number: u32) -> &Site {
        self.job.target.site_of(&self.attempt(number).candidate)
    }

    pub fn account_of(&self, number: u32) -> StoredAccount {
        self.account_at(self.site_of(number))
    }

    /// The hourly price of an attempt's GPUs, without the disk.
    pub fn gpu_rate(&self, attempt: &Attempt) -> Usd {
        attempt.rate - self.job.disk_rate(&attempt.candidate)
    }

    pub fn is_collected(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.collected)
    }

    /// The outputs and the edits that were not saved.
    pub fn unsaved_files(&self) -> Vec<Unsaved> {
        [&self.unsaved[..], &self.unsaved_edits].concat()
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

    /// The last attempt that got a pod. A good pod is preferred to a later one that only appeared late.
    pub fn last_pod(&self) -> Option<&Attempt> {
        let with_pod = || self.attempts.iter().rev().filter(|attempt| attempt.pod.is_some());
        with_pod()
            .find(|attempt| attempt.booted_at.is_some())
            .filter(|booted| booted.fault.is_none())
            .or_else(|| with_pod().next())
    }

    /// The pod whose agent can be asked for logs and files.
    pub fn reachable_pod(&self) -> Option<&Attempt> {
        self.last_pod().filter(|attempt| attempt.is_live() && attempt.booted_at.is_some())
    }

    /// The findings on one of its pods, each with what it costs at that pod's price.
    pub fn priced(&self, number: u32, findings: &[Finding]) -> Vec<Finding> {
        findings
            .iter()
            .map(|finding| finding.priced(Some(self.gpu_rate(self.attempt(number)))))
            .collect()
    }

    /// What the `smoke` stage found slow on the run's last pod, if that was rented.
    pub fn slow_host(&self) -> Option<&String> {
        let stages = &self.last_pod().filter(|_| self.job.capabilities().is_rented)?.stages;
        stages.iter().find_map(|stage| stage.measurements.as_ref()?.slow.first())
    }

    pub fn is_in_sweep(&self) -> bool {
        self.series.as_ref().is_some_and(|series| series.sweep.is_some())
    }

    /// The attempt whose job exited by itself, with any exit code.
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

    /// The most that it can have cost, counting any pod that may still appear or is not confirmed gone.
    pub fn most_spent(&self, now: Time) -> Usd {
        let most = |attempt: &Attempt| match (attempt.is_open(), attempt.kept_for_next_run_until) {
            (true, None) => {
                // Traffic may use up the cost cap, whatever the deadline.
                let cost_cap = attempt.limits.traffic.map(|budget| budget.cap_at);
                let end = cost_cap.unwrap_or(attempt.limits.deadline).max(now);
                attempt.rate.over(end.since(attempt.started_at)).max(attempt.rent(end))
                    + attempt.pull_cost()
            }
            _ => attempt.cost(now),
        };
        self.attempts.iter().map(|attempt| most(attempt) + attempt.reserve()).sum()
    }

    pub fn usd_per_hour(&self) -> Usd {
        self.attempts.iter().filter(|attempt| attempt.is_live()).map(|attempt| attempt.rate).sum()
    }

    /// Whether the run is still running, or has a pod that exists or may still appear.
    pub fn is_open(&self) -> bool {
        self.state == State::Running || self.attempts.iter().any(Attempt::is_open)
    }

    /// Whether the run is over, and every pod is gone or kept on purpose.
    pub fn is_settled(&self) -> bool {
        self.state != State::Running && self.pod_in(PodState::Terminating).is_none()
    }
}
