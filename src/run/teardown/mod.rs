//! Terminates pods and confirms that they are gone. The client and the guardian both do this, and
//! neither relies on the other.

mod deadlines;
pub mod gc;
pub mod guardian;
pub mod stop;

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::{ConnectedPod, RunHandle, storage};
use crate::catalog::Catalog;
use crate::checks::StageName;
use crate::ledger::{Attempt, Evidence, PodState, State};
use crate::protocol::{Request, StoreKind};
use crate::provider::{ErrorKind, Provider, ProviderError};
use crate::util::time::secs;
use crate::util::{Backoff, Cause, Exit, Failure, FaultOf, Time};

/// How long one termination is retried. After that, only the guardian keeps trying.
const RETRY_LIMIT: Duration = secs(90);
/// The agent terminates its pod at the deadline, but the provider can take this long to notice.
const SELF_TERMINATION_DELAY: Duration = secs(5);

/// Terminates a pod, and retries until it is confirmed gone. Gives up after [`RETRY_LIMIT`], or if the key is refused.
pub async fn terminate_and_confirm(
    provider: &dyn Provider,
    pod: &str,
) -> Result<(), ProviderError> {
    let started = Instant::now();
    let mut backoff = Backoff::new(Duration::from_millis(200), secs(5));
    loop {
        let listed = match provider.terminate(pod).await {
            Ok(()) => provider.get(pod).await,
            Err(error) => Err(error),
        };
        let error = match listed {
            Ok(None) => return Ok(()),
            Ok(Some(_)) => ProviderError {
                kind: ErrorKind::OutcomeUnknown,
                failure: Failure::provider(
                    Cause::ProviderFailed,
                    "the pod is still listed",
                    "check the provider's status, then try again",
                ),
            },
            Err(error) => error,
        };
        if started.elapsed() > RETRY_LIMIT
            || matches!(error.kind, ErrorKind::BadKey | ErrorKind::Forbidden)
        {
            return Err(error);
        }
        // The pod bills meanwhile, so the first retries stay close together.
        let mut delay = backoff.next_delay();
        if delay > secs(1) && started.elapsed() < secs(15) {
            delay = secs(1);
            backoff = Backoff::new(secs(2), secs(5));
        }
        sleep(delay).await;
    }
}

/// Whose fault a run's failure is. `None` for a run that a cap or the user stopped.
fn fault_of(failure: &Failure, catalog: &Catalog) -> Option<FaultOf> {
    let is_providers = matches!(
        failure.cause,
        Cause::ProviderFailed
            | Cause::RateLimited
            | Cause::SearchQuotaSpent
            | Cause::Outbid
            | Cause::RequestRejected
            | Cause::OutOfStock
            | Cause::ImagePullFailed
            | Cause::StoreUnusable
    );
    let in_catalog = catalog.failures.log.iter().find(|known| known.cause == failure.cause);
    match failure.exit {
        Exit::Success | Exit::Capped | Exit::Interrupted => None,
        Exit::Provider | Exit::NothingToRent if is_providers => Some(FaultOf::Provider),
        Exit::Provider => Some(FaultOf::Host),
        Exit::Failed => Some(in_catalog.map_or(FaultOf::Job, |known| known.fault_of)),
        _ => Some(FaultOf::Job),
    }
}

/// Terminates a run's pods, and confirms that they are gone.
#[derive(Clone, Copy)]
pub struct Teardown<'a> {
    pub(super) handle: &'a RunHandle,
}

