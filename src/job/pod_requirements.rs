//! Turns a job's settings into what its pod must have.

use super::settings::{CloudChoice, Settings};
use crate::catalog::{Catalog, Cloud};
use crate::resolve::{ImageFacts, PodRequirements};
use crate::util::{Failure, Result};

pub const DEFAULT_VRAM_GB: u32 = 16;

pub fn from_settings(settings: &Settings, catalog: &Catalog) -> Result<PodRequirements> {
    let (gpus, count) = gpus_and_count(settings, catalog)?;
    let clouds = clouds(settings)?;
    let is_any_rented_gpu =
        gpus.is_empty() && settings.workload.is_none() && settings.site().capabilities().is_rented;
    let default_vram_gb = if is_any_rented_gpu { DEFAULT_VRAM_GB } else { 0 };
    Ok(PodRequirements {
        min_vram_gb: settings.gpu.min_vram.as_ref().map_or(default_vram_gb, |least| least.0),
        gpus,
        count: count.unwrap_or(1),
        max_price: settings.gpu.max_price.as_ref().map(|price| price.0),
        clouds,
        pick: settings.gpu.pick,
        spot: settings.spot,
        workload: settings
            .workload
            .as_deref()
            .map(|name| catalog.workloads.find(name).cloned())
            .transpose()?,
        data_center: settings.data_center.as_ref().map(|center| center.trim().to_uppercase()),
        image: settings.image.as_deref().map(|image| ImageFacts::from_name(image.trim())),
        ..PodRequirements::default()
    })
}

/// The GPUs that the user allows, and how many are asked for. A GPU's name may include a count.
fn gpus_and_count(settings: &Settings, catalog: &Catalog) -> Result<(Vec<String>, Option<u32>)> {
    let mut gpus = Vec::new();
    let mut count = settings.gpu.count.as_ref().map(|count| count.0);
    let capabilities = settings.site().capabilities();
    let listings = &catalog.prices.listings;
    for typed in settings.gpu.types.iter().flat_map(|list| list.split(',')).map(str::trim) {
        let found = match catalog.choose_gpus(typed) {
            // A cluster's administrators choose their own names for its GPUs.
            Err(_) if capabilities.has_own_gpu_names => {
                gpus.push(typed.to_owned());
                continue;
            }
            found => found?,
        };
        if let Some((named, other)) = found.count.zip(count).filter(|(named, other)| named != other)
        {
            return Err(Failure::input(
                format!("`{typed}` asks for {named} GPUs, but another setting asks for {other}"),
                "give one count",
            ));
        }
        count = count.or(found.count);
        // Where two listings have the same GPU model, the provider's own id selects one of them.
        let shares_model = |id: &str| {
            listings.iter().any(|other| {
                other.id != id && catalog.gpu_of_offer(&other.id).as_ref() == found.gpus.first()
            })
        };
        let listing = listings
            .iter()
            .find(|listing| listing.id.eq_ignore_ascii_case(typed) && shares_model(&listing.id));
        match listing {
            Some(listing) => gpus.push(listing.id.clone()),
            None => gpus.extend(found.gpus.into_iter().map(|gpu| gpu.name)),
        }
    }
    Ok((gpus, count))
}

fn clouds(settings: &Settings) -> Result<Vec<Cloud>> {
    match (settings.cloud.as_ref().map(|cloud| cloud.0), &settings.volume) {
        (Some(CloudChoice::Community), Some(_)) => Err(Failure::input(
            "network volumes exist only in the secure cloud",
            "leave out --cloud",
        )),
        (Some(CloudChoice::Community), None) => Ok(vec![Cloud::Community]),
        (Some(CloudChoice::Any), None) => Ok(vec![Cloud::Secure, Cloud::Community]),
        _ => Ok(vec![Cloud::Secure]),
    }
}
