//! Carries calls to the agent over the stdin and stdout of a child process, so that the agent listens only on loopback.
//!
//! Each call and each reply is one line, which `ssh` and `srun` both pass on whole. Other lines, such as a login
//! banner, are ignored.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use super::Shell;
use crate::util::http::{Http, Network, Request, Response, TransportError, response};
use crate::util::time::secs;
use crate::util::{self, lock, text};

/// The file in a pod's folder that holds the loopback port of its agent.
pub const PORT_FILE: &str = "port";
const LINE_PREFIX: &[u8] = b"gpudeploy-call ";
/// The wait before a broken connection is opened again, since each try costs an SSH login or a Slurm job step.
const RECONNECT_DELAY: Duration = secs(2);

/// The start of a line: the call's number, which pairs it with its reply, and its HTTP status and headers.
#[derive(Serialize, Deserialize)]
struct Head {
    number: u64,
    status: u16,
    headers: Vec<(String, String)>,
}

fn pack(number: u64, status: u16, headers: &http::HeaderMap, body: &[u8]) -> Vec<u8> {
    let headers = headers
        .iter()
        .filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.to_owned())))
        .collect();
    let head = serde_json::to_vec(&Head { number, status, headers }).unwrap_or_default();
    [b"\n", LINE_PREFIX, &head, b" ", STANDARD.encode(body).as_bytes(), b"\n"].concat()
}

fn unpack(line: &[u8]) -> Option<(u64, Response)> {
    let line = line.strip_prefix(LINE_PREFIX)?.trim_ascii_end();
    let (head, body) = if line.ends_with(b"}") {
        (line, &[][..])
    } else {
        line.split_at(memchr::memrchr(b' ', line)?)
    };
    let head: Head = serde_json::from_slice(head).ok()?;
    let message = head
        .headers
        .iter()
        .fold(http::Response::builder().status(head.status), |message, (name, value)| {
            message.header(name, value)
        });
    Some((
        head.number,
        message.body(Bytes::from(STANDARD.decode(body.trim_ascii_start()).ok()?)).ok()?,
    ))
}

async fn read_all(source: impl AsyncRead + Unpin, mut on_message: impl FnMut(u64, Response)) {
    let mut source = BufReader::with_capacity(1 << 20, source);
    let mut line = Vec::new();
    while source.read_until(b'\n', &mut line).await.is_ok_and(|size| size > 0) {
        if let Some((number, message)) = unpack(&line) {
            on_message(number, message);
        }
        line.clear();
    }
}

/// The only writer, so that a cancelled call cannot leave half a line.
async fn write_all(mut sink: impl AsyncWrite + Unpin, mut lines: mpsc::Receiver<Vec<u8>>) {
    while let Some(line) = lines.recv().await {
        if sink.write_all(&line).await.and(sink.flush().await).is_err() {
            return;
        }
    }
}

/// The relay's end on the pod. It runs in the pod's folder until its input closes.
pub async fn serve() -> util::Result<()> {
    let network = Arc::new(Network::loopback()?);
    let (replies, lines) = mpsc::channel(4);
    let answer = |number, call: Response| {
        let network = network.clone();
        let replies = replies.clone();
        tokio::spawn(async move {
            let port = std::fs::read_to_string(PORT_FILE).unwrap_or_default();
            let (head, body) = call.into_parts();
            let request = http::Request::post(format!(
                "http://127.0.0.1:{}/call",
                port.parse().unwrap_or(0_u16)
            ))
            .body(body);
            let Ok(mut request) = request else { return };
            *request.headers_mut() = head.headers;
            let reply =
                network.send(request, secs(120)).await.unwrap_or_else(|_| response(502, &[], ""));
            let _ = replies
                .send(pack(number, reply.status().as_u16(), reply.headers(), reply.body()))
                .await;
        });
    };
    tokio::select! {
        () = read_all(tokio::io::stdin(), answer) => {}
        () = write_all(tokio::io::stdout(), lines) => {}
    }
    Ok(())
}

/// The calls of one connection that wait for their replies.
#[derive(Default)]
struct Calls {
    waiting: HashMap<u64, oneshot::Sender<Response>>,
    last_number: u64,
    /// When the connection broke, and what the child process printed on stderr.
    broken: Option<(Instant, String)>,
}

/// One running child process, and the calls that go through it.
#[derive(Clone)]
struct Connection {
    lines: mpsc::Sender<Vec<u8>>,
    calls: Arc<Mutex<Calls>>,
}

/// The client's end of the relay: an HTTP transport that starts its child process when it is needed.
pub struct Relay {
    shell: Shell,
    script: String,
    connection: Mutex<Option<Connection>>,
}

impl Relay {
    pub fn new(shell: Shell, script: String) -> Self {
        Self { shell, script, connection: Mutex::default() }
    }

    fn connect(&self) -> std::io::Result<Connection> {
        let mut current = lock(&self.connection);
        if let Some(connection) = current.as_ref().filter(|connection| {
            lock(&connection.calls)
                .broken
                .as_ref()
                .is_none_or(|(at, _)| at.elapsed() < RECONNECT_DELAY)
        }) {
            return Ok(connection.clone());
        }
        let mut child = self.shell.spawn(&self.script)?;
        let (Some(stdin), Some(stdout), Some(mut stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(std::io::Error::other("it has no pipes"));
        };
        let (lines, queue) = mpsc::channel(4);
        let connection = current.insert(Connection { lines, calls: Arc::default() }).clone();
        let calls = connection.calls.clone();
        tokio::spawn(async move {
            let deliver = |number, reply| {
                if let Some(caller) = lock(&calls).waiting.remove(&number) {
                    let _ = caller.send(reply);
                }
            };
            tokio::select! {
                () = read_all(stdout, deliver) => {}
                () = write_all(stdin, queue) => {}
            }
            // The child exits once its input is closed, which lets `srun` finish its job step.
            let mut error_output = String::new();
            let _ = timeout(secs(1), async {
                tokio::join!(stderr.read_to_string(&mut error_output), child.wait())
            })
            .await;
            let mut calls = lock(&calls);
            calls.broken = Some((Instant::now(), text::excerpt(&error_output)));
            calls.waiting.clear();
        });
        Ok(connection)
    }
}

#[async_trait]
impl Http for Relay {
    async fn send(&self, request: Request, limit: Duration) -> Result<Response, TransportError> {
        let connection =
            self.connect().map_err(|error| TransportError::NotSent(error.to_string()))?;
        let (caller, reply) = oneshot::channel();
        let number = {
            let mut calls = lock(&connection.calls);
            if let Some((_, error_output)) = &calls.broken {
                return Err(TransportError::NotSent(error_output.clone()));
            }
            calls.last_number += 1;
            let number = calls.last_number;
            calls.waiting.retain(|_, caller| !caller.is_closed());
            calls.waiting.insert(number, caller);
            number
        };
        let exchange = async {
            connection
                .lines
                .send(pack(number, 200, request.headers(), request.body()))
                .await
                .ok()?;
            reply.await.ok()
        };
        let error_output = || {
            lock(&connection.calls)
                .broken
                .clone()
                .map(|(_, error_output)| error_output)
                .unwrap_or_default()
        };
        timeout(limit, exchange)
            .await
            .map_err(|_| TransportError::TimedOut)?
            .ok_or_else(|| TransportError::Broken(error_output()))
    }
}
