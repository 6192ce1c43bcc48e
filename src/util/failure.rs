//! The error that reaches the user: what happened, what to do next, and the exit code.

use crate::util::Cause;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// The exit code of a gpudeploy command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Exit {
    Success = 0,
    /// The job failed, or the verdict is no.
    #[serde(rename = "no")]
    Failed = 1,
    BadInput = 2,
    NothingToRent = 3,
    Provider = 4,
    Capped = 5,
    Unsure = 6,
    Interrupted = 130,
}

/// An error as the user sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub exit: Exit,
    /// One hyphenated word for scripts to match on.
    pub cause: Cause,
    pub message: String,
    /// What the user should do next.
    pub next: String,
}

/// A result whose error is a [`Failure`], unless another type is named.
pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl Failure {
    pub fn new(
        exit: Exit,
        cause: Cause,
        message: impl Into<String>,
        next: impl Into<String>,
    ) -> Self {
        Self { exit, cause, message: message.into(), next: next.into() }
    }

    pub fn input(message: impl Into<String>, next: impl Into<String>) -> Self {
        Self::new(Exit::BadInput, Cause::BadInput, message, next)
    }

    pub fn provider(cause: Cause, message: impl Into<String>, next: impl Into<String>) -> Self {
        Self::new(Exit::Provider, cause, message, next)
    }
}

/// Turns any error into a [`Failure`] of the user's input or machine.
pub trait OrFail<T> {
    fn or_fail(self, what: impl Display, next: &str) -> Result<T>;
}

impl<T, E: Display> OrFail<T> for Result<T, E> {
    fn or_fail(self, what: impl Display, next: &str) -> Result<T> {
        self.map_err(|error| Failure::input(format!("{what}: {error}"), next))
    }
}

/// Formats an error and its sources on one line.
pub fn chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        let source = source.to_string();
        if !text.contains(&source) {
            text = format!("{text}: {source}");
        }
    }
    text
}
