//! Starts the process of a stream, on a terminal or on pipes.

use std::io;
use std::process::Stdio;

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};
use tokio::sync::watch;

use super::terminal::Terminal;
use super::{Output, Reader, Stream, Writer};
use crate::agent::life::Agent;
use crate::protocol::stream::{ProcessOrder, Program};
use crate::util::{lock, os, process};

/// Not a login shell, whose profile would drop the job's `PATH`. A terminal type that the image does not know is replaced.
const START_SHELL: &str = r#"[ -x "$SHELL" ] || SHELL=$(command -v bash || echo /bin/sh); export SHELL
if [ -t 0 ]; then
  known=; for file in /etc/terminfo/*/"$TERM" /lib/terminfo/*/"$TERM" /usr/share/terminfo/*/"$TERM"; do [ ! -e "$file" ] || known=1; done
  [ -n "$known" ] || export TERM=xterm-256color
fi
exec "$SHELL" "$@""#;

fn argv_of(program: &Program) -> io::Result<Vec<String>> {
    let shell = |more: &[&str]| {
        ["/bin/sh", "-c", START_SHELL, "sh"]
            .iter()
            .chain(more)
            .map(|word| (*word).to_owned())
            .collect()
    };
    Ok(match program {
        Program::Shell => shell(&[]),
        Program::Line(line) => shell(&["-c", line]),
        Program::Argv(argv) => argv.clone(),
        Program::Sftp => {
            let ours = process::internal("pod", None)?;
            let words =
                [ours.get_program()].into_iter().chain(ours.get_args()).chain(["sftp".as_ref()]);
            words.map(|word| word.to_string_lossy().into_owned()).collect()
        }
    })
}

/// A process that is signalled if it is dropped while it runs.
struct Running(Child, Option<Signal>);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some((leader, signal)) =
            self.0.id().and_then(|id| Pid::from_raw(id as i32)).zip(self.1)
        {
            let _ = kill_process_group(leader, signal);
        }
    }
}

fn start_in_new_session(mut command: Command, has_terminal: bool) -> io::Result<Child> {
    // SAFETY: these are single system calls, which are safe between fork and exec. The terminal is its standard input.
    unsafe {
        command.pre_exec(move || {
            rustix::process::setsid()?;
            if has_terminal {
                rustix::process::ioctl_tiocsctty(std::os::fd::BorrowedFd::borrow_raw(0))?;
            }
            // The agent may have been started in the background, where these are ignored, and Ctrl-C would do nothing.
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP] {
                libc::signal(signal, libc::SIG_DFL);
            }
            Ok(())
        })
    };
    command.spawn()
}

impl Agent {
    pub(super) fn start_process(&self, order: &ProcessOrder) -> io::Result<Stream> {
        let mut command = {
            let memory = lock(&self.memory);
            self.machine.command(
                &argv_of(&order.program)?,
                &memory.state.spec,
                &memory.secrets.clone().unwrap_or_default(),
            )?
        };
        command.envs(order.env.iter().cloned());
        let mut terminal = None;
        if let Some((kind, size)) = &order.terminal {
            let (ours, theirs) = Terminal::open(*size)?;
            command
                .env("TERM", kind)
                .stdin(theirs.try_clone()?)
                .stdout(theirs.try_clone()?)
                .stderr(theirs);
            terminal = Some(ours);
        } else {
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let mut child = start_in_new_session(command, terminal.is_some())?;
        let (input, sources): (Writer, Vec<Reader>) =
            match (&terminal, child.stdin.take(), child.stdout.take(), child.stderr.take()) {
                (Some(ours), ..) => (Box::new(ours.clone()), vec![Box::new(ours.clone())]),
                (None, Some(input), Some(out), Some(err)) => {
                    (Box::new(input), vec![Box::new(out), Box::new(err)])
                }
                _ => return Err(io::Error::other("it has no pipes")),
            };
        let mut running = Running(child, order.ends_with_stream.then_some(Signal::TERM));
        let output = Output::new(terminal.is_some());
        let filled = output.clone();
        Ok(Stream::new(input, output, terminal, async move {
            let exited = watch::Sender::new(false);
            let fills =
                join_all(sources.into_iter().enumerate().map(|(index, source)| {
                    filled.fill_from(source, index == 1, exited.subscribe())
                }));
            let wait = async {
                let code = running.wait().await;
                exited.send_replace(true);
                code
            };
            tokio::join!(wait, fills).0
        }))
    }
}

impl Running {
    async fn wait(&mut self) -> i32 {
        self.0.wait().await.map_or(-1, os::exit_code)
    }
}
