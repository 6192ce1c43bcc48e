//! The simulator's replies, in the shapes of Runpod's specification.

use serde_json::{Value, json};

use super::scenario::Scenario;
use crate::catalog::{Catalog, Listing, Price};
use crate::provider::rehearsal::SimPod;
use crate::util::http::{Response, response};
use crate::util::{Time, Usd};

/// Runpod lists this price for clouds that do not have the GPU.
const PLACEHOLDER_PRICE: Usd = Usd(500_000);

pub const NO_STOCK: &str =
    "There are no longer any instances available with the requested specifications";

pub fn problem(status: u16, detail: &str) -> Response {
    let title = http::StatusCode::from_u16(status)
        .ok()
        .and_then(|status| status.canonical_reason())
        .unwrap_or("Error");
    let headers = [("content-type", "application/problem+json"), ("retry-after", "1")];
    response(
        status,
        &headers[..if status == 429 { 2 } else { 1 }],
        json!({ "title": title, "status": status, "detail": detail }).to_string(),
    )
}

/// Describes a pod. As on Runpod, it is `RUNNING` from the first moment, even before it is ready.
pub fn pod(pod: &SimPod, now: Time) -> Value {
    let order = &pod.order;
    let is_stopped = pod.ended_at.is_some();
    let or = |key: &str, default: Value| order.get(key).cloned().unwrap_or(default);
    json!({
        "id": pod.id, "name": pod.name, "image": order["image"], "args": "", "template": null, "locked": false,
        "status": if is_stopped { "EXITED" } else { "RUNNING" },
        "actions": if is_stopped { json!(["start", "terminate"]) } else { json!(["stop", "restart", "terminate"]) },
        "disk": or("disk", json!(20)), "mounts": or("mounts", json!({})), "ports": or("ports", json!([])), "env": or("env", json!({})),
        "registry": order["registry"], "cloud": or("cloud", json!("SECURE")),
        "gpu": { "id": order["gpu"]["id"], "count": order["gpu"]["count"].as_u64().unwrap_or(1) },
        "dataCenterId": pod.data_center, "cudaVersion": pod.cuda,
        "ssh": { "proxy": null, "direct": null }, "globalNetworking": { "enabled": false },
        "cost": if is_stopped { Usd::ZERO } else { pod.usd_per_hour },
        "runtime": pod.started_at.filter(|_| !is_stopped && !pod.host.hides_runtime).map(|since| json!({ "uptime": now.since(since).as_secs() })),
        "stopAt": pod.stop_at.map(|at| at.to_string()),
        "createdAt": pod.created_at.to_string(), "startedAt": pod.started_at.map(|at| at.to_string()),
    })
}

pub fn price_in<'a>(listing: &'a Listing, cloud: &str) -> Option<&'a Price> {
    if cloud == "COMMUNITY" { listing.community.as_ref() } else { listing.secure.as_ref() }
}

pub fn listed_price(scenario: &Scenario, listing: &Listing, cloud: &str) -> Usd {
    price_in(listing, cloud).map_or(PLACEHOLDER_PRICE, |price| {
        scenario.prices.get(&listing.id).copied().unwrap_or(price.usd)
    })
}

pub fn gpu_types(scenario: &Scenario, cloud: &str) -> Value {
    let catalog = Catalog::built_in();
    let row = |listing: &Listing| {
        let has_stock =
            price_in(listing, cloud).is_some() && !scenario.no_stock.contains(&listing.id);
        let level = if has_stock { "HIGH" } else { "NONE" };
        let max_count = |cloud| price_in(listing, cloud).map_or(0, |price| price.max_count);
        let centers: Vec<Value> = scenario
            .all_data_centers()
            .iter()
            .map(|id| json!({ "id": id, "name": id, "availability": level }))
            .collect();
        let hosts: Vec<Value> = listing
            .host_cuda
            .iter()
            .map(|cuda| json!({ "version": cuda, "available": has_stock }))
            .collect();
        json!({
            "id": listing.id, "name": listing.id, "pool": null,
            "manufacturer": if listing.id.starts_with("AMD") { "AMD" } else { "NVIDIA" },
            "memory": catalog.gpu_of_offer(&listing.id).map_or(0, |gpu| gpu.vram_gb),
            // The flag can be true where no machine is.
            "secure": listing.secure.is_some(), "community": true,
            "price": { "secure": listed_price(scenario, listing, "SECURE"), "community": listed_price(scenario, listing, "COMMUNITY") },
            "maxCount": { "secure": max_count("SECURE"), "community": max_count("COMMUNITY") },
            "availability": level, "dataCenters": centers, "cudaVersions": hosts,
        })
    };
    let unknown = json!({
        "id": "unknown", "name": "unknown", "pool": null, "manufacturer": "UNKNOWN", "memory": 0, "secure": true, "community": true,
        "price": { "secure": 0, "community": 0 }, "maxCount": { "secure": 8, "community": 8 },
    });
    json!({ "gpus": catalog.prices.listings.iter().map(row).chain([unknown]).collect::<Vec<_>>() })
}

pub fn bill(pods: &[SimPod], now: Time) -> Value {
    let amounts = |cost: Usd, from: Time, more: Value| {
        let mut record =
            json!({ "totalAmount": cost, "gpuAmount": cost, "cpuAmount": 0, "diskAmount": 0 });
        record["startTime"] = json!(format!("{}T00:00:00Z", from.day()));
        record["endTime"] = json!(now.to_string());
        for (name, value) in more.as_object().into_iter().flatten() {
            record[name] = value.clone();
        }
        record
    };
    let records: Vec<Value> = pods
        .iter()
        .map(|pod| amounts(pod.cost(now), pod.created_at, json!({ "podId": pod.id })))
        .collect();
    let totals =
        amounts(pods.iter().map(|pod| pod.cost(now)).sum(), now, json!({ "bucketSize": "day" }));
    json!({ "records": records, "metadata": { "query": totals, "recordCount": pods.len(), "uniquePodCount": pods.len(), "totals": totals } })
}
