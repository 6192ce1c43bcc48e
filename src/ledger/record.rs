//! What the ledger holds of a run. Stored as JSON, so a field may be added but never renamed or removed.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Caps;
use crate::checks::Stage;
use crate::job::Job;
use crate::monitor::{Finding, Usage};
use crate::protocol::{End, Ending, Limits};
use crate::provider::PodName;
use crate::provider::runpod::Endpoint;
use crate::resolve::Candidate;
use crate::transfer::{Entry, Unsaved};
use crate::util::Cause;
use crate::util::time::secs;
use crate::util::{Failure, Time, Usd};

/// How long a create with no answer may still turn into a pod.
const LATE_CREATE: Duration = secs(600);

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
    /// The user has left it running on purpose, so the guardian may rent for it.
    pub detached: bool,
    pub stop_requested: bool,
    pub unsaved: Vec<Unsaved>,
    /// The folder on this machine that its checkpoint last reached whole.
    pub checkpoint_in: Option<PathBuf>,
    /// How far the provider's clock was ahead of this machine's when the run was made.
    pub clock_offset_ms: Option<i64>,
    pub series: Option<Series>,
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

/// One pod, or one create that may have made one. It is on disk before the create is sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub candidate: Candidate,
    pub port: u16,
    /// `None` until Runpod has told us of the pod.
    pub pod: Option<String>,
    pub data_center: Option<String>,
    /// Per hour, disk included: as listed, and then as billed.
    pub rate: Usd,
    pub started_at: Time,
    /// When billing began, for a create that landed late.
    pub landed_at: Option<Time>,
    pub boot_deadline: Time,
    pub limits: Limits,
    /// The deadline that the pod's name is known to show.
    pub named_deadline: Time,
    pub armed_at: Option<Time>,
    /// Written before the agent is told, so that a wiped pod cannot hide that the job may have run.
    pub released_at: Option<Time>,
    pub end: Option<End>,
    /// All outputs are on this machine.
    pub collected: bool,
    /// Held without a job: for `--reuse`, for a `pull`, or to keep its host taken.
    pub kept_until: Option<Time>,
    /// From then on it is only to be ended.
    pub condemned_at: Option<Time>,
    /// Confirmed gone, given to another run, or never seen at all.
    pub closed_at: Option<Time>,
    /// The run that took the pod over.
    pub reused_by: Option<String>,
    /// Why it was given up before or during the job.
    pub fault: Option<Cause>,
    pub stages: Vec<Stage>,
    /// Until then, it waits for the next run of its series.
    #[serde(default)]
    pub spare_until: Option<Time>,
    /// The sizes and times of outputs that were there before the job began.
    #[serde(default)]
    pub stale_outputs: Vec<(u64, i64)>,
    /// Where the trial's output ends in the log, and the job's begins.
    #[serde(default)]
    pub job_log_from: u64,
    /// What the job made of its GPUs, as last heard.
    #[serde(default)]
    pub usage: Option<Usage>,
    #[serde(default)]
    pub findings: Vec<Finding>,
    /// Its time in a queue, which no cap counts: as long as it may wait, until its agent is up.
    #[serde(default)]
    pub queued: Duration,
    /// The node of a cluster that its agent is on, or the one that failed a stage.
    #[serde(default)]
    pub node: Option<String>,
    /// Of the programs that were on the pod and not uploaded.
    #[serde(default)]
    pub program_digest: Option<String>,
}

impl Attempt {
    pub fn new(number: u32, candidate: Candidate, rate: Usd, port: u16, now: Time) -> Self {
        Self {
            number,
            candidate,
            port,
            pod: None,
            data_center: None,
            rate,
            started_at: now,
            landed_at: None,
            boot_deadline: now,
            limits: Limits::default(),
            named_deadline: now,
            armed_at: None,
            released_at: None,
            end: None,
            collected: false,
            kept_until: None,
            condemned_at: None,
            closed_at: None,
            reused_by: None,
            fault: None,
            stages: Vec::new(),
            spare_until: None,
            stale_outputs: Vec::new(),
            job_log_from: 0,
            queued: Duration::ZERO,
            node: None,
            usage: None,
            findings: Vec::new(),
            program_digest: None,
        }
    }

    pub fn is_open(&self) -> bool {
        self.closed_at.is_none()
    }

    /// A pod that exists, as far as we know.
    pub fn is_live(&self) -> bool {
        self.is_open() && self.pod.is_some()
    }

    /// When the pod must end.
    pub fn due(&self) -> Time {
        let booting = self.armed_at.is_none().then_some(self.boot_deadline);
        [self.condemned_at, booting, self.spare_until]
            .into_iter()
            .flatten()
            .fold(self.limits.deadline, Time::min)
    }

    /// False for an output that was there before the job began.
    pub fn has_written(&self, output: &Entry) -> bool {
        !self.stale_outputs.contains(&(output.size, output.modified_ns))
    }

    pub fn may_still_land(&self, now: Time) -> bool {
        now < self.started_at + LATE_CREATE
    }

    pub fn billed_from(&self) -> Time {
        self.landed_at.unwrap_or(self.started_at)
    }

    pub fn billed_for(&self, now: Time) -> Duration {
        let is_queued = !self.queued.is_zero() && self.armed_at.is_none();
        self.pod
            .as_ref()
            .filter(|_| !is_queued)
            .map_or(Duration::ZERO, |_| self.closed_at.unwrap_or(now).since(self.billed_from()))
    }

    pub fn cost(&self, now: Time) -> Usd {
        self.rate.over(self.billed_for(now))
    }
}

impl Run {
    pub fn is_collected(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.collected)
    }

    /// The pod that is kept because it has outputs that are nowhere else.
    pub fn kept_for_outputs(&self) -> Option<&Attempt> {
        self.attempts.iter().find(|attempt| {
            attempt.is_live()
                && attempt.kept_until.is_some()
                && attempt.condemned_at.is_none()
                && attempt.end.is_some()
                && !attempt.collected
        })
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
        self.state != State::Running
            && !self
                .attempts
                .iter()
                .any(|attempt| attempt.is_live() && attempt.condemned_at.is_some())
    }
}
