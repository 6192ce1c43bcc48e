//! The settings, offers and faults of the simulated Vast.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::catalog::Cloud;
use crate::cuda::{Driver, Version};
use crate::provider::rehearsal::{Fault, HostPlan};
use crate::provider::vast::listings::BUILT_IN;
use crate::util::Usd;

/// How many machines have each listing, so that a sweep finds enough.
const MACHINES_PER_LISTING: u32 = 8;

/// The behaviour of the simulated Vast. By default it has Vast's limits and delays, and no faults.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    pub key: String,
    /// Where the pods' disks go.
    pub scratch: PathBuf,
    /// Use bubblewrap, where it works.
    pub sandbox: bool,
    /// Keep every exchange with the API, for tests to read.
    pub journal: bool,
    /// `None` offers the built-in price list.
    pub offers: Option<Vec<SimOffer>>,
    /// The host of every offer that has none of its own.
    pub host: HostPlan,
    pub credit: Usd,
    /// The rows that searches may still return today.
    pub search_quota: u64,
    /// A search returns rows that its filter excludes, too.
    pub ignores_filters: bool,
    /// The account's key is answered with a 404, as a wrong one is. The pods' own keys still work.
    pub refuses_key: bool,
    pub page_size: usize,
    /// For how long a new pod reads as gone.
    pub hidden_ms: u64,
    pub log_delay_ms: u64,
    pub seconds_billed_after_end: u64,
    /// A file that gets every byte which crosses a pod's public port.
    pub capture: Option<PathBuf>,
    pub faults: Vec<Fault>,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            key: String::new(),
            scratch: PathBuf::new(),
            sandbox: false,
            journal: false,
            offers: None,
            host: HostPlan::default(),
            credit: Usd::from_dollars(10_000.0),
            search_quota: 20_000,
            ignores_filters: false,
            refuses_key: false,
            page_size: 25,
            hidden_ms: 0,
            log_delay_ms: 200,
            seconds_billed_after_end: 120,
            capture: None,
            faults: Vec::new(),
        }
    }
}

/// One offer. Its id is its place in the list, from 1001.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SimOffer {
    /// `None` gives it a machine of its own.
    pub machine: Option<u64>,
    pub gpu: String,
    pub gb: u32,
    pub count: u32,
    /// For all its GPUs.
    pub usd: Usd,
    pub min_bid: Option<Usd>,
    pub usd_per_gb: Usd,
    pub is_datacenter: bool,
    pub country: String,
    pub driver: Driver,
    pub cuda: Version,
    pub reliability: f64,
    pub mbit: f64,
    pub ports: u32,
    pub hours_left: f64,
    pub host: Option<HostPlan>,
    pub quirk: Quirk,
}

impl Default for SimOffer {
    fn default() -> Self {
        Self {
            machine: None,
            gpu: "L40S".into(),
            gb: 48,
            count: 1,
            usd: Usd::from_dollars(0.8),
            min_bid: None,
            usd_per_gb: BUILT_IN.traffic_usd_per_gb,
            is_datacenter: true,
            country: "DE".into(),
            driver: "595.84".parse().unwrap_or_default(),
            cuda: Version::new(13, 2),
            reliability: 0.995,
            mbit: 900.0,
            ports: 100,
            hours_left: 10_000.0,
            host: None,
            quirk: Quirk::None,
        }
    }
}

/// What goes wrong with an offer that looks fine.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Quirk {
    None,
    /// Someone else gets it first.
    Taken,
    /// The create answers `success: false`, and its pod exists, stopped.
    RefusedButMade,
    /// The create succeeds, and its pod is stopped.
    Parked,
    /// The host goes offline before the pod runs.
    Offline,
    /// The pod runs, and nothing gets through to its port.
    ClosedPort,
}

/// Offers from the built-in price list. A GPU that one kind of host lacked that day is offered there too, at the
/// other kind's price, so that any job can be rehearsed.
pub fn listed_offers(count: u32, country: Option<&str>) -> Vec<SimOffer> {
    let mut offers = Vec::new();
    for listing in &BUILT_IN.listings {
        for cloud in [Cloud::Secure, Cloud::Community] {
            let nearest = listing.prices().min_by_key(|(listed, ..)| *listed != cloud);
            let Some((_, price, floor)) = nearest else { continue };
            // Each machine is a little dearer than the one before.
            let on_machine = |usd: Usd, index: u32| (usd + Usd(usd.0 / 50) * index) * count;
            offers.extend((0..MACHINES_PER_LISTING).map(|index| SimOffer {
                gpu: listing.name.clone(),
                gb: listing.gb,
                count,
                usd: on_machine(price, index),
                min_bid: floor.map(|floor| on_machine(floor, index)),
                is_datacenter: cloud == Cloud::Secure,
                country: country.unwrap_or("DE").into(),
                ..SimOffer::default()
            }));
        }
    }
    offers
}
