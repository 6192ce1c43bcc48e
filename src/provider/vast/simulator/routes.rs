//! The simulator's API: its keys, its rate limits, and the calls on pods.

use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::cloud::Cloud;
use super::documents::{self, error};
use super::search::matches;
use crate::provider::rehearsal::{json_reply, query};
use crate::provider::vast::listings::BUILT_IN;
use crate::provider::vast::pacing::Call;
use crate::util::http::{Request, Response, header, response};
use crate::util::lock;

fn ok(body: Value) -> Response {
    json_reply(200, &body)
}

fn done() -> Response {
    ok(json!({ "success": true }))
}

/// The kind of a call that Vast limits.
fn kind_of(method: &str, path: &[&str]) -> Option<Call> {
    match (method, path) {
        ("POST", ["v0", "bundles"]) => Some(Call::Search),
        ("PUT", ["v0", "asks", _]) => Some(Call::Create),
        ("DELETE", ["v0", "instances", _]) => Some(Call::Destroy),
        ("GET", ["v0", "instances", _]) => Some(Call::Show),
        ("PUT", ["v0", "instances", _]) => Some(Call::Label),
        ("GET", ["v1", "instances"]) => Some(Call::List),
        _ => None,
    }
}

impl Cloud {
    pub(super) fn answer(self: &Arc<Self>, request: &Request) -> Response {
        let full_path = request.uri().path();
        let method = request.method().as_str();
        let path: Vec<&str> = full_path.trim_matches('/').split('/').collect();
        let path = match path[..] {
            ["logs", copy] => return self.log_copy(copy),
            ["api", ref rest @ ..] => rest,
            _ => return response(404, &[], "not found"),
        };
        if !full_path.ends_with('/') && path != ["v0", "users", "current"] {
            return response(
                301,
                &[("location", &format!("{full_path}/"))],
                r#"{"message": "moved"}"#,
            );
        }
        let key = header(request.headers(), "authorization")
            .and_then(|value| value.strip_prefix("Bearer "));
        if let Some(refusal) =
            kind_of(method, path).and_then(|call| self.count_call(key.unwrap_or_default(), call))
        {
            return refusal;
        }
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let is_accounts = {
            let scenario = &lock(&self.account).scenario;
            key == Some(&scenario.key) && !scenario.refuses_key
        };
        let own_pod = lock(&self.fleet.pods)
            .iter()
            .find(|pod| key == Some(&pod.key) && !pod.is_deleted)
            .map(|pod| pod.id.clone());
        match (method, path) {
            ("POST", ["v0", "bundles"]) => self.search(&body),
            ("GET", ["v0", "gpu_names", "unique"]) => {
                ok(json!({ "success": true, "gpu_names": BUILT_IN.names }))
            }
            _ if key.is_none() => error(403, "auth_error", "this action requires login"),
            _ if is_accounts => self.for_account(method, path, request, body),
            _ if own_pod.is_none() => error(404, "not_found", "Invalid user key"),
            // A pod's key can list the whole account.
            ("GET", ["v1", "instances"]) => self.list(request),
            (_, ["v0", "instances", id]) if own_pod.as_deref() == Some(id) => {
                self.on_pod(method, id, &body, "pod")
            }
            _ => error(401, "unauthorized", "this key may not do that"),
        }
    }

    /// Returns the refusal of a call that is over its limit. Vast has three forms of that.
    fn count_call(&self, key: &str, call: Call) -> Option<Response> {
        let (allowed, window) = call.limit();
        let now = self.fleet.clock.now();
        let mut account = lock(&self.account);
        let recent = account.calls.entry((key.into(), call as usize)).or_default();
        recent.retain(|at| now.since(*at) < window);
        if recent.len() < allowed {
            recent.push_back(now);
            return None;
        }
        let words = "API requests too frequent";
        Some(match call {
            Call::Create | Call::List => response(429, &[], words),
            Call::Destroy | Call::Search => json_reply(429, &json!({ "detail": words })),
            _ => json_reply(429, &json!({ "error": "rate_limit_exceeded", "msg": words })),
        })
    }

