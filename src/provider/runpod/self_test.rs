//! Calls that only `selftest` makes, to measure what Runpod's documents leave open.

use serde_json::json;

use super::api::Retry;
use super::{Runpod, boot, bootstrap, logs, wire};
use crate::provider::{ApiError, PodName};
use crate::util::sha256_hex;

/// All of a create request but its script and receivers, with room to spare.
const CREATE_OVERHEAD: usize = 2048;

impl Runpod {
    pub fn size_of_our_create() -> usize {
        json!([bootstrap::script(), bootstrap::receivers()]).to_string().len() + CREATE_OVERHEAD
    }

    /// Sends a create of this size for a GPU that does not exist. `Ok` if it was refused for something other than its size.
    pub async fn try_create(&self, name: &PodName, bytes: usize) -> Result<(), ApiError> {
        let mut request = json!({
            "name": name.to_string(), "image": "none", "gpu": { "id": "no such GPU", "count": 1 }, "cmd": [""],
        });
        request["cmd"][0] = json!("x".repeat(bytes.saturating_sub(request.to_string().len())));
        match self.api.call::<wire::Pod>("POST", "/pods", Some(&request), Retry::IfNotSent).await {
            Err(error) if !matches!(error.status(), Some(400 | 404 | 422)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Sends one part as the agent's would be sent, and checks that it arrives whole.
    pub async fn try_exec(&self, id: &str, part: &[u8]) -> Result<(), ApiError> {
        let mut env = boot::as_values(part);
        let script = bootstrap::exec_part(env.len()) + " && sha256sum part-trial && rm part-trial";
        env.insert("OFFSET".into(), "trial".into());
        let done = boot::exec(&self.api, id, &script, env).await?;
        let is_whole = done.stdout.starts_with(&sha256_hex(part));
        is_whole.then_some(()).ok_or_else(|| ApiError::Declined("it arrived damaged".into()))
    }

    pub async fn has_log(&self, id: &str) -> Result<bool, ApiError> {
        logs::has_container_line(&self.api, id).await
    }
}
