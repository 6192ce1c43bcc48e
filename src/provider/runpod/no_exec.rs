//! Tells why Runpod's exec call cannot be used on a pod.

use super::error::ApiError;
use crate::provider::BootFailure;
use crate::provider::bootstrap::failure::failed;
use crate::util::Cause;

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
