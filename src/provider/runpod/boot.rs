//! Uploads the agent to a new pod, while watching the pod's log for a container that cannot start.

use std::future::pending;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use base64::Engine;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::api::{Api, Retry};
use super::error::ApiError;
use super::no_exec::NoExec;
use super::{bootstrap, logs, pod_path, wire};
use crate::catalog::Catalog;
use crate::protocol::Link;
use crate::protocol::bundle::{Archive, Bundle};
use crate::provider::bootstrap::upload::through_receiver;
use crate::provider::bootstrap::{NO_RECEIVER, failure};
use crate::provider::{BootFailure, OnMessage};
use crate::util::Backoff;
use crate::util::time::secs;

/// How long the receiver of a started container may be unreachable before exec is tried too.
const RECEIVER_TIMEOUT: Duration = secs(20);
/// How many refusals in a row show that exec will not work on this pod.
const EXEC_REFUSALS: u32 = 3;
/// For this long, a 404 from exec may only mean that the pod is new.
const NEW_POD_TIME: Duration = secs(90);

/// The bytes that fit in one variable of an exec call as base64. Exec takes 16,384 characters in each, and 1 MiB in
/// all.
const EXEC_VALUE: usize = 16_384 / 4 * 3;
const EXEC_VALUES: usize = 56;
pub const EXEC_PART: usize = EXEC_VALUES * EXEC_VALUE;

/// The state of the pod's receiver, shared by the two upload routes and the log watcher.
#[derive(Default)]
struct Receiver {
    is_receiving: AtomicBool,
    /// The bootstrap has reported that it cannot start a receiver.
    is_absent: AtomicBool,
}

/// Returns once the agent answers. There are two routes: the receiver, which is a small HTTP server that the bootstrap
/// starts, and Runpod's exec call.
pub async fn boot(
    api: &Api,
    id: &str,
    link: &Link,
    agent: &Bundle,
    catalog: &Catalog,
    on_step: OnMessage<'_>,
) -> Result<(), BootFailure> {
    let receiver = Receiver::default();
    tokio::select! {
        biased;
        outcome = through_receiver(link, agent, &receiver.is_receiving, on_step) => outcome,
        failure = watch_log(api, id, catalog, &receiver, on_step) => Err(failure),
        failure = through_exec(api, id, agent, &receiver, on_step) => Err(failure),
    }
}

/// Uploads through exec, which restricted keys, teams and some hosts lack. Returns only when the agent can never
/// arrive.
async fn through_exec(
    api: &Api,
    id: &str,
    agent: &Bundle,
    receiver: &Receiver,
    on_step: OnMessage<'_>,
) -> BootFailure {
    let mut backoff = Backoff::new(secs(2), secs(10));
    let mut up_since = None;
    let mut first_refusal = None;
    let mut refusals = 0;
    let mut sent = None;
    loop {
        if refusals > 0 {
            // Ask again soon, so that a pod that can never get its agent is not billed for long.
            backoff = Backoff::new(secs(4), secs(10));
        }
        backoff.wait().await;
        if receiver.is_receiving.load(Ordering::Relaxed) {
            continue;
        }
        let is_only_route = receiver.is_absent.load(Ordering::Relaxed);
        let reply = exec(api, id, bootstrap::EXEC_SURVEY, Map::new()).await;
        let no_exec = reply.as_ref().err().and_then(NoExec::of).filter(|_| is_only_route);
        refusals = if no_exec.is_some() { refusals + 1 } else { 0 };
        if let Some(no_exec) = no_exec {
            let refused_for = first_refusal.get_or_insert_with(Instant::now).elapsed();
            let may_be_new = no_exec == NoExec::PodNotFound && refused_for < NEW_POD_TIME;
            if refusals >= EXEC_REFUSALS && !may_be_new {
                return no_exec.failure();
            }
        }
        let Some(survey) = reply.ok().filter(|reply| reply.exit_code == Some(0)) else { continue };
        let has_receiver = survey.stdout.contains("receiver") && !is_only_route;
        let libraries = agent.libraries.as_ref().filter(|_| survey.stdout.contains("libc"));
        let wanted = libraries.unwrap_or(&agent.program);
        if sent == Some(&wanted.sha256) {
            continue;
        }
        if has_receiver && up_since.get_or_insert_with(Instant::now).elapsed() < RECEIVER_TIMEOUT {
            continue;
        }
        on_step("sending the agent through exec");
        match exec_parts(api, id, wanted).await {
            Ok(()) if libraries.is_some() || agent.libraries.is_none() => return pending().await,
            Ok(()) => (sent, backoff) = (Some(&wanted.sha256), Backoff::new(secs(1), secs(10))),
            Err(message) if failure::says_disk_is_full(&message) => {
                return failure::disk_full(&message);
            }
            Err(message) if message.contains("not found") && !has_receiver => {
                return failure::of_bootstrap(&format!(
                    "it has no perl or python3, and lacks a program that exec needs: {message}"
                ));
            }
            Err(_) => {}
        }
    }
}

