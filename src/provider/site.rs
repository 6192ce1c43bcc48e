//! Sites and targets: where a job runs, as chosen with `--on`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::logged::Logged;
use super::registry::PROVIDERS;
use super::{Account, Backend, Capabilities, CloudInfo, Connection, Endpoint, Provider};
use crate::catalog::{Catalog, Offer};
use crate::resolve::{Candidate, Plan, PodRequirements};
use crate::util::{Cause, Exit, Failure, Result, Usd, debug_log, serde_as_text, text};

/// One place that `--on` names: a provider and, for SSH, the host.
#[derive(Clone)]
pub struct Site {
    pub backend: &'static dyn Backend,
    address: String,
}

impl Site {
    pub(super) fn of(backend: &'static dyn Backend) -> Self {
        Self { backend, address: backend.info().usage.into() }
    }

    /// One site for each provider.
    pub fn all() -> impl Iterator<Item = Self> {
        PROVIDERS.iter().map(|backend| Self::of(*backend))
    }

    /// The providers that rent pods.
    pub fn clouds() -> impl Iterator<Item = Self> {
        Self::all().filter(|site| site.capabilities().is_rented)
    }

    /// The variables that hold a cloud's key.
    pub fn key_variables() -> impl Iterator<Item = &'static str> {
        Self::all().filter_map(|site| Some(site.cloud()?.key_variable))
    }

    pub fn capabilities(&self) -> Capabilities {
        self.backend.info().capabilities
    }

    pub fn cloud(&self) -> Option<&'static CloudInfo> {
        self.backend.info().cloud.as_ref()
    }

    /// Its built-in prices, and their date.
    pub fn price_list(&self, wanted: &PodRequirements, catalog: &Catalog) -> (Vec<Offer>, String) {
        let (offers, date) = self.backend.price_list(wanted, catalog);
        (self.claim(offers), date)
    }

    pub(super) fn claim(&self, offers: Vec<Offer>) -> Vec<Offer> {
        offers.into_iter().map(|offer| Offer { provider: self.to_string(), ..offer }).collect()
    }

    /// Its name in messages.
    pub fn title(&self) -> &str {
        self.backend.info().title.unwrap_or(&self.address)
    }

    /// False if the endpoint is not the cloud's real API, for example a simulator.
    pub fn is_real(&self, endpoint: &Endpoint) -> bool {
        self.cloud().is_none_or(|cloud| cloud.api == endpoint.api)
    }

    /// Each cloud that the user has a key for.
    pub fn keys() -> impl Iterator<Item = (Self, SecretString)> {
        Self::clouds().filter_map(|cloud| Some((cloud.clone(), cloud.backend.find_key().ok()??)))
    }

    /// Returns `None` if the provider needs a key and the user has not set one.
    pub fn find_account(&self) -> Result<Option<Account>> {
        let Some(key) = self.backend.find_key()? else { return Ok(None) };
        Ok(Some(Account { endpoint: self.backend.endpoint(self)?, key }))
    }

    pub fn require_account(&self) -> Result<Account> {
        self.find_account()?.ok_or_else(|| {
            let variable = self.cloud().map_or("its key", |cloud| cloud.key_variable);
            Failure::new(
                Exit::BadInput,
                Cause::NoKey,
                format!("there is no {} API key", self.title()),
                format!("set {variable}, or add --rehearse to `run` to try the job on a simulator for free"),
            )
        })
    }

    /// Connects to the provider. Every call through the connection is written to the debug log.
    pub fn connect(&self, connection: Connection<'_>) -> Result<Arc<dyn Provider>> {
        debug_log::mask(connection.account.key.expose_secret());
        Ok(Arc::new(Logged { site: self.to_string(), inner: self.backend.connect(connection)? }))
    }
}

impl Default for Site {
    fn default() -> Self {
        Self::of(PROVIDERS[0])
    }
}

impl PartialEq for Site {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

impl FromStr for Site {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let parse = |backend: &&'static dyn Backend| {
            Some(Self { backend: *backend, address: backend.parse_site(text)? })
        };
        PROVIDERS.iter().find_map(parse).ok_or_else(|| {
            if ["kubernetes", "docker"].contains(&text.to_lowercase().as_str()) {
                return format!(
                    "gpudeploy does not run jobs there itself; `gpudeploy export {text}` writes a file that does"
                );
            }
            format!("`{}` is not one of {}", text::excerpt(text), text::join(Self::all(), ", "))
        })
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}

