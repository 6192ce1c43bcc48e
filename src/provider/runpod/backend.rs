//! Runpod's entry in the registry.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use secrecy::SecretString;

use super::account::{self, API, KEY_VARIABLE, URL_VARIABLE};
use super::rate_limit::{RateLimited, SharedRateLimiter};
use super::simulator::{RunpodSimulator, answer_once_gone};
use super::{RunpodProvider, RunpodTerminator, delegation, services};
use crate::agent::SelfTerminator;
use crate::catalog::{Catalog, Offer};
use crate::provider::rehearsal::{Simulator, ToRehearsal};
use crate::provider::{
    Account, Backend, Capabilities, CloudInfo, Connection, Endpoint, Info, Mount, OnMessage,
    Provider, Site,
};
use crate::resolve::PodRequirements;
use crate::transfer::Bucket;
use crate::util::http::{Http, Network};
use crate::util::{Clock, Result, debug_log, env_var};

/// The backend for `--on runpod`.
pub struct Runpod;

#[async_trait]
impl Backend for Runpod {
    fn info(&self) -> &'static Info {
        const INFO: Info = Info {
            usage: "runpod",
            title: Some("Runpod"),
            capabilities: Capabilities {
                is_rented: true,
                has_stop_time: true,
                has_volumes: true,
                runs_image: true,
                has_many_hosts: true,
                ..Capabilities::NONE
            },
            cloud: Some(CloudInfo {
                api: API,
                url_variable: URL_VARIABLE,
                key_variable: KEY_VARIABLE,
                needs_hour_of_credit: true,
                self_termination_time: Duration::from_secs(2),
            }),
        };
        &INFO
    }

    fn connect(&self, connection: Connection<'_>) -> Result<Arc<dyn Provider>> {
        let mut http: Arc<dyn Http> = if connection.is_rehearsal {
            Arc::new(ToRehearsal(Network::loopback()?, answer_once_gone))
        } else {
            Arc::new(Network::new()?)
        };
        if let Some(file) = connection.shared_rate_limit {
            http = Arc::new(RateLimited(http, SharedRateLimiter(file.into())));
        }
        Ok(Arc::new(RunpodProvider::new(http, connection.account, connection.clock)))
    }

    fn endpoint(&self, _: &Site) -> Result<Endpoint> {
        account::endpoint()
    }

    fn find_key(&self) -> Result<Option<SecretString>> {
        account::find_key()
    }

    fn price_list(&self, _: &PodRequirements, catalog: &Catalog) -> (Vec<Offer>, String) {
        (catalog.prices.offers(), catalog.prices.date.clone())
    }

    fn self_terminator(&self, clock: Clock) -> Result<Arc<dyn SelfTerminator>> {
        // On a pod, Runpod sets this variable to a key for that pod alone.
        let key = env_var(KEY_VARIABLE).unwrap_or_default();
        debug_log::mask(&key);
        let account = Account { endpoint: account::endpoint()?, key: key.into() };
        Ok(Arc::new(RunpodTerminator {
            runpod: RunpodProvider::new(Arc::new(Network::new()?), account, clock),
            id: env_var("RUNPOD_POD_ID").unwrap_or_default(),
            runpodctl: Some("runpodctl"),
        }))
    }

    fn simulator(&self) -> Option<&dyn Simulator> {
        Some(&RunpodSimulator)
    }

    fn volume_as_bucket(
        &self,
        mount: &Mount,
        data_center: &str,
        folder: &str,
        catalog: &Catalog,
    ) -> Result<Bucket> {
        services::volume_as_bucket(mount, data_center, folder, catalog)
    }

    async fn may_pull_without_login(&self, image: &str, warn: OnMessage<'_>) -> bool {
        delegation::may_be_delegated(image, warn).await
    }

    async fn wait_for_rate_limit(&self, shared_rate_limit: &Path) {
        SharedRateLimiter(shared_rate_limit.into()).wait_for_room_for_pod().await;
    }
}
