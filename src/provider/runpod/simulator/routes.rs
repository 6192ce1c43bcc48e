//! The simulator's API and proxy.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::cloud::{Cloud, SimPod};
use super::documents::{self, html_page, json_reply, problem};
use super::scenario::{PodKey, Scenario};
use crate::catalog::Catalog;
use crate::cuda::Version;
use crate::util::http::{Request, Response, header, response};
use crate::util::time::secs;
use crate::util::{Usd, lock, sha256_hex};

const LARGEST_CREATE: usize = 102_400;
const LARGEST_EXEC: usize = 1 << 20;
const LARGEST_PROXIED: usize = 100 << 20;
const PROXY_TIMEOUT: Duration = secs(100);
const CREATE_FIELDS: [&str; 13] = [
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

pub fn query<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.uri().query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

impl Cloud {
    pub(super) async fn route(self: &Arc<Self>, request: Request) -> Response {
        if header(request.headers(), "user-agent").is_none() {
            return html_page(403);
        }
        let path = request.uri().path().to_owned();
        match *path.split('/').skip(1).collect::<Vec<_>>() {
            ["proxy", pod, port, ..] => self.proxy(pod, port, request).await,
            ["v2", ref rest @ ..] => {
                let (quota, is_over) = self.count_call();
                let mut reply = if is_over {
                    problem(429, "rate limit exceeded")
                } else {
                    self.api(rest, &request).await
                };
                reply.headers_mut().extend(quota);
                reply
            }
            _ => html_page(404),
        }
    }

    fn count_call(&self) -> (http::HeaderMap, bool) {
        let (mut account, now) = (lock(&self.account), self.clock.now());
        let Some((allowed, seconds)) = account.scenario.rate_limit else {
            return Default::default();
        };
        if now.since(account.window.0) >= secs(seconds) {
            account.window = (now, 0);
        }
        account.window.1 += 1;
        let (used, reset) =
            (account.window.1, (account.window.0 + secs(seconds)).since(now).as_secs() + 1);
        let (state, wait) =
            (format!("\"minute\";r={};t={reset}", allowed.saturating_sub(used)), reset.to_string());
        let headers = [("ratelimit", state.as_str()), ("retry-after", &wait)];
        (
            response(200, &headers[..if used > allowed { 2 } else { 1 }], "")
                .into_parts()
                .0
                .headers,
            used > allowed,
        )
    }

    async fn api(self: &Arc<Self>, path: &[&str], request: &Request) -> Response {
        let (method, now) = (request.method().as_str(), self.clock.now());
        let key = header(request.headers(), "authorization")
            .and_then(|value| value.strip_prefix("Bearer "))
            .unwrap_or_default();
        let (scenario, terminator) = {
            let account = lock(&self.account);
            (
                account.scenario.clone(),
                account
                    .pods
                    .iter()
                    .find(|pod| pod.key == key && !pod.is_deleted)
                    .map(|pod| pod.id.clone()),
            )
        };
        if scenario.other_key.as_deref() == Some(key) {
            return if path == ["pods"] {
                json_reply(200, &json!({ "pods": [] }))
            } else {
                problem(404, "not found")
            };
        }
        let is_allowed = match (&terminator, method, path) {
            (None, ..) if key != scenario.key => return problem(401, "the API key is not valid"),
            (None, ..) => true,
            (Some(own), "DELETE", ["pods", id]) => own == id && scenario.pod_key == PodKey::Deletes,
            (Some(own), "GET", ["pods", id]) | (Some(own), "POST", ["pods", id, "action"]) => {
                own == id && scenario.pod_key != PodKey::Refused
            }
            _ => false,
        };
        if !is_allowed {
            return problem(403, "this key may not do that");
        }
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let ok = |body: Value| json_reply(200, &body);
        match (method, path) {
            ("GET", ["catalog", "gpus"]) => {
                ok(documents::gpu_types(&scenario, query(request, "cloud").unwrap_or("SECURE")))
            }
            ("GET", ["registries"]) => ok(
                json!({ "registries": scenario.registries.iter().map(|name| json!({ "id": format!("id-{name}"), "name": name })).collect::<Vec<_>>() }),
            ),
            ("GET", ["registries", "delegations"]) => {
                ok(json!({ "delegations": scenario.delegations }))
            }
            ("GET", ["network-volumes", id]) => {
                match scenario.volumes.iter().find(|volume| volume.id == *id) {
                    Some(volume) => ok(
                        json!({ "id": id, "name": id, "size": 100, "dataCenter": volume.data_center, "type": "STANDARD" }),
                    ),
                    None => problem(404, "network volume not found"),
                }
            }
            ("GET", ["billing", "balance"]) => match scenario.balance {
                Some(balance) => ok(json!({ "balanceAmount": balance, "billingMode": "PREPAID" })),
                None => problem(403, "this key may not read billing"),
            },
            ("GET", ["billing", "pods"]) => ok(documents::bill(&lock(&self.account).pods, now)),
            ("GET", ["pods"]) => ok(self.list(query(request, "cursor"))),
            ("POST", ["pods"]) if request.body().len() > LARGEST_CREATE => {
                problem(413, "the request is too large")
            }
            ("POST", ["pods"]) => self
                .create(body, &scenario)
                .unwrap_or_else(|(status, detail)| problem(status, detail)),
            (_, ["pods", id, rest @ ..]) => match self.find(id) {
                Some(pod) => {
                    self.on_pod(
                        &pod,
                        rest,
                        request,
                        &body,
                        if terminator.is_some() { "pod" } else { "account" },
                    )
                    .await
                }
                None if rest == ["logs"] && scenario.keeps_logs => {
                    let pod = lock(&self.account).pods.iter().find(|pod| pod.id == *id).cloned();
                    pod.map_or_else(
                        || problem(404, "pod not found"),
                        |pod| self.log_of(&pod, request),
                    )
                }
                None => problem(404, "pod not found"),
            },
            _ => problem(404, "no such route"),
        }
    }

    async fn on_pod(
        &self,
        pod: &SimPod,
        path: &[&str],
        request: &Request,
        body: &Value,
        caller: &'static str,
    ) -> Response {
        let has_exec = !lock(&self.account).scenario.no_exec;
        match (request.method().as_str(), path) {
            ("GET", []) => {}
            ("DELETE", []) => {
                self.end(&pod.id, caller, true);
                return response(204, &[], "");
            }
            ("POST", ["action"]) if body["action"] == "stop" && pod.ended_at.is_none() => {
                self.end(&pod.id, caller, false)
            }
            ("POST", ["action"]) => return problem(409, "the action is not valid now"),
            ("PATCH", []) => {
                if let Some(name) = body["name"].as_str() {
                    lock(&self.account)
                        .pods
                        .iter_mut()
                        .filter(|other| other.id == pod.id)
                        .for_each(|pod| pod.name = name.into());
                }
                if body.as_object().is_some_and(|fields| fields.keys().any(|field| field != "name"))
                {
                    self.restart(&pod.id, true);
                }
            }
            ("GET", ["logs"]) => return self.log_of(pod, request),
            ("POST", ["exec"]) if !has_exec => {
                return problem(503, "this host does not support exec");
            }
            ("POST", ["exec"]) if !pod.is_running() => {
                return problem(409, "the container is not running");
            }
            ("POST", ["exec"]) if request.body().len() > LARGEST_EXEC => {
                return problem(413, "the request is too large");
            }
            ("POST", ["exec"]) => return json_reply(200, &self.hosts.exec(pod, body).await),
            _ => return problem(404, "no such route"),
        }
        json_reply(
            200,
            &documents::pod(&self.find(&pod.id).unwrap_or_else(|| pod.clone()), self.clock.now()),
        )
    }

    fn log_of(&self, pod: &SimPod, request: &Request) -> Response {
        response(
            200,
            &[("content-type", "text/event-stream")],
            self.log_events(pod, query(request, "source")).concat(),
        )
    }

    fn list(&self, cursor: Option<&str>) -> Value {
        let account = lock(&self.account);
        let rest = account
            .pods
            .iter()
            .enumerate()
            .skip(cursor.and_then(|cursor| cursor.parse().ok()).unwrap_or(0));
        let mut rest = rest.filter(|(_, pod)| !pod.is_deleted);
        let size = account.scenario.page_size.unwrap_or(1000);
        let page: Vec<Value> = rest
            .by_ref()
            .take(size)
            .map(|(_, pod)| documents::pod(pod, self.clock.now()))
            .collect();
        let next = rest.next().map(|(index, _)| index.to_string());
        json!({ "pods": page, "pagination": { "hasNextPage": next.is_some(), "nextCursor": next } })
    }

    fn create<'a>(
        self: &Arc<Self>,
        order: Value,
        scenario: &'a Scenario,
    ) -> Result<Response, (u16, &'a str)> {
        let index = lock(&self.account).pods.len();
        let refused = if scenario.refuses_with_500 { 500 } else { 400 };
        let no_stock = (refused, scenario.no_stock_words.as_deref().unwrap_or(documents::NO_STOCK));
        let is_known = order.as_object().is_some_and(|fields| {
            fields.keys().all(|field| CREATE_FIELDS.contains(&field.as_str()))
        });
        let name = order["name"]
            .as_str()
            .filter(|_| is_known && order["image"].is_string())
            .ok_or((422, "the body does not match the contract"))?;
        let image = order["image"].as_str().unwrap_or_default();
        if scenario.missing_images.iter().any(|start| image.starts_with(start)) {
            let words = format!("Container image \"{image}\" was not found on the registry.");
            return Ok(problem(refused, &words));
        }
        if order["env"].as_object().is_some_and(|env| env.len() > 50) {
            return Err((400, "at most 50 environment variables are allowed"));
        }
        let (cloud, count) = (
            order["cloud"].as_str().unwrap_or("SECURE"),
            order["gpu"]["count"].as_u64().unwrap_or(1) as u32,
        );
        let listing = Catalog::built_in()
            .prices
            .listings
            .iter()
            .find(|listing| order["gpu"]["id"] == listing.id)
            .ok_or((400, "unknown GPU type"))?;
        let listed = documents::listed_price(scenario, listing, cloud) * count;
        if scenario.balance.is_some_and(|balance| balance < listed) {
            return Err((402, "the account's balance is too low to rent a pod"));
        }
        let mut centers = scenario.all_data_centers();
        centers.retain(|center| {
            order["dataCenterIds"].as_array().is_none_or(|asked| asked.contains(&json!(center)))
        });
        if let Some(id) = order["mounts"]["network"][0]["volumeId"].as_str() {
            let volume = scenario
                .volumes
                .iter()
                .find(|volume| volume.id == id)
                .ok_or((404, "network volume not found"))?;
            centers.retain(|center| *center == volume.data_center && cloud == "SECURE");
        }
        let least: Option<Version> =
            order["gpu"]["minCudaVersion"].as_str().and_then(|cuda| cuda.parse().ok());
        let cuda = listing
            .host_cuda
            .iter()
            .copied()
            .filter(|cuda| Some(*cuda) >= least)
            .min()
            .ok_or(no_stock)?;
        let is_gone =
            [&scenario.sold_out, &scenario.no_stock].iter().any(|ids| ids.contains(&listing.id));
        documents::price_in(listing, cloud)
            .filter(|price| count <= price.max_count && !is_gone)
            .ok_or(no_stock)?;
        let host = scenario.hosts.get(index).or(scenario.hosts.last()).cloned().unwrap_or_default();
        let id = format!("sim{}", &sha256_hex(format!("{} {index}", scenario.key))[..11]);
        let pod = SimPod {
            key: format!("rps_{}", sha256_hex(format!("{} {id}", scenario.key))),
            id,
            name: name.into(),
            data_center: centers.into_iter().next().ok_or(no_stock)?,
            cuda: host.cuda.unwrap_or(cuda),
            usd_per_hour: Usd::from_dollars(
                listed.dollars() * scenario.price_factor.unwrap_or(1.0),
            ),
            created_at: self.clock.now(),
            started_at: None,
            ended_at: None,
            ended_by: None,
            is_deleted: false,
            host,
            order,
        };
        let reply = json_reply(201, &documents::pod(&pod, pod.created_at));
        self.admit(pod);
        Ok(reply)
    }

    /// Public, buffering, and without `Authorization`.
    async fn proxy(&self, id: &str, port: &str, mut request: Request) -> Response {
        let (pod, limit) = {
            let account = lock(&self.account);
            let is_routed = |pod: &&SimPod| {
                let found_at =
                    pod.started_at.map(|since| since + Duration::from_millis(pod.host.route_ms));
                let is_open = pod.order["ports"]
                    .as_array()
                    .is_some_and(|ports| ports.contains(&json!(format!("{port}/http"))));
                pod.id == id && pod.is_running() && is_open && found_at <= Some(self.clock.now())
            };
            (
                account.pods.iter().find(is_routed).map(|pod| pod.id.clone()),
                account.scenario.proxy_body_limit,
            )
        };
        let Some(pod) = pod else { return html_page(404) };
        if request.body().len() > limit.unwrap_or(LARGEST_PROXIED) {
            return html_page(413);
        }
        request.headers_mut().remove("authorization");
        match tokio::time::timeout(PROXY_TIMEOUT, self.hosts.forward(&pod, request)).await {
            Ok(reply) => reply.unwrap_or_else(|| html_page(502)),
            Err(_) => html_page(524),
        }
    }
}
