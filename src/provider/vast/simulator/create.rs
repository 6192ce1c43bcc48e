//! The simulator's `PUT /api/v0/asks/OFFER/`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::cloud::{Cloud, Rental};
use super::documents::{disk_rate, error};
use super::scenario::{Quirk, SimOffer};
use crate::catalog::{Catalog, Traffic, TrafficPrice};
use crate::provider::rehearsal::{Launch, Metering, SimPod, json_reply};
use crate::util::http::Response;
use crate::util::time::secs;
use crate::util::{Usd, lock, sha256_hex};

const FIRST_POD: usize = 5_000_001;
const LARGEST_COMMAND: usize = 16_384;
const LARGEST_LABEL: usize = 256;
/// The specification's limit. Whether the real Vast holds to it is not known.
const LARGEST_VARIABLE: usize = 256;

fn check_request(order: &Value) -> Option<Response> {
    let text = |value: &Value| value.as_str().map_or(0, str::len);
    let command = text(&order["onstart"])
        + order["args"].as_array().into_iter().flatten().map(text).sum::<usize>();
    let Some(env) = order["env"].as_object().filter(|_| order["image"].is_string()) else {
        return Some(error(400, "invalid_args", "image must be a string, and env an object"));
    };
    if command > LARGEST_COMMAND || text(&order["label"]) > LARGEST_LABEL {
        Some(error(400, "invalid_args", "error 400/3471: Invalid args"))
    } else if env.values().any(|value| text(value) > LARGEST_VARIABLE)
        || order["disk"].as_f64() < Some(8.0)
    {
        Some(error(400, "invalid_args", "a variable is too long, or the disk is under 8 GB"))
    } else {
        None
    }
}

fn launch_of(pod: &SimPod, offer: &SimOffer) -> Launch {
    let order = &pod.order;
    let words =
        [&order["onstart"]].into_iter().chain(order["args"].as_array().into_iter().flatten());
    let env =
        order["env"].as_object().into_iter().flatten().filter(|(name, _)| !name.starts_with("-p "));
    let injected = [
        ("CONTAINER_ID", pod.id.clone()),
        ("CONTAINER_API_KEY", pod.key.clone()),
        ("GPU_COUNT", offer.count.to_string()),
    ];
    Launch {
        image: order["image"].as_str().unwrap_or_default().into(),
        // Any other runtype has Vast's own entrypoint, which only waits.
        argv: match order["runtype"] == "args" {
            true => words.filter_map(|word| Some(word.as_str()?.into())).collect(),
            false => ["/bin/sh", "-c", "while :; do sleep 60; done"].map(String::from).into(),
        },
        env: env.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))).collect(),
        injected: injected.map(|(name, value)| (name.into(), value)).into(),
        gpu: offer.gpu_in_catalog(),
        volume: None,
    }
}

impl Cloud {
    pub(super) fn create(self: &Arc<Self>, offer_id: &str, order: Value) -> Response {
        if let Some(refusal) = check_request(&order) {
            return refusal;
        }
        let is_asked = |(id, offer): &(u64, SimOffer)| {
            id.to_string() == offer_id && offer.quirk != Quirk::Taken
        };
        let Some((offer_id, offer)) = self.free_offers().into_iter().find(is_asked) else {
            return error(404, "invalid_args", "error 404/3603: no_such_ask");
        };
        if lock(&self.account).scenario.credit <= Usd::ZERO {
            return json_reply(
                400,
                &json!({ "error": "insufficient_credit", "msg": "the account has none" }),
            );
        }
        let bid = order["price"].as_f64().map(Usd::from_dollars);
        let is_refused =
            offer.quirk == Quirk::RefusedButMade || bid.is_some_and(|bid| bid < offer.floor());
        let mut pod = self.new_pod(&offer, bid.unwrap_or(offer.usd), order);
        pod.is_parked = is_refused || offer.quirk == Quirk::Parked;
        pod.host.is_stuck |= offer.quirk == Quirk::Offline;
        let reply = json!({ "success": !is_refused, "new_contract": pod.id.parse::<u64>().ok(), "instance_api_key": pod.key });
        let id = pod.id.clone();
        lock(&self.account)
            .rentals
            .insert(id.clone(), Rental { offer_id, offer, is_bid: bid.is_some(), socket: None });
        self.change_address(&id);
        self.fleet.add(pod);
        json_reply(200, &reply)
    }

    fn new_pod(&self, offer: &SimOffer, gpu_usd_per_hour: Usd, order: Value) -> SimPod {
        let account = lock(&self.account);
        let scenario = &account.scenario;
        let id = (FIRST_POD + account.rentals.len()).to_string();
        let now = self.fleet.clock.now();
        let price =
            TrafficPrice { usd_per_gb_in: offer.usd_per_gb, usd_per_gb_out: offer.usd_per_gb };
        let pull =
            Catalog::built_in().images.pull_bytes(order["image"].as_str().unwrap_or_default());
        let host = offer.host.clone().unwrap_or_else(|| scenario.host.clone());
        let mut pod = SimPod {
            key: sha256_hex(format!("{} {id}", scenario.key)),
            id,
            name: order["label"].as_str().unwrap_or_default().into(),
            data_center: offer.country.clone(),
            cuda: host.cuda.unwrap_or(offer.cuda),
            usd_per_hour: gpu_usd_per_hour + disk_rate(order["disk"].as_f64().unwrap_or_default()),
            created_at: now,
            metering: Metering {
                price,
                pull_usd: price.of(Traffic::inward(pull)),
                gpu_usd_per_hour,
                idle_since: Some(now),
                billed_after_end: secs(scenario.seconds_billed_after_end),
                ..Metering::default()
            },
            host,
            order: order.into(),
            ..SimPod::default()
        };
        pod.launch = launch_of(&pod, offer).into();
        pod
    }
}
