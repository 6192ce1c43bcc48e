//! What is different about a pod on a market: its traffic is billed, it can be outbid, and its machine can be avoided.

use std::convert::Infallible;
use std::future::pending;

use tokio::time::{sleep, timeout};

use super::Supervisor;
use crate::ledger::Evidence;
use crate::protocol::Link;
use crate::run::handle::TICK;
use crate::util::time::secs;
use crate::util::{Cause, Failure};

impl Supervisor<'_> {
    /// Keeps the ledger's count of the pod's traffic current. The agent enforces the cap on it by itself.
    pub(super) async fn follow_traffic(self, number: u32, link: &Link) -> Infallible {
        if self.handle.attempt(number).candidate.host.is_none() {
            return pending().await;
        }
        loop {
            sleep(TICK).await;
            if self.handle.attempt(number).has_booted() {
                self.read_traffic(number, link).await;
            }
        }
    }

    /// Records the newest reading that can be had.
    pub(super) async fn read_traffic(self, number: u32, link: &Link) {
        let attempt = self.handle.attempt(number);
        if attempt.candidate.host.is_some() && attempt.has_booted() && link.failing_for().is_none()
        {
            let _ = timeout(secs(2), link.status(None, None)).await;
        }
        if let Some(reading) = link.metered().filter(|reading| Some(*reading) != attempt.metered) {
            self.handle.update_attempt(number, |attempt| attempt.metered = Some(reading));
        }
    }

    /// Returns the reason why a pod failed. Unless it was outbid, later runs avoid its machine.
    pub(super) async fn blame_host(self, number: u32, failure: Failure) -> Failure {
        let run = self.handle.run();
        let attempt = run.attempt(number);
        // The market does not say why it stopped a pod, and starts it again when its bid wins back.
        if attempt.candidate.is_bid()
            && matches!(failure.cause, Cause::HostLost | Cause::ContainerRestarted)
        {
            if attempt.has_started_job() {
                let saved_at = timeout(secs(10), self.handle.collector().checkpoint_time())
                    .await
                    .ok()
                    .flatten();
                self.handle.update_attempt(number, |attempt| attempt.checkpointed_at = saved_at);
            }
            let message = format!("{}, so it was most likely outbid", failure.message);
            return Failure::provider(Cause::Outbid, message, "run it again, or leave out --spot");
        }
        if let Some(machine) = attempt.candidate.machine().filter(|_| !run.is_rehearsal) {
            let api = run.account_of(number).endpoint.api;
            let _ = self.handle.ledger.note(
                &api,
                Evidence::BadHost(machine),
                failure.cause.as_str(),
                self.handle.now(),
            );
        }
        failure
    }
}
