//! The way to a pod's port, which is plain TCP on an address that is shared and can change.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, timeout};

use super::Known;
use super::api::Api;
use crate::protocol::Link;
use crate::util::http::{Http, Request, Response, TransportError};
use crate::util::time::secs;
use crate::util::{Result, lock};

/// While calls fail, the address is looked up again this often.
const LOOK_UP_EVERY: Duration = secs(6);

/// Makes a transport that talks only to the holder of the certificate with this fingerprint.
pub type Pinning = Arc<dyn Fn(&str) -> Result<Arc<dyn Http>> + Send + Sync>;

/// A transport to one pod, wherever it now is.
pub struct Route {
    api: Arc<Api>,
    id: String,
    /// `None` for the receiver, which is sent nothing but the agent.
    pinning: Option<Pinning>,
    pinned: OnceLock<Arc<dyn Http>>,
    /// While calls fail: when the address is next looked up.
    look_up_at: Mutex<Option<Instant>>,
}

impl Route {
    pub fn link(api: &Arc<Api>, id: &str, token: &str, pinning: Option<Pinning>) -> Link {
        let route = Self {
            api: api.clone(),
            id: id.into(),
            pinning,
            pinned: OnceLock::new(),
            look_up_at: Mutex::default(),
        };
        Link::new(Arc::new(route), "", token, api.clock.clone())
    }

    fn look_up_if_due(&self) {
        let now = Instant::now();
        let is_due = lock(&self.look_up_at)
            .as_mut()
            .filter(|at| **at <= now)
            .map(|at| *at = now + LOOK_UP_EVERY)
            .is_some();
        if is_due {
            // Apart from this call, which must not wait for the API, and may be dropped.
            let (api, id) = (self.api.clone(), self.id.clone());
            tokio::spawn(
                async move { timeout(LOOK_UP_EVERY * 4, api.instance(&id)).await.is_ok() },
            );
        }
    }

    /// The transport and the origin. With TLS, there is none until the agent's certificate is known.
    fn way(&self) -> Result<(&Arc<dyn Http>, String), TransportError> {
        let not_yet =
            |what: &str| TransportError::NotSent(format!("the pod's {what} is not known yet"));
        let Known { socket, fingerprint, .. } =
            self.api.shared.pod(&self.id, |known| known.clone());
        let socket = socket.ok_or_else(|| not_yet("address"))?;
        let Some(pinning) = &self.pinning else {
            return Ok((&self.api.http, format!("http://{socket}")));
        };
        let pinned = match self.pinned.get() {
            Some(pinned) => pinned,
            None => {
                let made = pinning(&fingerprint.ok_or_else(|| not_yet("certificate"))?);
                let made = made.map_err(|failure| TransportError::NotSent(failure.message))?;
                self.pinned.get_or_init(|| made)
            }
        };
        Ok((pinned, format!("https://{socket}")))
    }
}

#[async_trait]
impl Http for Route {
    async fn send(
        &self,
        mut request: Request,
        limit: Duration,
    ) -> Result<Response, TransportError> {
        self.look_up_if_due();
        let (http, origin) = self.way()?;
        let url = format!("{origin}{}", request.uri().path());
        *request.uri_mut() = url
            .parse()
            .map_err(|_| TransportError::NotSent("the pod's address is not valid".into()))?;
        let reply = http.send(request, limit).await;
        let mut look_up_at = lock(&self.look_up_at);
        *look_up_at = reply.is_err().then(|| look_up_at.unwrap_or(Instant::now() + secs(1)));
        reply
    }
}
