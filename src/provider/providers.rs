//! The connections of one run: one provider, or several clouds whose offers are ranked together.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::select_ok;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::{Endpoint, OnMessage, Provider, ProviderError, Site};
use crate::catalog::{Catalog, Offer};
use crate::cuda::Binary;
use crate::resolve::{self, Candidate, Plan, PodRequirements, Rejected};
use crate::util::time::{LONGEST, secs};
use crate::util::{Cause, Clock, lock, text};

/// How long the other clouds may take, once one has offered a pod that suits the job.
const WAIT_FOR_OTHERS: Duration = secs(10);

/// A connection to one site.
#[derive(Clone)]
pub struct Member {
    pub site: Site,
    pub endpoint: Endpoint,
    pub provider: Arc<dyn Provider>,
}

/// At least one connection.
pub struct Providers {
    members: Vec<Member>,
    /// The clouds that the user has been told are left out.
    reported: Mutex<HashSet<String>>,
}

impl Providers {
    pub fn new(members: Vec<Member>) -> Self {
        Self { members, reported: Mutex::default() }
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn first(&self) -> &dyn Provider {
        &*self.members[0].provider
    }

    /// The one that has this candidate.
    pub fn of(&self, candidate: &Candidate) -> &Member {
        let has_it = |member: &&Member| member.site.to_string() == candidate.provider;
        self.members.iter().find(has_it).unwrap_or(&self.members[0])
    }

    pub fn clock(&self) -> &Clock {
        self.first().clock()
    }

    /// Returns once any of them has answered, which corrects the clock, or all have failed.
    pub async fn ask_the_time(&self) {
        let _ = select_ok(self.members.iter().map(|member| member.provider.list())).await;
    }

    /// Asks all the clouds at once. One that fails is left out with a warning, unless all do.
    pub async fn offers(
        &self,
        wanted: &PodRequirements,
        program: &[Binary],
        catalog: &Catalog,
        warn: OnMessage<'_>,
    ) -> Result<Vec<Offer>, ProviderError> {
        let ask = |(index, member): (usize, &Member)| {
            let provider = member.provider.clone();
            async move { (index, provider.offers(wanted, program, catalog).await) }
        };
        let mut asking: FuturesUnordered<_> = self.members.iter().enumerate().map(ask).collect();
        let mut answers = vec![None; self.members.len()];
        let mut until = Instant::now() + LONGEST;
        while let Ok(Some((index, answer))) = timeout_at(until, asking.next()).await {
            let suits = |offers: &Vec<Offer>| {
                !resolve::plan(wanted, program, offers, catalog).candidates.is_empty()
            };
            if !asking.is_empty() && answer.as_ref().is_ok_and(suits) {
                until = until.min(Instant::now() + WAIT_FOR_OTHERS);
            }
            answers[index] = Some(answer);
        }
        let last_error =
            answers.iter().flatten().all(Result::is_err).then(|| answers.pop()).flatten().flatten();
        let mut offers = Vec::new();
        for (Member { site, .. }, answer) in self.members.iter().zip(answers) {
            match answer.map_or(Err("it did not answer in time".into()), |answer| {
                answer.map_err(|error| error.to_string())
            }) {
                Ok(found) => offers.extend(site.claim(found)),
                Err(why) => self.leave_out(site, &why, warn),
            }
        }
        last_error.unwrap_or(Ok(offers))
    }

    fn leave_out(&self, site: &Site, why: &str, warn: OnMessage<'_>) {
        if lock(&self.reported).insert(site.to_string()) {
            warn(&format!("{} is left out: {why}", site.title()));
        }
    }

    /// The pods to try for this program, best first.
    pub async fn plan(
        &self,
        wanted: &PodRequirements,
        program: &[Binary],
        catalog: &Catalog,
        warn: OnMessage<'_>,
    ) -> Result<Plan, ProviderError> {
        if !self.members[0].site.capabilities().is_rented {
            return self.first().plan(wanted, program, catalog).await;
        }
        let offers = self.offers(wanted, program, catalog, warn).await?;
        Ok(self.rank(wanted, program, &offers, catalog))
    }

    /// The plan from offers of which at least these clouds' are live.
    pub fn rank(
        &self,
        wanted: &PodRequirements,
        program: &[Binary],
        offers: &[Offer],
        catalog: &Catalog,
    ) -> Plan {
        let mut plan = resolve::plan(wanted, program, offers, catalog);
        if let Some(market) =
            self.members.iter().find(|member| member.site.capabilities().is_market)
        {
            let has_offers = offers.iter().any(|offer| offer.terms.is_some());
            allow_for_market(&mut plan, market.site.title(), has_offers, wanted);
        }
        plan
    }
}

/// A market lists only what is free now and passes our filter, so what it does not list may come later.
fn allow_for_market(plan: &mut Plan, market: &str, has_offers: bool, wanted: &PodRequirements) {
    let place = wanted.data_center.as_ref().map(|place| format!(" in `{}`", text::excerpt(place)));
    let sold_out = |gpu: &str| Rejected {
        gpu: gpu.into(),
        cloud: None,
        cause: Cause::OutOfStock,
        reason: format!(
            "{market} has no free {gpu} on a reliable {} host{} with a new enough driver",
            text::join(&wanted.clouds, " or "),
            place.as_deref().unwrap_or_default()
        ),
        fix: match wanted.clouds.len() {
            _ if place.is_some() => format!(
                "on {market}, --data-center is a country's code, such as DE; change it, or add --wait"
            ),
            1 => "add --wait, allow more GPU types, or use --cloud any".into(),
            _ => "add --wait, or allow more GPU types".into(),
        },
    };
    for rejected in plan.rejected.iter_mut().filter(|rejected| rejected.cause == Cause::NotOffered)
    {
        *rejected = sold_out(&rejected.gpu);
    }
    if !has_offers && wanted.gpus.is_empty() {
        plan.rejected.push(sold_out("GPU"));
    }
}
