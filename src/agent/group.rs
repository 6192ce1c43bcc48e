//! A command and the processes that it starts. Their output goes to a log.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use rustix::process::{self, Pid, kill_process, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::sync::watch;

use super::machine::{Process, Reach, Signal};
use super::sigterm::{self, Route};
use crate::protocol::log::{Log, Stream};
use crate::util::redact::Redactor;
use crate::util::{lock, os};

/// The raised score has the kernel kill the job, not the agent, when memory runs out.
const RAISE_OOM_SCORE: &str = "{ echo 500 >/proc/self/oom_score_adj; } 2>/dev/null";
/// A shell that outlives the command, and adopts its orphans, so that a daemon stays its descendant. It writes the
/// command's exit code to its standard input, which is a socket, and exits when that is closed.
const ADOPTER: &str = r#"trap : TERM INT HUP QUIT USR1 USR2; exec 3>&2 2>/dev/null
(exec "$@" </dev/null 2>&3 3>&-); code=$?
trap '' TERM INT HUP QUIT USR1 USR2; echo $code >&0; exec >/dev/null 3>&-; read -r _"#;

/// The command that runs `argv`. It must be started with [`Group::start`].
pub(super) fn command(argv: &[String], reach: Reach) -> Command {
    let rest = if reach == Reach::Descendants { ADOPTER } else { r#"exec "$@""# };
    let mut command = Command::new("/bin/sh");
    command.args(["-c", &format!("{RAISE_OOM_SCORE}; {rest}"), "sh"]).args(argv);
    command
}

/// Makes the command's shell adopt orphans. Returns our end of its socket.
fn connect_adopter(command: &mut Command) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    command.stdin(OwnedFd::from(theirs));
    // SAFETY: these are single system calls, which are safe between fork and exec.
    #[cfg(target_os = "linux")]
    unsafe {
        command.pre_exec(|| {
            // Where this is refused, descendants are still found for as long as their parents live.
            let _ = process::set_child_subreaper(Some(process::getpid()));
            Ok(())
        })
    };
    Ok(ours)
}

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

/// A running command. Its first process leads a process group.
pub(super) struct Group {
    leader: Pid,
    /// For [`Reach::Descendants`]. Closing it lets the adopting shell exit.
    adopter: Option<UnixStream>,
    /// SIGTERM goes only to the first group, whose leader passes it on in its own way.
    pub relays_sigterm: bool,
    /// The groups that have not had SIGTERM from us, each with the parent that should pass it on.
    left_to_parents: Mutex<Vec<(i32, i32)>>,
    exited: watch::Receiver<Option<i32>>,
    drained: watch::Receiver<bool>,
}

impl Group {
    pub fn start(
        mut command: Command,
        reach: Reach,
        redactor: Redactor,
        log: Arc<Log>,
    ) -> io::Result<Self> {
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let adopter =
            (reach == Reach::Descendants).then(|| connect_adopter(&mut command)).transpose()?;
        let reports = adopter
            .as_ref()
            .map(|socket| tokio::net::UnixStream::from_std(socket.try_clone()?))
            .transpose()?;
        let mut child = command.spawn()?;
        let leader = child
            .id()
            .and_then(|id| Pid::from_raw(id as i32))
            .ok_or_else(|| io::Error::other("it has no process id"))?;
        let out = copy_to_log(child.stdout.take(), Stream::Out, redactor.clone(), log.clone());
        let err = copy_to_log(child.stderr.take(), Stream::Err, redactor, log);
        let (exit, exited) = watch::channel(None);
        let (drain, drained) = watch::channel(false);
        tokio::spawn(async move {
            let reported =
                async { BufReader::new(reports?).lines().next_line().await.ok()??.parse().ok() };
            exit.send_replace(reported.await);
            let code = child.wait().await.map_or(-1, os::exit_code);
            exit.send_modify(|reported| _ = reported.get_or_insert(code));
        });
        tokio::spawn(async move {
            tokio::join!(out, err);
            drain.send_replace(true);
        });
        Ok(Self {
            leader,
            adopter,
            relays_sigterm: false,
            left_to_parents: Mutex::default(),
            exited,
            drained,
        })
    }

    /// The command's living processes, without the adopting shell.
    fn members(&self) -> Vec<os::Living> {
        let leader = self.leader.as_raw_pid();
        let (mut members, others): (Vec<_>, Vec<_>) =
            os::living().partition(|living| living.group == leader);
        if self.adopter.is_some() {
            let mut children: HashMap<i32, Vec<os::Living>> = HashMap::new();
            for living in others {
                children.entry(living.parent).or_default().push(living);
            }
            let mut next = 0;
            while let Some(parent) = members.get(next).map(|living| living.pid.as_raw_pid()) {
                members.extend(children.remove(&parent).unwrap_or_default());
                next += 1;
            }
            members.retain(|living| living.pid != self.leader);
        }
        members
    }

    fn terminate(&self) {
        let leader = self.leader.as_raw_pid();
        let mut routes = sigterm::routes(&self.members(), leader);
        // The id of an empty group may have been reused by another process.
        if self.exited.borrow().is_none() {
            routes.insert(leader, Route::Group);
        }
        for (group, route) in
            routes.into_iter().filter(|(group, _)| *group == leader || !self.relays_sigterm)
        {
            // A group that was made outside the container shows as zero.
            let Some(id) = Pid::from_raw(group) else { continue };
            match route {
                Route::Group => _ = kill_process_group(id, process::Signal::TERM),
                Route::Leader => _ = kill_process(id, process::Signal::TERM),
                Route::Parent(parent) => lock(&self.left_to_parents).push((group, parent)),
            }
        }
    }

    /// Signals the groups that were left to a parent, where `is_due` says so of that parent.
    fn terminate_rest(&self, members: &[os::Living], is_due: impl Fn(i32) -> bool) {
        for (group, _) in lock(&self.left_to_parents).extract_if(.., |(_, parent)| is_due(*parent))
        {
            if let Some(id) =
                Pid::from_raw(group).filter(|_| members.iter().any(|member| member.group == group))
            {
                let _ = kill_process_group(id, process::Signal::TERM);
            }
        }
    }

    fn kill(&self) {
        // One by one, to spare the adopting shell. A process may fork meanwhile, so look again.
        for member in (0..3).flat_map(|_| self.members()) {
            let _ = kill_process(member.pid, process::Signal::KILL);
        }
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
        loop {
            let members = self.members();
            if members.is_empty() {
                break;
            }
            self.terminate_rest(&members, |parent| {
                members.iter().all(|member| member.pid.as_raw_pid() != parent)
            });
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        // A daemon that is out of our reach may hold the pipes for ever.
        let _ = tokio::time::timeout(
            Duration::from_secs(1),
            self.drained.clone().wait_for(|drained| *drained),
        )
        .await;
    }

    fn signal(&self, signal: Signal) {
        match signal {
            Signal::Terminate => self.terminate(),
            Signal::TerminateRest => self.terminate_rest(&self.members(), |_| true),
            Signal::Kill => self.kill(),
        }
    }
}
