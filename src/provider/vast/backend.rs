//! Vast's entry in the registry.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};

use async_trait::async_trait;
use secrecy::SecretString;

use super::route::Pinning;
use super::simulator::{VastSimulator, answer_once_gone};
use super::{API, NAME, Shared, URL_VARIABLE, VastProvider, VastTerminator, listings};
use crate::agent::SelfTerminator;
use crate::catalog::{Catalog, Offer};
use crate::provider::account::{checked_key, url_from};
use crate::provider::rehearsal::{Simulator, ToRehearsal};
use crate::provider::{
    Account, Backend, Capabilities, CloudInfo, Connection, Endpoint, Info, Provider, Site,
};
use crate::resolve::PodRequirements;
use crate::util::http::{Http, Network};
use crate::util::time::secs;
use crate::util::{Clock, OrFail, Result, debug_log, env_var, lock, text};

const KEY_VARIABLE: &str = "VAST_API_KEY";

/// The backend for `--on vast`.
pub struct Vast;

fn endpoint() -> Result<Endpoint> {
    Ok(Endpoint { api: url_from(URL_VARIABLE, API)?, proxy: String::new() })
}

/// Where Vast's own CLI saves the key, now and in its earlier releases.
fn key_files() -> impl Iterator<Item = PathBuf> {
    let home = dirs::home_dir();
    let config = env_var("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .or(home.as_ref().map(|home| home.join(".config")));
    config
        .map(|config| config.join("vastai/vast_api_key"))
        .into_iter()
        .chain(home.map(|home| home.join(".vast_api_key")))
}

#[async_trait]
impl Backend for Vast {
    fn info(&self) -> &'static Info {
        const INFO: Info = Info {
            usage: NAME,
            title: Some("Vast.ai"),
            capabilities: Capabilities {
                is_rented: true,
                is_market: true,
                runs_image: true,
                has_many_hosts: true,
                can_exclude_host: true,
                ..Capabilities::NONE
            },
            cloud: Some(CloudInfo {
                api: API,
                url_variable: URL_VARIABLE,
                key_variable: KEY_VARIABLE,
                needs_hour_of_credit: false,
                self_termination_time: secs(7),
            }),
        };
        &INFO
    }

    fn parse_site(&self, text: &str) -> Option<String> {
        [NAME, "vast.ai", "vastai"]
            .iter()
            .any(|name| text.eq_ignore_ascii_case(name))
            .then(|| NAME.into())
    }

    fn connect(&self, connection: Connection<'_>) -> Result<Arc<dyn Provider>> {
        // A sweep has many connections, and they share one rate limit and one search quota.
        static SHARED: LazyLock<Mutex<HashMap<String, Arc<Shared>>>> =
            LazyLock::new(Mutex::default);
        let Connection { account, clock, is_rehearsal, .. } = connection;
        let shared = lock(&SHARED).entry(account.endpoint.api.clone()).or_default().clone();
        let http: Arc<dyn Http> = match is_rehearsal {
            true => Arc::new(ToRehearsal(Network::loopback()?, answer_once_gone)),
            false => Arc::new(Network::new()?),
        };
        let pinning: Pinning =
            Arc::new(move |fingerprint| Ok(Arc::new(Network::pinned(fingerprint, !is_rehearsal)?)));
        Ok(Arc::new(VastProvider::new(http, pinning, account, clock, shared)))
    }

    fn endpoint(&self, _: &Site) -> Result<Endpoint> {
        endpoint()
    }

    fn find_key(&self) -> Result<Option<SecretString>> {
        let key = match (env_var(KEY_VARIABLE), key_files().find(|file| file.exists())) {
            (Some(key), _) => key,
            (None, Some(file)) => text::read(&file)?,
            (None, None) => String::new(),
        };
        Some(key.trim())
            .filter(|key| !key.is_empty())
            .map(|key| checked_key(key.into(), "Vast.ai"))
            .transpose()
    }

    fn price_list(&self, wanted: &PodRequirements, catalog: &Catalog) -> (Vec<Offer>, String) {
        listings::price_list(wanted, catalog)
    }

    fn self_terminator(&self, clock: Clock) -> Result<Arc<dyn SelfTerminator>> {
        // The bootstrap passes the pod's own key on stdin, since the job could read it from an environment.
        let mut key = String::new();
        std::io::stdin()
            .read_line(&mut key)
            .or_fail("the pod's key", "gpudeploy starts this command itself")?;
        debug_log::mask(key.trim());
        let account = Account { endpoint: endpoint()?, key: key.trim().into() };
        let id = env_var("CONTAINER_ID").unwrap_or_default();
        Ok(Arc::new(VastTerminator::new(Arc::new(Network::new()?), account, clock, id)))
    }

    fn simulator(&self) -> Option<&dyn Simulator> {
        Some(&VastSimulator)
    }
}
