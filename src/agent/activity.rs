//! Tells work on a dev pod from an editor or a shell that was left open.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use crate::util::os::{self, Living};
use crate::util::time::secs;

/// Editors and WebSockets send a few bytes every 5 to 30 seconds, to show that they are there.
const LARGEST_HEARTBEAT: usize = 64;
const SHORTEST_HEARTBEAT: Duration = secs(3);
/// Of one core. An editor's server that waits uses far less.
pub const BUSY_CPU_SHARE: f64 = 0.15;

/// The data of one direction of a connection.
#[derive(Default)]
pub struct Traffic {
    last: Option<Instant>,
}

impl Traffic {
    pub fn is_work(&mut self, bytes: usize, now: Instant) -> bool {
        bytes > 0
            && (self.last.replace(now).is_some_and(|last| now - last < SHORTEST_HEARTBEAT)
                || bytes > LARGEST_HEARTBEAT)
    }
}

/// The processes that were started with this run's environment, and their descendants, which may have changed theirs.
pub fn processes_of(run: &str) -> Vec<Living> {
    let mark = format!("GPUDEPLOY_RUN={run}");
    let (mut ours, mut others): (Vec<_>, Vec<_>) =
        os::living().partition(|living| living.has_in("environ", &mark));
    let mut parents: HashSet<i32> = ours.iter().map(|living| living.pid.as_raw_pid()).collect();
    while !parents.is_empty() {
        let children: Vec<_> =
            others.extract_if(.., |living| parents.contains(&living.parent)).collect();
        parents = children.iter().map(|living| living.pid.as_raw_pid()).collect();
        ours.extend(children);
    }
    ours
}

/// Whether it is a shell with no script, a stream's own shell, or tmux. Without it, its programs would get SIGHUP before they had saved.
pub fn holds_terminal(living: &Living) -> bool {
    let has_no_script = || {
        let line =
            std::fs::read(format!("/proc/{}/cmdline", living.pid.as_raw_pid())).unwrap_or_default();
        line.split(|&byte| byte == 0).skip(1).all(|word| word.is_empty() || word.starts_with(b"-"))
    };
    let is_shell = ["sh", "bash", "dash", "zsh", "fish"].contains(&living.name.as_str());
    let is_ours = living.parent == std::process::id() as i32;
    is_shell && (is_ours || has_no_script())
        || living.name.starts_with("tmux")
        || living.name == "screen"
}

/// The CPU time of each process at the last look.
#[derive(Default)]
pub struct CpuMeter(HashMap<i32, Duration>);

impl CpuMeter {
    pub fn time_since_last_look(&mut self, processes: &[Living]) -> Duration {
        let now: HashMap<i32, Duration> =
            processes.iter().map(|living| (living.pid.as_raw_pid(), living.cpu_time)).collect();
        let used = now
            .iter()
            .map(|(pid, time)| time.saturating_sub(self.0.get(pid).copied().unwrap_or_default()))
            .sum();
        self.0 = now;
        used
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_small_and_rare_messages_are_heartbeats() {
        let (start, mut traffic) = (Instant::now(), Traffic::default());
        let seen = [(0, 13), (5, 13), (6, 0), (10, 13), (11, 1), (20, 500)]
            .map(|(at, bytes)| traffic.is_work(bytes, start + secs(at)));
        assert_eq!(seen, [false, false, false, false, true, true]);
    }
}
