//! The bootstrap: the script that is a rented pod's first process, and the variables that it reads. Anyone who can list
//! pods can read all of this, so it holds no secret.

pub mod failure;
pub mod upload;

use std::collections::BTreeMap;

use super::PodSpec;
use crate::protocol::{BOOT_DEADLINE_VARIABLE, PORT_VARIABLE, TOKEN_HASH_VARIABLE};
use crate::util::sha256_hex;

pub const DEADLINE_VARIABLE: &str = "GPUDEPLOY_DEADLINE";
/// Starts a line of the container's log that says why the agent will never start.
pub const FATAL_PREFIX: &str = "gpudeploy: fatal: ";
/// The line of the container's log that says that the image cannot run a receiver.
pub const NO_RECEIVER: &str = "gpudeploy: no perl or python3 can receive the agent";

/// A script for the job's folder that makes the container exit. Run again on the same disk, it exits 0 if the container
/// did exit.
pub const EXIT_ONCE: &str = r#"if [ -e asked ]; then [ ! -e ../exit-once ]; else : >asked; : >../exit-once; kill -KILL "$PPID"; fi"#;

/// The folders in which the agent may be installed, best first. The volume is not among them, since it outlives the
/// pod.
pub const FOLDERS: &str = r#""${GPUDEPLOY_DIR:-}" /var/tmp /tmp "${HOME:-}" /dev/shm"#;

/// The whole script, which begins with the cloud's own `prelude`.
pub fn script(prelude: &str) -> String {
    let script = without_comments(&[prelude, include_str!("bootstrap.sh")].join("\n"));
    script.lines().map(str::trim_start).collect::<Vec<_>>().join("\n").replace("@FOLDERS@", FOLDERS)
}

/// The programs that receive the agent, in perl and in Python.
pub fn receivers() -> [String; 2] {
    [include_str!("receiver.pl"), include_str!("receiver.py")].map(without_comments)
}

fn without_comments(program: &str) -> String {
    program
        .lines()
        .filter(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'))
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn environment(spec: &PodSpec) -> BTreeMap<&'static str, String> {
    let mut variables = BTreeMap::from([
        (PORT_VARIABLE, spec.port.to_string()),
        (TOKEN_HASH_VARIABLE, sha256_hex(spec.token)),
        ("GPUDEPLOY_AGENT_SHA256", spec.agent.program.sha256.clone()),
        ("GPUDEPLOY_AGENT_SIZE", spec.agent.program.data.len().to_string()),
        (BOOT_DEADLINE_VARIABLE, (spec.boot_deadline.secs() + 1).to_string()),
        (DEADLINE_VARIABLE, spec.name.deadline.secs().to_string()),
    ]);
    if let Some(libraries) = &spec.agent.libraries {
        variables.insert("GPUDEPLOY_LIBC_SHA256", libraries.sha256.clone());
        variables.insert("GPUDEPLOY_LIBC_SIZE", libraries.data.len().to_string());
    }
    variables.extend(spec.candidate.min_cuda.map(|cuda| ("GPUDEPLOY_MIN_CUDA", cuda.to_string())));
    variables
}
