//! This machine's end of `--port`: a listener on loopback, whose connections reach the job through its agent.

use std::convert::Infallible;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Viewer;
use crate::ledger::Run;
use crate::protocol::{Link, LinkError, Request, TunnelOp};
use crate::util::time::secs;
use crate::util::{OrFail, Result, random_hex};

const LARGEST_SEND: usize = 256 << 10;

/// `None` for a job with no port. Done before renting, since the port may be taken.
pub async fn listen(run: &Run) -> Result<Option<TcpListener>> {
    let Some((local, remote)) = run.job.local_port.zip(run.job.on_pod.port) else {
        return Ok(None);
    };
    bind(run, local, remote, &format!("use another local port, as in --port 0:{remote}"))
        .await
        .map(Some)
}

/// Listens on loopback only. `next` says what to do if the port is taken.
pub async fn bind(run: &Run, local: u16, remote: u16, next: &str) -> Result<TcpListener> {
    // Such a job runs on this machine, so it needs its own port number.
    let is_here = run.is_rehearsal || run.job.capabilities().is_this_machine;
    let local = if is_here && local == remote { 0 } else { local };
    TcpListener::bind(("127.0.0.1", local))
        .await
        .or_fail(format_args!("could not listen on port {local}"), next)
}

impl Viewer<'_> {
    pub async fn forward(self, listener: Option<TcpListener>) -> Infallible {
        let Some(listener) = listener else { return std::future::pending().await };
        if let Ok(address) = listener.local_addr() {
            self.handle.note(&format!("The job's port is at http://{address} once it listens, for as long as this command runs."));
        }
        let mut connections = JoinSet::new();
        loop {
            let Ok((connection, _)) = listener.accept().await else {
                sleep(secs(1) / 10).await;
                continue;
            };
            // Another process may be the one that replaces a lost pod.
            let link = self
                .handle
                .refresh()
                .reachable_pod()
                .filter(|pod| pod.has_started_job())
                .and_then(|pod| Some(self.handle.connect(pod)?.link));
            connections.spawn(tunnel(connection, link));
            while connections.try_join_next().is_some() {}
        }
    }
}

async fn tunnel(mut connection: TcpStream, link: Option<Arc<Link>>) {
    let id = random_hex(8);
    let mut received = 0;
    let _ = connection.set_nodelay(true);
    let (mut reader, mut writer) = connection.split();
    let Some(link) = link else { return refuse(connection, "the job has not started").await };
    let send = async {
        let mut offset = 0;
        let mut data = Vec::with_capacity(LARGEST_SEND);
        loop {
            data.clear();
            let size = reader.read_buf(&mut data).await.unwrap_or(0);
            let sent = link
                .send_with_retry::<bool>(
                    || Request::Tunnel(TunnelOp::Send { id: id.clone(), offset }),
                    &data,
                )
                .await;
            offset += size as u64;
            if size == 0 || sent.is_err() {
                // The answer may still be on its way.
                return std::future::pending::<Infallible>().await;
            }
        }
    };
    let receive = async {
        loop {
            let (is_closed, data) = link
                .call_with_retry::<bool>(|| {
                    Request::Tunnel(TunnelOp::Receive { id: id.clone(), offset: received })
                })
                .await?;
            received += data.len() as u64;
            if writer.write_all(&data).await.is_err() || is_closed {
                return Ok::<(), LinkError>(());
            }
        }
    };
    let outcome = tokio::select! {
        never = send => match never {},
        outcome = receive => outcome,
    };
    match outcome {
        Err(error) if received == 0 => refuse(connection, &error.to_string()).await,
        _ => drop(connection),
    }
    let _ =
        timeout(secs(10), link.call::<bool>(&Request::Tunnel(TunnelOp::Close { id }), &[])).await;
}

async fn refuse(mut connection: TcpStream, why: &str) {
    let reply = format!(
        "HTTP/1.1 502 Bad Gateway\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{why}",
        why.len()
    );
    let _ = connection.write_all(reply.as_bytes()).await.and(connection.shutdown().await);
    // Closing with the request unread would reset the connection before the reply is seen.
    let _ = timeout(secs(2), tokio::io::copy(&mut connection, &mut tokio::io::sink())).await;
}
