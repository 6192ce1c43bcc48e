//! The simulator's replies, in the shapes that Vast's are reported to have.

use serde_json::{Value, json};

use super::cloud::Rental;
use super::scenario::{Quirk, SimOffer};
use crate::catalog::{Catalog, Traffic};
use crate::provider::rehearsal::{SimPod, json_reply};
use crate::provider::vast::listings::{BUILT_IN, gpu_id};
use crate::util::http::Response;
use crate::util::{Time, Usd};

pub fn error(status: u16, code: &str, message: &str) -> Response {
    json_reply(status, &json!({ "success": false, "error": code, "msg": message }))
}

pub fn disk_rate(gb: f64) -> Usd {
    Usd::from_dollars(BUILT_IN.disk_usd_per_gb_month.dollars() * gb / 720.0)
}

impl SimOffer {
    pub(super) fn gpu_in_catalog(&self) -> String {
        let catalog = Catalog::built_in();
        gpu_id(&self.gpu, u64::from(self.gb) * 1000, catalog)
    }

    pub(super) fn floor(&self) -> Usd {
        self.min_bid.unwrap_or(self.usd)
    }
}

/// `capability` is the GPU's, as Vast writes it: 890 is 8.9.
pub fn offer(id: u64, offer: &SimOffer, capability: u32, is_bid: bool, disk_gb: f64) -> Value {
    let price = if is_bid { offer.floor() } else { offer.usd };
    json!({
        "id": id, "ask_contract_id": id, "machine_id": offer.machine.unwrap_or(id + 50_000), "host_id": 7,
        "gpu_name": offer.gpu, "gpu_ram": offer.gb * 1000, "num_gpus": offer.count, "compute_cap": capability,
        "gpu_arch": "nvidia", "cpu_arch": "amd64", "driver_version": offer.driver,
        "cuda_max_good": offer.cuda.to_string().parse::<f64>().ok(),
        "dph_base": price, "dph_total": price + disk_rate(disk_gb), "min_bid": offer.floor(), "is_bid": is_bid,
        "storage_cost": BUILT_IN.disk_usd_per_gb_month, "disk_space": 2000.0,
        "inet_down": offer.mbit, "inet_up": offer.mbit, "inet_down_cost": offer.usd_per_gb, "inet_up_cost": offer.usd_per_gb,
        "reliability": offer.reliability, "reliability2": offer.reliability, "verification": "verified",
        "hosting_type": u8::from(offer.is_datacenter), "direct_port_count": offer.ports, "rentable": true, "rented": false,
        "duration": offer.hours_left * 3600.0, "geolocation": format!("Somewhere, {}", offer.country),
        "public_ipaddr": "127.0.0.1", "score": 1.0 / price.dollars(),
    })
}

/// Its `actual_status` and `status_msg`.
fn status(pod: &SimPod, rental: &Rental) -> (Option<&'static str>, Option<String>) {
    let image = &pod.launch.image;
    let success = Some(format!("success, running {image}"));
    match pod.started_at {
        // The message stays after a stop.
        Some(_) if pod.is_parked => (Some("exited"), success),
        Some(_) => (Some("running"), success),
        None if rental.offer.quirk == Quirk::Offline => (Some("offline"), None),
        None if pod.is_parked => (None, None),
        None if pod.host.system_log.is_empty() => (Some("loading"), None),
        None => (Some("created"), Some(pod.host.system_log.join("\n"))),
    }
}

pub fn instance(pod: &SimPod, rental: &Rental) -> Value {
    let order = &pod.order;
    let (actual_status, status_msg) = status(pod, rental);
    let plan = if pod.is_parked { "stopped" } else { "running" };
    let env = order["env"].as_object().into_iter().flatten();
    let inner_port =
        |(name, _): (&String, _)| Some(name.strip_prefix("-p ")?.split(':').next()?.to_owned());
    let ports = rental.socket.zip(env.clone().find_map(inner_port)).filter(|_| pod.is_running()).map(|(socket, inner)| {
        json!({ format!("{inner}/tcp"): [{ "HostIp": "0.0.0.0", "HostPort": socket.port().to_string() }] })
    });
    let disk = disk_rate(order["disk"].as_f64().unwrap_or_default());
    let mut row = offer(rental.offer_id, &rental.offer, 0, rental.is_bid, 0.0);
    let own = json!({
        "id": pod.id.parse::<u64>().ok(), "label": Some(&pod.name).filter(|name| !name.is_empty()), "image_uuid": pod.launch.image,
        "actual_status": actual_status, "status_msg": status_msg, "intended_status": plan, "cur_state": plan, "next_state": plan,
        "dph_base": pod.usd_per_hour - disk, "dph_total": pod.usd_per_hour, "storage_total_cost": disk,
        "start_date": pod.created_at.0 as f64 / 1000.0, "ports": ports,
        // Clients are known to trim it.
        "public_ipaddr": rental.socket.map(|socket| format!("{}\n", socket.ip())),
        "extra_env": env.collect::<Vec<_>>(), "image_args": order["args"], "onstart": order["onstart"],
    });
    for (name, value) in own.as_object().into_iter().flatten() {
        row[name] = value.clone();
    }
    row
}

pub fn charge(pod: &SimPod, now: Time) -> Value {
    let metering = &pod.metering;
    let inward = metering.price.of(Traffic::inward(metering.traffic.bytes_in)) + metering.pull_usd;
    let outward = metering.price.of(Traffic::outward(metering.traffic.bytes_out));
    let items = [("gpu", pod.cost(now) - inward - outward), ("bwd", inward), ("bwu", outward)];
    json!({
        "type": "instance", "source": format!("instance-{}", pod.id), "amount": pod.cost(now),
        "start": pod.created_at.secs(), "end": pod.ended_at.unwrap_or(now).secs(),
        "items": items.map(|(kind, amount)| json!({ "type": kind, "amount": amount })),
    })
}
