//! Finds the pods that a job could run on, without renting any.

use std::sync::Arc;

use super::Client;
use crate::catalog::{Cloud, Offer};
use crate::job::Job;
use crate::job::prepare::Prepared;
use crate::provider::{ErrorKind, Provider, Target};
use crate::resolve::{self, Plan};
use crate::util::{Failure, Result};

impl Client {
    /// Returns a cloud's live offers and the connection to it. Without a key or an answer, returns the price snapshot.
    pub async fn offers(
        &self,
        target: &Target,
        clouds: &[Cloud],
        count: u32,
        offline: bool,
    ) -> Result<(Vec<Offer>, Option<Arc<dyn Provider>>)> {
        if let Some(account) = if offline { None } else { target.site.find_account()? } {
            let provider = self.connect(target, account, false)?;
            match tokio::join!(
                provider.offers(clouds, count),
                self.warn_of_overdue_pods(&*provider)
            )
            .0
            {
                Ok(offers) => return Ok((offers, Some(provider))),
                Err(error) if error.kind == ErrorKind::BadKey => return Err(error.into()),
                Err(error) => self
                    .warn(&format!("{error}; showing the prices of {}", self.catalog.prices.date)),
            }
        }
        Ok((self.catalog.prices.offers(), None))
    }

    /// Returns the job's plan, and whether its prices are live.
    pub async fn plan(&self, prepared: &mut Prepared, offline: bool) -> Result<(Plan, bool)> {
        let job = &mut prepared.job;
        if !job.capabilities().is_rented {
            let provider = self.connect(&job.target, job.target.site.require_account()?, false)?;
            return Ok((
                provider.plan(&job.wanted, &prepared.binaries, &self.catalog).await?,
                true,
            ));
        }
        let (offers, provider) =
            self.offers(&job.target, &job.wanted.clouds, job.wanted.count, offline).await?;
        if let Some(provider) = &provider {
            pin_to_volume(job, &**provider).await?;
        }
        Ok((
            resolve::plan(&job.wanted, &prepared.binaries, &offers, &self.catalog),
            provider.is_some(),
        ))
    }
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
