//! The errors of Runpod's API, and what each means for the user.

use crate::provider::{ErrorKind, ProviderError};
use crate::util::{Cause, Exit, Failure};

/// A failed call to Runpod's API.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ApiError {
    #[error("Runpod answered {status}: {detail}")]
    Refused { status: u16, detail: String },
    /// The request had no effect.
    #[error("Runpod could not be reached: {0}")]
    NotSent(String),
    /// The request may or may not have had its effect.
    #[error("Runpod gave no clear answer: {0}")]
    Unclear(String),
}

impl ApiError {
    pub fn status(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { Some(*status) } else { None }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        let (exit, cause, next) = match error.status() {
            Some(401) => (
                Exit::BadInput,
                Cause::BadKey,
                "check RUNPOD_API_KEY; new Runpod keys expire after 30 days by default",
            ),
            Some(402) => (
                Exit::BadInput,
                Cause::NoFunds,
                "add credit to the account; Runpod wants enough for one hour",
            ),
            Some(403) => (
                Exit::BadInput,
                Cause::KeyNotAllowed,
                "give the key read and write access in Runpod's console",
            ),
            Some(404) => (
                Exit::BadInput,
                Cause::NotFound,
                "check the id, and that the key belongs to the right account",
            ),
            Some(413 | 422) => (
                Exit::Provider,
                Cause::RequestRejected,
                "Runpod's API may have changed; update gpudeploy",
            ),
            Some(429) => {
                (Exit::Provider, Cause::RateLimited, "wait until the limit resets, then try again")
            }
            _ => (
                Exit::Provider,
                Cause::ProviderFailed,
                "check the network and Runpod's status, then try again",
            ),
        };
        Self::new(exit, cause, error.to_string(), next)
    }
}

impl From<ApiError> for ProviderError {
    fn from(error: ApiError) -> Self {
        let kind = match &error {
            ApiError::Refused { status: 401, .. } => ErrorKind::BadKey,
            ApiError::Refused { status: 403, .. } => ErrorKind::Forbidden,
            ApiError::Refused { status: 413, .. } => ErrorKind::TooLarge,
            ApiError::Refused { .. } => ErrorKind::Rejected,
            ApiError::NotSent(_) => ErrorKind::Unreachable,
            ApiError::Unclear(_) => ErrorKind::OutcomeUnknown,
        };
        Self { kind, failure: error.into() }
    }
}
