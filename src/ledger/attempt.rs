//! One pod of a run, and its states. Stored as JSON, so a field may be added but never renamed or removed.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::catalog::Traffic;
use crate::checks::Stage;
use crate::monitor::{Finding, Usage};
use crate::protocol::{End, Limits, Metered};
use crate::provider::{Address, Pod};
use crate::resolve::{Candidate, Compatibility};
use crate::transfer::Entry;
use crate::util::time::secs;
use crate::util::{Cause, Time, Usd};

/// How long a create with no answer may still turn into a pod.
const LATE_CREATE: Duration = secs(600);

/// Where a pod is in its life. The states are in their usual order, and any may be skipped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodState {
    /// The create is recorded, and the provider has not reported a pod.
    Unconfirmed,
    /// The pod exists, and its agent has not answered yet.
    Booting,
    /// The stages before the job are running.
    Checking,
    /// The job has been started, or its outputs are being collected.
    Running,
    /// The pod has no job, and is kept on purpose for a limited time.
    Kept(KeepReason),
    /// The pod is to be terminated, and is not confirmed gone.
    Terminating,
    /// The pod is confirmed gone, belongs to another run, or never appeared.
    Closed,
}

/// Why a pod with no job is not terminated yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeepReason {
    /// It has the only copy of some outputs.
    UnsavedOutputs,
    /// It occupies a bad host, so that its replacement lands on another.
    BlockingBadHost,
    /// The user asked for it with `--keep-on-failure`.
    Debugging,
    /// The next run of a sweep or validation will use it.
    NextRun,
}

/// One pod, or one create that may have made one. It is on disk before the create is sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub candidate: Candidate,
    pub port: u16,
    /// `None` until the provider has reported the pod.
    pub pod: Option<String>,
    /// When the pod's id was learned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_known_at: Option<Time>,
    pub data_center: Option<String>,
    /// The price per hour, disk included: first the listed price, and later the billed one.
    pub rate: Usd,
    pub started_at: Time,
    /// When billing began, for a pod that appeared late or waited in a queue.
    #[serde(rename = "landed_at")]
    pub(super) billing_began_at: Option<Time>,
    pub boot_deadline: Time,
    pub limits: Limits,
    /// The deadline that the pod's name is known to show.
    pub named_deadline: Time,
    /// When its agent answered and received the deadline.
    #[serde(rename = "armed_at")]
    pub(super) booted_at: Option<Time>,
    /// Written before the agent is told to start the job, so that a wiped pod cannot hide that it may have run.
    #[serde(rename = "released_at")]
    pub(super) job_started_at: Option<Time>,
    pub end: Option<End>,
    /// All outputs are on this machine.
    pub collected: bool,
    /// Until when it is kept without a job: for `--reuse`, for a `pull`, or to occupy a bad host.
    pub(super) kept_until: Option<Time>,
    /// When it was marked for termination. Nothing else is done with it afterwards.
    #[serde(rename = "condemned_at")]
    pub(super) marked_for_termination_at: Option<Time>,
    /// When it was confirmed gone, was given to another run, or could no longer appear.
    pub(super) closed_at: Option<Time>,
    /// The run that took the pod over.
    pub reused_by: Option<String>,
    /// Why the pod was abandoned, before or during the job.
    pub fault: Option<Cause>,
    pub stages: Vec<Stage>,
    /// Until then, it waits for the next run of its series.
    #[serde(default, rename = "spare_until")]
    pub(super) kept_for_next_run_until: Option<Time>,
    /// The sizes and times of outputs that were there before the job began.
    #[serde(default)]
    pub stale_outputs: Vec<(u64, i64)>,
    /// Where the trial's output ends in the log, and the job's begins.
    #[serde(default)]
    pub job_log_from: u64,
    /// The job's use of its GPUs, as the agent last reported it.
    #[serde(default)]
    pub usage: Option<Usage>,
    #[serde(default)]
    pub findings: Vec<Finding>,
    /// Its time in a queue, which counts against no cap. Until its agent is up, the longest wait allowed.
    #[serde(default)]
    pub queued: Duration,
    /// The node of a cluster that its agent is on, or the one that failed a stage.
    #[serde(default)]
    pub node: Option<String>,
    /// The digest of the programs that were already on the pod, and so were not uploaded.
    #[serde(default)]
    pub program_digest: Option<String>,
    /// When the provider itself stops the pod, which wipes its disk. The deadline is always before it.
    #[serde(default)]
    pub stop_time: Option<Time>,
    /// The last change of its price during the job.
    #[serde(default)]
    pub price_change: Option<PriceChange>,
    /// The uploads are all on the pod, where `setup` or the trial may have changed them since.
    #[serde(default)]
    pub has_uploads: bool,
    /// The pod's driver, and what its `program` stage found the program to be built for.
    #[serde(default)]
    pub compatibility: Compatibility,
    /// The pod was rented by an earlier run.
    #[serde(default)]
    pub is_taken_over: bool,
    /// The run whose files were left in the job's folder, with `--reuse`.
    #[serde(default)]
    pub files_left_by: Option<String>,
    /// The digest of the image that the pod pulled, if its log gave it.
    #[serde(default)]
    pub image_digest: Option<String>,
    /// The version of each Python package that the job could import.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub packages: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<Address>,
    /// On a market: the last reading of the pod's traffic, and when it was taken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metered: Option<(Metered, Time)>,
    /// The part of that traffic which belongs to earlier runs on this pod.
    #[serde(default)]
    pub paid_traffic: Traffic,
    /// For a pod that was lost during its job: when the checkpoint that was saved from it was written.
    #[serde(default)]
    pub checkpointed_at: Option<Time>,
    /// When the user first opened a shell, a command or a connection on it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entered_at: Option<Time>,
    /// What was written on it after its job's outputs had arrived could not be saved.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_unsaved_work: bool,
}

