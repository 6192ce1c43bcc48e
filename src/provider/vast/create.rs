//! Rents one offer, and makes sense of a reply that may be half a refusal.

use serde_json::{Map, Value, json};

use super::api::{Api, escape};
use super::error::ApiError;
use super::pacing::Call;
use super::{API, URL_VARIABLE, search, services};
use crate::protocol::{TLS_VARIABLE, TRAFFIC_FILE_VARIABLE};
use crate::provider::{CreateError, ErrorKind, Pod, PodSpec, ProviderError, Refusal, bootstrap};
use crate::util::Cause;

/// Starts the bootstrap, which is `$0`, with the pod's key on stdin. The job runs as the same user, so it could read
/// the key from the environment of any process, and that key can list the whole account's pods.
const LAUNCHER: &str = "key=$CONTAINER_API_KEY\nunset CONTAINER_API_KEY\nexec /bin/sh -c \"$0\" sh \"$@\" <<END\n$key\nEND\n";

/// The arguments of `/bin/sh`. The receivers are here too, since a variable may be limited to 256 bytes.
pub fn arguments() -> Vec<String> {
    let start = ["-c".into(), LAUNCHER.into(), bootstrap::script(include_str!("prelude.sh"))];
    start.into_iter().chain(bootstrap::receivers()).collect()
}

/// A request with every field that Vast's own CLI sends.
pub fn request(
    image: &str,
    label: &str,
    env: Map<String, Value>,
    arguments: Vec<String>,
    disk_gb: u32,
) -> Value {
    json!({
        "client_id": "me", "image": image, "env": env, "price": null, "disk": f64::from(search::disk_gb(disk_gb)),
        "label": label, "extra": null, "image_login": null, "python_utf8": false, "lang_utf8": false,
        "use_jupyter_lab": false, "jupyter_dir": null, "force": false, "template_hash_id": null, "user": "root",
        // With this runtype, `onstart` replaces the image's entrypoint.
        "runtype": "args", "onstart": "/bin/sh", "args": arguments,
        // Or a pod that cannot start is made anyway, stopped and billed.
        "cancel_unavail": true,
    })
}

fn request_for(spec: &PodSpec, api: &Api) -> Result<Value, ProviderError> {
    let mut env = bootstrap::environment(spec);
    env.extend([(TLS_VARIABLE, "1".into()), (TRAFFIC_FILE_VARIABLE, "/proc/net/dev".into())]);
    let url = &api.account.endpoint.api;
    env.extend((url != API).then(|| (URL_VARIABLE, url.clone())));
    let mut env: Map<String, Value> =
        env.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    env.insert(format!("-p {0}:{0}", spec.port), "1".into());
    let candidate = spec.candidate;
    let mut request =
        request(&candidate.image, &spec.name.to_string(), env, arguments(), spec.disk_gb);
    request["price"] = json!(candidate.is_bid().then_some(candidate.usd_per_hour));
    let login =
        spec.registry.map(|variable| services::image_login(variable, &candidate.image)).transpose();
    request["image_login"] =
        json!(login.map_err(|failure| ProviderError { kind: ErrorKind::Rejected, failure })?);
    Ok(request)
}

pub async fn create(api: &Api, spec: &PodSpec<'_>) -> Result<Pod, CreateError> {
    let offer = spec.candidate.host.as_ref().map_or("", |host| &host.offer);
    let request = request_for(spec, api)?;
    let market = &api.shared.market;
    if !market.take(offer) {
        let error =
            ApiError::Refused { status: 410, detail: "the offer has just been taken".into() };
        return Err(CreateError { error: error.into(), refusal: Some(Refusal::NoStock) });
    }
    let reply = api
        .send(Call::Create, "PUT", &format!("/api/v0/asks/{}/", escape(offer)), Some(&request))
        .await;
    let body: Value = reply
        .as_ref()
        .ok()
        .and_then(|reply| serde_json::from_slice(reply.body()).ok())
        .unwrap_or_default();
    let outcome = reply.and_then(|reply| api.read(&reply));
    // Whatever else the reply says, a pod with this id exists and is billed.
    let Some(id) = body["new_contract"].as_u64().filter(|id| *id > 0).map(|id| id.to_string())
    else {
        let error =
            explain(outcome.err().unwrap_or(ApiError::Unclear("its reply names no pod".into())));
        if error.refusal.is_none() {
            market.give_back(offer);
        }
        return Err(error);
    };
    market.rented(offer, &id);
    api.shared.pod(&id, |known| known.created_at = Some(api.clock.now()));
    Ok(Pod {
        id,
        name: spec.name.to_string(),
        is_stopped: outcome.is_err(),
        has_container: false,
        usd_per_hour: None,
        data_center: spec.candidate.data_centers.first().cloned(),
        created_at: Some(api.clock.now()),
        boot_deadline: Some(spec.boot_deadline),
        stop_time: None,
    })
}

fn explain(reply: ApiError) -> CreateError {
    let mut error = ProviderError::from(reply.clone());
    let is_of_this_offer =
        error.failure.cause == Cause::RequestRejected && error.kind == ErrorKind::Rejected;
    let refusal = match reply {
        _ if reply.says(&["no_such_ask"])
            || matches!(reply, ApiError::Refused { status: 410, .. }) =>
        {
            Some(Refusal::NoStock)
        }
        _ if reply.says(&["invalid_price"]) => Some(Refusal::Candidate),
        ApiError::Refused { status: 200, .. } if is_of_this_offer => Some(Refusal::Candidate),
        _ => None,
    };
    // Only a 4xx proves that no pod was made, so the caller looks for one by its label.
    if refusal.is_some() && matches!(reply, ApiError::Refused { status: 200, .. }) {
        error.kind = ErrorKind::OutcomeUnknown;
    }
    CreateError { error, refusal }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_start_command_leaves_room_under_vasts_limit() {
        let size = serde_json::json!(super::arguments()).to_string().len();
        assert!(size < 12_000, "{size} of 16,384 bytes");
    }
}