impl Teardown<'_> {
    /// Keeps a pod with no job for a while, within the cap. False if its agent cannot be told.
    pub async fn keep(self, number: u32, span: Duration) -> bool {
        let until = self.handle.now() + span;
        self.handle.update_attempt(number, |attempt| attempt.keep_until(until));
        let _ = timeout(secs(10), self.handle.sync_deadline(number)).await;
        let attempt = self.handle.attempt(number);
        let is_told = match self.handle.connect(&attempt).filter(|_| attempt.is_open()) {
            Some(pod) => timeout(secs(10), pod.link.arm(attempt.limits)).await == Ok(Ok(())),
            None => false,
        };
        if !is_told {
            if attempt.is_open() && attempt.fault.is_none() {
                self.handle
                    .warn("the pod cannot be kept, since its agent did not take the new deadline");
            }
            self.mark_for_termination(number);
        }
        is_told
    }

    pub fn mark_for_termination(self, number: u32) {
        let now = self.handle.now();
        self.handle.update_attempt(number, |attempt| attempt.mark_for_termination(now));
    }

    pub fn close(self, number: u32, at: Time) {
        self.handle.update_attempt(number, |attempt| attempt.close(at));
    }

    /// Closes a pod that was found to be gone already. It was billed until its deadline at the latest.
    pub fn close_unwatched(self, number: u32) {
        self.close(
            number,
            self.handle
                .now()
                .min(self.handle.attempt(number).limits.deadline + SELF_TERMINATION_DELAY),
        );
    }

    fn has_same_key(self, number: u32) -> bool {
        self.handle.provider(number).key_fingerprint()
            == self.handle.run().account_of(number).key_fingerprint
    }

    pub async fn terminate_pod(self, number: u32) -> Result<(), ProviderError> {
        let attempt = self.handle.attempt(number);
        let Some(ConnectedPod { id: pod, link, .. }) =
            &self.handle.connect(&attempt).filter(|_| attempt.is_open())
        else {
            return Ok(());
        };
        self.mark_for_termination(number);
        // Another account's key sees no such pod, which must not be mistaken for the pod being gone.
        if !self.has_same_key(number)
            && self.handle.provider(number).get(pod).await?.is_none()
            && link.call::<serde::de::IgnoredAny>(&Request::PING, &[]).await.is_ok()
        {
            let failure = Failure::new(
                Exit::BadInput,
                Cause::KeyNotAllowed,
                "the pod still answers, so this key belongs to another account",
                "use the key that started the run",
            );
            return Err(ProviderError { kind: ErrorKind::Forbidden, failure });
        }
        let is_long_overdue = self.handle.now() > attempt.limits.deadline + secs(60);
        if is_long_overdue
            && self
                .handle
                .provider(number)
                .get(pod)
                .await
                .is_ok_and(|pod| pod.is_none_or(|pod| pod.is_stopped_for_free()))
        {
            let _ = self.handle.provider(number).terminate(pod).await;
            self.close_unwatched(number);
        } else {
            if let Err(error) = terminate_and_confirm(self.handle.provider(number), pod).await {
                // The pod's own key may still work when ours does not.
                let _ = link.call::<bool>(&Request::End, &[]).await;
                return Err(error);
            }
            self.close(number, self.handle.now());
        }
        Ok(())
    }

    /// Records how the run ended, and then terminates every pod that is not kept on purpose.
    pub async fn finish(self, failure: Option<Failure>) {
        let fault_of = failure.as_ref().and_then(|failure| fault_of(failure, &self.handle.catalog));
        let state = State::after(failure.as_ref());
        let now = self.handle.now();
        self.handle.update(|run| {
            run.state = state;
            run.fault_of = fault_of;
            run.failure = failure.clone();
            if let Some(failure) = run
                .failure
                .as_mut()
                .filter(|failure| run.stopped_by_down && failure.cause == Cause::Interrupted)
            {
                failure.message = "the run was stopped by `gpudeploy down`".into();
            }
            let unwanted = run.attempts.iter_mut().filter(|attempt| {
                attempt.is_open() && (!attempt.is_kept() || attempt.fault.is_some())
            });
            for attempt in unwanted {
                attempt.mark_for_termination(now);
            }
        });
        let run = self.handle.run();
        let terminations = run
            .attempts
            .iter()
            .filter(|attempt| attempt.is_open() && attempt.is_marked_for_termination())
            .map(|attempt| {
                self.terminate_or_warn(
                    attempt,
                    attempt.fault.is_none()
                        && !run.is_in_sweep()
                        && (attempt.end.is_some() || state == State::Succeeded),
                )
            });
        if run.pod_in(PodState::Terminating).is_some() {
            self.handle.begin(StageName::End);
        }
        join_all(terminations).await;
        self.handle.collector().remove_saved_checkpoints().await;
        if run.is_collected() && matches!(run.job.on_pod.store, Some(StoreKind::Volume(_))) {
            self.handle.providers.first().remove_folder(&storage::folder_of_results(&run.id)).await;
        }
        for attempt in run.attempts.iter().filter(|attempt| !attempt.is_open()) {
            self.remove_pod_folder(attempt.number).await;
        }
        tokio::join!(self.handle.notify(), self.handle.write_record_to_store());
    }

    /// Terminates a pod whose job has ended, before the run itself has.
    pub async fn terminate_finished_pod(self, number: u32) {
        let attempt = self.handle.attempt(number);
        self.terminate_or_warn(&attempt, !self.handle.run().is_in_sweep()).await;
    }

    /// Removes a pod's folder from the user's own machine, but only once its results are safe.
    async fn remove_pod_folder(self, number: u32) {
        let run = self.handle.run();
        let attempt = run.attempt(number);
        let Some(pod) = &attempt.pod else { return };
        if run.job.capabilities().is_rented || attempt.reused_by.is_some() {
            return;
        }
        if run.is_collected()
            || !attempt.has_started_job()
            || run.job.on_pod.output_names().is_empty()
        {
            self.handle.provider(number).remove_folder(pod).await;
        } else {
            self.handle.warn(&format!(
                "what the job wrote is still on {}, in {}",
                run.job.target.site,
                self.handle.local.folder_of(pod).display()
            ));
        }
    }

    /// Terminates every pod of the run, even a kept one, and saves nothing.
    pub async fn terminate_now(self) {
        let run = self.handle.refresh();
        join_all(
            run.attempts
                .iter()
                .filter(|attempt| attempt.is_open())
                .map(|attempt| self.terminate_or_warn(attempt, false)),
        )
        .await;
    }

    async fn terminate_or_warn(self, attempt: &Attempt, tries_pod_key: bool) {
        if attempt.pod.is_none() {
            let _ = self.look_for(attempt).await;
        }
        if !self.handle.still_has(attempt) {
            return;
        }
        let terminated = if tries_pod_key {
            self.terminate_with_pod_key(attempt.number).await
        } else {
            self.terminate_pod(attempt.number).await
        };
        match (terminated, self.handle.attempt(attempt.number).pod) {
            (Err(error), Some(pod)) => {
                self.handle.warn(&format!("pod {pod} could not be terminated: {error}"))
            }
            _ => self.remove_pod_folder(attempt.number).await,
        }
    }

    /// Lets the agent try first, which is the only way to learn whether a pod's own key can terminate it.
    async fn terminate_with_pod_key(self, number: u32) -> Result<(), ProviderError> {
        let attempt = self.handle.attempt(number);
        let run = self.handle.run();
        let Some(ConnectedPod { id: pod, link, .. }) = &self.handle.connect(&attempt) else {
            return Ok(());
        };
        let account = run.account_of(number);
        // How long the agent may try the pod's own key before the client terminates the pod.
        let longest =
            run.site_of(number).cloud().map_or(secs(2), |cloud| cloud.self_termination_time);
        let try_pod_key = async {
            let mut backoff = Backoff::new(Duration::from_millis(100), longest);
            // A pod that something else has already terminated proves nothing about its key.
            link.call::<serde::de::IgnoredAny>(&Request::PING, &[]).await.ok()?;
            // The reply is lost if the pod is terminated at once, so only a refusal tells us anything.
            let is_refused = matches!(link.call::<bool>(&Request::End, &[]).await, Ok((false, _)));
            loop {
                match self.handle.provider(number).get(pod).await {
                    Ok(None) => return Some((Evidence::WORKS, true)),
                    Ok(Some(pod)) if pod.is_stopped_for_free() => {
                        return Some((Evidence::WORKS, false));
                    }
                    _ if is_refused => return Some((Evidence::REFUSED, false)),
                    _ => backoff.wait().await,
                }
            }
        };
        let has_time = self.handle.now() + longest * 2 < attempt.limits.deadline;
        if has_time
            && self.has_same_key(number)
            && let Ok(Some((finding, is_gone))) = timeout(longest, try_pod_key).await
        {
            let _ = self.handle.ledger.note(
                &account.endpoint.api,
                Evidence::PodKey(&account.key_fingerprint),
                finding,
                self.handle.now(),
            );
            if is_gone {
                self.close(number, self.handle.now());
            }
        }
        self.terminate_pod(number).await
    }
}
