//! A simulator as a process of its own, so that a rehearsed pod outlives its client as a real one does.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::stream;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::client::Ready;
use super::{Containers, Effect, Fault, Fleet, SimulatedApi, answer_under};
use crate::provider::Endpoint;
use crate::util::http::{Request, Response};
use crate::util::{Clock, lock, server};

/// How many polls in a row, at four a second, must find no pod before a simulator whose parent is gone exits.
const IDLE_POLLS: u32 = 12;

/// Reads a scenario as one line of stdin.
pub fn read_scenario<T: DeserializeOwned>() -> io::Result<T> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// A simulator's port on loopback, with its hosts.
pub struct Server {
    pub api: String,
    pub containers: Arc<Containers>,
    pub fleet: Arc<Fleet>,
    listener: TcpListener,
}

impl Server {
    /// The pods' disks go in `scratch`, and the pods find the simulator through `url_variable`.
    pub async fn bind(
        scratch: &Path,
        url_variable: &'static str,
        sandbox: bool,
        wipes_on_restart: bool,
    ) -> io::Result<Self> {
        std::fs::create_dir_all(scratch.parent().unwrap_or(scratch))?;
        // It is removed at the end, so it must be ours alone.
        std::fs::create_dir(scratch)?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let api = format!("http://{}", listener.local_addr()?);
        let containers = Arc::new(Containers::new(
            scratch,
            (url_variable, api.clone()),
            sandbox,
            wipes_on_restart,
        )?);
        Ok(Self {
            api,
            fleet: Fleet::new(Clock::system(), containers.clone()),
            containers,
            listener,
        })
    }

    /// Runs until SIGTERM, or until stdin has closed and no pod is left.
    pub async fn run<F>(
        self,
        endpoint: Endpoint,
        handle: impl Fn(http::Request<Body>) -> F + Clone + Send + Sync + 'static,
    ) -> io::Result<()>
    where
        F: Future<Output = http::Response<Body>> + Send + 'static,
    {
        let Self { containers, fleet, listener, .. } = self;
        let mut terminate = signal(SignalKind::terminate())?;
        let ready = Ready { endpoint, is_sandboxed: containers.is_sandboxed };
        writeln!(io::stdout(), "{}", serde_json::to_string(&ready)?)?;
        let parent = std::thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink()));
        let abandoned = async {
            let mut idle_polls = 0;
            while idle_polls < IDLE_POLLS {
                tokio::time::sleep(Duration::from_millis(250)).await;
                let is_empty = lock(&fleet.pods).iter().all(|pod| pod.ended_at.is_some());
                idle_polls = if parent.is_finished() && is_empty { idle_polls + 1 } else { 0 };
            }
        };
        tokio::select! {
            () = server::serve(listener, None, handle) => {}
            () = abandoned => {}
            _ = terminate.recv() => {}
        }
        let pods: Vec<String> = lock(&fleet.pods).iter().map(|pod| pod.id.clone()).collect();
        for pod in &pods {
            fleet.end(pod, "elsewhere", true);
        }
        std::fs::remove_dir_all(&containers.scratch)
    }
}

/// Answers in a task of its own, so that a caller who hangs up does not undo the call.
pub async fn answer(
    api: Arc<dyn SimulatedApi>,
    effect: Option<Effect>,
    request: Request,
) -> Option<Response> {
    tokio::spawn(answer_under(api, effect, request)).await.ok().flatten()
}

pub fn reply_or_cut(reply: Option<Response>) -> http::Response<Body> {
    let cut = || Body::from_stream(stream::iter([Err::<&[u8], _>(io::Error::other("cut"))]));
    reply.map_or_else(|| http::Response::new(cut()), |reply| reply.map(Body::from))
}

/// Replaces some fields of a scenario, for a test.
pub fn set_fields<T: Serialize + DeserializeOwned>(
    scenario: &mut T,
    fields: Map<String, Value>,
) -> serde_json::Result<()> {
    let mut changed = json!(scenario);
    for (name, value) in fields {
        changed[name] = value;
    }
    serde_json::from_value(changed).map(|changed| *scenario = changed)
}

/// What a test can see of the account.
pub fn state_of(fleet: &Fleet, faults: &[Fault]) -> Value {
    let (pods, journal) = (lock(&fleet.pods).clone(), lock(&fleet.journal).clone());
    json!({ "now": fleet.clock.now(), "pods": pods, "journal": journal, "faults": faults })
}
