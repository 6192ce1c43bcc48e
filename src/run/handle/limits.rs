//! Keeps a pod's deadline and stop time, at its provider, in step with the run's caps.

use super::RunHandle;
use crate::ledger::{Evidence, budget};
use crate::provider::{Member, ProviderError};
use crate::resolve::Candidate;
use crate::util::{Cause, Failure, Result, Time};

impl RunHandle {
    /// Updates a pod's limits from the budget. This does not tell the agent; the supervisor does that.
    ///
    /// An earlier deadline applies at once. A later one applies only when the pod's name shows it,
    /// or `gc` would terminate the pod too soon.
    pub async fn sync_deadline(&self, number: u32) -> Result<(), ProviderError> {
        let run = self.run();
        let attempt = run.attempt(number);
        let Some(pod) = &attempt.pod else { return Ok(()) };
        let limits = budget::limits(&run, attempt, self.now());
        let is_later = limits.deadline > attempt.limits.deadline;
        if !is_later && limits != attempt.limits {
            // Computed again from the stored record, which an `extend` may just have changed.
            self.update(|run| {
                let fresh = budget::limits(run, run.attempt(number), self.now());
                let attempt = run.attempt_mut(number);
                if fresh.deadline <= attempt.limits.deadline {
                    attempt.limits = fresh;
                }
            });
        }
        let limits = if is_later { limits } else { self.attempt(number).limits };
        let name = run.pod_name(number, limits.deadline);
        if name.deadline != self.attempt(number).named_deadline {
            self.provider(number).set_deadline(pod, &name).await?;
        } else if !is_later {
            return Ok(());
        }
        self.update(|stored| {
            let is_current = stored.caps == run.caps
                && stored.attempt(number).kept_until() == attempt.kept_until();
            let attempt = stored.attempt_mut(number);
            attempt.named_deadline = name.deadline;
            if is_later && is_current {
                attempt.limits = limits;
            }
        });
        Ok(())
    }

    /// Moves a pod's stop time from `current` to shortly after `needed_until`, and returns the time to count on.
    pub async fn move_stop_time(
        &self,
        (candidate, pod): (&Candidate, &str),
        current: Time,
        needed_until: Time,
    ) -> Result<Time> {
        let Member { site, provider, .. } = self.providers.of(candidate);
        let account = self.run().account_at(site);
        let wanted = budget::stop_time_after(needed_until);
        let finding =
            self.ledger.recall(&account.endpoint.api, Evidence::StopTime(&account.key_fingerprint));
        let why = match finding {
            Some((finding, at)) if finding == Evidence::REFUSED => {
                format!("`selftest` found on {} that moving it restarts the pod", at.day())
            }
            _ => match provider.set_stop_time(pod, wanted).await {
                Ok(()) => return Ok(wanted),
                Err(error) => error.to_string(),
            },
        };
        if budget::is_good_stop_time(current, needed_until) {
            // The move may have worked even so.
            return Ok(current.min(wanted));
        }
        Err(Failure::provider(
            Cause::StopTimeFixed,
            format!(
                "{} stops pod {pod} at {current}, and that time could not be moved: {why}",
                site.title()
            ),
            "if the provider could not be reached, try again; otherwise start such runs with --no-stop-time",
        ))
    }
}
