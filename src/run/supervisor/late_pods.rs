//! Guards against a pod that appears after the provider refused its create with a 500.
//!
//! Such a reply gives a reason, so the run goes on at once. But only a 4xx proves that no pod was made.

use std::convert::Infallible;

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Supervisor;
use crate::ledger::Attempt;
use crate::provider::{Member, Pod, PodName};
use crate::run::terminate_and_confirm;
use crate::util::time::secs;

/// The last create that was refused with a 500. The next create reuses its number, so the ledger no longer has it.
pub type UnprovenRefusal = watch::Sender<Option<Attempt>>;

impl Supervisor<'_> {
    /// Looks for such pods for as long as a create can take effect late.
    pub async fn watch_for_late_pods(self, refusal: &UnprovenRefusal) -> Infallible {
        let mut changes = refusal.subscribe();
        loop {
            let may_appear = |last: &Option<Attempt>| {
                last.as_ref().is_some_and(|attempt| attempt.may_still_land(self.handle.now()))
            };
            drop(changes.wait_for(may_appear).await);
            sleep(secs(10)).await;
            self.terminate_unrecorded_pods().await;
        }
    }

    /// Looks one last time, before this process leaves the run.
    pub async fn finish_watching(self, refusal: &UnprovenRefusal) {
        let Some(mut attempt) = refusal.borrow().clone() else { return };
        if self.handle.run().attempts.len() + 1 == attempt.number as usize {
            // No later create kept the number, so the guardian can watch it like any unanswered one.
            attempt.mark_unanswered(self.handle.now());
            self.handle.update(|run| run.attempts.push(attempt.clone()));
        }
        let _ = timeout(secs(10), self.terminate_unrecorded_pods()).await;
    }

    async fn terminate_unrecorded_pods(self) {
        let members = self.handle.providers.members().iter();
        join_all(members.map(|member| self.terminate_unrecorded_pods_at(member))).await;
    }

    async fn terminate_unrecorded_pods_at(self, Member { site, provider, .. }: &Member) {
        let pods = provider.list().await.unwrap_or_default();
        let run = self.handle.run();
        let is_unrecorded = |pod: &&Pod| {
            let Some(name) = PodName::parse(&pod.name).filter(|name| name.run == run.id) else {
                return false;
            };
            // An open attempt with no pod yet may be about to record this one.
            !run.attempts.iter().any(|attempt| match &attempt.pod {
                Some(recorded) => *recorded == pod.id,
                None => {
                    attempt.is_open()
                        && attempt.number == name.attempt
                        && run.site_of(attempt.number) == site
                }
            })
        };
        for pod in pods.iter().filter(is_unrecorded) {
            self.handle.warn(&format!(
                "pod {} appeared after {} refused it; terminating it",
                pod.id,
                site.title()
            ));
            if let Err(error) = terminate_and_confirm(&**provider, &pod.id).await {
                self.handle.warn(&format!(
                    "pod {} could not be terminated: {error}; `gpudeploy gc` terminates it after its deadline",
                    pod.id
                ));
            }
        }
    }
}
