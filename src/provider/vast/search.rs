//! What is asked of a host. A search returns few rows, so the server filters, and each row is checked again here.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};

use super::NAME;
use super::listings::{self, bid_for, gpu_id, names_of};
use super::wire::{OfferRow, country_of};
use crate::catalog::{Catalog, Cloud, Gpu, HostTerms, Offer, Traffic, TrafficPrice};
use crate::cuda::{Binary, Driver, Version};
use crate::resolve::{self, PodRequirements};
use crate::util::Usd;
use crate::util::time::secs;

/// The most rows that Vast returns.
pub const ROWS: usize = 64;
const LEAST_RELIABILITY: f64 = 0.98;
const LEAST_MBIT: f64 = 500.0;
const MOST_USD_PER_GB: Usd = Usd(50_000);
/// A host must stay listed for this long after the run's cap, which `extend` may raise.
const SPARE_TIME: Duration = secs(3600);
const MOST_EXCLUDED: usize = 500;

/// One search.
#[derive(Clone, Debug)]
pub struct Search<'a> {
    wanted: &'a PodRequirements,
    is_bid: bool,
    /// Vast's names of the GPUs to look for, or with `is_of_other_names` to leave out.
    pub names: BTreeSet<String>,
    pub is_of_other_names: bool,
    /// These three are the least that any GPU needs on which the program runs.
    capabilities: BTreeSet<u32>,
    cuda: Option<Version>,
    driver: Option<Driver>,
}

/// A driver as Vast's filter compares it: 570.86.10 is 570086010.
pub fn driver_number(driver: Driver) -> u64 {
    let parts = driver.parts();
    (0..3)
        .fold(0, |number, index| number * 1000 + u64::from(parts.get(index).copied().unwrap_or(0)))
}

impl<'a> Search<'a> {
    /// If the program runs on no GPU at all, the search allows any, so that the plan can say why of each.
    pub fn new(wanted: &'a PodRequirements, program: &[Binary], catalog: &Catalog) -> Self {
        let named = wanted.gpus.iter().filter_map(|name| catalog.gpu_of_offer(name));
        let cards: Vec<_> = if wanted.gpus.is_empty() {
            catalog.gpus.all().cloned().collect()
        } else {
            named.collect()
        };
        let ideal = |gpu: &Gpu| Offer {
            id: gpu.name.clone(),
            max_count: u32::MAX,
            in_stock: true,
            ..Offer::default()
        };
        let anywhere = PodRequirements {
            clouds: vec![Cloud::default()],
            gpus: Vec::new(),
            data_center: None,
            ..wanted.clone()
        };
        let offers: Vec<Offer> = cards.iter().map(ideal).collect();
        let suitable = resolve::plan(&anywhere, program, &offers, catalog).candidates;
        // --force adds GPUs that no driver would help, and those must not take the floor away.
        let unforced = PodRequirements { force: false, ..anywhere };
        let running = resolve::plan(&unforced, program, &offers, catalog).candidates;
        let capabilities =
            suitable.iter().filter_map(|pod| catalog.gpu_of_offer(&pod.provider_id)?.capability);
        let mut search = Self {
            wanted,
            is_bid: false,
            names: BTreeSet::new(),
            is_of_other_names: false,
            capabilities: capabilities.map(|capability| capability.arch() * 10).collect(),
            cuda: suitable.iter().map(|pod| pod.min_cuda).min().flatten(),
            driver: running.iter().map(|pod| pod.min_driver).min().flatten(),
        };
        search.look_for(&wanted.gpus, catalog);
        search
    }

    pub fn for_bids(&self) -> Self {
        Self { is_bid: true, ..self.clone() }
    }

    /// If Vast's name for one of these GPUs is not known, no name is asked for.
    pub fn look_for(&mut self, gpus: &[String], catalog: &Catalog) {
        let of_gpu = |name: &String| {
            Some(names_of(&catalog.gpu_of_offer(name)?, catalog)).filter(|names| !names.is_empty())
        };
        let known: Option<Vec<_>> = gpus.iter().map(of_gpu).collect();
        self.names = known.into_iter().flatten().flatten().map(String::from).collect();
    }

    fn bad_machines(&self) -> impl Iterator<Item = u64> {
        self.wanted.bad_hosts.get(NAME).into_iter().flatten().filter_map(|id| id.parse().ok())
    }

