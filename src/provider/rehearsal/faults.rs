//! Faults in the calls to a simulated cloud, and the journal of those calls.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Fleet;
use crate::util::http::{Request, Response, header, response};
use crate::util::{Time, lock};

/// A rule that injects a fault into matching calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// The start of `METHOD /path`, or all of it if this ends in `$`.
    pub on: String,
    pub effect: Effect,
    /// The number of matching calls to let through first.
    #[serde(default)]
    pub skip: u32,
    /// After those, the fault hits one call in this many.
    #[serde(default = "one")]
    pub every: u32,
    /// The number of calls to hit in all.
    #[serde(default = "one")]
    pub times: u32,
}

fn one() -> u32 {
    1
}

/// The result of a fault on one call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    /// The call is refused with this status.
    Status(u16),
    /// A proxy or gateway answers with an HTML page of this status.
    Html(u16),
    /// The call works, and the caller gets this status.
    WorksButSays(u16),
    /// The caller gets a reply that says there is no stock, and the call works this many milliseconds later.
    SaysNoStockButLands(u64),
    /// The call works, and the connection is cut.
    LoseReply,
    /// The connection is cut, and the call works this many milliseconds later.
    LandsLate(u64),
    /// The call works, and the reply takes this many milliseconds.
    Slow(u64),
}

impl Fault {
    /// The effect that the first matching rule has on this call, if any. The call is counted.
    pub fn effect_on(faults: &mut [Self], request: &Request) -> Option<Effect> {
        let call = format!("{} {}$", request.method(), request.uri().path());
        let fault =
            faults.iter_mut().find(|fault| fault.times > 0 && call.starts_with(&fault.on))?;
        if fault.skip > 0 {
            fault.skip -= 1;
            return None;
        }
        fault.times -= 1;
        fault.skip = fault.every.saturating_sub(1);
        Some(fault.effect)
    }
}

/// The API of a simulated cloud.
#[async_trait]
pub trait SimulatedApi: Send + Sync {
    fn fleet(&self) -> &Arc<Fleet>;
    /// Answers a call that has no fault.
    async fn route(self: Arc<Self>, request: Request) -> Response;
    /// An error, in this cloud's form.
    fn problem(&self, status: u16, detail: &str) -> Response;
    /// A refusal for lack of stock that does not prove that nothing was created.
    fn unproven_refusal(&self) -> Response;
    fn is_journaled(&self, request: &Request) -> bool;
}

pub fn query<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.uri().query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

pub fn json_reply(status: u16, body: &Value) -> Response {
    response(status, &[("content-type", "application/json")], body.to_string())
}

pub fn html_page(status: u16) -> Response {
    response(
        status,
        &[("content-type", "text/html")],
        format!("<html><body><h1>Error {status}</h1></body></html>"),
    )
}

/// Answers a call, with its fault if it has one. `None` means that the connection is dropped.
pub async fn answer_under(
    api: Arc<dyn SimulatedApi>,
    effect: Option<Effect>,
    request: Request,
) -> Option<Response> {
    let sent = api.is_journaled(&request).then(|| request.clone());
    let mut reply = apply(api.clone(), effect, request).await;
    let now = api.fleet().clock.now();
    let date = httpdate::fmt_http_date(std::time::UNIX_EPOCH + now.since(Time(0)));
    if let (Some(reply), Ok(date)) = (&mut reply, date.parse()) {
        reply.headers_mut().insert("date", date);
    }
    if let Some(request) = sent {
        let parsed = |body: &[u8]| serde_json::from_slice::<Value>(body).unwrap_or_default();
        lock(&api.fleet().journal).push(json!({
            "at": now,
            "method": request.method().as_str(),
            "path": request.uri().path(),
            "query": request.uri().query(),
            "request": parsed(request.body()),
            "status": reply.as_ref().map(|reply| reply.status().as_u16()),
            "content_type": reply.as_ref().and_then(|reply| header(reply.headers(), "content-type")),
            "response": reply.as_ref().map(|reply| parsed(reply.body())),
        }));
    }
    reply
}

async fn apply(
    api: Arc<dyn SimulatedApi>,
    effect: Option<Effect>,
    request: Request,
) -> Option<Response> {
    let fault = |status| Some(api.problem(status, "a simulated fault"));
    let work = api.clone().route(request);
    match effect {
        None => Some(work.await),
        Some(Effect::Status(status)) => fault(status),
        Some(Effect::Html(status)) => Some(html_page(status)),
        Some(effect @ (Effect::LandsLate(millis) | Effect::SaysNoStockButLands(millis))) => {
            tokio::spawn(async move {
                sleep(Duration::from_millis(millis)).await;
                work.await
            });
            matches!(effect, Effect::SaysNoStockButLands(_)).then(|| api.unproven_refusal())
        }
        Some(Effect::WorksButSays(status)) => {
            work.await;
            fault(status)
        }
        Some(Effect::Slow(millis)) => {
            let reply = work.await;
            sleep(Duration::from_millis(millis)).await;
            Some(reply)
        }
        Some(Effect::LoseReply) => {
            work.await;
            None
        }
    }
}
