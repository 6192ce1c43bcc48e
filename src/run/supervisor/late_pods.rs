//! Guards against a pod that appears after Runpod refused its create with a 500.
//!
//! Such a reply gives a reason, so the run goes on at once. But only a 4xx proves that no pod was made.

use std::convert::Infallible;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::ledger::Attempt;
use crate::provider::{Pod, PodName};
use crate::run::{RunHandle, terminate_and_confirm};
use crate::util::Cause;
use crate::util::time::secs;

/// The last create that was refused with a 500. The next create reuses its number, so the ledger no longer has it.
pub type UnprovenRefusal = watch::Sender<Option<Attempt>>;

impl RunHandle {
    /// Looks for such pods for as long as a create can take effect late.
    pub async fn watch_for_late_pods(&self, refusal: &UnprovenRefusal) -> Infallible {
        let mut changes = refusal.subscribe();
        loop {
            let may_land = |last: &Option<Attempt>| {
                last.as_ref().is_some_and(|attempt| attempt.may_still_land(self.now()))
            };
            drop(changes.wait_for(may_land).await);
            sleep(secs(10)).await;
            self.end_unrecorded_pods().await;
        }
    }

    /// The last look, before this process leaves the run.
    pub async fn finish_watching(&self, refusal: &UnprovenRefusal) {
        let Some(mut attempt) = refusal.borrow().clone() else { return };
        if self.run().attempts.len() + 1 == attempt.number as usize {
            // No later create kept the number, so the guardian can watch it like any unanswered one.
            attempt.condemned_at = Some(self.now());
            attempt.fault = Some(Cause::CreateUnanswered);
            self.update(|run| run.attempts.push(attempt.clone()));
        }
        let _ = timeout(secs(10), self.end_unrecorded_pods()).await;
    }

    async fn end_unrecorded_pods(&self) {
        let pods = self.provider.pods().await.unwrap_or_default();
        let run = self.run();
        let is_unrecorded = |pod: &&Pod| {
            let Some(name) = PodName::parse(&pod.name).filter(|name| name.run == run.id) else {
                return false;
            };
            // An open attempt with no pod yet may be about to record this one.
            !run.attempts.iter().any(|attempt| match &attempt.pod {
                Some(recorded) => *recorded == pod.id,
                None => attempt.is_open() && attempt.number == name.attempt,
            })
        };
        for pod in pods.iter().filter(is_unrecorded) {
            self.warn(&format!("pod {} appeared after Runpod refused it; terminating it", pod.id));
            if let Err(error) = terminate_and_confirm(&*self.provider, &pod.id).await {
                self.warn(&format!(
                    "pod {} could not be terminated: {error}; `gpudeploy gc` terminates it after its deadline",
                    pod.id
                ));
            }
        }
    }
}
