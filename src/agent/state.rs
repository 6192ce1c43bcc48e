//! The state that the agent keeps across a restart, and the rule for when its pod is terminated.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::catalog::Traffic;
use crate::protocol::{Ending, Job, Limits, Progress, Saving};
use crate::util::Time;

/// Before the job starts, the pod is terminated if no client has called for this long.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(300);
/// Once the results are in the store, the pod waits only this long for a client that is about to call.
pub const AFTER_SAVING: Duration = Duration::from_secs(30);

/// The part of the agent's state that is saved to disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub limits: Option<Limits>,
    pub clock_offset_ms: i64,
    pub spec: Job,
    pub trial: Progress,
    /// Once this leaves `NotStarted` on disk, the job never starts again.
    pub job: Progress,
    pub stop_requested: bool,
    pub saving: Saving,
    pub saved_at: Time,
    /// When the job started, on the clock of the files' times.
    pub job_started_ns: i64,
    /// A dev pod has ended with none of its outputs written, so nobody needs to come for them.
    pub has_nothing_to_save: bool,
    /// A restart resets the system's own count.
    pub traffic: Traffic,
}

impl State {
    /// Writes what differs from `before` to the debug log.
    pub fn log_changes(&self, before: &Self) {
        if let Some(limits) = self.limits.filter(|limits| before.limits != Some(*limits)) {
            tracing::info!(
                "the job stops at {}, and the pod is terminated at {}",
                limits.stop_at,
                limits.deadline
            );
        }
        if self.trial != before.trial {
            tracing::info!("trial: {:?}", self.trial);
        }
        if self.job != before.job {
            tracing::info!("job: {:?}", self.job);
        }
        if self.saving != before.saving {
            tracing::info!("saving to the store: {:?}", self.saving);
        }
        if self.stop_requested && !before.stop_requested {
            tracing::info!("asked to stop the job");
        }
    }

    /// When the pod must be terminated, unless something changes before then.
    pub fn terminates_at(&self, boot_deadline: Time, last_contact: Time) -> Time {
        let Some(limits) = self.limits else { return boot_deadline };
        let wanted_until = match (self.job, &self.saving) {
            _ if limits.held => limits.deadline,
            (Progress::NotStarted, _) => last_contact + CLIENT_TIMEOUT,
            (Progress::Running, _) | (_, Saving::Pending | Saving::Failed(_)) => limits.deadline,
            (Progress::Ended(end), _) if self.has_nothing_to_save => {
                end.at.max(last_contact + AFTER_SAVING)
            }
            (Progress::Ended(end), saving) => {
                let wait = if *saving == Saving::Done { AFTER_SAVING } else { self.spec.linger };
                let kept = self
                    .spec
                    .kept_after(end.has_succeeded())
                    .filter(|_| end.why == Ending::Exited)
                    .unwrap_or_default();
                (last_contact.max(end.at).max(self.saved_at) + wait).max(end.at + kept)
            }
        };
        wanted_until.min(limits.deadline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::End;
    use crate::util::time::secs;

    #[test]
    fn the_pod_is_terminated_as_soon_as_nobody_needs_it_and_never_after_its_deadline() {
        let at = Time::from_secs;
        let ended = |exit_code| Progress::Ended(End::new(Ending::Exited, Some(exit_code), at(200)));
        let cases = [
            ("client gone before the job starts", Progress::NotStarted, Saving::Nowhere, 400),
            ("running", Progress::Running, Saving::Nowhere, 5000),
            ("results wait for a client", ended(0), Saving::Nowhere, 800),
            ("results saved", ended(0), Saving::Done, 230),
            ("saving fails", ended(0), Saving::Failed("quota".into()), 5000),
            ("kept after a failure", ended(1), Saving::Done, 1100),
        ];
        for (case, job, saving, expected) in cases {
            let spec =
                Job { linger: secs(600), keep_on_failure: Some(secs(900)), ..Job::default() };
            let mut state = State { spec, job, saving, ..State::default() };
            assert_eq!(state.terminates_at(at(50), at(100)), at(50), "{case}, never armed");
            for (deadline, expected) in [(5000, expected), (210, 210)] {
                state.limits = Some(Limits { deadline: at(deadline), ..Limits::default() });
                assert_eq!(state.terminates_at(at(50), at(100)), at(expected), "{case}");
            }
        }
    }
}
