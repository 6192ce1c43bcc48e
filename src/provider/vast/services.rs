//! Vast's credit and bill, and the login for a private image.

use async_trait::async_trait;
use serde_json::json;
use tokio::time::timeout;

use super::error::ApiError;
use super::pacing::Call;
use super::{VastProvider, wire};
use crate::provider::{Billing, Charge, ProviderError, Registries};
use crate::util::time::secs;
use crate::util::{Failure, Result, Time, Usd, debug_log, env_var};

const DAY_S: i64 = 86_400;

impl VastProvider {
    pub(super) async fn bill(&self, since: Time) -> Result<Vec<wire::Charge>, ApiError> {
        let days = json!({ "day": { "gte": since.secs() / DAY_S * DAY_S, "lte": self.api.clock.now().secs() + DAY_S } });
        let query = [
            ("select_filters", &*days.to_string()),
            ("latest_first", "false"),
            ("limit", "500"),
            ("format", "table"),
        ];
        self.api.pages(Call::Other, "/api/v0/charges/", &query, "results").await
    }
}

#[async_trait]
impl Billing for VastProvider {
    async fn balance(&self) -> Option<Usd> {
        let user =
            timeout(secs(4), self.api.call(Call::Other, "GET", "/api/v0/users/current/", None));
        self.api.field(&mut user.await.ok()?.ok()?, "credit").ok()
    }

    /// A pod's whole charge is put on the day that it began. It is the sum of a run that matters.
    async fn charges(&self, since: Time) -> Result<Vec<Charge>, ProviderError> {
        let of_pod = |charge: wire::Charge| {
            let pod = charge.source?.strip_prefix("instance-")?.into();
            Some(Charge { pod, day: Time::from_secs(charge.start as i64), amount: charge.amount })
        };
        Ok(self.bill(since).await?.into_iter().filter_map(of_pod).collect())
    }
}

/// Vast stores no logins, so `--registry-auth` names a variable. Only that name is recorded.
#[async_trait]
impl Registries for VastProvider {
    async fn find_login(&self, variable: &str) -> Result<String> {
        read_login(variable).map(|_| variable.into())
    }
}

fn read_login(variable: &str) -> Result<(String, String)> {
    let is_name = variable.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let login = is_name.then(|| env_var(variable)).flatten().unwrap_or_default();
    // Vast splits the login at spaces.
    let (user, token) = login.trim().split_once(':').filter(|_| !login.trim().contains(char::is_whitespace)).ok_or_else(|| {
        Failure::input(
            "for Vast.ai, --registry-auth must name a variable that holds USER:TOKEN, with no spaces",
            "export such a variable, with a token that can only pull: the host gets it",
        )
    })?;
    debug_log::mask(token);
    Ok((user.into(), token.into()))
}

/// The options of `docker login` for the registry of this image.
pub fn image_login(variable: &str, image: &str) -> Result<String> {
    let (user, token) = read_login(variable)?;
    let reference = image.parse::<oci_client::Reference>();
    Ok(format!(
        "-u {user} -p {token} {}",
        reference.as_ref().map_or("docker.io", |reference| reference.registry())
    ))
}
