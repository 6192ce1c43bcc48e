//! A run's report for scripts, and its summary line for people.

use std::collections::BTreeMap;

use serde::Serialize;

use super::spot::SpotSaving;
use super::{Attempt, PodState, Run, State};
use crate::checks::{Stage, StageName};
use crate::monitor::{Finding, Usage};
use crate::transfer::inputs::Input;
use crate::transfer::{Digest, Unsaved};
use crate::util::time::show_duration;
use crate::util::{Cause, Exit, Failure, FaultOf, Time, Usd, text};

const STAGES: [StageName; 4] =
    [StageName::Host, StageName::Smoke, StageName::Program, StageName::Trial];

/// A run as `--json` and `gpudeploy-run.json` show it.
#[derive(Serialize)]
pub struct Report {
    pub run: String,
    pub name: Option<String>,
    pub state: State,
    pub simulated: bool,
    /// The image of a rehearsal in a real container.
    pub rehearsal_image: Option<String>,
    pub exit_code: Option<i32>,
    pub cause: Option<Cause>,
    pub fault_of: Option<FaultOf>,
    pub gpu: Option<String>,
    pub cost_usd: Usd,
    pub usd_per_hour: Usd,
    pub max_cost_usd: Option<Usd>,
    pub max_time_seconds: Option<u64>,
    pub started_at: String,
    /// The deadline of the run's pod, while that pod exists.
    pub deadline: Option<String>,
    pub outputs_dir: String,
    pub unsaved: Vec<Unsaved>,
    pub stages: Vec<Stage>,
    pub pods: Vec<PodReport>,
    /// What happened when a pod was replaced.
    pub events: Vec<EventReport>,
    pub usage: Option<Usage>,
    pub findings: Vec<Finding>,
    /// Creates that got no answer and could still turn into a pod.
    pub unconfirmed_creates: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spot: Option<SpotSaving>,
    #[serde(flatten)]
    pub what_ran: WhatRan,
    /// The last value of each metric. They are read from the log, so not every report has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<BTreeMap<String, f64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Failure>,
}

/// The part of a report that says what was run.
#[derive(Serialize)]
pub struct WhatRan {
    pub command: Option<String>,
    pub params: BTreeMap<String, String>,
    pub commit: Option<String>,
    pub has_uncommitted_changes: Option<bool>,
    /// With its digest, where that is known.
    pub image: Option<String>,
    pub packages: BTreeMap<String, String>,
    pub inputs: Vec<Input>,
    /// The digest of the list of the uploads.
    pub uploads: Option<Digest>,
    /// The digest of the list of what each `sync` changed.
    pub syncs: Vec<Digest>,
    pub rerun_of: Option<String>,
    pub dev: bool,
}

impl WhatRan {
    fn of(run: &Run) -> Self {
        let job = &run.job;
        let pod = run.last_pod();
        let image =
            pod.filter(|pod| !pod.candidate.image.is_empty()).map(|pod| match &pod.image_digest {
                Some(digest) if !pod.candidate.image.contains('@') => {
                    format!("{}@{digest}", pod.candidate.image)
                }
                _ => pod.candidate.image.clone(),
            });
        let of_sweep = run.series.iter().flat_map(|series| series.params.clone());
        Self {
            command: job.on_pod.command.clone().filter(|_| !job.on_pod.is_dev),
            params: job.params.clone().into_iter().chain(of_sweep).collect(),
            commit: job.commit.as_ref().map(|commit| commit.id.clone()),
            has_uncommitted_changes: job.commit.as_ref().map(|commit| commit.is_dirty),
            image,
            packages: pod.map(|pod| pod.packages.clone()).unwrap_or_default(),
            inputs: job.on_pod.inputs.clone(),
            uploads: job.upload_manifest,
            syncs: job.syncs.clone(),
            rerun_of: run.rerun_of.clone(),
            dev: job.on_pod.is_dev,
        }
    }
}

/// One pod of a report.
#[derive(Serialize)]
pub struct PodReport {
    id: String,
    provider: String,
    terminated: bool,
    gpu: String,
    count: u32,
    image: String,
    data_center: Option<String>,
    usd_per_hour: Usd,
    seconds: f64,
    cost_usd: Usd,
    /// On a market: the host's id, whether the price is a bid, and the part of the cost that is traffic.
    machine: Option<String>,
    spot: bool,
    traffic_usd: Usd,
    fault: Option<Cause>,
    reused_by: Option<String>,
    stages: Vec<Stage>,
}

/// One event of a report.
#[derive(Serialize)]
pub struct EventReport {
    at: String,
    message: String,
}

impl PodReport {
    /// `None` for an attempt that has no pod.
    fn new(run: &Run, attempt: &Attempt, now: Time) -> Option<Self> {
        Some(Self {
            id: attempt.pod.clone()?,
            provider: run.job.target.site_of(&attempt.candidate).to_string(),
            machine: attempt.candidate.machine().map(String::from),
            spot: attempt.candidate.is_bid(),
            traffic_usd: attempt.traffic_cost(),
            terminated: !attempt.is_open() && attempt.reused_by.is_none(),
            gpu: attempt.candidate.gpu.clone(),
            count: attempt.candidate.count,
            image: attempt.candidate.image.clone(),
            data_center: attempt.data_center.clone(),
            usd_per_hour: attempt.rate,
            seconds: attempt.billed_for(now).as_secs_f64(),
            cost_usd: attempt.cost(now),
            fault: attempt.fault.clone(),
            reused_by: attempt.reused_by.clone(),
            stages: attempt.stages.clone(),
        })
    }
}

