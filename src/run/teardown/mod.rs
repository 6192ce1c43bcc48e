//! Ends pods and confirms that they are gone. The client and the guardian both do this, neither relying on the other.

mod deadlines;
pub mod gc;
pub mod guardian;

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::{RunHandle, storage};
use crate::checks::StageName;
use crate::ledger::{Attempt, Evidence, State};
use crate::protocol::{Request, StoreKind};
use crate::provider::{ApiError, Provider};
use crate::util::time::secs;
use crate::util::{Exit, Failure, Time};

/// How long the pod's own key gets before the client steps in.
const OWN_KEY_TURN: Duration = secs(2);
/// After this the guardian carries on alone.
const PATIENCE: Duration = secs(90);
/// Runpod can take a moment to notice that a pod is gone, and the agent ends its pod on time.
const SELF_ENDING: Duration = secs(5);

/// Deletes a pod until it is confirmed gone, or until patience runs out or the key is refused.
pub async fn terminate_and_confirm(provider: &dyn Provider, pod: &str) -> Result<(), ApiError> {
    let (started, mut pause) = (Instant::now(), Duration::from_millis(200));
    loop {
        let looked = match provider.delete(pod).await {
            Ok(()) => provider.pod(pod).await,
            Err(error) => Err(error),
        };
        let error = match looked {
            Ok(None) => return Ok(()),
            Ok(Some(_)) => ApiError::Unclear("the pod is still listed".into()),
            Err(error) => error,
        };
        if started.elapsed() > PATIENCE || matches!(error.status(), Some(401 | 403)) {
            return Err(error);
        }
        sleep(pause).await;
        pause = (pause * 2).min(if started.elapsed() < secs(15) { secs(1) } else { secs(5) });
    }
}

impl RunHandle {
    pub fn mark_for_termination(&self, number: u32) {
        let now = self.now();
        self.update_attempt(number, |attempt| {
            attempt.condemned_at = attempt.condemned_at.or(Some(now))
        });
    }

    pub fn close(&self, number: u32, at: Time) {
        self.update_attempt(number, |attempt| attempt.closed_at = attempt.closed_at.or(Some(at)));
    }

    /// For a pod found gone with nobody watching: it billed until its deadline at the most.
    pub fn close_unwatched(&self, number: u32) {
        self.close(number, self.now().min(self.attempt(number).limits.deadline + SELF_ENDING));
    }

    fn has_same_key(&self) -> bool {
        self.provider.key_fingerprint() == self.run().key_fingerprint
    }

    pub async fn end_pod(&self, number: u32) -> Result<(), ApiError> {
        let attempt = self.attempt(number);
        let Some(pod) = attempt.pod.as_deref().filter(|_| attempt.is_open()) else { return Ok(()) };
        self.mark_for_termination(number);
        // Another account's key sees no such pod, which must not pass for its being gone.
        if !self.has_same_key()
            && self.provider.pod(pod).await?.is_none()
            && self.link(&attempt).call::<serde::de::IgnoredAny>(&Request::PING, &[]).await.is_ok()
        {
            return Err(ApiError::Refused {
                status: 403,
                detail: "the pod still answers, so this key is of another account".into(),
            });
        }
        let is_long_overdue = self.now() > attempt.limits.deadline + secs(60);
        if is_long_overdue
            && self
                .provider
                .pod(pod)
                .await
                .is_ok_and(|pod| pod.is_none_or(|pod| pod.is_stopped_for_free()))
        {
            let _ = self.provider.delete(pod).await;
            self.close_unwatched(number);
        } else {
            terminate_and_confirm(&*self.provider, pod).await?;
            self.close(number, self.now());
        }
        Ok(())
    }

