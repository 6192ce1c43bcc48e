//! An SSH server that runs on this machine, behind OpenSSH's `ProxyCommand`. Each channel becomes a stream on the pod.
//!
//! It speaks only to the process that started it, so it asks for no login, and its host key is of no importance.
//! What protects the pod is the run's token, which only this user can read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use russh::keys::PrivateKey;
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session};
use russh::{
    Channel, ChannelId, ChannelMsg, ChannelOpenFailure, ChannelReadHalf, ChannelWriteHalf, Pty,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::protocol::Link;
use crate::protocol::log::Stream;
use crate::protocol::stream::{Destination, Input, PodStream, ProcessOrder, Program, Size};
use crate::util::time::secs;

/// SSH's own exit code for a failure of the connection.
const CONNECTION_FAILED: u32 = 255;
/// While one channel waits for the pod, the whole connection does. So it never waits longer than this.
const LONGEST_HOLD: Duration = Duration::from_millis(200);

struct Server {
    link: Arc<Link>,
    /// Each channel's task holds a clone, so that the end of them all can be awaited.
    working: mpsc::Sender<()>,
}

/// Serves one SSH client until it leaves.
pub async fn serve(link: Arc<Link>, client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
    let seed = *blake3::hash(crate::util::random_hex(32).as_bytes()).as_bytes();
    let mut config = Config::default();
    config.keys = vec![PrivateKey::from(Ed25519Keypair::from_seed(&seed))];
    config.inactivity_timeout = None;
    config.auth_rejection_time = Duration::ZERO;
    let (working, mut all_done) = mpsc::channel(1);
    let served = async {
        russh::server::run_stream(Arc::new(config), client, Server { link, working }).await?.await
    };
    if let Err(error) = served.await {
        tracing::info!("the SSH connection ended: {error}");
    }
    // The channels close their streams.
    let _ = timeout(secs(3), all_done.recv()).await;
}

fn size(columns: u32, rows: u32) -> Size {
    Size { columns: columns as u16, rows: rows as u16 }
}

/// Reads a session's requests up to the one that starts its program.
async fn read_order(channel: &mut Channel<Msg>) -> Option<ProcessOrder> {
    let mut order = ProcessOrder::default();
    loop {
        order.program = match channel.wait().await? {
            ChannelMsg::RequestShell { .. } => Program::Shell,
            ChannelMsg::Exec { command, .. } => {
                Program::Line(String::from_utf8_lossy(&command).into())
            }
            ChannelMsg::RequestSubsystem { name, .. } if name == "sftp" => Program::Sftp,
            ChannelMsg::RequestPty { term, col_width, row_height, .. } => {
                order.terminal = Some((term, size(col_width, row_height)));
                continue;
            }
            // The image may not have the user's locale, and every shell would say so.
            ChannelMsg::SetEnv { variable_name: name, variable_value: value, .. }
                if name != "LANG" && !name.starts_with("LC_") =>
            {
                order.env.push((name, value));
                continue;
            }
            _ => continue,
        };
        return Some(order);
    }
}

/// Returns when the client closes the channel.
async fn pass_input(mut from: ChannelReadHalf, to: mpsc::Sender<Input>) {
    let mut to = Some(to);
    // `None` stands for the end of the input.
    let mut waiting: VecDeque<Option<Input>> = VecDeque::new();
    loop {
        let is_behind = !waiting.is_empty();
        let next_message = async {
            if is_behind {
                sleep(LONGEST_HOLD).await;
            }
            from.wait().await
        };
        let room = async { to.clone()?.reserve_owned().await.ok() };
        tokio::select! {
            biased;
            room = room, if is_behind => match (room, waiting.pop_front().flatten()) {
                (Some(room), Some(input)) => _ = room.send(input),
                _ => to = None,
            },
            message = next_message => match message {
                Some(ChannelMsg::Data { data }) => waiting.push_back(Some(Input::Data(data))),
                Some(ChannelMsg::WindowChange { col_width, row_height, .. }) => waiting.push_back(Some(Input::Resize(size(col_width, row_height)))),
                Some(ChannelMsg::Eof) => waiting.push_back(None),
                Some(ChannelMsg::Close) | None => return,
                Some(_) => {}
            },
        }
    }
}

async fn bridge(
    stream: PodStream,
    from: ChannelReadHalf,
    to: &ChannelWriteHalf<Msg>,
) -> Result<Option<i32>, String> {
    let ((input, sent), (output, mut arrived)) = (mpsc::channel(16), mpsc::channel(64));
    let pass_output = async move {
        while let Some((kind, data)) = arrived.recv().await {
            let data: bytes::Bytes = data;
            let passed = if kind == Stream::Err {
                to.extended_data_bytes(1, data).await
            } else {
                to.data_bytes(data).await
            };
            if passed.is_err() {
                return;
            }
        }
    };
    let ended = tokio::select! {
        (ended, ()) = async { tokio::join!(stream.carry(sent, output), pass_output) } => ended,
        () = pass_input(from, input) => Ok(None),
    };
    // Before the stream is closed, so that the client does not wait for that round trip.
    let _ = to.eof().await;
    if let Ok(Some(code)) = ended {
        let _ = to.exit_status(code as u32).await;
    }
    if ended.is_ok() {
        let _ = to.close().await;
    }
    stream.close().await;
    ended.map_err(|error| error.to_string())
}

async fn fail(to: &ChannelWriteHalf<Msg>, why: String) {
    let _ = to.extended_data_bytes(1, format!("gpudeploy: {why}\r\n")).await;
    let _ = to.exit_status(CONNECTION_FAILED).await.and(to.close().await);
}

impl Server {
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let working = self.working.clone();
        tokio::spawn(async move {
            work.await;
            drop(working);
        });
    }
}

impl Handler for Server {
    type Error = russh::Error;

    async fn auth_none(&mut self, _: &str) -> Result<Auth, Self::Error> {
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        mut channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        let link = self.link.clone();
        self.spawn(async move {
            reply.accept().await;
            let Some(order) = read_order(&mut channel).await else { return };
            let (from, to) = channel.split();
            let ended = match PodStream::open(link, Destination::Process(order)).await {
                Ok(stream) => bridge(stream, from, &to).await,
                Err(error) => Err(error.to_string()),
            };
            if let Err(why) = ended {
                fail(&to, why).await;
            }
        });
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        let (link, destination) =
            (self.link.clone(), Destination::Tcp { host: host.into(), port: port as u16 });
        self.spawn(async move {
            let Ok(stream) = PodStream::open(link, destination).await else {
                return reply.reject(ChannelOpenFailure::ConnectFailed).await;
            };
            reply.accept().await;
            let (from, to) = channel.split();
            if bridge(stream, from, &to).await.is_err() {
                let _ = to.close().await;
            }
        });
        Ok(())
    }

    async fn pty_request(
        &mut self,
        id: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(id)
    }

    async fn env_request(
        &mut self,
        id: ChannelId,
        _: &str,
        _: &str,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(id)
    }

    async fn shell_request(
        &mut self,
        id: ChannelId,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(id)
    }

    async fn exec_request(
        &mut self,
        id: ChannelId,
        _: &[u8],
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(id)
    }

    async fn subsystem_request(
        &mut self,
        id: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        if name == "sftp" { session.channel_success(id) } else { session.channel_failure(id) }
    }
}
