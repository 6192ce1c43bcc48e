//! The errors of a provider, in terms that are the same for all of them.

use crate::cuda::Version;
use crate::util::Failure;

/// A failed call to a provider: its kind, for decisions, and the provider's own message for the user.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{failure}")]
pub struct ProviderError {
    pub kind: ErrorKind,
    pub failure: Failure,
}

/// What a failed call means for the caller.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    /// The key is wrong or has expired.
    BadKey,
    /// The key may not do this.
    Forbidden,
    /// The request was over a size limit.
    TooLarge,
    /// The provider said no for another reason.
    Rejected,
    /// The request was never sent.
    Unreachable,
    /// There was no clear answer, so the request may or may not have taken effect.
    OutcomeUnknown,
}

impl From<ProviderError> for Failure {
    fn from(error: ProviderError) -> Self {
        error.failure
    }
}

/// A create that did not return a pod.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{error}")]
pub struct CreateError {
    pub error: ProviderError,
    /// The part of the order that was refused. `None` if no other GPU or image would do better.
    pub refusal: Option<Refusal>,
}

impl CreateError {
    /// Whether a pod may exist, or appear later, in spite of the error.
    pub fn may_have_created_pod(&self) -> bool {
        self.error.kind == ErrorKind::OutcomeUnknown
    }
}

impl From<ProviderError> for CreateError {
    fn from(error: ProviderError) -> Self {
        Self { error, refusal: None }
    }
}

/// The part of an order that a provider refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// The GPU is sold out. Another type may be in stock, or this one later.
    NoStock,
    /// The image, which would be refused on every GPU.
    Image,
    /// Something else about this candidate. Another may be accepted.
    Candidate,
}

/// The reason why a pod's agent did not start.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{failure}")]
pub struct BootFailure {
    pub failure: Failure,
    /// Whether another host could do better.
    pub is_hosts_fault: bool,
    /// The CUDA version that the image turned out to require of its host.
    pub needs_cuda: Option<Version>,
}
