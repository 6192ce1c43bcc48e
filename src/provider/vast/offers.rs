//! Finds offers. Searches have a daily quota, so a recent result is used again.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::api::Api;
use super::error::ApiError;
use super::pacing::Call;
use super::search::{ROWS, Search};
use super::wire::OfferRow;
use crate::catalog::{Catalog, Offer};
use crate::cuda::Binary;
use crate::resolve::PodRequirements;
use crate::util::lock;
use crate::util::time::secs;

/// How long a result is used again. An empty one costs no quota, and someone is probably waiting for it to change.
const FRESH: Duration = secs(60);
const FRESH_IF_EMPTY: Duration = secs(7);
/// How many searches are made to see every model of GPU.
const MOST_ROUNDS: usize = 8;

/// What this process has seen of the market.
#[derive(Default)]
pub struct Market {
    /// The rows of the last search with each filter.
    results: Mutex<HashMap<String, (Instant, Vec<OfferRow>)>>,
    /// The offers that this process has asked for, each with its pod if it got one.
    taken: Mutex<HashMap<String, (Instant, Option<String>)>>,
}

impl Market {
    /// False if another run of this process has just asked for it.
    pub fn take(&self, offer: &str) -> bool {
        let is_free = !self.is_taken(offer);
        if is_free {
            lock(&self.taken).insert(offer.into(), (Instant::now(), None));
        }
        is_free
    }

    pub fn give_back(&self, offer: &str) {
        lock(&self.taken).remove(offer);
    }

    pub fn rented(&self, offer: &str, pod: &str) {
        lock(&self.taken).insert(offer.into(), (Instant::now(), Some(pod.into())));
    }

    pub fn release(&self, pod: &str) {
        lock(&self.taken).retain(|_, (_, rented)| rented.as_deref() != Some(pod));
    }

    fn is_taken(&self, offer: &str) -> bool {
        lock(&self.taken).get(offer).is_some_and(|(since, _)| since.elapsed() < FRESH)
    }
}

pub async fn find(
    api: &Api,
    wanted: &PodRequirements,
    program: &[Binary],
    catalog: &Catalog,
) -> Result<Vec<Offer>, ApiError> {
    let cheapest = Search::new(wanted, program, catalog);
    let mut searches = vec![cheapest.clone()];
    if wanted.spot {
        searches.push(cheapest.for_bids());
    }
    // A GPU that was measured may do the job for less, and not be among the cheapest by the hour.
    if wanted.gpus.is_empty() && !wanted.measured.seconds.is_empty() {
        let mut measured = cheapest.clone();
        measured.look_for(&wanted.measured.seconds.keys().cloned().collect::<Vec<_>>(), catalog);
        searches.push(measured);
    }
    let all =
        searches.into_iter().map(|search| every_page(api, search, wanted.lists_every_gpu, catalog));
    let mut offers: Vec<Offer> = Vec::new();
    for offer in futures_util::future::try_join_all(all).await?.into_iter().flatten() {
        if !offers.contains(&offer) {
            offers.push(offer);
        }
    }
    Ok(without_dear_bids(offers))
}

/// A bid is of no use where the same offer costs no more on demand.
fn without_dear_bids(offers: Vec<Offer>) -> Vec<Offer> {
    let terms = |offer: &Offer| {
        offer.terms.as_ref().map(|terms| (terms.offer.clone(), terms.is_bid)).unwrap_or_default()
    };
    let is_dear = |bid: &Offer| {
        let (id, is_bid) = terms(bid);
        is_bid
            && offers.iter().any(|other| {
                terms(other) == (id.clone(), false)
                    && other.usd_per_gpu_hour <= bid.usd_per_gpu_hour
            })
    };
    offers.iter().filter(|offer| !is_dear(offer)).cloned().collect()
}

/// A search has no pages. To see more models, it is made again without those that it has returned.
async fn every_page(
    api: &Api,
    mut search: Search<'_>,
    lists_every_gpu: bool,
    catalog: &Catalog,
) -> Result<Vec<Offer>, ApiError> {
    let mut offers = Vec::new();
    search.is_of_other_names = search.names.is_empty();
    for _ in 0..MOST_ROUNDS {
        let (rows, found) = search_once(api, &search, catalog).await?;
        offers.extend(found);
        for name in rows.iter().map(|row| &row.gpu_name) {
            match search.is_of_other_names {
                true => drop(search.names.insert(name.clone())),
                false => drop(search.names.remove(name)),
            }
        }
        if !lists_every_gpu || rows.len() < ROWS || search.names.is_empty() {
            break;
        }
    }
    Ok(offers)
}

async fn search_once(
    api: &Api,
    search: &Search<'_>,
    catalog: &Catalog,
) -> Result<(Vec<OfferRow>, Vec<Offer>), ApiError> {
    let market = &api.shared.market;
    let with_offers = |rows: Vec<OfferRow>| {
        let free = rows.iter().filter(|row| !market.is_taken(&row.id.to_string()));
        let offers: Vec<Offer> = free.filter_map(|row| search.offer_of(row, catalog)).collect();
        (rows, offers)
    };
    let key = search.filter().to_string();
    let earlier =
        lock(&market.results).get(&key).map(|(at, rows)| (at.elapsed(), with_offers(rows.clone())));
    let is_fresh = |(age, (_, offers)): &(Duration, (_, Vec<Offer>))| {
        *age < if offers.is_empty() { FRESH_IF_EMPTY } else { FRESH }
    };
    if let Some((_, found)) = earlier.clone().filter(is_fresh) {
        return Ok(found);
    }
    match (
        api.call(Call::Search, "POST", "/api/v0/bundles/", Some(&search.request())).await,
        earlier,
    ) {
        (Ok(mut reply), _) => {
            let rows = api
                .field::<Vec<Value>>(&mut reply, "offers")?
                .into_iter()
                .map(serde_json::from_value);
            let readable = rows.filter_map(|row| {
                row.inspect_err(|error| tracing::warn!("an offer cannot be read: {error}")).ok()
            });
            let rows: Vec<OfferRow> = readable.collect();
            lock(&market.results).insert(key, (Instant::now(), rows.clone()));
            Ok(with_offers(rows))
        }
        // An offer that has gone since is only refused, and the billed price is checked on the pod.
        (Err(ApiError::QuotaSpent(_)), Some((_, found))) if !found.1.is_empty() => Ok(found),
        (Err(error), _) => Err(error),
    }
}
