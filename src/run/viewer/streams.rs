//! Opens shells, commands and connections on a run's pod.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Viewer;
use crate::protocol::stream::{Destination, Input, PodStream, Sink};
use crate::protocol::{Link, LinkError};
use crate::run::ConnectedPod;
use crate::util::time::secs;
use crate::util::{Cause, Failure, Result};

impl Viewer<'_> {
    /// The run's pod for the user to work on, as the ledger has it. Nothing is sent, which saves a round trip.
    pub fn enter_pod(self) -> Result<ConnectedPod> {
        let run = self.handle.refresh();
        let pod = run.reachable_pod().and_then(|attempt| self.handle.connect(attempt));
        pod.inspect(|pod| self.note_entered(pod)).ok_or_else(|| {
            let why = if run.is_open() {
                "it is still starting".into()
            } else {
                format!("it has {}", self.how_it_ended())
            };
            Failure::provider(
                Cause::AgentUnreachable,
                format!("run {} has no pod to work on: {why}", run.id),
                "`gpudeploy ps` shows the runs that have a pod",
            )
        })
    }

    /// From now on, the pod may hold work that its job did not do.
    pub(super) fn note_entered(self, pod: &ConnectedPod) {
        let now = self.handle.now();
        if self.handle.attempt(pod.number).entered_at.is_none() {
            self.handle.update_attempt(pod.number, |pod| _ = pod.entered_at.get_or_insert(now));
        }
    }

    fn how_it_ended(self) -> String {
        self.handle
            .refresh()
            .failure
            .as_ref()
            .map_or("ended".into(), |failure| format!("ended, since {}", failure.message))
    }

    /// Waits for as long as the network is down, but not once the pod is gone.
    pub async fn while_pod_lives<T>(
        self,
        pod: &ConnectedPod,
        work: impl Future<Output = T>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = self.pod_is_gone(pod) => {
                let message = format!("the pod of run {} has {}", self.handle.run().id, self.how_it_ended());
                Err(Failure::provider(Cause::AgentUnreachable, message, "`gpudeploy ps` shows what became of the run"))
            }
        }
    }

    /// Returns the exit code, or `None` if `output` was closed first.
    pub async fn run_stream(
        self,
        pod: &ConnectedPod,
        to: Destination,
        input: mpsc::Receiver<Input>,
        output: Sink,
    ) -> Result<Option<i32>> {
        let work = async {
            let stream = tokio::select! {
                opened = PodStream::open(pod.link.clone(), to) => opened?,
                () = output.closed() => return Ok(None),
            };
            let ended = stream.carry(input, output).await;
            stream.close().await;
            ended
        };
        let next = "`gpudeploy ps` shows the runs that have a pod";
        self.while_pod_lives(pod, work).await?.map_err(|error: LinkError| {
            Failure::provider(Cause::AgentUnreachable, error.to_string(), next)
        })
    }

    /// Carries each connection to the pod's port. It follows the run to a replacement pod.
    pub async fn forward_port(self, listener: TcpListener, port: u16) -> Infallible {
        let mut connections = JoinSet::new();
        let mut has_warned = false;
        let mut pod: Option<ConnectedPod> = None;
        loop {
            tokio::select! {
                accepted = listener.accept() => {
                    // A link that is used again keeps its connections.
                    let latest = self.enter_pod().ok();
                    pod = pod.filter(|old| latest.as_ref().is_some_and(|new| new.id == old.id)).or(latest);
                    match accepted.ok().zip(pod.as_ref()) {
                        Some(((connection, _), pod)) => _ = connections.spawn(carry_connection(connection, pod.link.clone(), port)),
                        None => sleep(secs(1) / 10).await,
                    }
                }
                Some(Ok(carried)) = connections.join_next() => {
                    if let Err(error) = &carried && !has_warned {
                        self.handle.warn(&error.to_string());
                    }
                    has_warned = carried.is_err();
                }
            }
        }
    }
}

/// Gives a stream all that `source` has, and then ends its input.
pub async fn feed(mut source: impl AsyncRead + Unpin, input: mpsc::Sender<Input>) {
    let mut data = BytesMut::with_capacity(64 << 10);
    while let Ok(1..) = source.read_buf(&mut data).await {
        if input.send(Input::Data(data.split().freeze())).await.is_err() {
            return;
        }
        data.reserve(64 << 10);
    }
}

async fn carry_connection(
    connection: TcpStream,
    link: Arc<Link>,
    port: u16,
) -> Result<(), LinkError> {
    let stream = PodStream::open(link, Destination::Tcp { host: "localhost".into(), port }).await?;
    let _ = connection.set_nodelay(true);
    let (reader, mut writer) = connection.into_split();
    let ((input, sent), (output, mut arrived)) = (mpsc::channel(8), mpsc::channel(64));
    let write = async move {
        while let Some((_, data)) = arrived.recv().await {
            let data: bytes::Bytes = data;
            if writer.write_all(&data).await.is_err() {
                return;
            }
        }
    };
    let mut feeding = JoinSet::new();
    feeding.spawn(feed(reader, input));
    let (ended, ()) = tokio::join!(stream.carry(sent, output), write);
    stream.close().await;
    ended.map(drop)
}