/// A pod's price has changed, so that its `rate` holds only from `since`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PriceChange {
    pub since: Time,
    pub cost_before: Usd,
    /// The new price does not bring the cost cap before this time, so that the results can still be saved.
    pub earliest_cap: Time,
}

impl Attempt {
    pub fn new(number: u32, candidate: Candidate, rate: Usd, port: u16, now: Time) -> Self {
        Self {
            number,
            candidate,
            port,
            pod: None,
            pod_known_at: None,
            data_center: None,
            rate,
            started_at: now,
            billing_began_at: None,
            boot_deadline: now,
            limits: Limits::default(),
            named_deadline: now,
            booted_at: None,
            job_started_at: None,
            end: None,
            collected: false,
            kept_until: None,
            marked_for_termination_at: None,
            closed_at: None,
            reused_by: None,
            fault: None,
            stages: Vec::new(),
            kept_for_next_run_until: None,
            stale_outputs: Vec::new(),
            job_log_from: 0,
            queued: Duration::ZERO,
            node: None,
            image_digest: None,
            is_taken_over: false,
            files_left_by: None,
            packages: BTreeMap::new(),
            address: None,
            metered: None,
            paid_traffic: Traffic::default(),
            checkpointed_at: None,
            entered_at: None,
            has_unsaved_work: false,
            usage: None,
            findings: Vec::new(),
            program_digest: None,
            stop_time: None,
            price_change: None,
            has_uploads: false,
            compatibility: Compatibility::default(),
        }
    }

    /// The pod's state. It follows from the timestamps, which only the methods below change.
    pub fn state(&self) -> PodState {
        match self {
            Self { closed_at: Some(_), .. } => PodState::Closed,
            Self { pod: None, .. } => PodState::Unconfirmed,
            Self { marked_for_termination_at: Some(_), .. } => PodState::Terminating,
            Self { kept_until: Some(_), end: Some(_), collected: false, .. }
            | Self { kept_until: Some(_), has_unsaved_work: true, .. } => {
                PodState::Kept(KeepReason::UnsavedOutputs)
            }
            Self { kept_until: Some(_), fault: Some(_), .. } => {
                PodState::Kept(KeepReason::BlockingBadHost)
            }
            Self { kept_until: Some(_), .. } => PodState::Kept(KeepReason::Debugging),
            Self { kept_for_next_run_until: Some(_), .. } => PodState::Kept(KeepReason::NextRun),
            Self { job_started_at: Some(_), .. } => PodState::Running,
            Self { booted_at: Some(_), .. } => PodState::Checking,
            _ => PodState::Booting,
        }
    }

