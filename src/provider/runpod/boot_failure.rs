//! Turns what went wrong inside a new container into a cause and the advice that fits it.

use super::error::ApiError;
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

/// The reason why Runpod will not run commands in a pod whose container is running.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoExec {
    OnThisHost,
    ForThisKey,
    /// Runpod also answers this for about 30 seconds after a create.
    PodNotFound,
}

impl NoExec {
    /// Returns `None` for an error that may be temporary.
    pub fn of(error: &ApiError) -> Option<Self> {
        match error {
            ApiError::Refused { status: 401 | 403, .. } => Some(Self::ForThisKey),
            ApiError::Refused { status: 404, .. } => Some(Self::PodNotFound),
            // A 503 from a gateway in between says nothing about the host.
            ApiError::Unclear(message) if message.starts_with("503") => {
                (!message.ends_with(super::api::NOT_FROM_API)).then_some(Self::OnThisHost)
            }
            _ => None,
        }
    }

    /// The failure for a pod that has no exec, and whose image cannot run a receiver either.
    pub fn failure(self) -> BootFailure {
        let (why, next) = match self {
            Self::OnThisHost => {
                ("this host does not support it", "add perl or python3 to the image")
            }
            Self::ForThisKey => (
                "this API key may not use it",
                "add perl or python3 to the image, or use a key with full read and write access",
            ),
            Self::PodNotFound => (
                "it does not find this pod, as happens on team accounts",
                "add perl or python3 to the image",
            ),
        };
        let message = format!(
            "the agent cannot be sent to the pod: the image has no working perl or python3 to receive it, and Runpod's exec call cannot be used because {why}"
        );
        failed(Cause::ImageUnusable, message, next, self == Self::OnThisHost)
    }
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

    #[test]
    fn only_runpods_own_refusal_shows_that_there_is_no_exec() {
        let refused = |status| ApiError::Refused { status, detail: String::new() };
        let gateway = format!("503, {}", super::super::api::NOT_FROM_API);
        let cases = [
            (refused(403), Some(NoExec::ForThisKey)),
            (refused(409), None),
            (refused(429), None),
            (ApiError::Unclear("503, not supported".into()), Some(NoExec::OnThisHost)),
            (ApiError::Unclear(gateway), None),
            (ApiError::Unclear("502, upstream failed".into()), None),
        ];
        for (error, expected) in cases {
            assert_eq!(NoExec::of(&error), expected, "{error}");
        }
    }
}
