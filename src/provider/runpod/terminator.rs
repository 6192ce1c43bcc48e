//! Lets a pod terminate itself with its own API key. Runpod promises nothing about what that key may do.

use std::process::Stdio;

use async_trait::async_trait;
use serde::de::IgnoredAny;
use serde_json::json;

use super::api::Retry;
use super::{RunpodProvider, pod_path};
use crate::agent::SelfTerminator;
use crate::protocol::TerminateMethod;
use crate::util::time::secs;

/// The agent's way to terminate its Runpod pod: delete it, else stop it, else try `runpodctl`.
pub struct RunpodTerminator {
    pub runpod: RunpodProvider,
    pub id: String,
    /// The program to try last. `None` in simulations, which have no machine to run it on.
    pub runpodctl: Option<&'static str>,
}

impl RunpodTerminator {
    /// Pods have an old version of `runpodctl`, so both its old and its new syntax are tried.
    async fn through_runpodctl(&self) -> bool {
        let Some(program) = self.runpodctl else { return false };
        for arguments in [["pod", "delete"], ["remove", "pod"], ["pod", "stop"], ["stop", "pod"]] {
            let mut command = tokio::process::Command::new(program);
            let status = command
                .args(arguments)
                .arg(&self.id)
                .stdin(Stdio::null())
                .kill_on_drop(true)
                .status();
            if matches!(tokio::time::timeout(secs(10), status).await, Ok(Ok(status)) if status.success())
            {
                return true;
            }
        }
        false
    }
}

#[async_trait]
impl SelfTerminator for RunpodTerminator {
    async fn can_see_pod(&self) -> bool {
        self.runpod.api.get::<IgnoredAny>(&pod_path(&self.id)).await.is_ok()
    }

    async fn terminate_pod(&self) -> bool {
        self.terminate_pod_by(TerminateMethod::Delete).await.is_ok()
            || self.terminate_pod_by(TerminateMethod::Stop).await.is_ok()
            || self.through_runpodctl().await
    }

    async fn terminate_pod_by(&self, how: TerminateMethod) -> Result<(), String> {
        let (method, path, body) = match how {
            TerminateMethod::Delete => ("DELETE", pod_path(&self.id), None),
            TerminateMethod::Stop => {
                ("POST", pod_path(&self.id) + "/action", Some(json!({ "action": "stop" })))
            }
        };
        let reply = self.runpod.api.call::<IgnoredAny>(method, &path, body.as_ref(), Retry::Urgent);
        reply.await.map(drop).map_err(|error| error.to_string())
    }
}
