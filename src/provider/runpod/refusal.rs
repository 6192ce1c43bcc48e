//! Finds out why Runpod refused to create a pod. Only the text of its reply says why, under more than one HTTP status.
use super::error::ApiError;
use crate::provider::{CreateError, ProviderError, Refusal};
use crate::util::Cause;

/// Phrases that Runpod's users have reported. They are exact enough to trust even in a 500.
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

/// Reads the reply to a create that asked for `image`. `None` if it names neither reason.
fn classify(error: &ApiError, image: &str) -> Option<Refusal> {
    let (message, is_bad_request) = match error {
        ApiError::Refused { status: status @ (400 | 404 | 409 | 422), detail } => {
            (detail.to_lowercase(), *status == 400)
        }
        ApiError::Unclear(message) => (message.to_lowercase(), false),
        _ => return None,
    };
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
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

/// Turns the failed reply to a create that asked for `image` into an error that any caller can act on.
pub fn explain(reply: ApiError, image: &str) -> CreateError {
    let reason = classify(&reply, image);
    let mut error = ProviderError::from(reply.clone());
    match &reply {
        // A 500 that gives its reason is not described as unclear.
        ApiError::Unclear(message) if reason.is_some() => {
            error.failure.message = format!("Runpod answered {message}");
        }
        ApiError::Refused { status: 400, .. } => {
            error.failure.cause = Cause::RequestRejected;
            error.failure.next = "change the setting that Runpod names".into();
        }
        _ => {}
    }
    let may_suit_another_gpu = matches!(reply.status(), Some(400 | 403));
    CreateError { error, refusal: reason.or(may_suit_another_gpu.then_some(Refusal::Candidate)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_classified_by_its_text_and_a_server_error_is_not_a_refusal() {
        let no_stock = Some(Refusal::NoStock);
        let image = Some(Refusal::Image);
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
        for (message, in_400, in_500) in cases {
            let refused = ApiError::Refused { status: 400, detail: message.into() };
            assert_eq!(classify(&refused, "me/x:1"), in_400, "400: {message}");
            let unclear = ApiError::Unclear(format!("500, {message}"));
            assert_eq!(classify(&unclear, "me/x:1"), in_500, "500: {message}");
        }
        assert_eq!(classify(&ApiError::Unclear("503, Service Unavailable".into()), "x"), None);
    }
}
