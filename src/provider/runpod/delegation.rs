//! Private images in Amazon ECR, which Runpod pulls with no login once the account has delegated their repository.

use std::sync::Arc;

use super::error::ApiError;
use super::wire::{Delegation, Delegations};
use super::{Runpod, RunpodProvider};
use crate::provider::{OnMessage, Site};
use crate::util::Clock;
use crate::util::http::Network;

/// The parts of `ACCOUNT.dkr.ecr.REGION.amazonaws.com/REPOSITORY:TAG`.
#[derive(Debug, PartialEq)]
struct EcrImage<'a> {
    host: &'a str,
    account: &'a str,
    region: &'a str,
    repository: &'a str,
    tag: &'a str,
}

impl<'a> EcrImage<'a> {
    fn parse(image: &'a str) -> Option<Self> {
        let (host, path) = image.split('@').next()?.split_once('/')?;
        let (repository, tag) = path.split_once(':').unwrap_or((path, "latest"));
        let (account, region) = match host.split('.').collect::<Vec<_>>()[..] {
            [account, "dkr", "ecr" | "ecr-fips", region, "amazonaws", ..]
            | [account, "dkr-ecr" | "dkr-ecr-fips", region, "on", "aws"] => (account, region),
            _ => return None,
        };
        Some(Self { host, account, region, repository, tag })
    }

    fn is_in(&self, delegation: &Delegation) -> bool {
        let is_same_registry = delegation.docker_registry_uri.as_deref() == Some(self.host)
            || delegation.aws_user == self.account && delegation.aws_region == self.region;
        is_same_registry && delegation.repository == self.repository
    }
}

impl RunpodProvider {
    pub(super) async fn delegations(&self) -> Result<Vec<Delegation>, ApiError> {
        Ok(self.api.get::<Delegations>("/registries/delegations").await?.delegations)
    }
}

/// Whether Runpod may be able to pull this image through a delegation. It is asked only about images in ECR.
///
/// If that cannot be checked, it warns and returns true: a failed pull is noticed later, and its pod is terminated.
pub async fn may_be_delegated(image: &str, warn: OnMessage<'_>) -> bool {
    let Some(ecr) = EcrImage::parse(image) else { return false };
    let ask = async {
        let account = Site::of(&Runpod).require_account().map_err(|failure| failure.message)?;
        let network = Network::new().map_err(|failure| failure.message)?;
        let runpod = RunpodProvider::new(Arc::new(network), account, Clock::system());
        runpod.delegations().await.map_err(|error| error.to_string())
    };
    let delegations = match ask.await {
        Ok(delegations) => delegations,
        Err(why) => {
            warn(&format!("could not check that {image} is delegated to Runpod: {why}"));
            return true;
        }
    };
    let tags: Vec<&str> = delegations
        .iter()
        .filter(|delegation| ecr.is_in(delegation))
        .map(|delegation| delegation.tag.as_str())
        .collect();
    if !tags.is_empty() && !tags.contains(&ecr.tag) && !tags.contains(&"") {
        warn(&format!(
            "Runpod's delegation for {} names the tag {}, so it may not be able to pull {}",
            ecr.repository,
            tags.join(", "),
            ecr.tag
        ));
    }
    !tags.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delegation_covers_one_repository_of_one_account_and_region() {
        let delegation: Delegation = serde_json::from_value(serde_json::json!({
            "id": "d", "awsUser": "123456789012", "awsRegion": "us-east-2", "repository": "team/app", "tag": "v1",
        }))
        .unwrap();
        let cases = [
            ("123456789012.dkr.ecr.us-east-2.amazonaws.com/team/app:v1", Some(true)),
            ("123456789012.dkr.ecr.us-east-2.amazonaws.com/team/app@sha256:00", Some(true)),
            ("123456789012.dkr-ecr.us-east-2.on.aws/team/app", Some(true)),
            ("123456789012.dkr.ecr.us-east-2.amazonaws.com/team/app2:v1", Some(false)),
            ("123456789012.dkr.ecr.us-west-1.amazonaws.com/team/app:v1", Some(false)),
            ("999999999999.dkr.ecr.us-east-2.amazonaws.com/team/app:v1", Some(false)),
            ("public.ecr.aws/team/app:v1", None),
            ("team/app:v1", None),
        ];
        for (image, expected) in cases {
            assert_eq!(
                EcrImage::parse(image).map(|ecr| ecr.is_in(&delegation)),
                expected,
                "{image}"
            );
        }
    }
}