serde_as_text!(Site);

/// All of `--on`: one site, or several clouds in the registry's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sites {
    pub first: Site,
    pub others: Vec<Site>,
}

impl Sites {
    pub fn iter(&self) -> impl Iterator<Item = &Site> + Clone {
        [&self.first].into_iter().chain(&self.others)
    }
}

impl From<Site> for Sites {
    fn from(first: Site) -> Self {
        Self { first, others: Vec::new() }
    }
}

impl FromStr for Sites {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.contains(',') {
            return text.parse::<Site>().map(Self::from);
        }
        let named: Vec<Site> = text.split(',').map(str::parse).collect::<Result<_, _>>()?;
        if let Some(own) = named.iter().find(|site| !site.capabilities().is_rented) {
            let clouds = text::join(Site::clouds(), ",");
            return Err(format!(
                "{own} must be named alone; only clouds go together, as in {clouds}"
            ));
        }
        let mut clouds = Site::clouds().filter(|cloud| named.contains(cloud));
        Ok(Self { first: clouds.next().unwrap_or_default(), others: clouds.collect() })
    }
}

impl fmt::Display for Sites {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::join(self.iter(), ","))
    }
}

/// A site, with the job's settings for the user's own machines. Stored with each run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub site: Site,
    /// More clouds that a pod may be rented on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<Site>,
    /// The user's own estimate of what an hour of the job costs there.
    pub usd_per_hour: Usd,
    pub force_cpu: bool,
    pub nodes: u32,
    /// The Slurm partitions from `--partition`, separated by commas.
    pub partition: Option<String>,
    /// More options for `sbatch`, from `--sbatch`.
    pub sbatch: Vec<String>,
    /// How long a pod may wait in a queue. That time does not count against the caps.
    pub queue_time: Duration,
}

impl Target {
    pub fn new(site: Site) -> Self {
        Self {
            site,
            others: Vec::new(),
            usd_per_hour: Usd::ZERO,
            force_cpu: false,
            nodes: 1,
            partition: None,
            sbatch: Vec::new(),
            queue_time: Duration::ZERO,
        }
    }

    pub fn is_default(&self) -> bool {
        self.site == Site::default() && self.others.is_empty()
    }

    pub fn sites(&self) -> impl Iterator<Item = &Site> + Clone {
        [&self.site].into_iter().chain(&self.others)
    }

    /// Where this candidate is.
    pub fn site_of(&self, candidate: &Candidate) -> &Site {
        self.sites().find(|site| site.address == candidate.provider).unwrap_or(&self.site)
    }

    pub fn market(&self) -> Option<&Site> {
        self.sites().find(|site| site.capabilities().is_market)
    }

    /// The keys that must never reach one of its pods. A market's host is a stranger, so there that is every cloud's.
    pub fn guarded_keys(&self) -> Vec<SecretString> {
        Site::keys().filter(|(cloud, _)| self.guards(cloud)).map(|(_, key)| key).collect()
    }

    /// The keys that a job may be given on purpose, such as to rent on another cloud.
    pub fn other_keys(&self) -> Vec<(Site, SecretString)> {
        Site::keys().filter(|(cloud, _)| !self.guards(cloud)).collect()
    }

    fn guards(&self, cloud: &Site) -> bool {
        self.market().is_some() || *cloud == self.site
    }

    /// For `#[serde(with)]`: the ledger stores the default provider as `null`.
    pub fn serialize_stored<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Some(self).filter(|target| !target.is_default()).serialize(serializer)
    }

    pub fn deserialize_stored<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Self, D::Error> {
        Ok(Option::deserialize(deserializer)?.unwrap_or_default())
    }

    /// The only candidate of a machine whose GPUs are not known before the job starts.
    pub(super) fn candidate(&self, gpu: &str, count: u32) -> Candidate {
        Candidate {
            gpu: gpu.into(),
            provider_id: self.site.to_string(),
            provider: self.site.to_string(),
            count,
            usd_per_hour: self.usd_per_hour,
            reason: "it is checked on that machine before the job starts".into(),
            ..Candidate::default()
        }
    }

    /// The plan for a site that offers no choice of GPU.
    pub(super) fn plan_without_choice(&self, count: u32) -> Plan {
        let gpu = if self.force_cpu { "CPU" } else { "GPU" };
        Plan { candidates: vec![self.candidate(gpu, count)], ..Default::default() }
    }
}

impl Default for Target {
    fn default() -> Self {
        Self::new(Site::default())
    }
}
