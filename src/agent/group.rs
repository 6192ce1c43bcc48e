//! A command and all that it starts, as one process group whose output goes to a log.

use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rustix::process::{Pid, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::watch;

use super::machine::{Process, Signal};
use crate::protocol::log::{Log, Stream};
use crate::util::os;
use crate::util::redact::Redactor;

/// Copies a pipe into the log, with secrets masked.
async fn copy_to_log(
    pipe: Option<impl AsyncRead + Unpin>,
    stream: Stream,
    mut redactor: Redactor,
    log: Arc<Log>,
) {
    let Some(mut pipe) = pipe else { return };
    let mut buffer = vec![0; 64 << 10];
    while let Ok(read @ 1..) = pipe.read(&mut buffer).await {
        log.write(stream, &redactor.feed(&buffer[..read]));
    }
    log.write(stream, &redactor.finish());
}

/// A running command, as the leader of its own process group.
pub(super) struct Group {
    group: Pid,
    exited: watch::Receiver<Option<i32>>,
    drained: watch::Receiver<bool>,
}

impl Group {
    pub fn start(
        command: &mut tokio::process::Command,
        redactor: Redactor,
        log: Arc<Log>,
    ) -> io::Result<Self> {
        let mut child = command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let group = child
            .id()
            .and_then(|id| Pid::from_raw(id as i32))
            .ok_or_else(|| io::Error::other("it has no process id"))?;
        let out = copy_to_log(child.stdout.take(), Stream::Out, redactor.clone(), log.clone());
        let err = copy_to_log(child.stderr.take(), Stream::Err, redactor, log);
        let (exit, exited) = watch::channel(None);
        let (drain, drained) = watch::channel(false);
        tokio::spawn(async move {
            exit.send_replace(Some(child.wait().await.map_or(-1, os::exit_code)))
        });
        tokio::spawn(async move {
            tokio::join!(out, err);
            drain.send_replace(true);
        });
        Ok(Self { group, exited, drained })
    }

    fn is_alive(&self) -> bool {
        os::living().any(|process| process.group == self.group.as_raw_pid())
    }
}

#[async_trait]
impl Process for Group {
    async fn exited(&self) -> i32 {
        self.exited
            .clone()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|code| *code)
            .unwrap_or(-1)
    }

    async fn emptied(&self) {
        self.exited().await;
        while self.is_alive() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        // A daemon that left the group may hold the pipes for ever.
        let _ = tokio::time::timeout(
            Duration::from_secs(1),
            self.drained.clone().wait_for(|drained| *drained),
        )
        .await;
    }

    fn signal(&self, signal: Signal) {
        let signal = if signal == Signal::Kill {
            rustix::process::Signal::KILL
        } else {
            rustix::process::Signal::TERM
        };
        // The id of an empty group may have been reused by another process.
        if self.exited.borrow().is_none() || self.is_alive() {
            let _ = kill_process_group(self.group, signal);
        }
    }
}
