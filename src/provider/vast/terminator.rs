//! Lets a pod destroy itself with its own API key.

use std::sync::Arc;

use async_trait::async_trait;

use super::api::Api;
use crate::agent::SelfTerminator;
use crate::protocol::TerminateMethod;
use crate::provider::Account;
use crate::util::Clock;
use crate::util::http::Http;

/// The agent's way to terminate its Vast pod.
pub struct VastTerminator {
    api: Api,
    id: String,
}

impl VastTerminator {
    pub fn new(http: Arc<dyn Http>, account: Account, clock: Clock, id: String) -> Self {
        Self { api: Api { http, account, clock, shared: Arc::default() }, id }
    }
}

#[async_trait]
impl SelfTerminator for VastTerminator {
    async fn can_see_pod(&self) -> bool {
        matches!(self.api.instance(&self.id).await, Ok(Some(_)))
    }

    async fn terminate_pod(&self) -> bool {
        self.terminate_pod_by(TerminateMethod::Delete).await.is_ok()
    }

    async fn terminate_pod_by(&self, method: TerminateMethod) -> Result<(), String> {
        match method {
            TerminateMethod::Delete => {
                self.api.destroy(&self.id).await.map_err(|error| error.to_string())
            }
            TerminateMethod::Stop => {
                Err("a stopped pod is still billed here, so it is never stopped".into())
            }
        }
    }
}