    /// The part of the request that stays the same as machines fail and a sweep's time runs down.
    pub fn filter(&self) -> Value {
        let wanted = self.wanted;
        let mut filter = json!({
            "verified": { "eq": true }, "external": { "eq": false }, "rentable": { "eq": true },
            "num_gpus": { "eq": wanted.count }, "cpu_arch": { "eq": "amd64" }, "gpu_arch": { "eq": "nvidia" },
            "reliability": { "gte": LEAST_RELIABILITY }, "direct_port_count": { "gte": 1 },
            "inet_down": { "gte": LEAST_MBIT },
            "inet_down_cost": { "lte": MOST_USD_PER_GB }, "inet_up_cost": { "lte": MOST_USD_PER_GB },
            "disk_space": { "gte": disk_gb(wanted.expected.disk_gb) },
            "order": [["dph_total", "asc"]], "limit": ROWS,
            "type": if self.is_bid { "bid" } else { "on-demand" },
            "allocated_storage": f64::from(disk_gb(wanted.expected.disk_gb)),
        });
        let of_names = if self.is_of_other_names { "notin" } else { "in" };
        let optional = [
            ("gpu_name", (!self.names.is_empty()).then(|| json!({ of_names: self.names }))),
            (
                "compute_cap",
                (!self.capabilities.is_empty()).then(|| json!({ "in": self.capabilities })),
            ),
            (
                "gpu_ram",
                (wanted.min_vram_gb > 0)
                    .then(|| json!({ "gte": Gpu::least_reported_mib(wanted.min_vram_gb) })),
            ),
            (
                "cuda_max_good",
                self.cuda
                    .and_then(|cuda| Some(json!({ "gte": cuda.to_string().parse::<f64>().ok()? }))),
            ),
            ("driver_version", self.driver.map(|driver| json!({ "gte": driver_number(driver) }))),
            (
                "datacenter",
                (wanted.clouds.len() == 1)
                    .then(|| json!({ "eq": wanted.clouds[0] == Cloud::Secure })),
            ),
            ("geolocation", wanted.data_center.as_ref().map(|country| json!({ "in": [country] }))),
        ];
        for (field, condition) in
            optional.into_iter().filter_map(|(field, condition)| Some((field, condition?)))
        {
            filter[field] = condition;
        }
        filter
    }

    pub fn request(&self) -> Value {
        let mut request = self.filter();
        let max_time =
            self.wanted.expected.max_time.filter(|_| self.wanted.expected.max_cost.is_none());
        request["duration"] =
            json!({ "gte": (max_time.unwrap_or_default() + SPARE_TIME).as_secs_f64() });
        let excluded: Vec<u64> = self.bad_machines().take(MOST_EXCLUDED).collect();
        if !excluded.is_empty() {
            request["machine_id"] = json!({ "notin": excluded });
        }
        request
    }

    /// Whether the host is one that we rent at all. The plan judges its GPU and its driver.
    fn accepts(&self, row: &OfferRow) -> bool {
        let expected = &self.wanted.expected;
        let by_cost = expected.max_cost.and_then(|cap| cap.lasts(row.dph_base));
        let needed = expected.max_time.into_iter().chain(by_cost).min().unwrap_or_default();
        row.num_gpus == self.wanted.count
            && row.dph_base > Usd::ZERO
            && row.rentable != Some(false)
            && row.verification.as_deref() == Some("verified")
            && row.reliability.or(row.reliability2) >= Some(LEAST_RELIABILITY)
            && row.direct_port_count >= Some(1)
            && row.inet_down >= LEAST_MBIT
            && row.inet_down_cost.max(row.inet_up_cost) <= MOST_USD_PER_GB
            && row.cpu_arch.as_deref().is_none_or(|arch| arch == "amd64")
            && row.disk_space.is_none_or(|gb| gb >= f64::from(expected.disk_gb))
            && row.duration.is_none_or(|left| left >= (needed + SPARE_TIME).as_secs_f64())
            && self.bad_machines().all(|bad| bad != row.machine_id)
    }

    pub fn offer_of(&self, row: &OfferRow, catalog: &Catalog) -> Option<Offer> {
        let traffic =
            TrafficPrice { usd_per_gb_in: row.inet_down_cost, usd_per_gb_out: row.inet_up_cost };
        let in_an_hour = |mbit: f64| (mbit * 1e6 / 8.0 * 3600.0) as u64;
        let full_link =
            Traffic { bytes_in: in_an_hour(row.inet_down), bytes_out: in_an_hour(row.inet_up) };
        let price = if self.is_bid {
            bid_for(row.min_bid.unwrap_or_default().max(row.dph_base))
        } else {
            row.dph_base
        };
        let terms = HostTerms {
            offer: row.id.to_string(),
            machine: row.machine_id.to_string(),
            driver: Some(Driver::parse_installed(&row.driver_version).ok()?),
            is_bid: self.is_bid,
            most_traffic_usd_per_hour: traffic.of(full_link),
            ..listings::terms(row.storage_cost, disk_gb(self.wanted.expected.disk_gb), traffic)
        };
        let cuda = format!("{:.1}", row.cuda_max_good).parse().ok()?;
        self.accepts(row).then(|| Offer {
            id: gpu_id(&row.gpu_name, row.gpu_ram as u64, catalog),
            cloud: if row.hosting_type == Some(1) { Cloud::Secure } else { Cloud::Community },
            usd_per_gpu_hour: Usd(price.0 / i64::from(row.num_gpus)),
            max_count: row.num_gpus,
            in_stock: true,
            host_cuda: vec![(cuda, true)],
            data_centers: Some(country_of(&row.geolocation).into_iter().collect()),
            terms: Some(terms),
            ..Offer::default()
        })
    }
}

/// Vast makes no disk under 8 GB.
pub fn disk_gb(wanted: u32) -> u32 {
    wanted.max(8)
}
