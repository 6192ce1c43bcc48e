//! The client's side of a simulator that it starts for one run.

use std::io::{self, BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::documents::{json_reply, problem};
use super::scenario::Scenario;
use crate::provider::rehearsal::{Rehearsal, RehearsalSpec, Simulator, Volume};
use crate::provider::runpod::KEY_VARIABLE;
use crate::provider::{Account, Endpoint};
use crate::util::http::{Http, Network, Request, Response, Stream, TransportError};
use crate::util::{OrFail, Result, os, process, random_hex};

/// The one line that the simulator prints, once it listens.
#[derive(Serialize, Deserialize)]
pub struct Ready {
    pub endpoint: Endpoint,
    pub is_sandboxed: bool,
}

/// Starts and serves the simulated Runpod.
pub struct RunpodSimulator;

fn scenario_for(spec: RehearsalSpec) -> Scenario {
    let data_center = spec.data_center.clone().unwrap_or_else(|| "EU-RO-1".into());
    let volume = spec.volume.map(|(id, folder)| Volume { id, data_center, folder });
    Scenario {
        key: random_hex(24),
        scratch: spec.scratch,
        sandbox: spec.host.container.is_none(),
        data_centers: spec.data_center.into_iter().collect(),
        volumes: volume.into_iter().collect(),
        hosts: vec![spec.host],
        ..Scenario::default()
    }
}

#[async_trait::async_trait]
impl Simulator for RunpodSimulator {
    #[cfg(unix)]
    async fn serve(&self) -> io::Result<()> {
        super::process::run().await
    }

    fn start(&self, spec: RehearsalSpec) -> Result<Rehearsal> {
        let scenario = &scenario_for(spec);
        let start = || {
            let mut command = process::internal("simulator", None)?;
            command
                .env_remove(KEY_VARIABLE)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null());
            let mut child = os::in_new_session(&mut command).spawn()?;
            let Some((input, output)) = child.stdin.as_mut().zip(child.stdout.take()) else {
                return Err(io::Error::other("it has no pipes"));
            };
            writeln!(input, "{}", serde_json::to_string(scenario)?)?;
            let line = BufReader::new(output)
                .lines()
                .next()
                .ok_or_else(|| io::Error::other("it exited at once"))??;
            let Ready { endpoint, is_sandboxed } = serde_json::from_str(&line)?;
            Ok(Rehearsal {
                account: Account { endpoint, key: scenario.key.clone().into() },
                is_sandboxed,
                _child: child,
            })
        };
        start().or_fail(
            "could not start the simulator",
            "check that the cache folder can be written, and that loopback is up",
        )
    }
}

/// The HTTP transport of a rehearsal. If the simulator has exited its pods are gone, so this reports them as gone.
pub struct ToRehearsal(pub Network);

#[async_trait::async_trait]
impl Http for ToRehearsal {
    async fn send(&self, request: Request, limit: Duration) -> Result<Response, TransportError> {
        let is_listing = request.method() == "GET" && request.uri().path() == "/v2/pods";
        match self.0.send(request, limit).await {
            Err(TransportError::NotSent(_)) if is_listing => {
                Ok(json_reply(200, &serde_json::json!({ "pods": [] })))
            }
            Err(TransportError::NotSent(_)) => Ok(problem(404, "the simulator has exited")),
            other => other,
        }
    }

    async fn stream(&self, request: Request, limit: Duration) -> Result<Stream, TransportError> {
        self.0.stream(request, limit).await
    }
}
