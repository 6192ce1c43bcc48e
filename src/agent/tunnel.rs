//! The pod's end of `--port`: connections to the job, carried by short calls that are safe to repeat.
//!
//! Runpod's proxy cuts any call at 100 s and may hold a reply back, so a plain proxied stream would not last.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout};

use crate::protocol::{LONG_POLL, TunnelOp};
use crate::util::lock;
use crate::util::time::secs;

const MAX_CONNECTIONS: usize = 1024;
/// A connection that is unused for this long is dropped. A live client polls far more often.
const IDLE_TIMEOUT: Duration = secs(120);
const LARGEST_READ: usize = 256 << 10;

/// The two halves of one connection to the job.
struct Connection {
    /// The writing half, and the number of bytes written.
    writer: tokio::sync::Mutex<(OwnedWriteHalf, u64)>,
    /// The reading half, and the offset and bytes of the last read. They are kept until the client asks for what
    /// follows.
    reader: tokio::sync::Mutex<(OwnedReadHalf, u64, Bytes)>,
}

/// A connection and the time of its last use. It is `None` once closed, so that a late call cannot open it again.
type Slot = (Instant, Option<Arc<OnceCell<Connection>>>);

/// The open connections to the job's port, by their id.
#[derive(Default)]
pub(super) struct Tunnels(Mutex<HashMap<String, Slot>>);

impl Tunnels {
    /// Performs one step. Returns whether the job has closed its side, and any bytes from it.
    pub async fn perform(
        &self,
        step: TunnelOp,
        port: u16,
        payload: &[u8],
    ) -> io::Result<(bool, Bytes)> {
        let (id, offset) = match &step {
            TunnelOp::Send { id, offset } | TunnelOp::Receive { id, offset } => (id, *offset),
            TunnelOp::Close { id } => {
                lock(&self.0).insert(id.clone(), (Instant::now(), None));
                return Ok((true, Bytes::new()));
            }
        };
        let slot = self.find(id, offset)?;
        let connection = slot.get_or_try_init(|| connect(port)).await?;
        if let TunnelOp::Send { .. } = step {
            let (writer, written) = &mut *connection.writer.lock().await;
            while let Some(rest @ [_, ..]) =
                written.checked_sub(offset).and_then(|known| payload.get(known as usize..))
            {
                *written += writer.write(rest).await? as u64;
            }
            if payload.is_empty() {
                writer.shutdown().await?;
            }
            return Ok((false, Bytes::new()));
        }
        let (reader, at, last) = &mut *connection.reader.lock().await;
        if offset == *at + last.len() as u64 {
            let mut data = Vec::with_capacity(LARGEST_READ);
            let read = timeout(LONG_POLL, reader.read_buf(&mut data)).await.ok().transpose()?;
            *at = offset;
            *last = data.into();
            return Ok((read == Some(0), last.clone()));
        }
        Ok((false, if offset == *at { last.clone() } else { Bytes::new() }))
    }

    fn find(&self, id: &str, offset: u64) -> io::Result<Arc<OnceCell<Connection>>> {
        let mut slots = lock(&self.0);
        if !slots.contains_key(id) && offset == 0 {
            slots.retain(|_, (used, _)| used.elapsed() < IDLE_TIMEOUT);
            if slots.values().filter(|(_, connection)| connection.is_some()).count()
                >= MAX_CONNECTIONS
            {
                return Err(io::Error::other(format!(
                    "the limit of {MAX_CONNECTIONS} connections is reached"
                )));
            }
            slots.insert(id.into(), (Instant::now(), Some(Arc::default())));
        }
        let slot = slots.get_mut(id).and_then(|(used, connection)| {
            *used = Instant::now();
            connection.clone()
        });
        slot.ok_or_else(|| io::Error::other("the connection is closed"))
    }
}

async fn connect(port: u16) -> io::Result<Connection> {
    let stream = match TcpStream::connect(("127.0.0.1", port)).await {
        Err(refused) => TcpStream::connect(("::1", port)).await.map_err(|_| refused)?,
        Ok(stream) => stream,
    };
    stream.set_nodelay(true)?;
    let (reader, writer) = stream.into_split();
    Ok(Connection { writer: (writer, 0).into(), reader: (reader, 0, Bytes::new()).into() })
}
