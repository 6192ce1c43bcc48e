//! Finds the pods that a job could run on, without renting any.

use std::time::Duration;

use super::Client;
use crate::catalog::Offer;
use crate::cuda::Binary;
use crate::job::Job;
use crate::job::prepare::Prepared;
use crate::ledger::Ledger;
use crate::provider::{Account, ErrorKind, Provider, Providers, Site, Target};
use crate::resolve::{self, Plan, PodRequirements};
use crate::util::text::plural;
use crate::util::time::secs;
use crate::util::{Failure, Result};

/// How long a market's machine is avoided after it has failed.
const BAD_HOST_BAN: Duration = secs(30 * 86_400);

/// What the clouds of a target have for rent.
pub struct Offers {
    pub all: Vec<Offer>,
    /// The date of the built-in prices among them. `None` if all are live.
    pub date: Option<String>,
    /// Each cloud whose prices are built in, with their date.
    built_in: Vec<(Site, String)>,
    /// How many machines were left out of the search for having failed.
    avoided: usize,
    /// The clouds that were asked, if any answered.
    live: Option<Providers>,
}

impl Client {
    /// Returns live offers. For a cloud with no key, or if no cloud answers, it returns the built-in prices.
    pub async fn offers(
        &self,
        target: &Target,
        wanted: &PodRequirements,
        program: &[Binary],
        offline: bool,
    ) -> Result<Offers> {
        let mut accounts = Vec::new();
        for site in target.sites().filter(|_| !offline) {
            accounts.extend(site.find_account()?.map(|account| (site.clone(), account)));
        }
        let mut offers =
            Offers { all: Vec::new(), date: None, built_in: Vec::new(), avoided: 0, live: None };
        if !accounts.is_empty() {
            let providers = self.connect(target, accounts, false)?;
            let ledger = Ledger::exists(&self.home).then(|| self.ledger().ok()).flatten();
            let wanted = avoiding_bad_hosts(wanted, &providers, ledger.as_deref());
            offers.avoided = wanted.bad_hosts.values().map(Vec::len).sum();
            let warn = |message: &str| self.warn(message);
            let asking = providers.offers(&wanted, program, &self.catalog, &warn);
            match tokio::join!(asking, self.check_accounts(&providers)).0 {
                Ok(found) => (offers.all, offers.live) = (found, Some(providers)),
                Err(error) if error.kind == ErrorKind::BadKey => return Err(error.into()),
                Err(error) => {
                    let date = target.site.price_list(&wanted, &self.catalog).1;
                    self.warn(&format!("{error}; showing the prices of {date}"));
                }
            }
        }
        let asked = offers.live.as_ref().map_or(&[][..], Providers::members);
        for site in target.sites().filter(|site| asked.iter().all(|member| member.site != **site)) {
            let (listed, date) = site.price_list(wanted, &self.catalog);
            offers.all.extend(listed);
            offers.built_in.push((site.clone(), date.clone()));
            offers.date.get_or_insert(date);
        }
        Ok(offers)
    }

    /// Returns the job's plan, and the date of its prices unless they are live.
    pub async fn plan(
        &self,
        prepared: &mut Prepared,
        offline: bool,
    ) -> Result<(Plan, Option<String>)> {
        let Prepared { job, binaries, .. } = prepared;
        if !job.capabilities().is_rented {
            let providers = self.connect(&job.target, accounts_of(&job.target)?, false)?;
            return Ok((providers.first().plan(&job.wanted, binaries, &self.catalog).await?, None));
        }
        let offers = self.offers(&job.target, &job.wanted, binaries, offline).await?;
        let mut plan = match &offers.live {
            Some(providers) => {
                pin_to_volume(job, providers.first()).await?;
                providers.rank(&job.wanted, binaries, &offers.all, &self.catalog)
            }
            None => resolve::plan(&job.wanted, binaries, &offers.all, &self.catalog),
        };
        for (site, date) in offers.built_in.iter().filter(|_| !job.target.others.is_empty()) {
            let cloud = site.title();
            plan.notes.push(format!("{cloud}'s prices are those of {date}, and its stock is unknown; live prices and a run need its key"));
        }
        if offers.avoided > 0 {
            let machines = plural(offers.avoided, "machine");
            let days = BAD_HOST_BAN.as_secs() / 86_400;
            plan.notes
                .push(format!("{machines} that failed in the last {days} days will not be rented"));
        }
        Ok((plan, offers.date))
    }
}

/// Fails if a site of the target has no key.
pub fn accounts_of(target: &Target) -> Result<Vec<(Site, Account)>> {
    target.sites().map(|site| Ok((site.clone(), site.require_account()?))).collect()
}

pub fn avoiding_bad_hosts(
    wanted: &PodRequirements,
    providers: &Providers,
    ledger: Option<&Ledger>,
) -> PodRequirements {
    let since = providers.clock().now() - BAD_HOST_BAN;
    let markets = providers.members().iter().filter(|member| member.site.capabilities().is_market);
    let bad_hosts = markets.filter_map(|market| {
        Some((market.site.to_string(), ledger?.bad_hosts(&market.endpoint.api, since)))
    });
    PodRequirements { bad_hosts: bad_hosts.collect(), ..wanted.clone() }
}

/// A network volume ties the pod to the volume's data centre.
pub async fn pin_to_volume(job: &mut Job, provider: &dyn Provider) -> Result<()> {
    let Some(mount) = &job.mount else { return Ok(()) };
    let volumes = provider.volumes().ok_or_else(|| {
        Failure::input(
            format!("{} has no network volumes", job.target.site.title()),
            "use --store in place of --volume",
        )
    })?;
    let center = volumes.data_center_of(&mount.volume).await?;
    match job.wanted.data_center.replace(center.clone()) {
        Some(asked) if asked != center => Err(Failure::input(
            format!("volume {} is in {center}, not in {asked}", mount.volume),
            "leave out --data-center",
        )),
        _ => Ok(()),
    }
}
