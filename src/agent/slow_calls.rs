//! Calls that can outlast the proxy's patience, such as hashing a very large file.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::protocol::LONG_POLL;
use crate::transfer::{TransferError, TransferResult};
use crate::util::lock;

/// The calls that are running, by the checksum of their request.
#[derive(Default)]
pub struct SlowCalls(Arc<Mutex<HashMap<String, watch::Receiver<Option<Value>>>>>);

impl SlowCalls {
    /// Starts `work`, unless the same request is still running. If it takes long, the client is told to ask again.
    pub async fn answer<T: Serialize>(
        &self,
        request: &str,
        work: impl Future<Output = TransferResult<T>> + Send + 'static,
    ) -> Value {
        let start = || {
            let (sender, receiver) = watch::channel(None);
            let running = self.0.clone();
            let request = request.to_owned();
            tokio::spawn(async move {
                let result = json!(work.await);
                lock(&running).remove(&request);
                sender.send_replace(Some(result));
            });
            receiver
        };
        let mut result = lock(&self.0).entry(request.into()).or_insert_with(start).clone();
        let _ = tokio::time::timeout(LONG_POLL, result.wait_for(Option::is_some)).await;
        let unfinished = || {
            json!(Err::<(), _>(TransferError::Unreachable("the pod is still working on it".into())))
        };
        result.borrow().clone().unwrap_or_else(unfinished)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_repeated_request_waits_for_the_work_that_the_first_one_started() {
        let calls = SlowCalls::default();
        let work = |answer: u32| async move {
            tokio::time::sleep(LONG_POLL * 3 / 2).await;
            Ok(answer)
        };
        assert!(calls.answer("same", work(1)).await["Err"]["Unreachable"].is_string());
        assert_eq!(calls.answer("same", work(2)).await, json!({ "Ok": 1 }));
    }
}
