//! Terminates a pod on the user's own machine, by killing its processes. The machine keeps running.

use std::time::Duration;

use async_trait::async_trait;
use rustix::process::{Signal, getpid, kill_process};

use super::SelfTerminator;
use crate::util::os;

/// Every process of a pod inherits this, set to the pod's id.
pub const MARK_VARIABLE: &str = "GPUDEPLOY_POD";

/// Kills the pod's processes, except this one: the agent's Unix session, and any process that left it but still has
/// [`MARK_VARIABLE`]. It must run in the pod's folder.
pub fn end_processes(id: &str) {
    // Once the agent is gone, its process id may be reused by another session.
    let agent =
        std::fs::read_to_string("pid").ok().and_then(|pid| pid.trim().parse().ok()).filter(|pid| {
            os::living()
                .any(|living| living.pid.as_raw_pid() == *pid && living.has_in("cmdline", id))
        });
    let mark = format!("{MARK_VARIABLE}={id}");
    for _ in 0..100 {
        let is_ours = |living: &os::Living| {
            agent.is_some_and(|agent| [living.session, living.pid.as_raw_pid()].contains(&agent))
                || living.has_in("environ", &mark)
        };
        let mut killed_any = false;
        for process in os::living().filter(|living| living.pid != getpid() && is_ours(living)) {
            killed_any |= kill_process(process.pid, Signal::KILL).is_ok();
        }
        if !killed_any {
            return;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The [`SelfTerminator`] for the user's own machines. It holds the pod's id.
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
