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

const MOST_OPEN: usize = 1024;
/// A live client polls far more often.
const FORGOTTEN_AFTER: Duration = secs(120);
const LARGEST_READ: usize = 256 << 10;

struct Ends {
    /// With how much has been written.
    writer: tokio::sync::Mutex<(OwnedWriteHalf, u64)>,
    /// With the last bytes read and their offset, which stay until the client asks for what follows them.
    reader: tokio::sync::Mutex<(OwnedReadHalf, u64, Bytes)>,
}

/// `None` once it is closed, so that a call that arrives late cannot open it again.
type Slot = (Instant, Option<Arc<OnceCell<Ends>>>);

#[derive(Default)]
pub(super) struct Tunnels(Mutex<HashMap<String, Slot>>);

impl Tunnels {
    /// Gives whether the job has closed its side, and any bytes from it.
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
        let ends = slot.get_or_try_init(|| connect(port)).await?;
        if let TunnelOp::Send { .. } = step {
            let (writer, written) = &mut *ends.writer.lock().await;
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
        let (reader, at, last) = &mut *ends.reader.lock().await;
        if offset == *at + last.len() as u64 {
            let mut data = Vec::with_capacity(LARGEST_READ);
            let read = timeout(LONG_POLL, reader.read_buf(&mut data)).await.ok().transpose()?;
            (*at, *last) = (offset, data.into());
            return Ok((read == Some(0), last.clone()));
        }
        Ok((false, if offset == *at { last.clone() } else { Bytes::new() }))
    }

    fn find(&self, id: &str, offset: u64) -> io::Result<Arc<OnceCell<Ends>>> {
        let mut slots = lock(&self.0);
        if !slots.contains_key(id) && offset == 0 {
            slots.retain(|_, (used, _)| used.elapsed() < FORGOTTEN_AFTER);
            if slots.values().filter(|(_, ends)| ends.is_some()).count() >= MOST_OPEN {
                return Err(io::Error::other(format!(
                    "the limit of {MOST_OPEN} connections is reached"
                )));
            }
            slots.insert(id.into(), (Instant::now(), Some(Arc::default())));
        }
        let slot = slots.get_mut(id).and_then(|(used, ends)| {
            *used = Instant::now();
            ends.clone()
        });
        slot.ok_or_else(|| io::Error::other("the connection is closed"))
    }
}

async fn connect(port: u16) -> io::Result<Ends> {
    let stream = match TcpStream::connect(("127.0.0.1", port)).await {
        Err(refused) => TcpStream::connect(("::1", port)).await.map_err(|_| refused)?,
        Ok(stream) => stream,
    };
    stream.set_nodelay(true)?;
    let (reader, writer) = stream.into_split();
    Ok(Ends { writer: (writer, 0).into(), reader: (reader, 0, Bytes::new()).into() })
}
