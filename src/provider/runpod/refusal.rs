//! Why Runpod refused to create a pod. Only the words of its reply say so, under more than one status.

use crate::provider::ApiError;
use crate::util::Cause;
use crate::util::{Exit, Failure};

pub const NAME_ANOTHER_IMAGE: &str = "update gpudeploy for newer images, or name one with --image";

/// Wordings that Runpod's users have reported. They are exact enough to trust in a 500.
const NO_STOCK: [&str; 9] = [
    "any instances available",
    "no instances",
    "could not find any pods",
    "no pods available",
    "does not have the resources",
    "not enough free gpus",
    "no available datacenter",
    "out of stock",
    "sold out",
];
/// Trusted only in a 400, since a server in trouble also says "unavailable".
const NO_STOCK_HINTS: [&str; 5] = ["capacity", "available", "stock", "resources", "placed"];
const NOT_FOUND: [&str; 5] =
    ["not found", "not be found", "not exist", "manifest unknown", "no such image"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// Another GPU type may do, or the same one later.
    NoStock,
    /// The image would be refused on every GPU.
    Image,
}

/// Reads the reply to a create that asked for `image`. `None` if it names neither reason.
pub fn classify(error: &ApiError, image: &str) -> Option<Refusal> {
    let (words, is_bad_request) = match error {
        ApiError::Refused { status: status @ (400 | 404 | 409 | 422), detail } => {
            (detail.to_lowercase(), *status == 400)
        }
        ApiError::Unclear(words) => (words.to_lowercase(), false),
        _ => return None,
    };
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));
    let names_image = says(&["image", "manifest"])
        || image.contains([':', '/']) && says(&[&image.to_lowercase()]);
    if says(&NO_STOCK) {
        Some(Refusal::NoStock)
    } else if names_image && (is_bad_request || says(&NOT_FOUND)) {
        Some(Refusal::Image)
    } else {
        (is_bad_request && says(&NO_STOCK_HINTS)).then_some(Refusal::NoStock)
    }
}

/// Whether a pod failed because its registry does not have the image, as opposed to a bad login or a slow network.
pub fn is_missing_at_pull(failure: &Failure) -> bool {
    let words = failure.message.to_lowercase();
    failure.cause == Cause::ImagePullFailed && NOT_FOUND.iter().any(|phrase| words.contains(phrase))
}

pub fn of_named_image(image: &str, error: &ApiError) -> Failure {
    Failure::new(
        Exit::BadInput,
        Cause::ImagePullFailed,
        format!("Runpod cannot use the image {image}: {}", words_of(error)),
        "check the name and tag in --image; for a private image, store a login in Runpod and name it with --registry-auth",
    )
}

pub fn of_every_image(missing: &[String]) -> Failure {
    let last = missing.last().map_or("", String::as_str);
    Failure::provider(
        Cause::ImagePullFailed,
        format!(
            "Runpod could not find any catalog image that suits this job ({} tried, the last was {last})",
            missing.len()
        ),
        NAME_ANOTHER_IMAGE,
    )
}

/// Sums up a round of creates that were all refused. `None` if there was no create.
pub fn of_every_candidate(errors: &[ApiError]) -> Option<Failure> {
    let no_stock = errors.iter().rfind(|error| classify(error, "") == Some(Refusal::NoStock));
    Some(match (no_stock, errors.last()?) {
        (Some(error), _) => Failure::new(
            Exit::NothingToRent,
            Cause::OutOfStock,
            format!("every candidate is sold out: {}", words_of(error)),
            "add --wait, or allow more GPU types",
        ),
        (None, last) if last.status() == Some(400) => Failure::provider(
            Cause::RequestRejected,
            format!("every candidate was refused: {last}"),
            "change the setting that Runpod names",
        ),
        (None, last) => last.clone().into(),
    })
}

/// A 500 that gives its reason is not described as unclear.
pub fn words_of(error: &ApiError) -> String {
    match error {
        ApiError::Unclear(words) => format!("Runpod answered {words}"),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_read_by_its_words_and_a_server_in_trouble_is_not_one() {
        let (no_stock, image) = (Some(Refusal::NoStock), Some(Refusal::Image));
        let cases = [
            // The words, then their meaning in a 400 and in a 500.
            (
                "create pod: could not find any pods with required specifications",
                no_stock,
                no_stock,
            ),
            ("This machine does not have the resources to deploy your pod", no_stock, no_stock),
            ("There are no longer any instances available with enough disk", no_stock, no_stock),
            ("There are no instances currently available", no_stock, no_stock),
            ("the pod could not be placed", no_stock, None),
            (r#"Container image "me/x:1" was not found on the registry."#, image, image),
            ("me/x:1 does not exist", image, image),
            ("the image is not available", image, None),
            ("image service timed out", image, None),
            ("network volume not found", None, None),
            ("internal error", None, None),
        ];
        for (words, in_400, in_500) in cases {
            let refused = ApiError::Refused { status: 400, detail: words.into() };
            assert_eq!(classify(&refused, "me/x:1"), in_400, "400: {words}");
            let unclear = ApiError::Unclear(format!("500, {words}"));
            assert_eq!(classify(&unclear, "me/x:1"), in_500, "500: {words}");
        }
        assert_eq!(classify(&ApiError::Unclear("503, Service Unavailable".into()), "x"), None);
    }
}
