//! The contents of `vast.toml`: Vast's names for GPUs, and its prices on one day.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use crate::catalog::{Catalog, Cloud, Gpu, HostTerms, Offer, TrafficPrice};
use crate::resolve::PodRequirements;
use crate::util::Usd;

/// Users report two minutes as usual, and 290 s at most.
const SECONDS_BILLED_AFTER_END: (u64, u64) = (120, 300);
/// A bid at the floor loses to the next person who looks at the machine.
const BID_OVER_FLOOR: f64 = 1.1;

/// The whole file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listings {
    pub date: String,
    pub disk_usd_per_gb_month: Usd,
    pub traffic_usd_per_gb: Usd,
    pub names: Vec<String>,
    aliases: BTreeMap<String, String>,
    pub listings: Vec<Listing>,
}

/// The lowest prices of one GPU.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    pub name: String,
    pub gb: u32,
    secure: Option<Usd>,
    community: Option<Usd>,
    secure_bid: Option<Usd>,
    community_bid: Option<Usd>,
}

pub static BUILT_IN: LazyLock<Listings> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../catalog/vast.toml"))
        .expect("the built-in file is checked by tests")
});

impl Listing {
    /// Each kind of host that had this GPU, with its price on demand and its lowest bid.
    pub fn prices(&self) -> impl Iterator<Item = (Cloud, Usd, Option<Usd>)> {
        let both = [
            (Cloud::Secure, self.secure, self.secure_bid),
            (Cloud::Community, self.community, self.community_bid),
        ];
        both.into_iter().filter_map(|(cloud, price, bid)| Some((cloud, price?, bid)))
    }
}

fn in_catalog_terms(name: &str) -> &str {
    BUILT_IN.aliases.get(name).map_or(name, String::as_str)
}

/// The name by which the catalog knows a card. Vast has one name for cards of different memory, so that decides.
pub fn gpu_id(name: &str, memory_mib: u64, catalog: &Catalog) -> String {
    let name = in_catalog_terms(name);
    let with_memory = format!("{name} {}GB", (memory_mib as f64 / 1024.0).round());
    let cards = [name, &with_memory]
        .into_iter()
        .flat_map(|name| catalog.find_gpus(name))
        .flat_map(|found| found.gpus);
    let mut fitting = cards.filter(|gpu| gpu.could_report(memory_mib));
    // A card that matches nothing gets a name that the catalog refuses, and is never taken for a larger one.
    fitting.next().map_or_else(|| format!("{name} with {memory_mib} MiB, unlisted"), |gpu| gpu.name)
}

/// Vast's names that can mean this card.
pub fn names_of(gpu: &Gpu, catalog: &Catalog) -> Vec<&'static str> {
    let memory = gpu.reported_mib().start.midpoint(gpu.reported_mib().end);
    // Only to save looking each name up.
    let has_its_number = |name: &&str| {
        let mut numbers =
            name.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
        numbers.next().is_none_or(|number| gpu.name.contains(number))
    };
    let names = BUILT_IN.names.iter().map(String::as_str).filter(has_its_number);
    names.filter(|name| gpu_id(name, memory, catalog) == gpu.name).collect()
}

pub fn bid_for(floor: Usd) -> Usd {
    Usd::from_dollars(floor.dollars() * BID_OVER_FLOOR)
}

/// The terms that are the same on every host, with this host's prices for disk and traffic.
pub fn terms(disk_usd_per_gb_month: Usd, disk_gb: u32, traffic: TrafficPrice) -> HostTerms {
    HostTerms {
        disk_usd_per_hour: Usd((disk_usd_per_gb_month * disk_gb).0 / 720),
        traffic,
        seconds_billed_after_end: SECONDS_BILLED_AFTER_END.0,
        most_seconds_billed_after_end: SECONDS_BILLED_AFTER_END.1,
        ..HostTerms::default()
    }
}

/// The built-in prices as offers, and their date.
pub fn price_list(wanted: &PodRequirements, catalog: &Catalog) -> (Vec<Offer>, String) {
    let Listings { date, disk_usd_per_gb_month, traffic_usd_per_gb: traffic, listings, .. } =
        &*BUILT_IN;
    let traffic = TrafficPrice { usd_per_gb_in: *traffic, usd_per_gb_out: *traffic };
    let terms = terms(*disk_usd_per_gb_month, wanted.expected.disk_gb, traffic);
    let mut offers = Vec::new();
    for listing in listings {
        let id = gpu_id(&listing.name, listing.memory_mib(), catalog);
        for (cloud, price, floor) in listing.prices() {
            let bid = floor.filter(|_| wanted.spot).map(bid_for).filter(|bid| *bid < price);
            offers.extend([(price, false)].into_iter().chain(bid.map(|bid| (bid, true))).map(
                |(price, is_bid)| Offer {
                    id: id.clone(),
                    cloud,
                    usd_per_gpu_hour: price,
                    max_count: 8,
                    in_stock: true,
                    date: Some(date.clone()),
                    terms: Some(HostTerms { is_bid, ..terms.clone() }),
                    ..Offer::default()
                },
            ));
        }
    }
    (offers, date.clone())
}

impl Listing {
    pub fn memory_mib(&self) -> u64 {
        u64::from(self.gb) * 1000
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_and_every_listing_is_a_card_of_the_catalog() {
        let catalog = Catalog::built_in();
        let unknown: Vec<_> = BUILT_IN
            .names
            .iter()
            .filter(|name| catalog.find_gpus(in_catalog_terms(name)).is_err())
            .collect();
        assert!(unknown.is_empty(), "{unknown:?}");
        for listing in &BUILT_IN.listings {
            let gpu = catalog.gpu_of_offer(&gpu_id(&listing.name, listing.memory_mib(), catalog));
            let gpu = gpu.unwrap_or_else(|| panic!("{} {}", listing.name, listing.gb));
            assert!(names_of(&gpu, catalog).contains(&listing.name.as_str()), "{}", listing.name);
        }
    }

    #[test]
    fn memory_tells_cards_of_one_name_apart() {
        let catalog = Catalog::built_in();
        let card =
            |name, mib| catalog.gpu_of_offer(&gpu_id(name, mib, catalog)).map(|gpu| gpu.name);
        let cases = [
            ("A100 SXM4", 40_960, "A100 SXM 40GB"),
            ("A100 SXM4", 81_920, "A100 SXM 80GB"),
            ("RTX 4090", 24_564, "RTX 4090"),
            ("RTX 4090", 49_140, "RTX 4090 48GB"),
            ("L40S", 46_068, "L40S"),
            ("RTX 5060 Ti", 16_311, "RTX 5060 Ti 16GB"),
            ("RTX 6000Ada", 49_140, "RTX 6000 Ada"),
            ("Q RTX 6000", 24_576, "Quadro RTX 6000"),
            ("RTX 4070S Ti", 16_376, "RTX 4070 Ti SUPER"),
            ("RTX PRO 6000 WS", 97_887, "RTX PRO 6000 Workstation"),
            ("RTX PRO 6000 S", 97_887, "RTX PRO 6000 Server"),
            ("H200", 143_771, "H200 SXM"),
        ];
        for (name, mib, expected) in cases {
            assert_eq!(card(name, mib).as_deref(), Some(expected), "{name}");
        }
        assert_eq!(card("H100 SXM", 20_000), None);
    }
}
