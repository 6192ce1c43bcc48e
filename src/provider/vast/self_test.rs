//! Vast's calls for `selftest`.

use async_trait::async_trait;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::api::instance_path;
use super::error::ApiError;
use super::logs::{self, Source};
use super::pacing::Call;
use super::{VastProvider, create};
use crate::provider::{PodName, ProviderError, Question, SelfTest};
use crate::util::time::secs;
use crate::util::{Usd, text};

/// Twice the limit that Vast's specification gives for a variable.
const LONG_VARIABLE: usize = 512;

impl VastProvider {
    /// Sends a create for an offer that does not exist. `Ok` if only that is said against it.
    async fn try_request(
        &self,
        label: &str,
        env: Map<String, Value>,
        bytes: usize,
    ) -> Result<(), ApiError> {
        let request = create::request("none", label, env, vec!["x".repeat(bytes)], 0);
        match self.api.call(Call::Create, "PUT", "/api/v0/asks/0/", Some(&request)).await {
            Err(error) if error.says(&["no_such_ask"]) => Ok(()),
            other => other.map(drop),
        }
    }

    async fn variable_size(&self) -> Result<String, ApiError> {
        let env = [("LONG".to_owned(), "x".repeat(LONG_VARIABLE).into())].into_iter().collect();
        match self.try_request("gpudeploy-selftest", env, 1).await {
            Ok(()) => {
                Ok(format!("{LONG_VARIABLE} bytes were not refused before the offer was looked up"))
            }
            Err(error @ ApiError::Refused { status: 400, .. }) => {
                Ok(format!("{LONG_VARIABLE} bytes were refused ({error}); gpudeploy needs 64"))
            }
            Err(error) => Err(error),
        }
    }

    async fn log_delay(&self, id: &str) -> Result<String, ApiError> {
        let started = Instant::now();
        logs::read(&self.api, id, Source::Container).await?;
        Ok(format!("the log arrived in {:.1} s", started.elapsed().as_secs_f64()))
    }

    async fn pull_billed(&self, id: &str) -> Result<String, ApiError> {
        let bill = self.bill(self.api.clock.now() - secs(3600)).await?;
        let own = bill.iter().filter(|charge| charge.source == Some(format!("instance-{id}")));
        let items = own.flat_map(|charge| charge.items.as_array()).flatten();
        let inward =
            items.filter(|item| item["type"] == "bwd").find_map(|item| item["amount"].as_f64());
        Ok(match inward {
            Some(dollars) => format!(
                "{} is billed for traffic to the pod, which has had only the image and the test data",
                Usd::from_dollars(dollars)
            ),
            None => {
                "the pod's traffic is not on the bill yet; `gpudeploy cost` compares the two later"
                    .into()
            }
        })
    }

    /// Schedules the pod's delete for next week, and removes that again.
    async fn scheduled_delete(&self, id: &str) -> Result<String, ApiError> {
        let start = (self.api.clock.now() + secs(7 * 86_400)).secs();
        let job = json!({
            "start_time": start, "end_time": start + 7200, "api_endpoint": instance_path(id), "request_method": "DELETE",
            "request_body": {}, "day_of_the_week": null, "hour_of_the_day": null, "frequency": "HOURLY",
            "instance_id": id.parse::<u64>().ok(),
        });
        let path = "/api/v0/commands/schedule_job/";
        let job: u64 = match self.api.call(Call::Create, "POST", path, Some(&job)).await {
            Ok(mut reply) => self.api.field(&mut reply, "scheduled_job_id")?,
            Err(error @ ApiError::Refused { .. }) => return Ok(format!("it is refused: {error}")),
            Err(error) => return Err(error),
        };
        Ok(
            match self
                .api
                .call(Call::Other, "DELETE", &format!("{path}{job}/"), Some(&json!({})))
                .await
            {
                Ok(_) => "it is accepted; it was removed again, and not waited for".into(),
                Err(error) => {
                    format!("it is accepted, and scheduled job {job} could not be removed: {error}")
                }
            },
        )
    }
}

#[async_trait]
impl SelfTest for VastProvider {
    fn create_size(&self) -> usize {
        json!(create::arguments()).to_string().len()
    }

    async fn try_create(&self, name: &PodName, bytes: usize) -> Result<(), ProviderError> {
        Ok(self.try_request(&name.to_string(), Map::new(), bytes).await?)
    }

    fn larger_create_sizes(&self) -> &'static [usize] {
        &[16_000, 17_000]
    }

    async fn has_log(&self, id: &str) -> Result<bool, ProviderError> {
        Ok(!logs::read(&self.api, id, Source::Container).await?.is_empty())
    }

    async fn observe(&self, question: Question, id: &str) -> Option<Result<String, ProviderError>> {
        let answer = match question {
            Question::VariableSize => self.variable_size().await,
            Question::NewPodVisible => {
                Ok(match self.api.shared.pod(id, |known| known.times_read_as_gone) {
                    0 => "it was shown at the first read".into(),
                    times => format!(
                        "it read as gone {} before it was shown",
                        text::plural(times as usize, "time")
                    ),
                })
            }
            Question::LogDelay => self.log_delay(id).await,
            Question::PullBilled => self.pull_billed(id).await,
            Question::ScheduledDelete => self.scheduled_delete(id).await,
        };
        Some(answer.map_err(Into::into))
    }
}
