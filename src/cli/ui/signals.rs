//! Turns Ctrl-C, SIGTERM and a hang-up into requests that a run can act on when it is ready.

use tokio::sync::watch;

use crate::run::{Interrupts, RunHandle};

pub fn forward_to(handle: &RunHandle) {
    forward(&handle.interrupts);
}

/// Starts to catch the signals, for the runs that this process is about to start.
pub fn listen() -> watch::Sender<Interrupts> {
    let interrupts = watch::Sender::default();
    forward(&interrupts);
    interrupts
}

#[cfg(windows)]
fn forward(interrupts: &watch::Sender<Interrupts>) {
    use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close};
    let Ok(mut interrupt) = ctrl_c() else { return };
    let Ok(mut pause) = ctrl_break() else { return };
    let Ok(mut close) = ctrl_close() else { return };
    let interrupts = interrupts.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => interrupts.send_modify(|seen| seen.stops += 1),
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
        let Ok(mut signals) = signal(kind) else { continue };
        let interrupts = interrupts.clone();
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                interrupts.send_modify(|seen| {
                    if Some(kind) == hang_up { seen.hung_up = true } else { seen.stops += 1 }
                });
            }
        });
    }
}

/// Whether SIGHUP is ignored, as under `nohup`. Installing a handler would undo that.
fn ignores_hang_up() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 != 0)
}
