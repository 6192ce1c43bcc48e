//! Tests the provider's own stop time: that it can be moved without a restart, and that it stops the pod.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::findings::{Finding, Findings, Item, Status};
use super::pod_test::PodTest;
use crate::ledger::Evidence;
use crate::run::setup::PodSetup;
use crate::run::supervisor::outcome::AttemptError;
use crate::util::time::secs;
use crate::util::{Failure, Time};

/// How long the pod is watched for a restart after the move.
const WATCH_FOR_RESTART: Duration = secs(8);
/// Runpod documents about 90 seconds.
const LONGEST_STOP: Duration = secs(180);

impl PodTest<'_> {
    pub(super) async fn move_stop_time(
        &self,
        findings: &mut Findings,
    ) -> Result<Finding, AttemptError> {
        let PodSetup { handle, link, number, .. } = self.setup;
        let moved = match handle.attempt(number).stop_time {
            Some(current) => {
                self.shell(": >stop-time-test").await?;
                handle
                    .providers
                    .first()
                    .set_stop_time(&self.pod.id, current + secs(60))
                    .await
                    .map_err(|error| error.to_string())
            }
            None => Err("the pod was created without a stop time".into()),
        };
        if let Err(why) = moved {
            // The other test needs a stop time that is moved to the present.
            findings.insert(
                Item::StopTimeStops,
                Status::Untried.because("the stop time could not be moved"),
            );
            return Ok(Status::Failed.because(why));
        }
        sleep(WATCH_FOR_RESTART).await;
        let is_untouched =
            link.status(None, None).await.is_ok_and(|(status, _)| status.is_configured)
                && self.shell("[ -e stop-time-test ]").await == Ok(0);
        let run = handle.run();
        let finding = if is_untouched { Evidence::WORKS } else { Evidence::REFUSED };
        let _ = handle.ledger.note(
            &run.endpoint.api,
            Evidence::StopTime(&run.key_fingerprint),
            finding,
            handle.now(),
        );
        if is_untouched {
            return Ok(Status::Passed.because("it was read back, and the container kept running"));
        }
        self.setup.boot().await?;
        Ok(Status::Failed.because("the move restarted the container"))
    }

    /// The run's own record keeps the old time, so that nothing else terminates the pod first.
    pub(super) async fn wait_for_stop_time(&self) -> Result<Finding, AttemptError> {
        let handle = self.setup.handle;
        self.if_pod_lives(async {}).await?;
        let at = Time::from_secs(handle.now().secs() + 8);
        if let Err(error) = handle.providers.first().set_stop_time(&self.pod.id, at).await {
            return Ok(Status::Untried.because(error));
        }
        let started = Instant::now();
        while started.elapsed() < LONGEST_STOP {
            sleep(secs(3)).await;
            let pod = handle.providers.first().get(&self.pod.id).await.map_err(Failure::from)?;
            if pod.is_none_or(|pod| pod.is_stopped_for_free()) {
                let seconds = handle.now().since(at).as_secs();
                return Ok(Status::Passed
                    .because(format!("the pod was stopped within {seconds} s of its stop time")));
            }
        }
        Ok(Status::Failed
            .because(format!("the pod was still running {} s later", LONGEST_STOP.as_secs())))
    }
}
