//! Waits for a new pod to run, uploads the agent, and learns the agent's certificate from the pod's log.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::api::Api;
use super::error::ApiError;
use super::logs::{self, Source};
use super::route::Route;
use super::wire::Instance;
use crate::catalog::Catalog;
use crate::protocol::bundle::Bundle;
use crate::protocol::{FINGERPRINT_PREFIX, Link, LinkError, Request, Status};
use crate::provider::bootstrap::NO_RECEIVER;
use crate::provider::bootstrap::failure::{failed, of_log_line, refused_by_agent};
use crate::provider::bootstrap::upload::through_receiver;
use crate::provider::{BootFailure, OnMessage};
use crate::util::time::{secs, show_duration};
use crate::util::{Backoff, Cause};

/// How long a running pod's port may be closed. There is no second way in.
const PORT_TIMEOUT: Duration = secs(90);
/// How long the agent may take to arrive and start. Some hosts manage only a few kilobytes a second.
const AGENT_TIMEOUT: Duration = secs(300);

/// The boot of one pod.
pub struct Boot<'a> {
    pub api: &'a Arc<Api>,
    pub id: &'a str,
    pub catalog: &'a Catalog,
    pub on_step: OnMessage<'a>,
}

/// The first fingerprint in a log. It is the agent's, since nothing else has run in the container by then.
fn fingerprint_in(log: &str) -> Option<String> {
    let mut announced = log.lines().filter_map(|line| line.trim().rsplit_once(FINGERPRINT_PREFIX));
    announced
        .find(|(_, hash)| hash.len() == 64 && hex::decode(hash).is_ok())
        .map(|(_, hash)| hash.into())
}

fn closed_port() -> BootFailure {
    let message =
        format!("the pod runs, and its port has not answered for {}", show_duration(PORT_TIMEOUT));
    let next = "try again; if every host fails so, check that this network allows connections to any TCP port";
    failed(Cause::AgentUnreachable, message, next, true)
}

impl Boot<'_> {
    /// Returns once the agent answers on `link`, which has proved that it holds the certificate.
    pub async fn run(&self, link: &Link, agent: &Bundle) -> Result<(), BootFailure> {
        if self.api.shared.pod(self.id, |known| known.fingerprint.is_none()) {
            self.wait_until_running().await?;
            let receiver = Route::link(self.api, self.id, "", None);
            let is_receiving = AtomicBool::new(false);
            let upload = async {
                through_receiver(&receiver, agent, &is_receiving, self.on_step).await?;
                pending().await
            };
            let fingerprint = tokio::select! {
                biased;
                failed = upload => failed,
                found = self.watch_log(&is_receiving) => found,
            }?;
            self.api.shared.pod(self.id, |known| known.fingerprint = Some(fingerprint));
        }
        self.greet(link).await
    }

    async fn wait_until_running(&self) -> Result<(), BootFailure> {
        let mut last_status = String::new();
        loop {
            // The caller sets the time limit, and notices a pod that is gone.
            let Ok(Some(instance)) = self.api.instance(self.id).await else { continue };
            let status = instance.status_msg.as_deref().unwrap_or_default();
            if status != last_status {
                status.lines().for_each(|line| (self.on_step)(&self.api.sanitize(line)));
                last_status = status.into();
            }
            if instance.is_running() {
                return Ok(());
            }
            self.check_lines(status)?;
            if instance.is_stopped() {
                return Err(self.explain_stop(&instance).await);
            }
        }
    }

    fn check_lines(&self, text: &str) -> Result<(), BootFailure> {
        text.lines()
            .find_map(|line| of_log_line(&self.api.sanitize(line), self.catalog))
            .map_or(Ok(()), Err)
    }

    async fn explain_stop(&self, instance: &Instance) -> BootFailure {
        let log = timeout(secs(2), logs::read(self.api, self.id, Source::Host)).await;
        let known = self.check_lines(&log.ok().and_then(Result::ok).unwrap_or_default()).err();
        // The host's log also has lines of other people's containers.
        known.filter(|failure| failure.is_hosts_fault).unwrap_or_else(|| {
            let status = self.api.sanitize(instance.actual_status.as_deref().unwrap_or("stopped"));
            let message = format!("Vast.ai will not start the pod, which it shows as `{status}`");
            failed(Cause::HostLost, message, "try again, and check the account's credit", true)
        })
    }

    async fn watch_log(&self, is_receiving: &AtomicBool) -> Result<String, BootFailure> {
        let mut since = Instant::now();
        let mut was_receiving = false;
        loop {
            match logs::read(self.api, self.id, Source::Container).await {
                Ok(log) => {
                    if let Some(fingerprint) = fingerprint_in(&log) {
                        return Ok(fingerprint);
                    }
                    self.check_lines(&log)?;
                    if log.contains(NO_RECEIVER) {
                        let message = "the agent cannot be sent to the pod: the image has no working perl or python3 to receive it";
                        return Err(failed(
                            Cause::ImageUnusable,
                            message.into(),
                            "add perl or python3 to the image",
                            false,
                        ));
                    }
                }
                // This machine may be offline, which says nothing of the host.
                Err(ApiError::NotSent(_)) => since = Instant::now(),
                Err(error @ ApiError::Refused { status: 403, .. }) => {
                    let message = format!(
                        "the agent cannot be verified, since the pod's log cannot be read: {error}"
                    );
                    return Err(failed(
                        Cause::KeyNotAllowed,
                        message,
                        "give the key the right to read logs",
                        false,
                    ));
                }
                Err(_) => {}
            }
            was_receiving |= is_receiving.load(Ordering::Relaxed);
            if !was_receiving && since.elapsed() > PORT_TIMEOUT {
                return Err(closed_port());
            } else if since.elapsed() > AGENT_TIMEOUT {
                let message = format!(
                    "the agent had not started {} after its upload began",
                    show_duration(AGENT_TIMEOUT)
                );
                return Err(failed(
                    Cause::BootTimeout,
                    message,
                    "try again; the host's network may be slow",
                    true,
                ));
            }
        }
    }

    async fn greet(&self, link: &Link) -> Result<(), BootFailure> {
        let mut since = Instant::now();
        let mut backoff = Backoff::new(Duration::from_millis(20), secs(1));
        loop {
            match link.call::<Status>(&Request::PING, &[]).await {
                Ok(_) => return Ok(()),
                Err(LinkError::Refused(why)) => return Err(refused_by_agent(&why)),
                Err(_) if since.elapsed() < PORT_TIMEOUT => sleep(backoff.next_delay()).await,
                Err(_) if self.api.instance(self.id).await.is_ok() => return Err(closed_port()),
                Err(_) => since = Instant::now(),
            }
        }
    }
}
