//! The terms of an offer on a market, where each offer is one host with prices of its own.

use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cuda::Driver;
use crate::util::Usd;

/// Bytes over a pod's network, each way as the pod sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    pub bytes_in: u64,
    pub bytes_out: u64,
}

impl Traffic {
    pub fn inward(bytes_in: u64) -> Self {
        Self { bytes_in, bytes_out: 0 }
    }

    pub fn outward(bytes_out: u64) -> Self {
        Self { bytes_in: 0, bytes_out }
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes_in: self.bytes_in.saturating_add(other.bytes_in),
            bytes_out: self.bytes_out.saturating_add(other.bytes_out),
        }
    }
}

impl Sub for Traffic {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            bytes_in: self.bytes_in.saturating_sub(other.bytes_in),
            bytes_out: self.bytes_out.saturating_sub(other.bytes_out),
        }
    }
}

/// The price of a gigabyte of traffic, each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrafficPrice {
    pub usd_per_gb_in: Usd,
    pub usd_per_gb_out: Usd,
}

impl TrafficPrice {
    pub fn of(self, traffic: Traffic) -> Usd {
        let cost = |price: Usd, bytes: u64| Usd::from_dollars(price.dollars() * bytes as f64 / 1e9);
        cost(self.usd_per_gb_in, traffic.bytes_in) + cost(self.usd_per_gb_out, traffic.bytes_out)
    }
}

/// One host's offer, besides its GPU and that GPU's price. Stored with each attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostTerms {
    /// The market's ids of the offer and of its machine. Empty in a built-in price list.
    pub offer: String,
    pub machine: String,
    pub driver: Option<Driver>,
    pub disk_usd_per_hour: Usd,
    #[serde(flatten)]
    pub traffic: TrafficPrice,
    /// What traffic would cost with the host's link full both ways.
    pub most_traffic_usd_per_hour: Usd,
    /// The price is a bid, and a higher one stops the pod with no notice.
    pub is_bid: bool,
    /// How long billing usually goes on after the pod is terminated, and how long it may.
    pub seconds_billed_after_end: u64,
    pub most_seconds_billed_after_end: u64,
}

impl HostTerms {
    pub fn billed_after_end(&self) -> Duration {
        Duration::from_secs(self.seconds_billed_after_end)
    }

    pub fn most_billed_after_end(&self) -> Duration {
        Duration::from_secs(self.most_seconds_billed_after_end)
    }
}