    /// Records what the provider reports of the pod. `disk_rate` is the hourly price of its disk.
    pub fn observe(&mut self, pod: &Pod, disk_rate: Usd, now: Time) {
        let is_new = self.pod.replace(pod.id.clone()).is_none();
        if is_new {
            self.pod_known_at = Some(now);
        }
        if is_new && self.is_marked_for_termination() {
            self.billing_began_at = pod.created_at.map(|at| at.min(now).max(self.started_at));
        }
        self.data_center = pod.data_center.clone().or(self.data_center.take());
        self.rate = pod.usd_per_hour.map_or(self.rate, |billed| billed + disk_rate);
    }

    /// Records a new rate for a pod whose job has started. The old rate was last seen at `last_seen`.
    pub fn change_rate(&mut self, rate: Usd, last_seen: Time, now: Time) {
        let since = if rate > self.rate { last_seen } else { now };
        let since = self.price_change.map_or(since, |earlier| since.max(earlier.since));
        let Limits { stop_at, deadline, .. } = self.limits;
        let earliest_cap = deadline.min(now + deadline.since(stop_at));
        self.price_change =
            Some(PriceChange { since, cost_before: self.rent(since), earliest_cap });
        self.rate = rate;
    }

    pub fn leave_queue(&mut self, now: Time) {
        self.queued = now.since(self.started_at);
        self.billing_began_at = Some(now);
    }

    /// The agent has answered and holds the deadline.
    pub fn mark_booted(&mut self, now: Time) {
        self.booted_at = Some(now);
    }

    pub fn mark_job_started(&mut self, now: Time) {
        self.job_started_at = Some(now);
    }

    pub fn keep_until(&mut self, until: Time) {
        self.kept_until = Some(until);
    }

    pub fn keep_for_next_run(&mut self, until: Time) {
        self.kept_for_next_run_until = Some(until);
    }

    pub fn mark_for_termination(&mut self, now: Time) {
        self.marked_for_termination_at.get_or_insert(now);
    }

    /// Gives up on a create that had no clear answer. If its pod appears, it is terminated.
    pub fn mark_unanswered(&mut self, now: Time) {
        self.mark_for_termination(now);
        self.fault = Some(Cause::CreateUnanswered);
    }

    /// The pod is confirmed gone, or can no longer appear.
    pub fn close(&mut self, at: Time) {
        self.closed_at.get_or_insert(at);
    }

    pub fn hand_over(&mut self, run: &str, now: Time) {
        self.close(now);
        self.reused_by = Some(run.into());
    }

    /// The first attempt of a run that takes over this pod.
    pub fn successor(&self, now: Time) -> Self {
        Self {
            pod: self.pod.clone(),
            data_center: self.data_center.clone(),
            node: self.node.clone(),
            stop_time: self.stop_time,
            address: self.address.clone(),
            paid_traffic: self.metered.map_or(self.paid_traffic, |(reading, _)| reading.total),
            ..Self::new(1, self.candidate.clone(), self.rate, self.port, now)
        }
    }

    pub fn booted_at(&self) -> Option<Time> {
        self.booted_at
    }

    pub fn job_started_at(&self) -> Option<Time> {
        self.job_started_at
    }

    pub fn kept_until(&self) -> Option<Time> {
        self.kept_until
    }

    /// Whether it was kept, and all of its job's outputs have arrived. Anything else on it is the user's later work.
    pub fn is_kept_after_collection(&self) -> bool {
        self.kept_until.is_some() && self.end.is_some() && self.collected
    }

    pub fn closed_at(&self) -> Option<Time> {
        self.closed_at
    }

    pub fn has_booted(&self) -> bool {
        self.booted_at.is_some()
    }

    /// Whether the job may have run on this pod.
    pub fn has_started_job(&self) -> bool {
        self.job_started_at.is_some()
    }

