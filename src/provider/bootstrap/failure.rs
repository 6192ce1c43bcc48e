//! Turns what went wrong inside a new container into a cause and the advice that fits it.

use super::FATAL_PREFIX;
use crate::catalog::{Catalog, FaultOf};
use crate::provider::BootFailure;
use crate::util::{Cause, Exit, Failure};

/// How `sh`, `mkdir`, `base64` and `tar` each report a write that did not fit.
const DISK_FULL: [&str; 4] = ["no space left", "quota exceeded", "wrote only", "i/o error"];

pub fn failed(cause: Cause, message: String, next: &str, is_hosts_fault: bool) -> BootFailure {
    let exit = if is_hosts_fault { Exit::Provider } else { Exit::BadInput };
    BootFailure {
        failure: Failure::new(exit, cause, message, next),
        is_hosts_fault,
        needs_cuda: None,
    }
}

pub fn refused_by_agent(why: &str) -> BootFailure {
    let next = "check that GPUDEPLOY_AGENT, if set, is the same release as this gpudeploy";
    failed(
        Cause::AgentRefused,
        format!("the pod's agent refused the connection: {why}"),
        next,
        false,
    )
}

pub fn says_disk_is_full(message: &str) -> bool {
    let message = message.to_lowercase();
    DISK_FULL.iter().any(|phrase| message.contains(phrase))
}

pub fn disk_full(detail: &str) -> BootFailure {
    failed(
        Cause::DiskFull,
        format!("the pod's disk is full, so the agent cannot start: {detail}"),
        "raise --disk, or use an image that leaves more room",
        false,
    )
}

/// The failure for a problem that the bootstrap script reported in the container's log.
pub fn of_bootstrap(problem: &str) -> BootFailure {
    if says_disk_is_full(problem) {
        return disk_full(problem);
    }
    let next = if problem.starts_with("no folder") {
        "let the image's user write and run files in /var/tmp, /tmp or $HOME, or set GPUDEPLOY_DIR in the image to a folder where it can"
    } else if problem.starts_with("it has no") {
        "add that program to the image, or use an image based on Debian or Ubuntu"
    } else {
        "use an image based on Debian or Ubuntu, for x86-64"
    };
    failed(
        Cause::ImageUnusable,
        format!("the agent cannot start in this image: {problem}"),
        next,
        false,
    )
}

/// The failure that one line of the host's log or the container's shows, if any.
pub fn of_log_line(line: &str, catalog: &Catalog) -> Option<BootFailure> {
    if let Some(problem) = line.strip_prefix(FATAL_PREFIX) {
        return Some(of_bootstrap(problem));
    }
    let known = catalog.failures.of_container(line)?;
    let needs_cuda =
        line.split_once("cuda>=").and_then(|(_, rest)| rest.split([',', ' ']).next()?.parse().ok());
    let message = format!("the container did not start: {line}");
    let failure = failed(known.cause.clone(), message, &known.fix, known.fault_of == FaultOf::Host);
    Some(BootFailure { needs_cuda, ..failure })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_problem_of_the_bootstrap_gets_its_own_advice() {
        let cases = [
            ("no folder is both writable and executable: Read-only file system", "GPUDEPLOY_DIR"),
            ("no folder is both writable and executable: No space left on device", "--disk"),
            ("no folder is both writable and executable: sh: 1: echo: echo: I/O error", "--disk"),
            ("tar: gpudeploy: Wrote only 512 of 10240 bytes", "--disk"),
            ("it has no gzip", "add that program"),
            ("Exec format error", "x86-64"),
        ];
        for (problem, advice) in cases {
            let next = of_bootstrap(problem).failure.next;
            assert!(next.contains(advice), "{problem}: {next}");
        }
    }
}
