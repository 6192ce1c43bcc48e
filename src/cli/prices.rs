//! Looks up GPUs and prices for a command. Prices are live if there is an API key, and otherwise from the built-in snapshot.

use super::Context;
use crate::catalog::{Cloud, Gpu, Offer};
use crate::provider::{Sites, Target};
use crate::resolve::PodRequirements;
use crate::run::planning::Offers;
use crate::util::{Failure, Result};

impl Context {
    /// Returns the member of a GPU family with the least memory, and the count in a name such as `8xH100`.
    ///
    /// What fits on that member fits on all of them.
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

    /// Lists each GPU that can be rented once, cheapest first. A secure cloud offer is preferred to a community one.
    pub async fn prices(&self, offline: bool) -> Result<Vec<(Gpu, Offer)>> {
        Ok(self.prices_on(Sites::default(), offline).await?.0)
    }

    /// The same on these clouds, with the date of the prices unless they are live.
    pub async fn prices_on(
        &self,
        sites: Sites,
        offline: bool,
    ) -> Result<(Vec<(Gpu, Offer)>, Option<String>)> {
        let target = Target { others: sites.others, ..Target::new(sites.first) };
        let wanted = PodRequirements {
            clouds: vec![Cloud::Secure, Cloud::Community],
            count: 1,
            lists_every_gpu: true,
            ..PodRequirements::default()
        };
        let Offers { all: mut offers, date, .. } =
            self.offers(&target, &wanted, &[], offline).await?;
        let is_of_several = !target.others.is_empty();
        offers.sort_by_key(|offer| {
            (is_of_several && !offer.in_stock, offer.cloud, offer.usd_per_gpu_hour)
        });
        let mut seen = std::collections::HashSet::new();
        let named = offers
            .into_iter()
            .filter_map(|offer| Some((self.catalog.gpu_of_offer(&offer.id)?, offer)));
        let mut priced: Vec<(Gpu, Offer)> =
            named.filter(|(gpu, _)| seen.insert(gpu.name.clone())).collect();
        priced.sort_by_key(|(_, offer)| offer.usd_per_gpu_hour);
        Ok((priced, date))
    }
}
