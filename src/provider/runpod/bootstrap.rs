//! Runpod's start command and variables, and the scripts that upload the agent through its exec call.

use std::collections::BTreeMap;

use super::account::{API, URL_VARIABLE};
use crate::provider::bootstrap::{self, FOLDERS};
use crate::provider::{Endpoint, PodSpec};

/// A script that prints `receiver` if the image can run one, and `libc` if it could not start the agent.
pub const EXEC_SURVEY: &str = "if command -v perl >/dev/null || command -v python3 >/dev/null; then echo receiver; fi; if [ -e wants-libc ]; then echo libc; fi";
pub const EXEC_BEGIN: &str = "rm -f part-*";
pub const EXEC_FINISH: &str = "cat part-* >joined && : >by-exec && mv joined bundle && rm part-*";

/// A script for the agent to run in the job's folder. It exits 0 if the agent came through the receiver, and not
/// through exec.
pub const CAME_BY_RECEIVER: &str = "[ ! -e ../by-exec ]";
/// The start command. Runpod's users report a limit of 4,000 characters, so the receivers travel in variables.
pub fn script() -> String {
    bootstrap::script(include_str!("prelude.sh"))
}

/// The programs that receive the agent, by the variable that the script reads each from.
pub fn receivers() -> [(&'static str, String); 2] {
    let [perl, python] = bootstrap::receivers();
    [("GPUDEPLOY_PERL_RECEIVER", perl), ("GPUDEPLOY_PYTHON_RECEIVER", python)]
}

pub fn environment(spec: &PodSpec, endpoint: &Endpoint) -> BTreeMap<&'static str, String> {
    let mut variables = bootstrap::environment(spec);
    variables.extend(receivers());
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
