//! Streams: a shell, a command or a TCP connection on the pod, carried by short calls that are safe to repeat.
//!
//! Input is counted in bytes, and output in chunks. Each call says how much has arrived, so a stream outlives any
//! number of lost calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{Instant, timeout};

use super::log::Stream;
use super::{DecodeError, Link, LinkError, Request};
use crate::util::random_hex;
use crate::util::time::secs;

/// A call with no more input than this is answered within two seconds, and so is retried soon.
pub const KEYSTROKES: usize = 1 << 10;
const LARGEST_SEND: usize = 256 << 10;
const SENDS_AT_ONCE: usize = 6;
const SMALLEST_RECEIVE: u64 = 64 << 10;
pub const LARGEST_RECEIVE: u64 = 4 << 20;

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub columns: u16,
    pub rows: u16,
}

/// What a stream leads to.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Destination {
    Tcp { host: String, port: u16 },
    Process(ProcessOrder),
}

/// A process that runs in the job's folder, with its environment.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ProcessOrder {
    pub program: Program,
    /// The terminal's type and size. Without one, the process gets pipes.
    pub terminal: Option<(String, Size)>,
    pub env: Vec<(String, String)>,
    /// It gets SIGTERM if the stream is closed first. Otherwise it only loses its pipes or terminal, as under sshd.
    pub ends_with_stream: bool,
}

/// What a process runs.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Program {
    #[default]
    Shell,
    /// One line for the shell.
    Line(String),
    Argv(Vec<String>),
    Sftp,
}

/// One step of a stream.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StreamOp {
    Open(Destination),
    /// Writes the payload once all before `offset` is written. The reply has any short output that it caused.
    Send {
        offset: u64,
        is_last: bool,
        received: u64,
    },
    /// Waits for output, and returns about `most` bytes of it.
    Receive {
        received: u64,
        most: u64,
    },
    Resize(Size),
    Close,
}

/// The reply to any step. Its payload is the chunks' bytes.
#[derive(Default, Serialize, Deserialize)]
pub struct StreamReply {
    pub written: u64,
    /// The number of the first chunk. It is later than asked for if a terminal's output was dropped.
    pub first: u64,
    /// For each chunk, whether it is from stderr, and its length.
    pub chunks: Vec<(bool, usize)>,
    /// The exit code, once no output is left. A connection has 0.
    pub end: Option<i32>,
}

/// What the user gives a stream. Its input ends when the sender is dropped.
pub enum Input {
    Data(Bytes),
    Resize(Size),
}

/// Where a stream's output goes.
pub type Sink = mpsc::Sender<(Stream, Bytes)>;

/// The client's end of a stream.
pub struct PodStream {
    link: Arc<Link>,
    id: String,
    received: AtomicU64,
    delivering: Mutex<()>,
}

impl PodStream {
    pub async fn open(link: Arc<Link>, to: Destination) -> Result<Self, LinkError> {
        let stream = Self {
            link,
            id: random_hex(8),
            received: AtomicU64::new(0),
            delivering: Mutex::new(()),
        };
        match stream.call(|| StreamOp::Open(to.clone()), &[]).await {
            Err(LinkError::Refused(why)) if why == DecodeError::Unknown.to_string() => Err(
                LinkError::Refused("it is from an earlier release, which cannot do this".into()),
            ),
            opened => opened.map(|_| stream),
        }
    }

    async fn call(
        &self,
        op: impl Fn() -> StreamOp,
        payload: &[u8],
    ) -> Result<(StreamReply, Bytes), LinkError> {
        self.link
            .send_with_retry(|| Request::Stream { id: self.id.clone(), op: op() }, payload)
            .await
    }

    /// Returns the exit code, or `None` if `output` was closed first. It waits for the network for as long as it takes.
    pub async fn carry(
        &self,
        input: mpsc::Receiver<Input>,
        output: Sink,
    ) -> Result<Option<i32>, LinkError> {
        tokio::select! {
            biased;
            ended = self.receive_all(&output) => ended.map(Some),
            () = output.closed() => Ok(None),
            Err(error) = self.send_all(input, &output) => Err(error),
        }
    }

    pub async fn close(&self) {
        let request = Request::Stream { id: self.id.clone(), op: StreamOp::Close };
        let _ = timeout(secs(3), self.link.call::<StreamReply>(&request, &[])).await;
    }

    /// Passes on the chunks that no other reply has brought yet. The caller holds `delivering`.
    async fn deliver(&self, reply: &StreamReply, mut payload: Bytes, output: &Sink) {
        for (number, &(is_error, len)) in (reply.first..).zip(&reply.chunks) {
            let data = payload.split_to(len.min(payload.len()));
            if number >= self.received.load(Ordering::Relaxed) {
                let _ = output.send((if is_error { Stream::Err } else { Stream::Out }, data)).await;
                self.received.store(number + 1, Ordering::Relaxed);
            }
        }
    }

    async fn receive_all(&self, output: &Sink) -> Result<i32, LinkError> {
        let mut most = SMALLEST_RECEIVE;
        loop {
            let started = Instant::now();
            let receive = || StreamOp::Receive {
                received: self.received.load(Ordering::Relaxed),
                most: if self.link.failing_for().is_some() { SMALLEST_RECEIVE } else { most },
            };
            let (reply, payload) = self.call(receive, &[]).await?;
            if payload.len() as u64 >= SMALLEST_RECEIVE {
                let next = if started.elapsed() < secs(1) { most * 4 } else { most / 2 };
                most = next.clamp(SMALLEST_RECEIVE, LARGEST_RECEIVE);
            }
            let _delivering = self.delivering.lock().await;
            self.deliver(&reply, payload, output).await;
            if let Some(code) = reply.end {
                return Ok(code);
            }
        }
    }

    /// Several calls are on their way at once, so that no keystroke waits for the one before it.
    async fn send_all(
        &self,
        mut input: mpsc::Receiver<Input>,
        output: &Sink,
    ) -> Result<(), LinkError> {
        let mut sends = FuturesUnordered::new();
        let mut offset = 0;
        let mut is_open = true;
        loop {
            let mut next = tokio::select! {
                Some(sent) = sends.next() => {
                    sent?;
                    continue;
                }
                next = input.recv(), if is_open && sends.len() < SENDS_AT_ONCE => next,
                else => return Ok(()),
            };
            is_open = next.is_some();
            let (mut data, mut size) = (Vec::new(), None);
            while let Some(item) = next {
                match item {
                    Input::Data(more) => data.extend(more),
                    Input::Resize(new) => size = Some(new),
                }
                next = (data.len() < LARGEST_SEND).then(|| input.try_recv().ok()).flatten();
            }
            if let Some(size) = size {
                self.call(|| StreamOp::Resize(size), &[]).await?;
            }
            let len = data.len() as u64;
            if len > 0 || !is_open {
                sends.push(self.send(offset, data, !is_open, output));
            }
            offset += len;
        }
    }

    async fn send(
        &self,
        offset: u64,
        data: Vec<u8>,
        is_last: bool,
        output: &Sink,
    ) -> Result<(), LinkError> {
        loop {
            let send = || StreamOp::Send {
                offset,
                is_last,
                received: self.received.load(Ordering::Relaxed),
            };
            let (reply, payload) = self.call(send, &data).await?;
            // Input must not wait for output, which comes with the next `Receive` anyway.
            if let Ok(_delivering) = self.delivering.try_lock()
                && output.capacity() >= reply.chunks.len()
            {
                self.deliver(&reply, payload, output).await;
            }
            if reply.written >= offset + data.len() as u64 {
                return Ok(());
            }
        }
    }
}
