//! The agent as a guest on a machine that is not ours to end.

use std::time::Duration;

use async_trait::async_trait;
use rustix::process::{Signal, getpid, kill_process};

use super::SelfTerminator;
use crate::util::os;

/// Every process of a pod inherits this, set to the pod's id.
pub const MARK_VARIABLE: &str = "GPUDEPLOY_POD";

/// Kills the pod's processes, but for this one: the agent's session, and whatever left it and still has the mark.
/// It runs in the pod's folder.
pub fn end_processes(id: &str) {
    let has = |pid: i32, file: &str, wanted: &str| {
        std::fs::read(format!("/proc/{pid}/{file}")).is_ok_and(|content| {
            content.split(|&byte| byte == 0).any(|entry| entry == wanted.as_bytes())
        })
    };
    // Once the agent is gone, its number may be another session's.
    let agent = std::fs::read_to_string("pid")
        .ok()
        .and_then(|pid| pid.trim().parse().ok())
        .filter(|pid| has(*pid, "cmdline", id));
    let mark = format!("{MARK_VARIABLE}={id}");
    for _ in 0..100 {
        let is_ours = |living: &os::Living| {
            agent.is_some_and(|agent| [living.session, living.pid.as_raw_pid()].contains(&agent))
                || has(living.pid.as_raw_pid(), "environ", &mark)
        };
        if os::living()
            .filter(|living| living.pid != getpid() && is_ours(living))
            .filter(|living| kill_process(living.pid, Signal::KILL).is_ok())
            .count()
            == 0
        {
            return;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Holds the pod's id.
pub struct ProcessTerminator(pub String);

#[async_trait]
impl SelfTerminator for ProcessTerminator {
    async fn can_see_pod(&self) -> bool {
        true
    }

    async fn terminate_pod(&self) -> bool {
        end_processes(&self.0);
        std::process::exit(0)
    }
}