    /// Also true for a create whose pod has not appeared.
    pub fn is_marked_for_termination(&self) -> bool {
        self.marked_for_termination_at.is_some()
    }

    pub fn is_kept(&self) -> bool {
        matches!(self.state(), PodState::Kept(_))
    }

    /// Whether the pod exists and was left for the next run of its series, even if it is now terminating.
    pub fn is_spare(&self) -> bool {
        self.is_live() && self.kept_for_next_run_until.is_some()
    }

    /// Whether a pod exists or may still appear.
    pub fn is_open(&self) -> bool {
        self.closed_at.is_none()
    }

    /// Whether the pod exists, as far as we know.
    pub fn is_live(&self) -> bool {
        self.is_open() && self.pod.is_some()
    }

    /// When the pod must be terminated.
    pub fn due(&self) -> Time {
        let booting = self.booted_at.is_none().then_some(self.boot_deadline);
        [self.marked_for_termination_at, booting, self.kept_for_next_run_until]
            .into_iter()
            .flatten()
            .fold(self.limits.deadline, Time::min)
    }

    /// False for an output that was there before the job began.
    pub fn has_written(&self, output: &Entry) -> bool {
        !self.stale_outputs.contains(&(output.size, output.modified_ns))
    }

    /// Whether a create that got no answer could still make a pod.
    pub fn may_still_land(&self, now: Time) -> bool {
        now < self.started_at + LATE_CREATE
    }

    pub fn billed_from(&self) -> Time {
        self.billing_began_at.unwrap_or(self.started_at)
    }

    pub fn billed_for(&self, now: Time) -> Duration {
        let is_queued = !self.queued.is_zero() && self.booted_at.is_none();
        self.pod
            .as_ref()
            .filter(|_| !is_queued)
            .map_or(Duration::ZERO, |_| self.closed_at.unwrap_or(now).since(self.billed_from()))
    }

    /// The price of its time.
    pub(super) fn rent(&self, now: Time) -> Usd {
        match self.price_change {
            Some(PriceChange { since, cost_before, .. }) => {
                cost_before + self.rate.over(self.closed_at.unwrap_or(now).since(since))
            }
            None => self.rate.over(self.billed_for(now)),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn candidate(gpu: &str, data_centers: &[&str]) -> Candidate {
        Candidate {
            gpu: gpu.into(),
            provider_id: gpu.into(),
            count: 1,
            vram_gb: 24,
            usd_per_hour: Usd(1),
            verdict: crate::resolve::Outcome::Runs,
            data_centers: data_centers.iter().map(|center| center.to_string()).collect(),
            ..Candidate::default()
        }
    }

    #[test]
    fn timestamps_keep_their_stored_names() {
        let stored = serde_json::json!(Attempt::new(1, candidate("L4", &[]), Usd(1), 1, Time(0)));
        for name in ["landed_at", "armed_at", "released_at", "condemned_at", "spare_until"] {
            assert!(stored.get(name).is_some(), "{name}");
        }
    }

    #[test]
    fn each_step_of_a_pods_life_gives_the_next_state() {
        let mut attempt = Attempt::new(1, candidate("L4", &[]), Usd(1), 1, Time(0));
        assert_eq!(attempt.state(), PodState::Unconfirmed);
        let mut step = |change: fn(&mut Attempt), state| {
            change(&mut attempt);
            assert_eq!(attempt.state(), state);
        };
        step(|attempt| attempt.pod = Some("p".into()), PodState::Booting);
        step(|attempt| attempt.mark_booted(Time(1)), PodState::Checking);
        step(|attempt| attempt.mark_job_started(Time(2)), PodState::Running);
        step(|attempt| attempt.keep_for_next_run(Time(9)), PodState::Kept(KeepReason::NextRun));
        step(|attempt| attempt.keep_until(Time(9)), PodState::Kept(KeepReason::Debugging));
        step(
            |attempt| attempt.fault = Some(Cause::WrongAnswer),
            PodState::Kept(KeepReason::BlockingBadHost),
        );
        step(|attempt| attempt.mark_for_termination(Time(3)), PodState::Terminating);
        step(|attempt| attempt.close(Time(4)), PodState::Closed);
    }
}
