//! The pod's end of the streams: shells, commands and TCP connections. Nothing that they carry is stored.

mod buffer;
mod process;
pub mod sftp;
mod terminal;
mod warnings;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, OnceCell, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use self::buffer::Buffer;
use self::terminal::Terminal;
use super::activity::Traffic;
use super::life::Agent;
use crate::protocol::stream::{Destination, KEYSTROKES, StreamOp, StreamReply};
use crate::protocol::{LONG_POLL, LinkError};
use crate::util::lock;
use crate::util::time::secs;

const MOST_STREAMS: usize = 256;
/// A stream that no client has asked about for this long is closed, unless it has a terminal.
const ABANDONED: Duration = secs(900);
/// A terminal whose client has been away for this long drops its oldest output, so that its programs go on.
const AWAY: Duration = secs(5);
/// How long the reply to a keystroke waits for its echo.
const ECHO: Duration = Duration::from_millis(15);
const LONGEST_ECHO: u64 = 8 << 10;
/// How long to wait for the output of what a process has left in the background.
const LAST_OUTPUT: Duration = Duration::from_millis(300);

type Reader = Box<dyn AsyncRead + Send + Unpin>;
type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// The output of a stream, which its tasks fill and its calls empty.
struct Output {
    buffer: watch::Sender<Buffer>,
    last_call: Mutex<Instant>,
    traffic: Mutex<Traffic>,
    may_drop: bool,
}

/// One open stream. Dropping it stops its tasks, and closes its pipes, terminal or socket.
struct Stream {
    input: tokio::sync::Mutex<Option<Writer>>,
    /// All of the input counts as written once nothing reads it any more.
    written: watch::Sender<u64>,
    input_traffic: Mutex<Traffic>,
    output: Arc<Output>,
    terminal: Option<Terminal>,
    _tasks: JoinSet<()>,
}

/// When a stream was last asked about, and the stream. It is `None` once closed, so that a late call cannot open it again.
type Slot = (Instant, Option<Arc<OnceCell<Stream>>>);

/// The pod's streams, by their ids.
#[derive(Default)]
pub(super) struct Streams {
    slots: Mutex<HashMap<String, Slot>>,
    opened: Notify,
}

impl Output {
    fn new(may_drop: bool) -> Arc<Self> {
        Arc::new(Self {
            buffer: watch::Sender::default(),
            last_call: Mutex::new(Instant::now()),
            traffic: Mutex::default(),
            may_drop,
        })
    }

    async fn until_there_is_room(&self) {
        let mut changes = self.buffer.subscribe();
        while self.buffer.borrow().is_full() {
            if self.may_drop && lock(&self.last_call).elapsed() > AWAY {
                self.buffer.send_modify(Buffer::drop_oldest);
            } else {
                let _ = timeout(secs(1), changes.changed()).await;
            }
        }
    }

    /// Reads to the source's end, or until it has been silent for a moment after `exited` was set.
    async fn fill_from(
        &self,
        mut source: Reader,
        is_error: bool,
        mut exited: watch::Receiver<bool>,
    ) {
        let mut data = vec![0; 64 << 10];
        let mut patience = LAST_OUTPUT;
        loop {
            self.until_there_is_room().await;
            let (started, has_exited) = (Instant::now(), *exited.borrow());
            let gives_up = async {
                drop(exited.wait_for(|exited| *exited).await);
                sleep(patience).await;
            };
            let read = tokio::select! { biased; read = source.read(&mut data) => read, () = gives_up => return };
            let Ok(len @ 1..) = read else { return };
            self.buffer.send_modify(|buffer| buffer.push(is_error, &data[..len]));
            if has_exited {
                patience = patience.saturating_sub(started.elapsed());
            }
        }
    }
}

impl Stream {
    fn new(
        input: Writer,
        output: Arc<Output>,
        terminal: Option<Terminal>,
        work: impl Future<Output = i32> + Send + 'static,
    ) -> Self {
        let mut tasks = JoinSet::new();
        let ended = output.clone();
        tasks.spawn(async move {
            let code = work.await;
            ended.buffer.send_modify(|buffer| buffer.end = Some(code));
        });
        Self {
            input: Some(input).into(),
            written: watch::Sender::new(0),
            input_traffic: Mutex::default(),
            output,
            terminal,
            _tasks: tasks,
        }
    }

    async fn connect(host: &str, port: u16) -> Result<Self, String> {
        let describe = |error: io::Error| match error.kind() {
            io::ErrorKind::ConnectionRefused => LinkError::NotListening(port).to_string(),
            _ => format!("port {port}: {error}"),
        };
        // A bare image has no /etc/hosts.
        let hosts = if host == "localhost" { vec!["127.0.0.1", "::1"] } else { vec![host] };
        let mut connected = Err(String::new());
        for host in hosts {
            let tried = timeout(secs(15), TcpStream::connect((host, port)))
                .await
                .unwrap_or_else(|late| Err(late.into()));
            connected = tried.map_err(|error| {
                connected.err().filter(|first| !first.is_empty()).unwrap_or_else(|| describe(error))
            });
            if connected.is_ok() {
                break;
            }
        }
        let connection = connected?;
        let _ = connection.set_nodelay(true);
        let (reader, writer) = connection.into_split();
        let output = Output::new(false);
        let filled = output.clone();
        Ok(Self::new(Box::new(writer), output, None, async move {
            let never = watch::Sender::new(false);
            filled.fill_from(Box::new(reader), false, never.subscribe()).await;
            0
        }))
    }