impl Run {
    pub fn report(&self, now: Time) -> Report {
        let last = self.last_pod();
        let stage = |name: StageName| {
            let reached =
                last.and_then(|attempt| attempt.stages.iter().find(|stage| stage.name == name));
            reached.cloned().unwrap_or_else(|| Stage::skipped(name, "the run did not get this far"))
        };
        let error = self.outcome();
        Report {
            run: self.id.clone(),
            name: self.name.clone(),
            state: self.state,
            simulated: self.simulated,
            rehearsal_image: self.rehearsal_image.clone(),
            exit_code: self
                .attempts
                .iter()
                .rev()
                .find_map(|attempt| attempt.end)
                .and_then(|end| end.exit_code),
            cause: error.as_ref().map(|failure| failure.cause.clone()),
            fault_of: self.fault_of,
            events: self
                .events
                .iter()
                .map(|event| EventReport {
                    at: event.at.to_string(),
                    message: event.message.clone(),
                })
                .collect(),
            gpu: last.map(|attempt| attempt.candidate.gpu.clone()),
            cost_usd: self.cost(now),
            usd_per_hour: self.usd_per_hour(),
            max_cost_usd: self.caps.max_cost,
            max_time_seconds: self.caps.max_time.map(|cap| cap.as_secs()),
            started_at: self.created_at.to_string(),
            deadline: last
                .filter(|attempt| attempt.is_live())
                .map(|attempt| attempt.limits.deadline.to_string()),
            outputs_dir: self.outputs_dir.to_string_lossy().into_owned(),
            unsaved: self.unsaved_files(),
            usage: last.and_then(|attempt| attempt.usage.clone()),
            findings: last.map(|attempt| attempt.findings.clone()).unwrap_or_default(),
            stages: STAGES.map(stage).into(),
            pods: self
                .attempts
                .iter()
                .filter_map(|attempt| PodReport::new(self, attempt, now))
                .collect(),
            unconfirmed_creates: self
                .attempts
                .iter()
                .filter(|attempt| attempt.state() == PodState::Unconfirmed)
                .count(),
            spot: self.spot_saving(now),
            what_ran: WhatRan::of(self),
            metrics: None,
            error,
        }
    }

    /// What went wrong, if anything. A pod that may still be billing is reported before the job's result.
    pub fn outcome(&self) -> Option<Failure> {
        if self.state == State::Running || self.is_settled() {
            return self.failure.clone();
        }
        let also = self
            .failure
            .as_ref()
            .map(|failure| format!("{}; and ", failure.message))
            .unwrap_or_default();
        let next = format!("the guardian keeps trying; check with `gpudeploy down {}`", self.id);
        Some(Failure::new(
            Exit::Provider,
            Cause::PodNotConfirmedGone,
            format!("{also}its pod may still be billing"),
            next,
        ))
    }

    /// The last line of a run: the total, and what has become of its pods.
    pub fn summary(&self, now: Time) -> String {
        let billed = self.attempts.iter().map(|attempt| attempt.billed_for(now)).sum();
        let pods: Vec<&Attempt> =
            self.attempts.iter().filter(|attempt| attempt.pod.is_some()).collect();
        let ids = text::join(pods.iter().flat_map(|attempt| &attempt.pod), ", ");
        let open = pods
            .iter()
            .filter(|attempt| attempt.is_open())
            .find_map(|attempt| Some((attempt.pod.as_ref()?, attempt)));
        let pod_status = match open {
            Some((id, attempt)) if attempt.state() == PodState::Terminating => {
                format!("pod {id} is NOT confirmed gone")
            }
            Some((id, attempt)) => {
                let left = show_duration(attempt.limits.deadline.since(now));
                format!("pod {id} bills {}/h for at most {left} more", attempt.rate)
            }
            None if self.attempts.is_empty() => "no pod was rented".into(),
            None if pods.is_empty() => "no pod has appeared".into(),
            None => match pods.iter().find_map(|attempt| attempt.reused_by.as_ref()) {
                Some(next_run) => format!("its pod went to run {next_run}"),
                None => {
                    format!("pod{} {ids} confirmed gone", if pods.len() > 1 { "s" } else { "" })
                }
            },
        };
        let (mark, total) =
            if self.simulated { ("SIMULATED run", "would have cost") } else { ("Run", "cost") };
        format!(
            "{mark} {} {}: {total} {} for {}; {pod_status}.",
            self.id,
            self.state.word(),
            self.cost(now),
            show_duration(billed)
        )
    }
}

impl State {
    /// The state of a run that ended with this failure, or with none.
    pub fn after(failure: Option<&Failure>) -> Self {
        match failure.map(|failure| failure.exit) {
            None => Self::Succeeded,
            Some(Exit::Capped) => Self::Capped,
            Some(Exit::Interrupted) => Self::Stopped,
            Some(_) => Self::Failed,
        }
    }

    pub fn word(self) -> &'static str {
        ["running", "succeeded", "failed", "capped", "stopped"][self as usize]
    }
}
