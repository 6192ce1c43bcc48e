//! Every cloud that the user has a key for, for the commands that look at whole accounts.

use std::sync::Arc;
use std::time::Duration;

use super::Client;
use crate::ledger::Ledger;
use crate::provider::{Account, Provider, Site, Target};
use crate::util::time::{LONGEST, secs};
use crate::util::{Cause, Failure, Result, lock, text};

const WAIT_FOR_UNUSED_CLOUD: Duration = secs(10);

/// A connection to one of the user's accounts.
pub struct CloudAccount {
    pub site: Site,
    pub provider: Arc<dyn Provider>,
    /// False for a cloud whose key may be there only for another tool. Trouble with it is then only a warning.
    is_in_use: bool,
}

impl CloudAccount {
    /// Does `work` on this account. `None` if that failed, and the user has only been warned.
    pub async fn ask<T>(
        &self,
        client: &Client,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        let limit = if self.is_in_use { LONGEST } else { WAIT_FOR_UNUSED_CLOUD };
        let too_slow = |_| {
            Err(Failure::provider(Cause::ProviderFailed, "it did not answer in time", "try again"))
        };
        let done = tokio::time::timeout(limit, work).await.unwrap_or_else(too_slow);
        client.unless_unused(&self.site, self.is_in_use, done)
    }
}

impl Client {
    /// Connects to each cloud that the user has a key for.
    pub fn clouds(&self) -> Result<Vec<CloudAccount>> {
        self.connect_to_clouds(self.clouds_in_ledger())
    }

    fn connect_to_clouds(&self, mut in_use: Vec<Site>) -> Result<Vec<CloudAccount>> {
        let found =
            Site::clouds().filter_map(|site| Some((site.find_account().transpose()?, site)));
        let found: Vec<(Result<Account>, Site)> = found.collect();
        if !found.iter().any(|(_, site)| in_use.contains(site)) {
            in_use.extend(found.first().map(|(_, site)| site.clone()));
        }
        let mut connected = Vec::new();
        for (account, site) in found {
            let is_in_use = in_use.contains(&site);
            let cloud =
                account.and_then(|account| self.connect_to_account(&site, account, is_in_use));
            connected.extend(self.unless_unused(&site, is_in_use, cloud)?);
        }
        Ok(connected)
    }

    /// The clouds that are named, each of which needs a key. If none is, those that have a key, and at least one.
    pub fn require_clouds(&self, named: &[Site]) -> Result<Vec<CloudAccount>> {
        if !named.is_empty() {
            return named
                .iter()
                .map(|site| self.connect_to_account(site, site.require_account()?, true))
                .collect();
        }
        let mut keyless = self.clouds_in_ledger();
        let clouds = self.connect_to_clouds(keyless.clone())?;
        keyless.retain(|site| clouds.iter().all(|cloud| cloud.site != *site));
        if clouds.is_empty() {
            keyless.first().cloned().unwrap_or_default().require_account()?;
        }
        for site in keyless {
            self.warn(&format!(
                "{} is left out: the ledger has runs there, and this shell has no key for it",
                site.title()
            ));
            lock(&self.unchecked).push(site);
        }
        Ok(clouds)
    }

    /// The `unchecked_clouds` of a command's JSON, and a sentence that says the same.
    pub fn unchecked_clouds(&self) -> (Vec<String>, Option<String>) {
        let sites = lock(&self.unchecked);
        let titles = text::join(sites.iter().map(Site::title), " and ");
        let sentence = format!("Pods on {titles} could not be listed, and may be billing.");
        (sites.iter().map(Site::to_string).collect(), (!sites.is_empty()).then_some(sentence))
    }

    fn connect_to_account(
        &self,
        site: &Site,
        account: Account,
        is_in_use: bool,
    ) -> Result<CloudAccount> {
        let providers =
            self.connect(&Target::new(site.clone()), vec![(site.clone(), account)], false)?;
        Ok(CloudAccount {
            site: site.clone(),
            provider: providers.members()[0].provider.clone(),
            is_in_use,
        })
    }

    fn unless_unused<T>(&self, site: &Site, is_in_use: bool, done: Result<T>) -> Result<Option<T>> {
        match done {
            Err(failure) if !is_in_use => {
                self.warn(&format!("{} is left out: {}", site.title(), failure.message));
                lock(&self.unchecked).push(site.clone());
                Ok(None)
            }
            done => done.map(Some),
        }
    }

    /// The clouds on which a recorded run has asked for a pod.
    fn clouds_in_ledger(&self) -> Vec<Site> {
        let runs = Ledger::exists(&self.home).then(|| self.ledger().ok()?.runs(false).ok());
        let runs = runs.flatten().unwrap_or_default();
        let has_run = |site: &Site| {
            let mut real = runs.iter().filter(|run| !run.is_rehearsal);
            real.any(|run| run.attempts.iter().any(|attempt| run.site_of(attempt.number) == site))
        };
        Site::clouds().filter(has_run).collect()
    }
}
