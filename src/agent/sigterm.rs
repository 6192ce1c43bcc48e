//! Decides which of a job's processes get SIGTERM from the agent. It does no I/O.
//!
//! Every process should get it once: many programs save at the first SIGTERM, and quit at the second.

use std::collections::BTreeMap;

use crate::util::os::Living;

/// A shell's trap waits for the command that is running, and does not pass the signal on.
const SHELLS: [&str; 5] = ["sh", "dash", "bash", "ash", "zsh"];

/// How one process group gets SIGTERM.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Group,
    /// Its leader is `timeout`, which signals the rest of the group.
    Leader,
    /// It was started by this process, which handles SIGTERM, as torchrun does for its workers.
    Parent(i32),
}

/// The route to each group that `members` are in. `first` is the group of the command itself.
pub fn routes(members: &[Living], first: i32) -> BTreeMap<i32, Route> {
    let find = |pid: i32| members.iter().find(|member| member.pid.as_raw_pid() == pid);
    let route = |group: i32| {
        let Some(leader) = find(group).filter(|_| group != first) else { return Route::Group };
        match find(leader.parent) {
            Some(parent) if parent.catches_sigterm && !SHELLS.contains(&&*parent.name) => {
                Route::Parent(leader.parent)
            }
            _ if leader.name == "timeout" => Route::Leader,
            _ => Route::Group,
        }
    };
    members.iter().map(|member| (member.group, route(member.group))).collect()
}
