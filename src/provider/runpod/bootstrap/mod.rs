//! The bootstrap: the script that is a pod's first process, and the variables that it reads. Anyone who can list pods
//! can read all of this, so it holds no secret.

use std::collections::BTreeMap;

use super::account::{API, URL_VARIABLE};
use crate::protocol::{BOOT_DEADLINE_VARIABLE, PORT_VARIABLE, TOKEN_HASH_VARIABLE};
use crate::provider::{Endpoint, PodSpec};
use crate::util::sha256_hex;

pub const DEADLINE_VARIABLE: &str = "GPUDEPLOY_DEADLINE";
/// Starts a line of the container's log that says why the agent will never start.
pub const FATAL_PREFIX: &str = "gpudeploy: fatal: ";
/// The line of the container's log that says that the agent can be uploaded only through exec.
pub const NO_RECEIVER: &str = "gpudeploy: no perl or python3 can receive the agent";

/// A script that prints `receiver` if the image can run one, and `libc` if it could not start the agent.
pub const EXEC_SURVEY: &str = "if command -v perl >/dev/null || command -v python3 >/dev/null; then echo receiver; fi; if [ -e wants-libc ]; then echo libc; fi";
pub const EXEC_BEGIN: &str = "rm -f part-*";
pub const EXEC_FINISH: &str = "cat part-* >joined && : >by-exec && mv joined bundle && rm part-*";

/// A script for the agent to run in the job's folder. It exits 0 if the agent came through the receiver, and not
/// through exec.
pub const CAME_BY_RECEIVER: &str = "[ ! -e ../by-exec ]";
/// A script for the same folder that makes the container exit. Run again on the same disk, it exits 0 if the container
/// did exit.
pub const EXIT_ONCE: &str = r#"if [ -e asked ]; then [ ! -e ../exit-once ]; else : >asked; : >../exit-once; kill -KILL "$PPID"; fi"#;

/// The folders in which the agent may be installed, best first. The volume is not among them, since it outlives the
/// pod.
const FOLDERS: &str = r#""${GPUDEPLOY_DIR:-}" /var/tmp /tmp "${HOME:-}" /dev/shm"#;

/// The start command. Runpod's users report a limit of 4,000 characters, so the receivers travel in variables.
pub fn script() -> String {
    without_comments(include_str!("bootstrap.sh")).replace("@FOLDERS@", FOLDERS)
}

/// The programs that receive the agent, by the variable that the script reads each from.
pub fn receivers() -> [(&'static str, String); 2] {
    [
        ("GPUDEPLOY_PERL_RECEIVER", without_comments(include_str!("receiver.pl"))),
        ("GPUDEPLOY_PYTHON_RECEIVER", without_comments(include_str!("receiver.py"))),
    ]
}

fn without_comments(program: &str) -> String {
    program
        .lines()
        .filter(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'))
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn environment(spec: &PodSpec, endpoint: &Endpoint) -> BTreeMap<&'static str, String> {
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
    variables.extend(receivers());
    variables.extend(spec.candidate.min_cuda.map(|cuda| ("GPUDEPLOY_MIN_CUDA", cuda.to_string())));
    variables.extend((endpoint.api != API).then(|| (URL_VARIABLE, endpoint.api.clone())));
    variables
}

/// Wraps a script for exec, so that it runs in the folder that the bootstrap chose, and fails until there is one.
pub fn in_folder(script: &str) -> String {
    format!(
        r#"for base in {FOLDERS}; do for dir in "$base"/gpudeploy-${{RUNPOD_POD_ID:-*}}; do if [ -e "$dir/chosen" ]; then cd "$dir" && {{ {script}; }}; exit; fi; done; done; exit 1"#
    )
}

/// A script that decodes the variables `P0`, `P1`, … into one numbered part of the agent.
pub fn exec_part(values: usize) -> String {
    let all: String = (0..values).map(|index| format!(" \"$P{index}\"")).collect();
    format!(r#"printf %s{all} | base64 -d >"new-$$" && mv "new-$$" "part-$OFFSET""#)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_start_command_and_each_receiver_are_under_4000_characters() {
        // Runpod stores the entrypoint and the command together, as JSON.
        let stored = serde_json::json!({ "entrypoint": ["/bin/sh", "-c"], "cmd": [script()] });
        assert!(stored.to_string().len() < 4000, "{}", stored.to_string().len());
        for (name, program) in receivers() {
            assert!(script().contains(name) && program.len() < 4000, "{name}: {}", program.len());
            // Runpod would take this for the name of a secret.
            assert!(!program.contains("{{"), "{name}");
        }
    }
}
