//! Turns Ctrl-C, SIGTERM and a hang-up into requests that a run can act on in its own time.

use tokio::sync::watch;

use crate::run::{Interrupts, RunHandle};

pub fn forward_to(handle: &RunHandle) {
    forward(&handle.interrupts);
}

/// For the runs that this process is about to start.
pub fn listen() -> watch::Sender<Interrupts> {
    let interrupts = watch::Sender::default();
    forward(&interrupts);
    interrupts
}

#[cfg(windows)]
fn forward(interrupts: &watch::Sender<Interrupts>) {
    use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close};
    let (Ok(mut c), Ok(mut pause), Ok(mut close)) = (ctrl_c(), ctrl_break(), ctrl_close()) else {
        return;
    };
    let interrupts = interrupts.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = c.recv() => interrupts.send_modify(|seen| seen.stops += 1),
                _ = pause.recv() => interrupts.send_modify(|seen| seen.stops += 1),
                _ = close.recv() => interrupts.send_modify(|seen| seen.hung_up = true),
            }
        }
    });
}

#[cfg(unix)]
fn forward(interrupts: &watch::Sender<Interrupts>) {
    use tokio::signal::unix::{SignalKind, signal};
    let hang_up = (!ignores_hang_up()).then(SignalKind::hangup);
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::quit()]
        .into_iter()
        .chain(hang_up)
    {
        let (Ok(mut signals), interrupts) = (signal(kind), interrupts.clone()) else {
            continue;
        };
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                interrupts.send_modify(|seen| {
                    if Some(kind) == hang_up { seen.hung_up = true } else { seen.stops += 1 }
                });
            }
        });
    }
}

/// As under `nohup`, whose whole point a handler of ours would undo.
fn ignores_hang_up() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 != 0)
}
