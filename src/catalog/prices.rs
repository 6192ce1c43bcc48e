//! Offers of GPUs, and the dated price list that is used offline.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::HostTerms;
use crate::cuda::Version;
use crate::util::Usd;

/// The two kinds of host: data centres (secure) and independent owners (community).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cloud {
    #[default]
    Secure,
    Community,
}

impl fmt::Display for Cloud {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Secure { "secure" } else { "community" })
    }
}

/// One GPU type in one cloud, or one host of a market, at a price that can really be rented.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    /// Who rents it, as `--on` names them. `Providers` fills it in.
    pub provider: String,
    pub terms: Option<HostTerms>,
    /// A name of the GPU that the catalog can look up.
    pub id: String,
    pub cloud: Cloud,
    pub usd_per_gpu_hour: Usd,
    pub max_count: u32,
    pub in_stock: bool,
    /// The CUDA versions of its hosts, and whether each has a free GPU. Empty when not known.
    pub host_cuda: Vec<(Version, bool)>,
    /// Data centres with stock, best first. `None` when not known.
    pub data_centers: Option<Vec<String>>,
    /// The date of a price from the built-in list. `None` for a live price.
    pub date: Option<String>,
}

/// The hourly price of one GPU in one cloud, and the most GPUs that a pod can have.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub usd: Usd,
    pub max_count: u32,
    date: Option<String>,
}

/// One GPU type in the price list.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    pub id: String,
    /// Which GPU it is, where the id alone could mean several.
    pub gpu: Option<String>,
    pub secure: Option<Price>,
    pub community: Option<Price>,
    #[serde(default)]
    pub host_cuda: Vec<Version>,
}

/// The contents of `prices.toml`: Runpod's price list on one date.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prices {
    pub source: String,
    pub date: String,
    disk_usd_per_gb_month: Usd,
    pub s3_data_centers: Vec<String>,
    pub listings: Vec<Listing>,
}

impl Prices {
    pub fn offers(&self) -> Vec<Offer> {
        let mut offers = Vec::new();
        for listing in &self.listings {
            for (cloud, price) in
                [(Cloud::Secure, &listing.secure), (Cloud::Community, &listing.community)]
            {
                offers.extend(price.iter().filter(|price| price.usd > Usd::ZERO).map(|price| {
                    Offer {
                        id: listing.id.clone(),
                        cloud,
                        usd_per_gpu_hour: price.usd,
                        max_count: price.max_count,
                        in_stock: true,
                        host_cuda: listing.host_cuda.iter().map(|cuda| (*cuda, true)).collect(),
                        data_centers: None,
                        date: Some(price.date.clone().unwrap_or_else(|| self.date.clone())),
                        ..Offer::default()
                    }
                }));
            }
        }
        offers
    }

    /// The hourly price of a disk. A month counts as 30 days, so the estimate is never too low.
    pub fn disk_rate(&self, disk_gb: u32) -> Usd {
        Usd((self.disk_usd_per_gb_month * disk_gb).0 / 720)
    }
}
