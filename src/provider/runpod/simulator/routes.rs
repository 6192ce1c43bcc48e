//! The simulator's API and proxy.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::cloud::Cloud;
use super::documents::{self, problem};
use super::scenario::{PodKey, Scenario};
use crate::provider::rehearsal::{SimPod, html_page, json_reply, query};
use crate::util::http::{Request, Response, header, response};
use crate::util::lock;
use crate::util::time::secs;

const LARGEST_CREATE: usize = 102_400;
const LARGEST_EXEC: usize = 1 << 20;
const LARGEST_PROXIED: usize = 100 << 20;
const PROXY_TIMEOUT: Duration = secs(100);

impl Cloud {
    pub(super) async fn api_or_proxy(self: &Arc<Self>, request: Request) -> Response {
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

    /// Counts a call against the rate limit. Returns the headers for its reply, and whether it is over the limit.
    fn count_call(&self) -> (http::HeaderMap, bool) {
        let mut account = lock(&self.account);
        let now = self.fleet.clock.now();
        let Some((allowed, seconds)) = account.scenario.rate_limit else {
            return Default::default();
        };
        if now.since(account.window.0) >= secs(seconds) {
            account.window = (now, 0);
        }
        account.window.1 += 1;
        let (opened_at, used) = account.window;
        let reset = ((opened_at + secs(seconds)).since(now).as_secs() + 1).to_string();
        let state = format!("\"minute\";r={};t={reset}", allowed.saturating_sub(used));
        let is_over = used > allowed;
        let mut headers = vec![("ratelimit", state.as_str())];
        if is_over {
            headers.push(("retry-after", &reset));
        }
        (response(200, &headers, "").into_parts().0.headers, is_over)
    }

    /// Checks the caller's key, and answers the call if that key allows it.
    async fn api(self: &Arc<Self>, path: &[&str], request: &Request) -> Response {
        let key = header(request.headers(), "authorization")
            .and_then(|value| value.strip_prefix("Bearer "))
            .unwrap_or_default();
        let scenario = lock(&self.account).scenario.clone();
        let is_callers = |pod: &&SimPod| pod.key == key && !pod.is_deleted;
        let calling_pod = lock(&self.fleet.pods).iter().find(is_callers).map(|pod| pod.id.clone());
        if scenario.other_key.as_deref() == Some(key) {
            return if path == ["pods"] {
                json_reply(200, &json!({ "pods": [] }))
            } else {
                problem(404, "not found")
            };
        }
        let is_allowed = match (&calling_pod, request.method().as_str(), path) {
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
        let caller = if calling_pod.is_some() { "pod" } else { "account" };
        self.dispatch(path, request, &scenario, caller).await
    }

    async fn dispatch(
        self: &Arc<Self>,
        path: &[&str],
        request: &Request,
        scenario: &Scenario,
        caller: &'static str,
    ) -> Response {
        let now = self.fleet.clock.now();
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let ok = |body: Value| json_reply(200, &body);
        match (request.method().as_str(), path) {
            ("GET", ["catalog", "gpus"]) => {
                ok(documents::gpu_types(scenario, query(request, "cloud").unwrap_or("SECURE")))
            }
            ("GET", ["registries"]) => {
                let login = |name: &String| json!({ "id": format!("id-{name}"), "name": name });
                let logins: Vec<Value> = scenario.registries.iter().map(login).collect();
                ok(json!({ "registries": logins }))
            }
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
            ("GET", ["billing", "pods"]) => ok(documents::bill(&lock(&self.fleet.pods), now)),
            ("GET", ["pods"]) => ok(self.list(query(request, "cursor"))),
            ("POST", ["pods"]) if request.body().len() > LARGEST_CREATE => {
                problem(413, "the request is too large")
            }
            ("POST", ["pods"]) => match self.create(body, scenario) {
                Ok(pod) => json_reply(201, &pod),
                Err((status, detail)) => problem(status, &detail),
            },
            (_, ["pods", id, rest @ ..]) => match self.fleet.find(id) {
                Some(pod) => self.on_pod(&pod, rest, request, &body, caller).await,
                None if rest == ["logs"] && scenario.keeps_logs => {
                    let pod = lock(&self.fleet.pods).iter().find(|pod| pod.id == *id).cloned();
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
        self: &Arc<Self>,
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
                self.fleet.end(&pod.id, caller, true);
                return response(204, &[], "");
            }
            ("POST", ["action"]) if body["action"] == "stop" && pod.ended_at.is_none() => {
                self.fleet.end(&pod.id, caller, false)
            }
            ("POST", ["action"]) => return problem(409, "the action is not valid now"),
            ("PATCH", []) => {
                if let Err((status, detail)) = self.update(&pod.id, body) {
                    return problem(status, &detail);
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
            ("POST", ["exec"]) => return json_reply(200, &self.fleet.hosts.exec(pod, body).await),
            _ => return problem(404, "no such route"),
        }
        json_reply(
            200,
            &documents::pod(
                &self.fleet.find(&pod.id).unwrap_or_else(|| pod.clone()),
                self.fleet.clock.now(),
            ),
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
        let size = lock(&self.account).scenario.page_size.unwrap_or(1000);
        let pods = lock(&self.fleet.pods);
        let rest = pods
            .iter()
            .enumerate()
            .skip(cursor.and_then(|cursor| cursor.parse().ok()).unwrap_or(0));
        let mut rest = rest.filter(|(_, pod)| !pod.is_deleted);
        let page: Vec<Value> = rest
            .by_ref()
            .take(size)
            .map(|(_, pod)| documents::pod(pod, self.fleet.clock.now()))
            .collect();
        let next = rest.next().map(|(index, _)| index.to_string());
        json!({ "pods": page, "pagination": { "hasNextPage": next.is_some(), "nextCursor": next } })
    }

    /// Like Runpod's proxy, this is public, buffers each body, and drops `Authorization`.
    async fn proxy(&self, id: &str, port: &str, mut request: Request) -> Response {
        let (pod, limit) = {
            let account = lock(&self.account);
            let is_routed = |pod: &&SimPod| {
                let found_at =
                    pod.started_at.map(|since| since + Duration::from_millis(pod.host.route_ms));
                let is_open = pod.order["ports"]
                    .as_array()
                    .is_some_and(|ports| ports.contains(&json!(format!("{port}/http"))));
                pod.id == id
                    && pod.is_running()
                    && is_open
                    && found_at <= Some(self.fleet.clock.now())
            };
            (
                lock(&self.fleet.pods).iter().find(is_routed).map(|pod| pod.id.clone()),
                account.scenario.proxy_body_limit,
            )
        };
        let Some(pod) = pod else { return html_page(404) };
        if request.body().len() > limit.unwrap_or(LARGEST_PROXIED) {
            return html_page(413);
        }
        request.headers_mut().remove("authorization");
        let path = request.uri().path().splitn(5, '/').nth(4).unwrap_or_default();
        *request.uri_mut() = format!("/{path}").parse().unwrap_or_default();
        match tokio::time::timeout(PROXY_TIMEOUT, self.fleet.hosts.forward(&pod, request)).await {
            Ok(reply) => reply.unwrap_or_else(|| html_page(502)),
            Err(_) => html_page(524),
        }
    }
}
