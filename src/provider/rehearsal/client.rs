//! The client's side of a simulator that it starts for one run.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::provider::{Account, Endpoint, Site};
use crate::util::http::{Http, Network, Request, Response, Stream, TransportError};
use crate::util::{OrFail, Result, os, process};

/// The one line that the simulator prints, once it listens.
#[derive(Serialize, Deserialize)]
pub struct Ready {
    pub endpoint: Endpoint,
    pub is_sandboxed: bool,
}

/// A simulator that was started for one run. It lives at least as long as this value.
pub struct Rehearsal {
    pub account: Account,
    pub is_sandboxed: bool,
    _child: Child,
}

impl Rehearsal {
    /// Starts the simulator of this cloud. `key` is the account's key in the scenario.
    pub fn start(cloud: &str, key: &str, scenario: &impl Serialize) -> Result<Self> {
        let start = || {
            let mut command = process::internal("simulator", None)?;
            Site::key_variables().for_each(|name| _ = command.env_remove(name));
            command.arg(cloud).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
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
            Ok(Self { account: Account { endpoint, key: key.into() }, is_sandboxed, _child: child })
        };
        start().or_fail(
            "could not start the simulator",
            "check that the cache folder can be written, and that loopback is up",
        )
    }
}

/// The HTTP transport of a rehearsal. If the simulator has exited its pods are gone, and the function answers so.
pub struct ToRehearsal(pub Network, pub fn(&Request) -> Response);

#[async_trait::async_trait]
impl Http for ToRehearsal {
    async fn send(&self, request: Request, limit: Duration) -> Result<Response, TransportError> {
        match self.0.send(request.clone(), limit).await {
            Err(TransportError::NotSent(_)) => Ok(self.1(&request)),
            other => other,
        }
    }

    async fn stream(&self, request: Request, limit: Duration) -> Result<Stream, TransportError> {
        self.0.stream(request, limit).await
    }
}
