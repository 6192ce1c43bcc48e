//! The failures of a run whose creates were all refused.

use crate::provider::{CreateError, Refusal, Site};
use crate::resolve::Plan;
use crate::util::{Cause, Exit, Failure};

pub const NAME_ANOTHER_IMAGE: &str = "update gpudeploy for newer images, or name one with --image";

/// How container engines report an image that its registry does not have.
const NOT_FOUND: [&str; 5] =
    ["not found", "not be found", "not exist", "manifest unknown", "no such image"];

/// Whether a pod failed because its registry does not have the image, as opposed to a bad login or a slow network.
pub fn is_missing_at_pull(failure: &Failure) -> bool {
    let message = failure.message.to_lowercase();
    failure.cause == Cause::ImagePullFailed
        && NOT_FOUND.iter().any(|phrase| message.contains(phrase))
}

pub fn of_named_image(site: &Site, image: &str, error: &CreateError) -> Failure {
    let provider = site.title();
    Failure::new(
        Exit::BadInput,
        Cause::ImagePullFailed,
        format!("{provider} cannot use the image {image}: {error}"),
        "check the name and tag in --image; for a private image, name a login with --registry-auth",
    )
}

pub fn of_every_image(site: &Site, missing: &[String]) -> Failure {
    let last = missing.last().map_or("", String::as_str);
    Failure::provider(
        Cause::ImagePullFailed,
        format!(
            "{} could not find any catalog image that suits this job ({} tried, the last was {last})",
            site.title(),
            missing.len()
        ),
        NAME_ANOTHER_IMAGE,
    )
}

/// For a round with no create. Any candidates that the plan has are on machines that have failed in this run.
pub fn of_plan(plan: &Plan) -> Failure {
    if plan.candidates.is_empty() {
        return plan.refusal();
    }
    let next = "add --wait, or allow more GPU types";
    Failure::new(
        Exit::NothingToRent,
        Cause::OutOfStock,
        "every host that suits the job has been tried",
        next,
    )
}

/// Sums up a round of creates that were all refused. `None` if there was no create.
pub fn of_every_candidate(errors: &[CreateError]) -> Option<Failure> {
    if let Some(error) = errors.iter().rfind(|error| error.refusal == Some(Refusal::NoStock)) {
        return Some(Failure::new(
            Exit::NothingToRent,
            Cause::OutOfStock,
            format!("every candidate is sold out: {error}"),
            "add --wait, or allow more GPU types",
        ));
    }
    let mut last = errors.last()?.error.failure.clone();
    if last.cause == Cause::RequestRejected {
        last.message = format!("every candidate was refused: {}", last.message);
    }
    Some(last)
}
