//! The errors of Vast's API, and what each means for the user.

use crate::provider::{ErrorKind, ProviderError};
use crate::util::{Cause, Exit, Failure, Time};

/// A failed call to Vast's API.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ApiError {
    /// `detail` has the reply's `error` and `msg`, where it has them.
    #[error("Vast.ai answered {status}: {detail}")]
    Refused { status: u16, detail: String },
    #[error("Vast.ai's daily quota of searches is used up, until {0}")]
    QuotaSpent(Time),
    /// The request had no effect.
    #[error("Vast.ai could not be reached: {0}")]
    NotSent(String),
    /// The request may or may not have had its effect.
    #[error("Vast.ai gave no clear answer: {0}")]
    Unclear(String),
}

impl ApiError {
    pub fn says(&self, phrases: &[&str]) -> bool {
        let Self::Refused { detail, .. } = self else { return false };
        phrases.iter().any(|phrase| detail.to_lowercase().contains(phrase))
    }

    /// Vast answers a bad key with a 404 too, so the status proves nothing.
    fn is_bad_key(&self) -> bool {
        matches!(self, Self::Refused { status: 401, .. })
            || self.says(&["invalid user key", "requires login"])
    }

    /// A caller must still confirm it with a read.
    pub fn says_no_such_instance(&self) -> bool {
        !self.is_bad_key() && self.says(&["no_such_instance", "not_found"])
    }

    pub fn is_too_large(&self) -> bool {
        matches!(self, Self::Refused { status: 413, .. }) || self.says(&["400/3471"])
    }
}

impl From<ApiError> for ProviderError {
    fn from(error: ApiError) -> Self {
        use {ErrorKind::*, Exit::*};
        let try_again = "check the network and Vast.ai's status, then try again";
        let (kind, exit, cause, next) = match &error {
            _ if error.is_bad_key() => (
                BadKey,
                BadInput,
                Cause::BadKey,
                "check VAST_API_KEY, or save the key again with `vastai set api-key`",
            ),
            _ if error.says(&["credit", "balance", "spend_rate", "spend rate"]) => (
                Rejected,
                BadInput,
                Cause::NoFunds,
                "add credit to the account; a new account also has a low limit on its spending",
            ),
            _ if error.is_too_large() => (
                TooLarge,
                Provider,
                Cause::RequestRejected,
                "Vast.ai may have lowered a limit; update gpudeploy",
            ),
            ApiError::Refused { status: 403, .. } => (
                Forbidden,
                BadInput,
                Cause::KeyNotAllowed,
                "give the key the rights to read and write instances",
            ),
            ApiError::Refused { status: 429, .. } => {
                (Rejected, Provider, Cause::RateLimited, "wait a minute, then try again")
            }
            ApiError::Refused { .. } => (
                Rejected,
                Provider,
                Cause::RequestRejected,
                "change what Vast.ai names, or update gpudeploy",
            ),
            ApiError::QuotaSpent(_) => (
                Rejected,
                Provider,
                Cause::SearchQuotaSpent,
                "wait until then, or add another cloud with --on runpod,vast",
            ),
            ApiError::NotSent(_) => (Unreachable, Provider, Cause::ProviderFailed, try_again),
            ApiError::Unclear(_) => (OutcomeUnknown, Provider, Cause::ProviderFailed, try_again),
        };
        Self { kind, failure: Failure::new(exit, cause, error.to_string(), next) }
    }
}
