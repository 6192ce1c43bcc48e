//! The parts of Vast's replies that we read. Any field but an id may be missing or null.

use std::net::{IpAddr, SocketAddr};

use serde::Deserialize;
use serde_json::Value;

use crate::protocol::BOOT_DEADLINE_VARIABLE;
use crate::provider::Pod;
use crate::util::{Time, Usd};

/// One offer of a search.
#[derive(Clone, Debug, Deserialize)]
pub struct OfferRow {
    pub id: u64,
    pub machine_id: u64,
    pub gpu_name: String,
    /// In MiB, for each GPU.
    pub gpu_ram: f64,
    pub num_gpus: u32,
    /// For all its GPUs. In a search for bids, the lowest bid.
    pub dph_base: Usd,
    pub min_bid: Option<Usd>,
    /// For a gigabyte and a month.
    pub storage_cost: Usd,
    pub inet_down_cost: Usd,
    pub inet_up_cost: Usd,
    /// In Mbit/s.
    pub inet_down: f64,
    pub inet_up: f64,
    pub cuda_max_good: f64,
    pub driver_version: String,
    pub reliability: Option<f64>,
    pub reliability2: Option<f64>,
    pub verification: Option<String>,
    /// 1 for a data centre.
    pub hosting_type: Option<u32>,
    pub direct_port_count: Option<u32>,
    /// The seconds until the host may stop the pod.
    pub duration: Option<f64>,
    pub disk_space: Option<f64>,
    pub rentable: Option<bool>,
    pub cpu_arch: Option<String>,
    pub geolocation: Option<String>,
}

/// The country code that ends a place such as `Germany, DE`.
pub fn country_of(geolocation: &Option<String>) -> Option<String> {
    Some(geolocation.as_ref()?.rsplit(',').next()?.trim().to_uppercase())
}

/// A pod, as Vast describes it.
#[derive(Debug, Deserialize)]
pub struct Instance {
    id: u64,
    label: Option<String>,
    pub actual_status: Option<String>,
    intended_status: Option<String>,
    cur_state: Option<String>,
    next_state: Option<String>,
    pub status_msg: Option<String>,
    dph_base: Option<Usd>,
    start_date: Option<f64>,
    geolocation: Option<String>,
    public_ipaddr: Option<String>,
    #[serde(default)]
    ports: Value,
    /// Pairs of a name and a value.
    #[serde(default)]
    extra_env: Value,
}

impl Instance {
    pub fn is_running(&self) -> bool {
        self.actual_status.as_deref() == Some("running") && !self.is_stopped()
    }

    pub fn is_loading(&self) -> bool {
        matches!(self.actual_status.as_deref(), None | Some("created" | "loading"))
    }

    /// Whether it will not run again by our doing. A pod that is outbid, or whose bid is too low, is one of these.
    pub fn is_stopped(&self) -> bool {
        let plans = [&self.intended_status, &self.cur_state, &self.next_state];
        matches!(self.actual_status.as_deref(), Some("exited" | "unknown" | "offline" | "stopped"))
            || plans.iter().all(|state| state.as_deref() == Some("stopped"))
    }

    /// The public `HOST:PORT` of this port of the container.
    pub fn socket(&self, port: u16) -> Option<String> {
        let host: IpAddr = self.public_ipaddr.as_ref()?.trim().parse().ok()?;
        let outer =
            self.ports[format!("{port}/tcp")][0]["HostPort"].as_str()?.trim().parse().ok()?;
        Some(SocketAddr::new(host, outer).to_string())
    }

    pub fn into_pod(self) -> Pod {
        let pairs = self.extra_env.as_array().into_iter().flatten();
        let boot_deadline = pairs
            .filter(|pair| pair[0] == BOOT_DEADLINE_VARIABLE)
            .find_map(|pair| pair[1].as_str()?.parse().ok());
        Pod {
            id: self.id.to_string(),
            is_stopped: self.is_stopped(),
            has_container: self.is_running(),
            // Also when it is stopped, since its disk is then billed and it may start again.
            usd_per_hour: self.dph_base.filter(|price| *price > Usd::ZERO),
            data_center: country_of(&self.geolocation),
            created_at: self.start_date.map(|seconds| Time((seconds * 1000.0) as i64)),
            boot_deadline: boot_deadline.map(Time::from_secs),
            stop_time: None,
            name: self.label.unwrap_or_default(),
        }
    }
}

/// What one pod was billed within the days that were asked for.
#[derive(Deserialize)]
pub struct Charge {
    /// Such as `instance-123`.
    pub source: Option<String>,
    pub start: f64,
    pub amount: Usd,
    /// Its parts, whose `type` is `gpu`, `disk`, `bwd` or `bwu`.
    #[serde(default)]
    pub items: Value,
}
