//! Connects this process's standard streams to a process on the pod.

use std::io::IsTerminal;
use std::time::Duration;

use bytes::Bytes;
use ratatui::crossterm::terminal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::protocol::log::Stream;
use crate::protocol::stream::{Destination, Input, ProcessOrder, Size};
use crate::run::viewer::streams::feed;
use crate::run::{ConnectedPod, Interrupts, RunHandle};
use crate::util::time::secs;
use crate::util::{OrFail, Result, env_var};

const LOOK_EVERY: Duration = Duration::from_millis(100);
const LOST_AFTER: Duration = secs(3);

/// While it lives, every key goes to the pod as it is pressed.
struct RawMode;

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = terminal::disable_raw_mode();
    }
}

/// Finds Enter, `~`, `.` among the keys, which leaves the shell as it does in OpenSSH.
#[derive(Default)]
struct Escape {
    is_mid_line: bool,
    holds_tilde: bool,
}

impl Escape {
    /// The keys to send, or `None` to leave.
    fn filter(&mut self, typed: &[u8]) -> Option<Vec<u8>> {
        let mut keys = Vec::new();
        for &key in typed {
            match (std::mem::take(&mut self.holds_tilde), key) {
                (true, b'.') => return None,
                (true, b'~') => keys.push(key),
                (true, _) => keys.extend([b'~', key]),
                (false, b'~') if !self.is_mid_line => self.holds_tilde = true,
                (false, _) => keys.push(key),
            }
            self.is_mid_line = !b"\r\n".contains(&key);
        }
        Some(keys)
    }
}

pub fn has_terminal() -> bool {
    std::io::stdin().is_terminal() && std::io::stdout().is_terminal()
}

fn size() -> Size {
    let (columns, rows) = terminal::size().unwrap_or((80, 24));
    Size { columns, rows }
}

/// Returns when the user leaves, or the terminal is gone.
async fn pass_keys(input: &mpsc::Sender<Input>) {
    let (mut stdin, mut typed, mut escape) =
        (tokio::io::stdin(), vec![0; 16 << 10], Escape::default());
    while let Ok(len @ 1..) = stdin.read(&mut typed).await {
        let Some(keys) = escape.filter(&typed[..len]) else { return };
        let _ = input.send(Input::Data(keys.into())).await;
    }
}

/// Passes on each new size, and says when the pod does not answer.
async fn watch_terminal(input: &mpsc::Sender<Input>, pod: &ConnectedPod, mut last: Size) {
    let mut is_lost = false;
    loop {
        sleep(LOOK_EVERY).await;
        if std::mem::replace(&mut last, size()) != last {
            let _ = input.send(Input::Resize(last)).await;
        }
        let was_lost = std::mem::replace(&mut is_lost, pod.link.failing_for() > Some(LOST_AFTER));
        if was_lost != is_lost {
            let news = if is_lost {
                "the pod does not answer; waiting for it. To leave, type Enter ~ ."
            } else {
                "the pod answers again"
            };
            let _ = tokio::io::stderr()
                .write_all(format!("\r\ngpudeploy: {news}\r\n").as_bytes())
                .await;
        }
    }
}

async fn print(mut arrived: mpsc::Receiver<(Stream, Bytes)>, reserves_stdout: bool) {
    let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
    while let Some((kind, data)) = arrived.recv().await {
        let printed = match kind == Stream::Err || reserves_stdout {
            true => stderr.write_all(&data).await.and(stderr.flush().await),
            false => stdout.write_all(&data).await.and(stdout.flush().await),
        };
        if printed.is_err() {
            return;
        }
    }
}

/// Returns the exit code, or `None` if the user left first. With `wants_terminal`, it gets one if this process has one.
pub async fn run(
    handle: &RunHandle,
    mut order: ProcessOrder,
    wants_terminal: bool,
    reserves_stdout: bool,
) -> Result<Option<i32>> {
    let pod = handle.viewer().enter_pod()?;
    let mut raw_mode = None;
    if wants_terminal && has_terminal() {
        terminal::enable_raw_mode()
            .or_fail("the terminal cannot be used", "use `gpudeploy exec -i`")?;
        raw_mode = Some(RawMode);
        order.terminal = Some((env_var("TERM").unwrap_or("xterm-256color".into()), size()));
    }
    let first_size = order.terminal.as_ref().map(|(_, size)| *size);
    let ((input, sent), (output, arrived)) = (mpsc::channel(256), mpsc::channel(64));
    let until_user_leaves = async {
        match first_size {
            Some(size) => {
                tokio::select! { () = pass_keys(&input) => {}, () = watch_terminal(&input, &pod, size) => {} }
            }
            None => {
                feed(tokio::io::stdin(), input).await;
                std::future::pending().await
            }
        }
    };
    // The stream is closed once its output is.
    let local = async {
        tokio::select! {
            () = print(arrived, reserves_stdout) => {}
            () = until_user_leaves => {}
            () = handle.interrupted(Interrupts::any) => {}
        }
    };
    let (ended, ()) = tokio::join!(
        handle.viewer().run_stream(&pod, Destination::Process(order), sent, output),
        local
    );
    drop(raw_mode);
    ended
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tilde_and_a_dot_at_the_start_of_a_line_leave() {
        let filtered = |typed: &str| {
            let mut escape = Escape::default();
            let keys: Option<Vec<Vec<u8>>> =
                typed.bytes().map(|key| escape.filter(&[key])).collect();
            keys.map(|keys| String::from_utf8(keys.concat()).unwrap())
        };
        assert_eq!(filtered("ls ~.\r~/bin\r~~.").as_deref(), Some("ls ~.\r~/bin\r~."));
        assert_eq!(filtered("ls\r~."), None);
    }
}
