//! Runpod's bill, network volumes and stored registry logins.

use async_trait::async_trait;

use super::api::Retry;
use super::{RunpodProvider, escape, wire};
use crate::catalog::Catalog;
use crate::provider::{Billing, Charge, Mount, ProviderError, Registries, Volumes};
use crate::transfer::Bucket;
use crate::util::{Failure, Result, Time, Usd, debug_log, env_var, text};

const VOLUME_KEY_ID: &str = "RUNPOD_S3_ACCESS_KEY_ID";
const VOLUME_SECRET: &str = "RUNPOD_S3_SECRET_ACCESS_KEY";

#[async_trait]
impl Billing for RunpodProvider {
    async fn balance(&self) -> Option<Usd> {
        let balance: wire::Balance =
            self.api.call("GET", "/billing/balance", None, Retry::Urgent).await.ok()?;
        (!balance.billing_mode.to_lowercase().contains("post")).then_some(balance.balance_amount)
    }

    async fn charges(&self, since: Time) -> Result<Vec<Charge>, ProviderError> {
        let start = escape(&format!("{}T00:00:00Z", since.day()));
        let bill: wire::Bill =
            self.api.get(&format!("/billing/pods?bucketSize=day&startTime={start}")).await?;
        let charge = |record: wire::Charge| Charge {
            pod: record.pod_id,
            day: Time::parse(&record.start_time).unwrap_or_default(),
            amount: record.total_amount,
        };
        Ok(bill.records.into_iter().map(charge).collect())
    }
}

#[async_trait]
impl Volumes for RunpodProvider {
    async fn data_center_of(&self, id: &str) -> Result<String, Failure> {
        match self.api.get::<wire::Volume>(&format!("/network-volumes/{}", escape(id))).await {
            Ok(volume) => Ok(volume.data_center),
            Err(error) if error.status() == Some(404) => Err(Failure::input(
                format!("this account has no network volume `{id}`"),
                "copy its id, not its name, from Runpod's console",
            )),
            Err(error) => Err(error.into()),
        }
    }
}

#[async_trait]
impl Registries for RunpodProvider {
    async fn find_login(&self, wanted: &str) -> Result<String, Failure> {
        let stored = self.api.get::<wire::Registries>("/registries").await?.registries;
        if let Some(login) = stored.iter().find(|login| login.id == wanted || login.name == wanted)
        {
            return Ok(login.id.clone());
        }
        // Runpod's console lists both kinds together.
        let is_delegation = self.delegations().await.unwrap_or_default().iter().any(|delegation| {
            delegation.id == wanted || delegation.name.as_deref() == Some(wanted)
        });
        if is_delegation {
            return Err(Failure::input(
                format!("`{wanted}` is an ECR delegation, and not a registry login"),
                "leave out --registry-auth; Runpod uses the delegation by itself",
            ));
        }
        let known = text::join(stored.iter().map(|login| format!("`{}`", login.name)), ", ");
        let next = format!(
            "add it under Container Registry Auth in Runpod's settings; it has: {}",
            if known.is_empty() { "none" } else { &known }
        );
        Err(Failure::input(format!("Runpod has no registry login `{wanted}`"), next))
    }
}

/// A network volume, through Runpod's S3 API.
pub fn volume_as_bucket(
    mount: &Mount,
    data_center: &str,
    folder: &str,
    catalog: &Catalog,
) -> Result<Bucket> {
    if !catalog.prices.s3_data_centers.iter().any(|center| center == data_center) {
        let message = format!(
            "{data_center} has no S3 API, so the volume cannot be read from here without a pod"
        );
        return Err(Failure::input(
            message,
            format!("add --store, or read {}/{folder} from another pod", mount.path),
        ));
    }
    let (key_id, secret) = env_var(VOLUME_KEY_ID).zip(env_var(VOLUME_SECRET)).ok_or_else(|| {
        let next = format!(
            "make an S3 API key in Runpod's console, and set {VOLUME_KEY_ID} and {VOLUME_SECRET}"
        );
        Failure::input("reading the volume without a pod needs Runpod's separate S3 key", next)
    })?;
    debug_log::mask(&secret);
    let endpoint = env_var("GPUDEPLOY_RUNPOD_S3_URL")
        .unwrap_or_else(|| format!("https://s3api-{}.runpod.io", data_center.to_lowercase()));
    Ok(Bucket {
        name: mount.volume.clone(),
        prefix: folder.into(),
        region: data_center.into(),
        endpoint: Some(endpoint),
        key_id,
        secret,
        session_token: None,
    })
}