    /// It is safe to cancel, since each byte is counted as it is written.
    async fn write(&self, offset: u64, payload: &[u8], is_last: bool) {
        drop(self.written.subscribe().wait_for(|written| *written >= offset).await);
        let mut input = self.input.lock().await;
        let unwritten = || {
            usize::try_from(*self.written.borrow() - offset)
                .ok()
                .and_then(|known| payload.get(known..))
        };
        while let Some((writer, rest @ [_, ..])) = input.as_mut().zip(unwritten()) {
            match writer.write(rest).await {
                Ok(len @ 1..) => self.written.send_modify(|written| *written += len as u64),
                _ => _ = self.written.send_replace(u64::MAX),
            }
        }
        if is_last {
            // Dropping it closes a pipe or the sending side of a socket. A terminal stays open.
            input.take();
        }
    }

    async fn until_news(&self, chunks: u64, wait: Duration) {
        let mut changes = self.output.buffer.subscribe();
        let _ =
            timeout(wait, async { drop(changes.wait_for(|buffer| buffer.has_news(chunks)).await) })
                .await;
    }

    /// Waits for output after the first `received` chunks, which are then forgotten.
    async fn read(&self, received: u64, most: u64, wait: Duration) -> (StreamReply, Bytes) {
        let buffer = &self.output.buffer;
        buffer.send_if_modified(|buffer| buffer.forget_before(received));
        self.until_news(received, wait).await;
        let mut reply = Default::default();
        buffer.send_if_modified(|buffer| {
            reply = buffer.read(received, most);
            false
        });
        reply
    }
}

impl Streams {
    fn all(&self) -> Vec<Arc<OnceCell<Stream>>> {
        lock(&self.slots).values().filter_map(|(_, stream)| stream.clone()).collect()
    }

    fn find(&self, id: &str, may_be_new: bool) -> Result<Arc<OnceCell<Stream>>, String> {
        let mut slots = lock(&self.slots);
        if may_be_new && !slots.contains_key(id) {
            let has_terminal = |stream: &Arc<OnceCell<Stream>>| {
                stream.get().is_some_and(|open| {
                    open.terminal.is_some() && open.output.buffer.borrow().end.is_none()
                })
            };
            slots.retain(|_, (used, stream)| {
                used.elapsed() < ABANDONED || stream.as_ref().is_some_and(has_terminal)
            });
            if slots.values().filter(|(_, stream)| stream.is_some()).count() >= MOST_STREAMS {
                return Err(format!(
                    "the limit of {MOST_STREAMS} shells and connections is reached"
                ));
            }
            slots.insert(id.into(), (Instant::now(), Some(Arc::default())));
        }
        let found = slots.get_mut(id).and_then(|(used, stream)| {
            *used = Instant::now();
            stream.clone()
        });
        found.ok_or_else(|| "it has been closed, or the container was restarted".into())
    }

    fn close(&self, id: &str) {
        let closed = lock(&self.slots).insert(id.into(), (Instant::now(), None));
        // A waiting `Receive` holds the stream too.
        if let Some(stream) = closed.as_ref().and_then(|(_, stream)| stream.as_ref()?.get()) {
            stream.output.buffer.send_modify(|buffer| _ = buffer.end.get_or_insert(-1));
        }
    }
}

impl Agent {
    pub(super) async fn stream(
        &self,
        id: &str,
        op: StreamOp,
        payload: &[u8],
    ) -> Result<(StreamReply, Bytes), String> {
        if let StreamOp::Close = op {
            self.streams.close(id);
            return Ok(Default::default());
        }
        let cell = self.streams.find(id, matches!(op, StreamOp::Open(_)))?;
        if let StreamOp::Open(to) = &op {
            cell.get_or_try_init(|| self.open(to))
                .await
                .inspect_err(|_| _ = lock(&self.streams.slots).remove(id))?;
            self.streams.opened.notify_one();
            self.mark_busy();
        }
        let stream = cell.get().ok_or("it is not open")?;
        *lock(&stream.output.last_call) = Instant::now();
        let (reply, data) = match op {
            StreamOp::Send { offset, is_last, received } => {
                if stream.terminal.is_some()
                    || lock(&stream.input_traffic).is_work(payload.len(), Instant::now())
                {
                    self.mark_busy();
                }
                let is_small = payload.len() <= KEYSTROKES;
                // With fast typing, the echo of the key before is still unconfirmed, and must not count as this one's.
                let echo = stream.output.buffer.borrow().next();
                let _ = timeout(
                    secs(if is_small { 2 } else { 15 }),
                    stream.write(offset, payload, is_last),
                )
                .await;
                match is_small
                    && stream.terminal.is_some()
                    && stream.output.buffer.borrow().is_within(LONGEST_ECHO)
                {
                    true => {
                        stream.until_news(echo, ECHO).await;
                        stream.read(received, LONGEST_ECHO, Duration::ZERO).await
                    }
                    false => Default::default(),
                }
            }
            StreamOp::Receive { received, most } => {
                let (reply, data) = stream.read(received, most, LONG_POLL).await;
                // What a terminal prints shows only that a program such as `top` is running.
                if stream.terminal.is_none()
                    && lock(&stream.output.traffic).is_work(data.len(), Instant::now())
                {
                    self.mark_busy();
                }
                (reply, data)
            }
            StreamOp::Resize(size) => {
                stream.terminal.iter().for_each(|terminal| terminal.resize(size));
                Default::default()
            }
            StreamOp::Open(_) | StreamOp::Close => Default::default(),
        };
        Ok((StreamReply { written: *stream.written.borrow(), ..reply }, data))
    }

    async fn open(&self, to: &Destination) -> Result<Stream, String> {
        match to {
            Destination::Tcp { host, port } => Stream::connect(host, *port).await,
            Destination::Process(order) => self
                .start_process(order)
                .map_err(|error| format!("the command could not be started: {error}")),
        }
    }
}
