//! The simulator's `POST /api/v0/bundles/`.

use std::cmp::Ordering;
use std::collections::HashMap;

use serde_json::{Value, json};

use super::cloud::Cloud;
use super::documents::{self, error};
use crate::catalog::Catalog;
use crate::provider::rehearsal::json_reply;
use crate::provider::vast::search::{ROWS, driver_number};
use crate::provider::vast::wire::country_of;
use crate::util::http::Response;
use crate::util::lock;

const NOT_FILTERS: [&str; 4] = ["order", "limit", "type", "allocated_storage"];

/// A field as a filter sees it, which for some is not as a row shows it. `None` for a field that Vast does not have.
fn filtered_value(row: &Value, field: &str) -> Option<Value> {
    Some(match field {
        "verified" => json!(row["verification"] == "verified"),
        "datacenter" => json!(row["hosting_type"] == 1),
        "external" => json!(false),
        "driver_version" => json!(driver_number(row[field].as_str()?.parse().ok()?)),
        "geolocation" => json!(country_of(&row[field].as_str().map(String::from))),
        _ => row.get(field)?.clone(),
    })
}

/// Vast's CLI sends many numbers as strings.
fn compare(a: &Value, b: &Value) -> Option<Ordering> {
    let number = |value: &Value| value.as_f64().or_else(|| value.as_str()?.parse().ok());
    match number(a).zip(number(b)) {
        Some((a, b)) => a.partial_cmp(&b),
        None => (a == b).then_some(Ordering::Equal),
    }
}

/// `None` for an operator that Vast does not have.
fn holds(value: &Value, operator: &str, operand: &Value) -> Option<bool> {
    let order = compare(value, operand);
    let is_among =
        || Some(operand.as_array()?.iter().any(|one| compare(value, one) == Some(Ordering::Equal)));
    match operator {
        "eq" => Some(order.is_some_and(Ordering::is_eq)),
        "neq" => Some(!order.is_some_and(Ordering::is_eq)),
        "gt" => Some(order.is_some_and(Ordering::is_gt)),
        "gte" => Some(order.is_some_and(Ordering::is_ge)),
        "lt" => Some(order.is_some_and(Ordering::is_lt)),
        "lte" => Some(order.is_some_and(Ordering::is_le)),
        "in" => is_among(),
        "notin" => is_among().map(|found| !found),
        _ => None,
    }
}

/// `None` for a filter that is not valid.
pub fn matches(row: &Value, filter: &Value) -> Option<bool> {
    let mut is_match = true;
    for (field, conditions) in
        filter.as_object()?.iter().filter(|(field, _)| !NOT_FILTERS.contains(&field.as_str()))
    {
        let value = filtered_value(row, field)?;
        for (operator, operand) in conditions.as_object()? {
            is_match &= holds(&value, operator, operand)?;
        }
    }
    Some(is_match)
}

impl Cloud {
    pub(super) fn search(&self, query: &Value) -> Response {
        let ignores_filters = lock(&self.account).scenario.ignores_filters;
        let disk_gb = query["allocated_storage"].as_f64().unwrap_or(8.0);
        let mut capabilities = HashMap::new();
        let mut rows = Vec::new();
        for (id, offer) in self.free_offers() {
            let capability =
                *capabilities.entry((offer.gpu.clone(), offer.gb)).or_insert_with(|| {
                    let gpu = Catalog::built_in().gpu_of_offer(&offer.gpu_in_catalog());
                    gpu.and_then(|gpu| gpu.capability).unwrap_or_default().arch() * 10
                });
            let row = documents::offer(id, &offer, capability, query["type"] == "bid", disk_gb);
            match matches(&row, query) {
                None => {
                    return error(
                        400,
                        "invalid_args",
                        "the query has an unknown field or operator",
                    );
                }
                Some(is_match) => rows.extend((is_match || ignores_filters).then_some(row)),
            }
        }
        let [field, direction] =
            [0, 1].map(|index| query["order"][0][index].as_str().unwrap_or_default());
        rows.sort_by(|a, b| compare(&a[field], &b[field]).unwrap_or(Ordering::Equal));
        if direction == "desc" {
            rows.reverse();
        }
        rows.truncate(query["limit"].as_u64().map_or(ROWS, |limit| ROWS.min(limit as usize)));
        let quota = &mut lock(&self.account).scenario.search_quota;
        if *quota == 0 {
            let mut reply = json_reply(429, &json!({ "error": "search_quota_exceeded" }));
            let midnight = (self.fleet.clock.now().secs() / 86_400 + 1) * 86_400;
            reply.headers_mut().insert("x-ratelimit-reset", midnight.into());
            return reply;
        }
        *quota = quota.saturating_sub(rows.len() as u64);
        json_reply(200, &json!({ "offers": rows }))
    }
}
