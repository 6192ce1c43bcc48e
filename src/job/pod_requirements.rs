//! What the settings ask of a pod.

use super::settings::{CloudChoice, Settings};
use crate::catalog::{Catalog, Cloud};

use crate::resolve::{ImageFacts, PodRequirements};
use crate::util::{Failure, Result};

const USUAL_VRAM_GB: u32 = 16;

pub fn wanted(settings: &Settings, catalog: &Catalog) -> Result<PodRequirements> {
    let (mut gpus, mut count) = (Vec::new(), settings.gpu.count.as_ref().map(|count| count.0));
    let capabilities = settings.site().capabilities();
    for typed in settings.gpu.types.iter().flat_map(|list| list.split(',')).map(str::trim) {
        let found = match catalog.choose_gpus(typed) {
            // A cluster's types are whatever its site calls them.
            Err(_) if capabilities.has_own_gpu_names => {
                gpus.push(typed.to_owned());
                continue;
            }
            found => found?,
        };
        if let Some((named, other)) = found.count.zip(count).filter(|(named, other)| named != other)
        {
            return Err(Failure::input(
                format!("`{typed}` asks for {named} GPUs, and {other} are asked for too"),
                "give one count",
            ));
        }
        count = count.or(found.count);
        // Runpod's own id picks one of its listings, where two share a model.
        let has_twin = |id: &str| {
            catalog.prices.listings.iter().any(|other| {
                other.id != id && catalog.gpu_of_offer(&other.id).as_ref() == found.gpus.first()
            })
        };
        match catalog
            .prices
            .listings
            .iter()
            .find(|listing| listing.id.eq_ignore_ascii_case(typed) && has_twin(&listing.id))
        {
            Some(listing) => gpus.push(listing.id.clone()),
            None => gpus.extend(found.gpus.into_iter().map(|gpu| gpu.name)),
        }
    }
    let clouds = match (settings.cloud.as_ref().map(|cloud| cloud.0), &settings.volume) {
        (Some(CloudChoice::Community), Some(_)) => {
            return Err(Failure::input(
                "network volumes exist only in the secure cloud",
                "leave out --cloud",
            ));
        }
        (Some(CloudChoice::Community), None) => vec![Cloud::Community],
        (Some(CloudChoice::Any), None) => vec![Cloud::Secure, Cloud::Community],
        _ => vec![Cloud::Secure],
    };
    Ok(PodRequirements {
        min_vram_gb: settings.gpu.min_vram.as_ref().map_or(
            if gpus.is_empty() && settings.workload.is_none() && capabilities.is_rented {
                USUAL_VRAM_GB
            } else {
                0
            },
            |least| least.0,
        ),
        gpus,
        count: count.unwrap_or(1),
        max_price: settings.gpu.max_price.as_ref().map(|price| price.0),
        clouds,
        pick: settings.gpu.pick,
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
