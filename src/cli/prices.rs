//! The GPUs and prices that a command works with: live where there is a key, and otherwise the snapshot.

use std::sync::Arc;

use super::Context;
use crate::catalog::{Cloud, Gpu, Offer};
use crate::provider::runpod::{Account, Runpod};
use crate::util::{Failure, Result};

impl Context {
    /// The member of a family that everything sized for it fits on, and the count in a name such as `8xH100`.
    pub fn smallest_of(&self, name: &str) -> Result<(Gpu, Option<u32>)> {
        let found = self.catalog.choose_gpus(name)?;
        let gpu =
            found.gpus.iter().filter(|gpu| gpu.capability.is_some()).min_by_key(|gpu| gpu.vram_gb);
        let gpu = gpu.ok_or_else(|| {
            Failure::input(format!("{name} does not run CUDA"), "choose an NVIDIA GPU")
        })?;
        if found.gpus.iter().any(|other| other.vram_gb != gpu.vram_gb) {
            self.terminal.line(&format!(
                "note: `{name}` comes with more memory too; this is for the {}",
                gpu.name
            ));
        }
        Ok((gpu.clone(), found.count))
    }

    /// Each GPU that can be rented, once, cheapest first: in the secure cloud where it is there.
    pub async fn prices(&self, offline: bool) -> Result<Vec<(Gpu, Offer)>> {
        let (mut offers, _) = self.offers(&[Cloud::Secure, Cloud::Community], 1, offline).await?;
        offers.sort_by_key(|offer| (offer.cloud, offer.usd_per_gpu_hour));
        let mut seen = std::collections::HashSet::new();
        let named = offers
            .into_iter()
            .filter_map(|offer| Some((self.catalog.gpu_of_offer(&offer.id)?, offer)));
        let mut priced: Vec<(Gpu, Offer)> =
            named.filter(|(gpu, _)| seen.insert(gpu.name.clone())).collect();
        priced.sort_by_key(|(_, offer)| offer.usd_per_gpu_hour);
        Ok(priced)
    }

    /// Live with a key. Without one, or with Runpod out of reach, the dated snapshot and no provider.
    pub async fn offers(
        &self,
        clouds: &[Cloud],
        count: u32,
        offline: bool,
    ) -> Result<(Vec<Offer>, Option<Arc<Runpod>>)> {
        if let Some(account) = if offline { None } else { Account::find()? } {
            let runpod = self.runpod(account, false)?;
            match tokio::join!(runpod.offers(clouds, count), self.warn_of_strays(&*runpod)).0 {
                Ok(offers) => return Ok((offers, Some(runpod))),
                Err(error) if error.status() == Some(401) => return Err(error.into()),
                Err(error) => self
                    .terminal
                    .warn(&format!("{error}; showing the prices of {}", self.catalog.prices.date)),
            }
        }
        Ok((self.catalog.prices.offers(), None))
    }
}
