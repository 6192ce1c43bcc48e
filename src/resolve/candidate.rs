//! A pod that could be rented, and what a job would cost on it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Outcome;
use crate::catalog::{Cloud, HostTerms, Traffic};
use crate::cuda::{Driver, Version};
use crate::util::Usd;

/// How much a job is expected to use of what a cloud bills for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ExpectedUse {
    pub disk_gb: u32,
    /// The time to assume for a job that has not been measured.
    pub time: Duration,
    /// The uploads and the inputs.
    pub known_traffic: Traffic,
    /// The packages and the outputs.
    pub guessed_traffic: Traffic,
    pub max_time: Option<Duration>,
    pub max_cost: Option<Usd>,
}

/// A pod that could be rented: an offer that suits the job, and the image to use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    /// Where it runs, as `--on` names that. Empty in records from before this field.
    #[serde(default)]
    pub provider: String,
    pub gpu: String,
    pub provider_id: String,
    pub cloud: Cloud,
    pub count: u32,
    pub vram_gb: u32,
    /// The price of all its GPUs, without the disk.
    pub usd_per_hour: Usd,
    pub price_date: Option<String>,
    pub min_cuda: Option<Version>,
    pub verdict: Outcome,
    pub reason: String,
    pub image: String,
    /// The data centres that have stock. Empty if that is not known.
    pub data_centers: Vec<String>,
    /// The job's run time on this GPU, from a validation. `None` if it was not measured.
    #[serde(default)]
    pub measured_seconds: Option<f64>,
    #[serde(default)]
    pub cost_per_run_usd: Option<Usd>,
    /// The oldest driver that runs the program.
    #[serde(default)]
    pub min_driver: Option<Driver>,
    /// The price of its disk. `None` on the user's own machines, and in records from before this field.
    #[serde(default)]
    pub disk_usd_per_hour: Option<Usd>,
    /// For an offer on a market.
    #[serde(default)]
    pub host: Option<HostTerms>,
    /// What the market may bill for pulling the image.
    #[serde(default)]
    pub pull_usd: Usd,
    /// What the job is expected to cost in all, by which candidates are ranked.
    #[serde(default)]
    pub expected_cost_usd: Option<Usd>,
    /// For a bid: the lowest price of the same GPUs on demand, with the disk.
    #[serde(default)]
    pub on_demand_usd_per_hour: Option<Usd>,
}

impl Candidate {
    /// The hourly price, with the disk.
    pub fn rate(&self) -> Usd {
        self.usd_per_hour + self.disk_usd_per_hour.unwrap_or_default()
    }

    pub fn is_bid(&self) -> bool {
        self.host.as_ref().is_some_and(|host| host.is_bid)
    }

    /// The machine that it is on, if the offer names one.
    pub fn machine(&self) -> Option<&str> {
        Some(self.host.as_ref()?.machine.as_str()).filter(|machine| !machine.is_empty())
    }

    pub fn traffic_cost(&self, traffic: Traffic) -> Usd {
        self.host.as_ref().map_or(Usd::ZERO, |host| host.traffic.of(traffic))
    }

    /// What a cap must leave room for, however soon the pod ends: the pull, and the billing after the end.
    pub fn fixed_cost(&self, rate: Usd) -> Usd {
        let after_end = self.host.as_ref().map(HostTerms::most_billed_after_end);
        self.pull_usd + rate.over(after_end.unwrap_or_default())
    }

    /// The GPUs, the disk and the traffic of a job that takes `time`.
    pub fn expected_cost(&self, time: Duration, expected: &ExpectedUse) -> Usd {
        let after_end = self.host.as_ref().map(HostTerms::billed_after_end).unwrap_or_default();
        self.rate().over(time + after_end)
            + self.pull_usd
            + self.traffic_cost(expected.known_traffic + expected.guessed_traffic)
    }
}

/// Gives each bid the price that it is to be compared with.
pub(super) fn add_on_demand_prices(candidates: &mut [Candidate]) {
    let on_demand: Vec<(String, Usd)> = (candidates.iter().filter(|pod| !pod.is_bid()))
        .map(|pod| (pod.gpu.clone(), pod.rate()))
        .collect();
    for bid in candidates.iter_mut().filter(|pod| pod.is_bid()) {
        let same_gpu = on_demand.iter().filter(|(gpu, _)| *gpu == bid.gpu);
        bid.on_demand_usd_per_hour = same_gpu.map(|(_, rate)| *rate).min();
    }
}