    fn for_account(
        self: &Arc<Self>,
        method: &str,
        path: &[&str],
        request: &Request,
        body: Value,
    ) -> Response {
        match (method, path) {
            ("PUT", ["v0", "asks", offer]) => self.create(offer, body),
            ("GET", ["v1", "instances"]) => self.list(request),
            ("GET", ["v0", "instances"]) => error(410, "deprecated", "use the v1 list"),
            ("PUT", ["v0", "instances", "request_logs", id]) => {
                self.copy_log(id, body["daemon_logs"] == "true")
            }
            (_, ["v0", "instances", id]) => self.on_pod(method, id, &body, "account"),
            ("GET", ["v0", "users", "current"]) => {
                ok(json!({ "id": 1, "credit": lock(&self.account).scenario.credit }))
            }
            ("GET", ["v0", "charges"]) => {
                let now = self.fleet.clock.now();
                let charges: Vec<Value> =
                    lock(&self.fleet.pods).iter().map(|pod| documents::charge(pod, now)).collect();
                ok(json!({ "success": true, "results": charges, "next_token": null }))
            }
            // Scheduled calls are accepted, and never made.
            ("POST", ["v0", "commands", "schedule_job"]) => {
                ok(json!({ "success": true, "scheduled_job_id": 1 }))
            }
            ("DELETE", ["v0", "commands", "schedule_job", _]) => done(),
            _ => error(404, "no_such_route", "there is no such call"),
        }
    }

    fn on_pod(&self, method: &str, id: &str, body: &Value, caller: &'static str) -> Response {
        let found = self.visible_pods().into_iter().find(|(pod, _)| pod.id == id);
        match (method, found) {
            ("GET", found) => ok(
                json!({ "instances": found.map(|(pod, rental)| documents::instance(&pod, &rental)) }),
            ),
            (_, None) => error(404, "no_such_instance", "there is no such instance"),
            ("DELETE", _) => {
                self.fleet.end(id, caller, true);
                done()
            }
            _ => {
                if let Some(label) = body["label"].as_str() {
                    self.fleet.change(id, |pod| pod.name = label.into());
                }
                match body["state"].as_str() {
                    Some("stopped") => self.fleet.park(id),
                    Some("running") => self.fleet.unpark(id),
                    _ => {}
                }
                done()
            }
        }
    }

    fn list(&self, request: &Request) -> Response {
        // Vast's CLI writes a space as a plus.
        let decoded = |name| {
            query(request, name).map(|text| {
                percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned()
            })
        };
        let filter: Value = serde_json::from_str(&decoded("select_filters").unwrap_or("{}".into()))
            .unwrap_or_default();
        let after = decoded("after_token").unwrap_or_default();
        let mut rows = Vec::new();
        for (pod, rental) in
            self.visible_pods().iter().filter(|(pod, _)| format!("after {}=", pod.id) > after)
        {
            let row = documents::instance(pod, rental);
            match matches(&row, &filter) {
                Some(is_match) => rows.extend(is_match.then_some(row)),
                None => return error(400, "invalid_args", "select_filters is not valid"),
            }
        }
        let size = lock(&self.account).scenario.page_size;
        let next = (rows.len() > size).then(|| format!("after {}=", rows[size - 1]["id"]));
        rows.truncate(size);
        ok(json!({ "success": true, "instances": rows, "next_token": next }))
    }

    fn copy_log(&self, id: &str, is_hosts: bool) -> Response {
        let Some(pod) = self.fleet.find(id) else {
            return error(404, "no_such_instance", "there is no such instance");
        };
        let lines = if is_hosts { pod.host.system_log } else { self.fleet.hosts.container_log(id) };
        let mut account = lock(&self.account);
        let ready_at =
            self.fleet.clock.now() + Duration::from_millis(account.scenario.log_delay_ms);
        account.logs.push((
            ready_at,
            id.into(),
            lines.iter().map(|line| format!("{line}\n")).collect(),
        ));
        ok(
            json!({ "success": true, "result_url": format!("{}/logs/{}", self.api, account.logs.len() - 1) }),
        )
    }

    /// It needs no key, is refused until it is ready, and goes with its pod.
    fn log_copy(&self, copy: &str) -> Response {
        let found =
            copy.parse().ok().and_then(|index: usize| lock(&self.account).logs.get(index).cloned());
        match found.filter(|(ready_at, pod, _)| {
            *ready_at <= self.fleet.clock.now() && self.fleet.find(pod).is_some()
        }) {
            Some((_, _, text)) => response(200, &[], text),
            None => response(403, &[], "<Error><Code>AccessDenied</Code></Error>"),
        }
    }
}