    /// Records how the run ended, and then ends every pod that is not kept on purpose.
    pub async fn finish(&self, failure: Option<Failure>) {
        let state = match failure.as_ref().map(|failure| failure.exit) {
            None => State::Succeeded,
            Some(Exit::Capped) => State::Capped,
            Some(Exit::Interrupted) => State::Stopped,
            Some(_) => State::Failed,
        };
        let now = self.now();
        self.update(|run| {
            (run.state, run.failure) = (state, failure.clone());
            let unwanted = run.attempts.iter_mut().filter(|attempt| {
                attempt.is_open()
                    && (attempt.kept_until.or(attempt.spare_until).is_none()
                        || attempt.fault.is_some())
            });
            unwanted.for_each(|attempt| attempt.condemned_at = attempt.condemned_at.or(Some(now)));
        });
        let run = self.run();
        let endings = run
            .attempts
            .iter()
            .filter(|attempt| attempt.is_open() && attempt.condemned_at.is_some())
            .map(|attempt| {
                self.end_or_warn(
                    attempt,
                    attempt.fault.is_none()
                        && !run.is_in_sweep()
                        && (attempt.end.is_some() || state == State::Succeeded),
                )
            });
        if run.attempts.iter().any(|attempt| attempt.is_live() && attempt.condemned_at.is_some()) {
            self.begin(StageName::End);
        }
        join_all(endings).await;
        if run.is_collected() && matches!(run.job.on_pod.store, Some(StoreKind::Volume(_))) {
            self.provider.discard(&storage::folder_of_results(&run.id)).await;
        }
        for attempt in run.attempts.iter().filter(|attempt| !attempt.is_open()) {
            self.tidy(attempt.number).await;
        }
    }

    /// On the user's own machine a pod's folder outlives it, and goes only once its results are safe.
    async fn tidy(&self, number: u32) {
        let (run, attempt) = (self.run(), self.attempt(number));
        let (Some(terms), Some(pod), None) = (&run.job.own, &attempt.pod, &attempt.reused_by)
        else {
            return;
        };
        if run.is_collected()
            || attempt.released_at.is_none()
            || run.job.on_pod.output_names().is_empty()
        {
            self.provider.discard(pod).await;
        } else {
            self.warn(&format!(
                "what the job wrote is still on {}, in {}",
                terms.site,
                self.local.folder_of(pod).display()
            ));
        }
    }

    /// Ends every pod of the run, kept or not, saving nothing.
    pub async fn end_now(&self) {
        let run = self.refresh();
        join_all(
            run.attempts
                .iter()
                .filter(|attempt| attempt.is_open())
                .map(|attempt| self.end_or_warn(attempt, false)),
        )
        .await;
    }

    async fn end_or_warn(&self, attempt: &Attempt, tries_own_key: bool) {
        if attempt.pod.is_none() {
            let _ = self.look_for(attempt.number).await;
        }
        let ended = if tries_own_key {
            self.end_pod_by_its_own_key(attempt.number).await
        } else {
            self.end_pod(attempt.number).await
        };
        if ended.is_ok() {
            self.tidy(attempt.number).await;
        }
        if let Err(error) = ended {
            self.warn(&format!(
                "pod {} could not be ended: {error}",
                self.attempt(attempt.number).pod.unwrap_or_default()
            ));
        }
    }

    /// Lets the agent go first, which is the only way to learn whether a pod's key can end its pod.
    async fn end_pod_by_its_own_key(&self, number: u32) -> Result<(), ApiError> {
        let (attempt, run) = (self.attempt(number), self.run());
        let (link, pod) = (self.link(&attempt), attempt.pod.as_deref().unwrap_or_default());
        let own_turn = async {
            let mut pause = Duration::from_millis(100);
            // A pod that something else has already ended proves nothing about its key.
            link.call::<serde::de::IgnoredAny>(&Request::PING, &[]).await.ok()?;
            // The reply is lost when the pod goes at once, so only a refusal says anything.
            let is_refused = matches!(link.call::<bool>(&Request::End, &[]).await, Ok((false, _)));
            loop {
                match self.provider.pod(pod).await {
                    Ok(None) => return Some((Evidence::WORKS, true)),
                    Ok(Some(pod)) if pod.is_stopped_for_free() => {
                        return Some((Evidence::WORKS, false));
                    }
                    _ if is_refused => return Some((Evidence::REFUSED, false)),
                    _ => sleep(pause).await,
                }
                pause *= 2;
            }
        };
        let is_unhurried = self.now() + OWN_KEY_TURN * 2 < attempt.limits.deadline;
        if is_unhurried
            && self.has_same_key()
            && let Ok(Some((finding, is_gone))) = timeout(OWN_KEY_TURN, own_turn).await
        {
            let _ = self.ledger.note(
                &run.endpoint.api,
                Evidence::PodKey(&run.key_fingerprint),
                finding,
                self.now(),
            );
            if is_gone {
                self.close(number, self.now());
            }
        }
        self.end_pod(number).await
    }
}
