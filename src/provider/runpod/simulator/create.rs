//! The simulator's `POST /v2/pods`: checks a create request, and finds a host for it.

use std::sync::Arc;

use serde_json::{Value, json};

use super::cloud::Cloud;
use super::documents;
use super::scenario::Scenario;
use crate::catalog::Catalog;
use crate::cuda::Version;
use crate::provider::rehearsal::{Launch, SimPod};
use crate::provider::runpod::KEY_VARIABLE;
use crate::util::{Usd, lock, sha256_hex};

const CREATE_FIELDS: [&str; 14] = [
    "stopAt",
    "name",
    "image",
    "args",
    "entrypoint",
    "cmd",
    "disk",
    "env",
    "ports",
    "registry",
    "cloud",
    "dataCenterIds",
    "gpu",
    "mounts",
];

/// The HTTP status and the message with which a create is refused.
pub(super) type Refusal = (u16, String);

/// Where a new pod goes, and at what price.
struct Placement {
    data_center: String,
    cuda: Version,
    listed_price: Usd,
}

impl Cloud {
    /// Creates a pod, and returns the body of the reply.
    pub(super) fn create(
        self: &Arc<Self>,
        order: Value,
        scenario: &Scenario,
    ) -> Result<Value, Refusal> {
        let index = lock(&self.fleet.pods).len();
        check_request(&order, scenario)?;
        let stop_at = self.read_stop_time(&order, scenario.stop_time)?;
        let placement = place(&order, scenario)?;
        let host = scenario.hosts.get(index).or(scenario.hosts.last()).cloned().unwrap_or_default();
        let id = format!("sim{}", &sha256_hex(format!("{} {index}", scenario.key))[..11]);
        let price = placement.listed_price.dollars() * scenario.price_factor.unwrap_or(1.0);
        let mut pod = SimPod {
            key: format!("rps_{}", sha256_hex(format!("{} {id}", scenario.key))),
            id,
            name: order["name"].as_str().unwrap_or_default().into(),
            data_center: placement.data_center,
            cuda: host.cuda.unwrap_or(placement.cuda),
            usd_per_hour: Usd::from_dollars(price),
            created_at: self.fleet.clock.now(),
            stop_at,
            host,
            order: order.into(),
            ..SimPod::default()
        };
        pod.launch = launch_of(&pod, scenario).into();
        let reply = documents::pod(&pod, pod.created_at);
        let id = pod.id.clone();
        self.fleet.add(pod);
        self.stop_when_due(id, stop_at);
        Ok(reply)
    }
}

fn launch_of(pod: &SimPod, scenario: &Scenario) -> Launch {
    let order = &pod.order;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let words = ["entrypoint", "cmd"].iter().flat_map(|key| order[key].as_array()).flatten();
    let mount = &order["mounts"]["network"][0];
    let volume = scenario.volumes.iter().find(|volume| mount["volumeId"] == volume.id);
    let injected = [
        ("RUNPOD_POD_ID", pod.id.clone()),
        (KEY_VARIABLE, pod.key.clone()),
        ("RUNPOD_DC_ID", pod.data_center.clone()),
        ("RUNPOD_GPU_COUNT", order["gpu"]["count"].to_string()),
    ];
    Launch {
        image: text(&order["image"]),
        argv: words.map(text).collect(),
        env: serde_json::from_value(order["env"].clone()).unwrap_or_default(),
        injected: injected.map(|(name, value)| (name.into(), value)).into(),
        gpu: text(&order["gpu"]["id"]),
        volume: volume.map(|volume| (volume.folder.clone(), text(&mount["path"]))),
    }
}

/// The status of a refusal for a missing image or for lack of stock.
fn refusal_status(scenario: &Scenario) -> u16 {
    if scenario.refuses_with_500 { 500 } else { 400 }
}

fn check_request(order: &Value, scenario: &Scenario) -> Result<(), Refusal> {
    let has_only_known_fields = order
        .as_object()
        .is_some_and(|fields| fields.keys().all(|field| CREATE_FIELDS.contains(&field.as_str())));
    if !(has_only_known_fields && order["name"].is_string() && order["image"].is_string()) {
        return Err((422, "the body does not match the contract".into()));
    }
    let image = order["image"].as_str().unwrap_or_default();
    if scenario.missing_images.iter().any(|start| image.starts_with(start)) {
        let message = format!("Container image \"{image}\" was not found on the registry.");
        return Err((refusal_status(scenario), message));
    }
    if order["env"].as_object().is_some_and(|env| env.len() > 50) {
        return Err((400, "at most 50 environment variables are allowed".into()));
    }
    Ok(())
}

fn place(order: &Value, scenario: &Scenario) -> Result<Placement, Refusal> {
    let cloud = order["cloud"].as_str().unwrap_or("SECURE");
    let count = order["gpu"]["count"].as_u64().unwrap_or(1) as u32;
    let listings = &Catalog::built_in().prices.listings;
    let Some(listing) = listings.iter().find(|listing| order["gpu"]["id"] == listing.id) else {
        return Err((400, "unknown GPU type".into()));
    };
    let listed_price = documents::listed_price(scenario, listing, cloud) * count;
    if scenario.balance.is_some_and(|balance| balance < listed_price) {
        return Err((402, "the account's balance is too low to rent a pod".into()));
    }
    let data_center = allowed_data_centers(order, cloud, scenario)?.into_iter().next();
    let min_cuda: Option<Version> =
        order["gpu"]["minCudaVersion"].as_str().and_then(|cuda| cuda.parse().ok());
    let cuda = listing.host_cuda.iter().copied().filter(|cuda| Some(*cuda) >= min_cuda).min();
    let is_sold_out =
        [&scenario.sold_out, &scenario.no_stock].iter().any(|ids| ids.contains(&listing.id));
    let has_enough =
        documents::price_in(listing, cloud).is_some_and(|price| count <= price.max_count);
    match (data_center, cuda) {
        (Some(data_center), Some(cuda)) if has_enough && !is_sold_out => {
            Ok(Placement { data_center, cuda, listed_price })
        }
        _ => {
            let message = scenario.no_stock_words.as_deref().unwrap_or(documents::NO_STOCK);
            Err((refusal_status(scenario), message.into()))
        }
    }
}

fn allowed_data_centers(
    order: &Value,
    cloud: &str,
    scenario: &Scenario,
) -> Result<Vec<String>, Refusal> {
    let mut centers = scenario.all_data_centers();
    centers.retain(|center| {
        order["dataCenterIds"].as_array().is_none_or(|asked| asked.contains(&json!(center)))
    });
    if let Some(id) = order["mounts"]["network"][0]["volumeId"].as_str() {
        let Some(volume) = scenario.volumes.iter().find(|volume| volume.id == id) else {
            return Err((404, "network volume not found".into()));
        };
        centers.retain(|center| *center == volume.data_center && cloud == "SECURE");
    }
    Ok(centers)
}