/// An error holds what the failed command printed, and is empty if the call itself failed.
async fn exec_parts(api: &Api, id: &str, agent: &Archive) -> Result<(), String> {
    let check = |outcome: Result<wire::Executed, ApiError>| match outcome {
        Ok(done) if done.exit_code == Some(0) => Ok(()),
        Ok(done) => Err(api.sanitize(&done.stderr)),
        Err(_) => Err(String::new()),
    };
    let mut offset = 0;
    let mut values = EXEC_VALUES;
    check(exec(api, id, bootstrap::EXEC_BEGIN, Map::new()).await)?;
    while offset < agent.data.len() {
        let part = &agent.data[offset..agent.data.len().min(offset + values * EXEC_VALUE)];
        let mut env = as_values(part);
        let script = bootstrap::exec_part(env.len());
        env.insert("OFFSET".into(), format!("{offset:012}").into());
        match exec(api, id, &script, env).await {
            Err(error) if matches!(error.status(), Some(400 | 413 | 422)) && values > 1 => {
                values /= 2
            }
            outcome => {
                check(outcome)?;
                offset += part.len();
            }
        }
    }
    check(exec(api, id, bootstrap::EXEC_FINISH, Map::new()).await)
}

/// Encodes a part of the agent as the variables `P0`, `P1`, … of an exec call.
pub fn as_values(part: &[u8]) -> Map<String, Value> {
    let encoded = part
        .chunks(EXEC_VALUE)
        .map(|chunk| base64::engine::general_purpose::STANDARD.encode(chunk));
    encoded.enumerate().map(|(index, text)| (format!("P{index}"), text.into())).collect()
}

pub async fn exec(
    api: &Api,
    id: &str,
    script: &str,
    env: Map<String, Value>,
) -> Result<wire::Executed, ApiError> {
    let retry = if env.is_empty() { Retry::IfNotSent } else { Retry::Freely };
    let request = json!({ "command": ["/bin/sh", "-c", bootstrap::in_folder(script)], "timeoutSeconds": 20, "env": env });
    api.call("POST", &format!("{}/exec", pod_path(id)), Some(&request), retry).await
}

async fn watch_log(
    api: &Api,
    id: &str,
    catalog: &Catalog,
    receiver: &Receiver,
    on_step: OnMessage<'_>,
) -> BootFailure {
    let watch = |event: &wire::LogLine| {
        let line = api.sanitize(&event.line);
        tracing::debug!("pod {id}, {} log: {line}", event.source);
        if line == NO_RECEIVER {
            receiver.is_absent.store(true, Ordering::Relaxed);
        }
        if event.source == "system" {
            on_step(&line);
        }
        failure::of_log_line(&line, catalog).map_or(ControlFlow::Continue(()), ControlFlow::Break)
    };
    logs::follow(api, id, watch).await
}
