//! Runpod's calls for `selftest`.

use async_trait::async_trait;
use serde_json::json;

use super::api::Retry;
use super::error::ApiError;
use super::{RunpodProvider, boot, bootstrap, logs, wire};
use crate::provider::{ErrorKind, ExecTest, PodName, ProviderError, SelfTest};
use crate::util::{Failure, sha256_hex};

/// The size of a create request without its script and receivers, rounded up.
const CREATE_OVERHEAD: usize = 2048;

#[async_trait]
impl SelfTest for RunpodProvider {
    fn create_size(&self) -> usize {
        json!([bootstrap::script(), bootstrap::receivers()]).to_string().len() + CREATE_OVERHEAD
    }

    async fn try_create(&self, name: &PodName, bytes: usize) -> Result<(), ProviderError> {
        let mut request = json!({
            "name": name.to_string(), "image": "none", "gpu": { "id": "no such GPU", "count": 1 }, "cmd": [""],
        });
        request["cmd"][0] = json!("x".repeat(bytes.saturating_sub(request.to_string().len())));
        match self.api.call::<wire::Pod>("POST", "/pods", Some(&request), Retry::IfNotSent).await {
            Err(error) if !matches!(error.status(), Some(400 | 404 | 422)) => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn larger_create_sizes(&self) -> &'static [usize] {
        &[100_000, 110_000, 1_000_000, 1_100_000]
    }

    async fn has_log(&self, id: &str) -> Result<bool, ProviderError> {
        Ok(logs::has_container_line(&self.api, id).await?)
    }

    fn exec(&self) -> Option<&dyn ExecTest> {
        Some(self)
    }
}

#[async_trait]
impl ExecTest for RunpodProvider {
    fn part_size(&self) -> usize {
        boot::EXEC_PART
    }

    async fn try_part(&self, id: &str, part: &[u8]) -> Result<(), ProviderError> {
        let too_large = |failure| ProviderError { kind: ErrorKind::TooLarge, failure };
        let mut env = boot::as_values(part);
        let script = bootstrap::exec_part(env.len()) + " && sha256sum part-trial && rm part-trial";
        env.insert("OFFSET".into(), "trial".into());
        match boot::exec(&self.api, id, &script, env).await {
            Ok(done) if done.stdout.starts_with(&sha256_hex(part)) => Ok(()),
            Ok(_) => Err(too_large(Failure::input("it arrived damaged", "send smaller parts"))),
            Err(error @ ApiError::Refused { status: 400 | 422, .. }) => {
                Err(too_large(error.into()))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn came_by_receiver_script(&self) -> &'static str {
        bootstrap::CAME_BY_RECEIVER
    }
}
